//! Discovery in a child process, which leaves this one's driver uninitialised.
//!
//! After `cuInit` a process no longer heeds `CUDA_VISIBLE_DEVICES`, and the children that it forks
//! cannot use CUDA. A resume must therefore not make that call sooner than the job would.

#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::{Gpu, discovery};

/// Starting the driver takes seconds for each GPU that was idle.
const TIMEOUT: Duration = Duration::from_secs(120);

/// `None` if the child fails, as it does where this process has initialised the driver already.
pub(super) fn visible_gpus() -> Option<Vec<Gpu>> {
    let (ours, theirs) = UnixStream::pair().ok()?;
    ours.set_read_timeout(Some(TIMEOUT)).ok()?;
    // SAFETY: the child takes no lock of ours, and the C library makes its allocator and its
    // loader usable after a fork. It ends without running any destructor or exit handler.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let _ = std::panic::catch_unwind(|| {
            let gpus = serde_json::to_string(&discovery::visible_gpus().ok())?;
            io::Result::Ok(writeln!(&theirs, "{gpus}"))
        });
        // SAFETY: as above.
        unsafe { libc::_exit(0) }
    }
    drop(theirs);
    let (child, mut line) = (Pid::from_raw(child.max(0))?, String::new());
    // A line, and not the end: another thread's fork may hold the other socket open.
    if BufReader::new(ours).read_line(&mut line).is_err() {
        let _ = kill_process(child, Signal::KILL);
    }
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    serde_json::from_str(&line).ok()?
}
