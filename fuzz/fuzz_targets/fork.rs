#![no_main]

stepkeep_fuzz::target!(FORK);
