//! Signal handlers that ask for a stop, for the length of a run.
//!
//! They are installed by hand because they must be taken out again: the crates for this leave
//! their handler in place, after which `SIGTERM` would no longer end the program.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::sys::sync::lock;
use crate::{Error, Result};

/// A signal that can ask for a stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGINT`, from Ctrl-C. A second one acts as it would without stepkeep.
    Int,
    /// `SIGTERM`, which schedulers and cloud machines send before they kill.
    Term,
    /// `SIGHUP`, from a terminal that closed.
    Hup,
    /// `SIGUSR1`, which Slurm's `--signal` is often set to.
    Usr1,
    /// `SIGUSR2`.
    Usr2,
}

impl Signal {
    /// Whether this process ignores it, as it does `SIGHUP` under `nohup`.
    #[cfg(feature = "cli")]
    pub(crate) fn is_ignored(self) -> bool {
        exchange(NUMBERS[self as usize], None).is_ok_and(|now| now.sa_sigaction == libc::SIG_IGN)
    }

    pub(crate) fn raw(self) -> rustix::process::Signal {
        use rustix::process::Signal as Raw;
        Raw::from_named_raw(NUMBERS[self as usize]).unwrap_or(Raw::TERM)
    }
}

/// In the order of [`Signal`].
const NUMBERS: [c_int; 5] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGHUP,
    libc::SIGUSR1,
    libc::SIGUSR2,
];

/// What the handler reads and writes. All of it is `SeqCst`: it is set before the handler is
/// installed, and may be read on any thread.
struct Slot {
    received: AtomicU64,
    /// `received` when the latest run began to listen.
    at_start: AtomicU64,
    pid: AtomicU32,
    previous: AtomicUsize,
    previous_takes_info: AtomicBool,
    /// Whether any run listens. The program may keep our handler, or put it back, after the last.
    listening: AtomicBool,
    /// The thread that is calling `previous`, which may in turn call us as its own previous one.
    passing_on: AtomicUsize,
}

static SLOTS: [Slot; NUMBERS.len()] = [const {
    Slot {
        received: AtomicU64::new(0),
        at_start: AtomicU64::new(0),
        pid: AtomicU32::new(0),
        previous: AtomicUsize::new(0),
        previous_takes_info: AtomicBool::new(false),
        listening: AtomicBool::new(false),
        passing_on: AtomicUsize::new(0),
    }
}; NUMBERS.len()];

/// For each signal that is handled: how many runs listen, and what to put back after the last.
type Installed = Option<(usize, libc::sigaction)>;
static INSTALLED: Mutex<[Installed; NUMBERS.len()]> = Mutex::new([None; NUMBERS.len()]);

/// The signals that one run listens to. Each entry is the count that means "received", or 0.
#[derive(Debug, Default)]
pub(super) struct Watch([AtomicU64; NUMBERS.len()]);

impl Watch {
    pub(super) fn fired(&self) -> bool {
        let fired = |(at, slot): (&AtomicU64, &Slot)| {
            (1..=slot.received.load(SeqCst)).contains(&at.load(SeqCst))
        };
        self.0.iter().zip(&SLOTS).any(fired)
    }

    /// Listens to `signal` until the returned handler is dropped.
    pub(super) fn listen(&self, signal: Signal) -> Result<Handler> {
        let index = signal as usize;
        let slot = &SLOTS[index];
        let mut installed = lock(&INSTALLED);
        let received = slot.received.load(SeqCst);
        slot.at_start.store(received, SeqCst);
        slot.pid.store(std::process::id(), SeqCst);
        self.0[index].store(received + 1, SeqCst);
        // Also for a second run: the program may have installed another handler since the first.
        let failed = |cause| Error::system(format!("handle {signal:?}"), cause);
        let found = install(index).map_err(failed)?;
        installed[index] = Some(match installed[index] {
            Some((runs, previous)) if found.sa_sigaction == ours() => (runs + 1, previous),
            earlier => (earlier.map_or(1, |(runs, _)| runs + 1), found),
        });
        Ok(Handler(index))
    }
}

/// Keeps a signal's handler installed.
pub(super) struct Handler(usize);

impl Drop for Handler {
    fn drop(&mut self) {
        let mut installed = lock(&INSTALLED);
        installed[self.0] = match installed[self.0] {
            Some((runs @ 2.., previous)) => Some((runs - 1, previous)),
            Some((_, previous)) => {
                // A handler that the program installed over ours since is its latest wish.
                let number = NUMBERS[self.0];
                if exchange(number, None).is_ok_and(|now| now.sa_sigaction == ours()) {
                    let _ = exchange(number, Some(&previous));
                }
                SLOTS[self.0].listening.store(false, SeqCst);
                None
            }
            None => None,
        };
    }
}

fn ours() -> usize {
    handle as InfoHandler as usize
}

fn install(index: usize) -> io::Result<libc::sigaction> {
    let (number, slot) = (NUMBERS[index], &SLOTS[index]);
    let previous = exchange(number, None)?;
    // If the program put our handler back itself, calling "the previous one" would never end.
    if previous.sa_sigaction != ours() {
        slot.previous.store(previous.sa_sigaction, SeqCst);
        let takes_info = previous.sa_flags & libc::SA_SIGINFO != 0;
        slot.previous_takes_info.store(takes_info, SeqCst);
    }
    let mut action = previous;
    action.sa_sigaction = ours();
    // SA_RESTART: the step's own system calls must not fail because a stop was asked for.
    action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
    slot.listening.store(true, SeqCst);
    exchange(number, Some(&action))
}

/// Returns a signal's action, and sets a new one if given.
fn exchange(number: c_int, new: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: all zeros is a valid `sigaction`, and both pointers are null or valid for the call.
    unsafe {
        let mut old = std::mem::zeroed();
        match libc::sigaction(number, new, &mut old) {
            0 => Ok(old),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

type InfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn handle(number: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some((_, slot)) = NUMBERS.iter().zip(&SLOTS).find(|(n, _)| **n == number) else {
        return;
    };
    // SAFETY: it is async-signal-safe, and cannot fail.
    let thread = unsafe { libc::pthread_self() } as usize;
    if slot.passing_on.load(SeqCst) == thread {
        return;
    }
    let repeated = slot.received.fetch_add(1, SeqCst) > slot.at_start.load(SeqCst);
    let previous = slot.previous.load(SeqCst);
    let current = exchange(number, None).map_or(ours(), |action| action.sa_sigaction);
    let listening = slot.listening.load(SeqCst);
    // With no run left, or in a forked child, there is none to stop. A second Ctrl-C means now.
    let now = (!listening && current == ours())
        || slot.pid.load(SeqCst) != std::process::id()
        || (listening && repeated && number == libc::SIGINT);
    slot.passing_on.store(thread, SeqCst);
    // SAFETY: `signal` and `raise` are async-signal-safe. Any other value of `previous` is the
    // address of a handler that was installed for this signal, of the type that its flag says.
    unsafe {
        match previous {
            libc::SIG_DFL if now => {
                libc::signal(number, libc::SIG_DFL);
                libc::raise(number);
            }
            libc::SIG_DFL | libc::SIG_IGN => {}
            // It has the signal already, and has passed it on to us.
            _ if previous == current => {}
            _ if slot.previous_takes_info.load(SeqCst) => {
                std::mem::transmute::<usize, InfoHandler>(previous)(number, info, context);
            }
            _ => std::mem::transmute::<usize, extern "C" fn(c_int)>(previous)(number),
        }
    }
    let _ = slot.passing_on.compare_exchange(thread, 0, SeqCst, SeqCst);
}
