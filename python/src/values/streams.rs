//! Tensors of a state that the commit reads a piece at a time: from an accelerator while the loop
//! waits, or from borrowed memory while the next step runs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyCFunction;
use stepkeep::binding::{ChangedWhileBorrowed, Layout, Stream};
use stepkeep::{Error, Result, Tensor};

use super::memory;
use super::tree::RawTensor;
use crate::runtime::blocking::{Caller, lock, waiting_flag};
use crate::runtime::errors::Raise;
use crate::runtime::interpreter::{attach, call_on_main_thread};

/// So many bytes of borrowed memory are noted at every [`SAMPLE_EVERY`]. That is no power of two, so
/// that the samples fall into every column of a matrix in turn.
const SAMPLE_BYTES: usize = 16;
const SAMPLE_EVERY: usize = 2039 * SAMPLE_BYTES;

/// How long a commit waits for the operation that the main thread is in. That may also be a sleep.
const LONGEST_OPERATION: Duration = Duration::from_secs(10);

/// A dtype, a shape, an order and a device tag.
type Described = (String, Vec<usize>, Vec<usize>, String);

/// Makes the streamed tensors of one run.
#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Streams {
    caller: Caller,
    lender: Arc<Lender>,
}

#[derive(Default)]
struct Lender {
    /// The package's `Loan`s that have not had their last check.
    unchecked: Mutex<Vec<Weak<Py<PyAny>>>>,
    was_let_down: AtomicBool,
    /// Whether the main thread waits for the library, if it has ever run the loop.
    main_is_waiting: OnceLock<Arc<AtomicBool>>,
}

impl Streams {
    pub(crate) fn new(caller: Caller) -> Self {
        let lender = Arc::default();
        Self { caller, lender }
    }
}

#[pymethods]
impl Streams {
    /// Whether this system lets us read memory that may have been freed.
    #[getter]
    fn can_borrow(&self) -> bool {
        let byte = &raw const self.lender;
        memory::read_guarded(byte.expose_provenance(), &mut [0])
    }

    /// Whether borrowed memory has ever changed.
    #[getter]
    fn saw_a_change(&self) -> bool {
        self.lender.was_let_down.load(Ordering::SeqCst)
    }

    /// A tensor whose data lies at `address` for as long as `loan` is intact.
    fn borrowed(
        &self,
        layout: Described,
        address: usize,
        len: usize,
        loan: Bound<PyAny>,
        on_main_thread: bool,
    ) -> PyResult<RawTensor> {
        if on_main_thread {
            self.lender.main_is_waiting.get_or_init(waiting_flag);
        }
        let now = memory::at(address, len, loan.clone().unbind());
        let samples = now.chunks(SAMPLE_EVERY).filter_map(|c| c.first_chunk());
        let borrowed = Borrowed {
            address,
            len,
            samples: samples.copied().collect(),
            loan: Arc::new(loan.unbind()),
            lender: self.lender.clone(),
        };
        lock(&self.lender.unchecked).push(Arc::downgrade(&borrowed.loan));
        streamed(layout, borrowed)
    }

    /// A tensor whose data `fetch(offset, size)` returns, as a buffer and its owner.
    fn fetched(&self, layout: Described, len: usize, fetch: Py<PyAny>) -> PyResult<RawTensor> {
        let (caller, fetch) = (self.caller.clone(), Arc::new(fetch));
        streamed(layout, Fetched { len, caller, fetch })
    }
}

fn streamed(layout: Described, stream: impl Stream + 'static) -> PyResult<RawTensor> {
    let (dtype, shape, order, device) = layout;
    let layout = Layout {
        dtype: dtype.parse().raise()?,
        shape,
        order,
        device: device.parse().raise()?,
    };
    let tensor = Tensor::streamed(layout, Arc::new(stream));
    tensor.map(RawTensor::of).raise()
}

struct Fetched {
    len: usize,
    caller: Caller,
    fetch: Arc<Py<PyAny>>,
}

impl Stream for Fetched {
    fn len(&self) -> usize {
        self.len
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        let (fetch, size) = (self.fetch.clone(), buffer.len());
        let piece = self.caller.call(move |py| {
            let (piece, owner) = fetch.bind(py).call1((offset, size))?.extract()?;
            memory::borrow(&piece, Some(owner))
        })?;
        if piece.len() != size {
            return Err(Error::job("a piece of a tensor has the wrong length"));
        }
        buffer.copy_from_slice(&piece);
        Ok(())
    }
}

struct Borrowed {
    address: usize,
    len: usize,
    samples: Vec<[u8; SAMPLE_BYTES]>,
    loan: Arc<Py<PyAny>>,
    lender: Arc<Lender>,
}

impl Lender {
    /// torch counts a write only once its operation has ended. So this waits until the main thread
    /// is between two lines of Python, or is waiting for us.
    fn await_running_operation(&self) {
        let is_set = |flag: &AtomicBool| flag.load(Ordering::SeqCst);
        let Some(is_waiting) = self.main_is_waiting.get().filter(|flag| !is_set(flag)) else {
            return;
        };
        let (has_passed, began) = (Arc::<AtomicBool>::default(), Instant::now());
        let flag = has_passed.clone();
        attach(|py| {
            let pass = PyCFunction::new_closure(py, None, None, move |_, _| {
                flag.store(true, Ordering::SeqCst);
            });
            pass.map(|pass| call_on_main_thread(pass.into_any().unbind()))
                .is_ok()
        });
        while !is_set(&has_passed) && !is_set(is_waiting) && began.elapsed() < LONGEST_OPERATION {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn changed(&self, loan: &Py<PyAny>) -> Error {
        self.was_let_down.store(true, Ordering::SeqCst);
        let name = attach(|py| loan.call_method0(py, "name")?.extract(py));
        let name = name.and_then(PyResult::ok);
        Error::job(ChangedWhileBorrowed(name.unwrap_or("the state".into())))
    }
}

impl Stream for Borrowed {
    fn len(&self) -> usize {
        self.len
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        let is_read = memory::read_guarded(self.address + offset, buffer);
        let first = offset.div_ceil(SAMPLE_EVERY);
        let aligned = buffer
            .get(first * SAMPLE_EVERY - offset..)
            .unwrap_or_default();
        let found = aligned.chunks(SAMPLE_EVERY).filter_map(|c| c.first_chunk());
        let noted = self.samples.get(first..).unwrap_or_default();
        match is_read && found.zip(noted).all(|(found, noted)| found == noted) {
            true => Ok(()),
            false => Err(self.lender.changed(&self.loan)),
        }
    }

    fn is_lent(&self) -> bool {
        true
    }

    fn release(&self) {
        // A failure leaves the loan as it was, for the last check.
        attach(|py| self.loan.call_method0(py, "release").map(drop));
    }

    /// The first call checks all the loans of the commit, since each wait for the GIL may be long.
    fn confirm(&self) -> Result<()> {
        let loans = std::mem::take(&mut *lock(&self.lender.unchecked));
        if loans.is_empty() {
            return Ok(());
        }
        self.lender.await_running_operation();
        let first_changed = attach(|py| {
            let is_intact = |loan: &Py<PyAny>| loan.call_method0(py, "is_intact")?.is_truthy(py);
            (loans.iter().filter_map(Weak::upgrade)).find(|loan| !is_intact(loan).unwrap_or(false))
        });
        match first_changed {
            Some(None) => Ok(()),
            Some(Some(loan)) => Err(self.lender.changed(&loan)),
            None => Err(Error::job("Python ended before the commit did")),
        }
    }
}
