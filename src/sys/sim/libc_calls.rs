//! Tells the scheduler when a thread starts, waits, wakes another or ends.
//!
//! The standard library does all of that through four functions of the C library, and seeds its
//! hash maps through a fifth. The test binary defines them itself, and the linker prefers these.
//! For a thread that is in no schedule, each only makes the real call.

#![allow(unsafe_code, clippy::panic)]

use std::ffi::{CStr, c_int, c_long, c_uint, c_void};
use std::hash::RandomState;
use std::mem::transmute_copy;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use libc::{pthread_attr_t, pthread_t};

use super::scheduler::{Scheduled, Wait};

/// A function of the C library. A `OnceLock` cannot hold it, since that may wait.
struct Real(&'static CStr, AtomicPtr<c_void>);

impl Real {
    const fn named(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(std::ptr::null_mut()))
    }

    /// # Safety
    /// `F` must be the type of a pointer to this function.
    unsafe fn get<F>(&self) -> F {
        if self.1.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) };
            assert!(!found.is_null());
            self.1.store(found, Relaxed);
        }
        // SAFETY: the caller vouches for the type.
        unsafe { transmute_copy(&self.1.load(Relaxed)) }
    }
}

/// The real one is variadic. Linux passes such integers as it passes named ones.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    static REAL: Real = Real::named(c"syscall");
    let futex = |me: Scheduled| match b as c_int & libc::FUTEX_CMD_MASK {
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => {
            // SAFETY: a thread waits on a live, aligned word.
            if unsafe { AtomicU32::from_ptr(a as *mut u32) }.load(SeqCst) == c as u32 {
                me.wait(Wait::Futex(a));
            }
            0
        }
        libc::FUTEX_WAKE => me.wake(Wait::Futex(a), c as u32 as usize) as c_long,
        other => unreachable!("the scheduler does not know futex operation {other}"),
    };
    let scheduled = (number == libc::SYS_futex).then(|| Scheduled::with(futex));
    // SAFETY: the type is that of `syscall`, and the arguments are the caller's.
    scheduled.flatten().unwrap_or_else(|| unsafe {
        REAL.get::<unsafe extern "C" fn(c_long, ...) -> c_long>()(number, a, b, c, d, e, f)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> c_int {
    if Scheduled::with(Scheduled::yield_now).is_none() {
        // SAFETY: this call takes no arguments.
        unsafe { libc::syscall(libc::SYS_sched_yield) };
    }
    0
}

/// The order of a hash map can decide the order of file calls.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, len: usize, flags: c_uint) -> isize {
    let seeded = Scheduled::with(|me| {
        // SAFETY: the caller gives room for `len` bytes.
        (0..len).for_each(|at| unsafe { buffer.add(at).write(me.random_byte()) });
        len as isize
    });
    // SAFETY: the arguments are the caller's.
    seeded.unwrap_or_else(
        || unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags) } as isize,
    )
}

type Start = extern "C" fn(*mut c_void) -> *mut c_void;

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    handle: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: Start,
    argument: *mut c_void,
) -> c_int {
    type Create =
        unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Start, *mut c_void) -> c_int;
    static REAL: Real = Real::named(c"pthread_create");
    // SAFETY: the type is that of `pthread_create`, and each `start` below fits its argument.
    let create =
        |start, argument| unsafe { REAL.get::<Create>()(handle, attributes, start, argument) };
    let scheduled = Scheduled::with(|me| {
        let thread = me.add_thread();
        let launch: Box<Launch> = Box::new((thread, start, argument));
        assert_eq!(create(start_scheduled, Box::into_raw(launch).cast()), 0);
        // SAFETY: the call succeeded, so it has written the handle.
        thread.set_handle(unsafe { *handle } as usize);
        0
    });
    scheduled.unwrap_or_else(|| create(start, argument))
}

type Launch = (Scheduled, Start, *mut c_void);

extern "C" fn start_scheduled(launch: *mut c_void) -> *mut c_void {
    struct End;
    impl Drop for End {
        fn drop(&mut self) {
            Scheduled::end();
        }
    }
    thread_local! {
        /// The first to be made is the last to be dropped, so the others are dropped in turn.
        static END: End = const { End };
    }
    // SAFETY: `pthread_create` made this box, for this thread alone.
    let (thread, start, argument) = *unsafe { Box::from_raw(launch.cast::<Launch>()) };
    END.with(|_| thread.begin());
    // Draws this thread's keys now, before a test's hook can draw real ones.
    let _ = RandomState::new();
    start(argument)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_join(handle: pthread_t, result: *mut *mut c_void) -> c_int {
    type Join = unsafe extern "C" fn(pthread_t, *mut *mut c_void) -> c_int;
    static REAL: Real = Real::named(c"pthread_join");
    Scheduled::with(|me| me.join(handle as usize));
    // SAFETY: the type is that of `pthread_join`, and the arguments are the caller's.
    unsafe { REAL.get::<Join>()(handle, result) }
}
