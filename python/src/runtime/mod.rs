//! Living with Python's interpreter: exceptions, the GIL, Ctrl-C and the end of the program.

pub(crate) mod blocking;
pub(crate) mod errors;
pub(crate) mod interpreter;
