//! Code written against the release still compiles.
//!
//! The included file uses every public item as the release had it. `scripts/record_release.py`
//! writes it. If it fails to compile, mend the crate and not that file.

#![cfg(all(feature = "cli", feature = "cuda", feature = "s3"))]
#![allow(warnings, clippy::all)]

include!("../fixtures/api/rust.rs");
