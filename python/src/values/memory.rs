//! Python's memory, read and written through the buffer protocol.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView};

use crate::runtime::errors::internal;

/// How many [`Loan`]s there are.
static LOANS: AtomicUsize = AtomicUsize::new(0);

/// Counts memory that Python can free although we hold its owner, as `storage.resize_(0)` does.
struct Loan;

impl Loan {
    fn new() -> Self {
        LOANS.fetch_add(1, Ordering::SeqCst);
        Self
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        LOANS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Whether any call could be reading memory that its caller is able to free.
pub(crate) fn may_be_freed() -> bool {
    LOANS.load(Ordering::SeqCst) > 0
}

struct Borrowed {
    _loan: Option<Loan>,
    buffer: PyUntypedBuffer,
    _owner: Option<Py<PyAny>>,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        match self.buffer.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous, and it and its owner keep the memory in place.
            // The library reads it only while the loop's thread waits in the boundary that took
            // it (`Config::memory_may_move`), and the package's contract is that no other thread
            // changes it then. An interrupted boundary waits for its `Loan`s.
            len => unsafe { std::slice::from_raw_parts(self.buffer.buf_ptr().cast(), len) },
        }
    }
}

fn contiguous(object: &Bound<PyAny>) -> PyResult<PyUntypedBuffer> {
    let buffer = PyUntypedBuffer::get(object)?;
    match buffer.is_c_contiguous() {
        true => Ok(buffer),
        false => Err(PyBufferError::new_err("the buffer is not contiguous")),
    }
}

/// The memory of `object`, with no copy. `owner` is kept alive with it.
pub(crate) fn borrow(object: &Bound<PyAny>, owner: Option<Py<PyAny>>) -> PyResult<Bytes> {
    let buffer = contiguous(object)?;
    let exporter = match object.is_instance_of::<PyMemoryView>() {
        true => &object.getattr("obj")?,
        false => object,
    };
    // These two cannot be resized while we have their buffer.
    let stays = exporter.is_instance_of::<PyBytes>() || exporter.is_instance_of::<PyByteArray>();
    Ok(Bytes::from_owner(Borrowed {
        _loan: (!stays).then(Loan::new),
        buffer,
        _owner: owner,
    }))
}

/// The start of a writable buffer, which must have this length.
pub(crate) fn writable(target: &Bound<PyAny>, len: usize) -> PyResult<*mut u8> {
    let buffer = contiguous(target)?;
    match buffer.readonly() || buffer.len_bytes() != len {
        true => Err(internal("the buffer does not fit the tensor")),
        false => Ok(buffer.buf_ptr().cast()),
    }
}

/// Copies `bytes` over the memory of `target`, which the package has only just allocated.
pub(crate) fn fill(target: &Bound<PyAny>, bytes: &[u8]) -> PyResult<()> {
    let start = writable(target, bytes.len())?;
    if !bytes.is_empty() {
        // SAFETY: the buffer is writable, contiguous and of this length, and no one else has it.
        let memory = unsafe { std::slice::from_raw_parts_mut(start, bytes.len()) };
        target.py().detach(|| {
            prefer_huge_pages(memory);
            memory.copy_from_slice(bytes);
        });
    }
    Ok(())
}

/// Asks for large new memory in huge pages, which costs less than a fault for each small one.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn prefer_huge_pages(memory: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if memory.len() >= 2 << 20 {
        use rustix::mm::{Advice, madvise};
        let skip = memory.as_ptr().align_offset(rustix::param::page_size());
        let pages = &mut memory[skip..];
        // SAFETY: the range is mapped, and the advice changes no byte. A refusal only costs time.
        let _ = unsafe {
            madvise(
                pages.as_mut_ptr().cast(),
                pages.len(),
                Advice::LinuxHugepage,
            )
        };
    }
}

struct Addressed {
    address: usize,
    len: usize,
    _loan: Loan,
    _owner: Py<PyAny>,
}

impl AsRef<[u8]> for Addressed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the package gives the address and the size of a dense torch tensor that is not
        // empty, and the tensor as the owner. The rest is as for `Borrowed`.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len)
        }
    }
}

/// The memory of a torch tensor, which has no buffer of its own.
pub(crate) fn at(address: usize, len: usize, _owner: Py<PyAny>) -> Bytes {
    Bytes::from_owner(Addressed {
        address,
        len,
        _loan: Loan::new(),
        _owner,
    })
}

/// Copies from an address that may have been freed meanwhile. The kernel does it, so that memory
/// which is gone makes this return `false`, and does not end the process.
#[cfg(target_os = "linux")]
pub(crate) fn read_guarded(address: usize, buffer: &mut [u8]) -> bool {
    let from = libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: buffer.len(),
    };
    let into = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        ..from
    };
    // SAFETY: only `buffer` is written, and the kernel checks the other range.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &into, 1, &from, 1, 0) };
    usize::try_from(read) == Ok(buffer.len())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn read_guarded(_: usize, _: &mut [u8]) -> bool {
    false
}
