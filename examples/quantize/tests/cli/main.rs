//! Tests of the program as people run it. None needs the network.

#![cfg(test)]

mod calibration;
mod export;
mod folders;
mod hub;
mod kills;
mod refusals;
mod support;
mod tiny;
