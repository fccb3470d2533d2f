//! Reading stored data straight into the tensors and the byte strings that Python gets.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapMut, MmapOptions};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use stepkeep::binding::{Allocation, Allocator, ForeignMemory, Sink};

use super::memory;
use crate::runtime::blocking::{Caller, lock};

/// The Python objects that the library was given to fill, by the address of their data.
#[derive(Clone, Default)]
pub(crate) struct Allocated(Arc<Mutex<HashMap<usize, Weak<Py<PyAny>>>>>);

impl Allocated {
    /// `empty` takes a dtype, a shape, an order and a device tag. It returns a new array and its
    /// memory, or `None`. For the state of a run, it may give a function `write(offset, piece)` in
    /// place of the memory. It is called on the thread that `caller` leads to.
    pub(crate) fn allocator(&self, caller: Caller, empty: Py<PyAny>) -> Arc<Allocator> {
        let (allocated, empty) = (self.clone(), Arc::new(empty));
        Arc::new(move |values: Vec<Allocation>| {
            let (allocated, empty, theirs) = (allocated.clone(), empty.clone(), caller.clone());
            caller.call(move |py| {
                let allocate = |value| allocated.allocate(empty.bind(py), value, &theirs);
                values.into_iter().map(allocate).collect()
            })
        })
    }

    fn allocate(
        &self,
        empty: &Bound<PyAny>,
        Allocation { len, tensor }: Allocation,
        caller: &Caller,
    ) -> PyResult<Option<Box<dyn ForeignMemory>>> {
        let (address, object) = match tensor {
            None => new_bytes(empty.py(), len)?,
            Some(t) => {
                let made =
                    empty.call1((t.dtype.to_string(), t.shape, t.order, t.device.to_string()));
                let made: Option<(Py<PyAny>, Bound<PyAny>)> = made?.extract()?;
                let Some((array, buffer)) = made else {
                    return Ok(None);
                };
                if buffer.is_callable() {
                    let elsewhere = Elsewhere::new(array, len, buffer.unbind(), caller.clone())?;
                    self.note(elsewhere.as_ref(), &elsewhere.object);
                    return Ok(Some(Box::new(elsewhere)));
                }
                (memory::writable(&buffer, len)?.expose_provenance(), array)
            }
        };
        let mut filled = Filled {
            address,
            len,
            object: Arc::new(object),
        };
        memory::prefer_huge_pages(filled.as_mut());
        self.note(filled.as_ref(), &filled.object);
        Ok(Some(Box::new(filled)))
    }

    fn note(&self, memory: &[u8], object: &Arc<Py<PyAny>>) {
        lock(&self.0).insert(memory.as_ptr().addr(), Arc::downgrade(object));
    }

    /// The object whose memory these bytes are, if there is one.
    pub(crate) fn owner_of(&self, py: Python, bytes: &[u8]) -> Option<Py<PyAny>> {
        let address = Some(bytes.as_ptr().addr()).filter(|_| !bytes.is_empty())?;
        Some(lock(&self.0).get(&address)?.upgrade()?.clone_ref(py))
    }
}

/// A `bytes` that is yet to be filled, and the address of its data.
fn new_bytes(py: Python, len: usize) -> PyResult<(usize, Py<PyAny>)> {
    // SAFETY: with no source, Python only allocates. The result is a new reference, or an error.
    unsafe {
        let made = pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len.try_into()?);
        let bytes = Bound::from_owned_ptr_or_err(py, made)?;
        let data = pyo3::ffi::PyBytes_AsString(bytes.as_ptr());
        Ok((data.expose_provenance(), bytes.unbind()))
    }
}

/// The memory of an object that Python code cannot reach until [`Allocated::owner_of`] returns it.
/// The library does not look at the memory after that.
struct Filled {
    address: usize,
    len: usize,
    object: Arc<Py<PyAny>>,
}

impl ForeignMemory for Filled {}

impl AsRef<[u8]> for Filled {
    fn as_ref(&self) -> &[u8] {
        let data = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the object owns this much memory, and nothing else uses it.
        unsafe { std::slice::from_raw_parts(data, self.len) }
    }
}

impl AsMut<[u8]> for Filled {
    fn as_mut(&mut self) -> &mut [u8] {
        let data = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: as above, and the memory is writable.
        unsafe { std::slice::from_raw_parts_mut(data, self.len) }
    }
}

/// A tensor that is not in the host's memory.
struct Elsewhere {
    /// Pages that are never touched cost nothing.
    stand_in: MmapMut,
    object: Arc<Py<PyAny>>,
    sink: Box<Sink>,
}

impl Elsewhere {
    fn new(tensor: Py<PyAny>, len: usize, write: Py<PyAny>, caller: Caller) -> PyResult<Self> {
        let write = Arc::new(write);
        let sink = move |piece: &[u8], offset: usize| {
            let (write, piece) = (write.clone(), piece.to_vec());
            caller.call(move |py| {
                write
                    .call1(py, (offset, PyByteArray::new(py, &piece)))
                    .map(drop)
            })
        };
        Ok(Self {
            stand_in: MmapOptions::new().len(len).no_reserve_swap().map_anon()?,
            object: Arc::new(tensor),
            sink: Box::new(sink),
        })
    }
}

impl ForeignMemory for Elsewhere {
    fn sink(&self) -> Option<&Sink> {
        Some(&*self.sink)
    }
}

impl AsRef<[u8]> for Elsewhere {
    fn as_ref(&self) -> &[u8] {
        &self.stand_in
    }
}

impl AsMut<[u8]> for Elsewhere {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.stand_in
    }
}
