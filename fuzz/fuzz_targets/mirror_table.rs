#![no_main]

stepkeep_fuzz::target!(MIRROR_TABLE);
