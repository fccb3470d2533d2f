//! What Python code cannot do for itself: outlast an interrupt, reach the main thread, and keep
//! threads that are in our frames from aborting the process when the interpreter exits.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::thread::{self, ThreadId};

use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// More than a person can press Ctrl-C, and an end for an error that always comes back.
const TRIES: usize = 64;

/// The thread that is ending the program.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

/// Says that the program is ending: no other thread's call of a run returns any more.
#[pyfunction]
pub(crate) fn begin_exit() {
    EXITING.get_or_init(|| thread::current().id());
}

pub(crate) fn is_exiting() -> bool {
    EXITING.get().is_some()
}

/// Holds a daemon thread for good once its run was closed at exit, to spare it an error.
pub(crate) fn hang_if_exiting(py: Python) {
    if EXITING
        .get()
        .is_some_and(|id| *id != thread::current().id())
    {
        py.detach(|| hang(std::ptr::null_mut()));
    }
}

extern "C" fn hang(_: *mut c_void) {
    loop {
        thread::park();
    }
}

/// Runs `work`, which runs Python code. Every such call goes through here.
///
/// Before 3.14, Python ends a thread that wants the GIL during finalization with `pthread_exit`.
/// glibc then unwinds its stack, which aborts the process at a Rust frame. With this cleanup
/// handler the thread hangs instead, as it does in later versions.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn guarded<T>(work: impl FnOnce() -> T) -> T {
    /// glibc's `_pthread_cleanup_buffer`: three pointers and an `int`.
    type Buffer = [usize; 4];
    unsafe extern "C" {
        fn _pthread_cleanup_push(_: *mut Buffer, _: extern "C" fn(*mut c_void), _: *mut c_void);
        fn _pthread_cleanup_pop(_: *mut Buffer, execute: c_int);
    }
    struct Handler(*mut Buffer);
    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: it is this thread's innermost handler, and its buffer came from a box.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }
    // On the heap: glibc runs a handler once the unwinding has left its buffer behind, and one
    // outside the stack counts as left before the first frame.
    let handler = Handler(Box::into_raw(Box::default()));
    // SAFETY: the buffer stays until the handler is popped.
    unsafe { _pthread_cleanup_push(handler.0, hang, std::ptr::null_mut()) };
    work()
}

/// Other C libraries end a thread without unwinding.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn guarded<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Runs Python code from any thread, unless the interpreter is going or gone.
pub(crate) fn attach<T>(work: impl FnOnce(Python) -> T) -> Option<T> {
    guarded(|| Python::try_attach(work))
}

/// Has the main thread call `function` soon, unless Python's queue for that is full.
#[pyfunction]
pub(crate) fn call_on_main_thread(function: Py<PyAny>) {
    extern "C" fn call(function: *mut c_void) -> c_int {
        // SAFETY: Python calls this once, with the box that was queued.
        let function: Box<Py<PyAny>> = unsafe { Box::from_raw(function.cast()) };
        let failed = attach(|py| function.call0(py).map_err(|e| e.restore(py)).is_err());
        -c_int::from(failed == Some(true))
    }
    let function = Box::into_raw(Box::new(function));
    // SAFETY: the box goes either to the queue, or back to us.
    unsafe {
        if pyo3::ffi::Py_AddPendingCall(Some(call), function.cast()) != 0 {
            drop(Box::from_raw(function));
        }
    }
}

/// Makes a method that cleans up start again whenever it raises, and raise that error once it has
/// gone through. A `try` cannot do so, since an interrupt may come before its first line.
#[pyfunction]
pub(crate) fn run_to_completion(method: Bound<PyAny>) -> PyResult<Completing> {
    Ok(Completing {
        bind: method.py().import("types")?.getattr("MethodType")?.unbind(),
        method: method.unbind(),
    })
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Completing {
    method: Py<PyAny>,
    bind: Py<PyAny>,
}

#[pymethods]
impl Completing {
    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Bound<'py, PyAny>>,
        _class: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match instance {
            Some(instance) => this.get().bind.bind(this.py()).call1((&this, instance)),
            None => Ok(this.into_any()),
        }
    }

    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<PyTuple>) -> PyResult<()> {
        let mut outcome = Ok(());
        for _ in 0..TRIES {
            match guarded(|| self.method.call1(arguments.py(), arguments)) {
                Ok(_) => break,
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}
