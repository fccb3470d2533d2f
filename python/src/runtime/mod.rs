//! Living with Python's interpreter: the GIL, Ctrl-C and the end of the program.

pub(crate) mod blocking;
pub(crate) mod interpreter;
