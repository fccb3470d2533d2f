//! One number for each subtree of a torch model, which changes whenever a scan of it would.
//!
//! Scanning 50,000 tensors in Python takes seconds. With these numbers a scan visits only the
//! subtrees that changed. A subtree with anything unusual in it gets no number and is always visited.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use pyo3::exceptions::{
    PyAttributeError, PyOverflowError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use twox_hash::XxHash3_64;

use crate::tracking::fingerprints::{Elements, digests_while, samples};

/// Deeper modules and lists are left to Python, which has its own limits.
const MAX_DEPTH: usize = 64;

/// The package's answers to what is usual. `incremental.py` describes each.
#[derive(FromPyObject)]
struct Rules<'py> {
    is_usual_module: Bound<'py, PyAny>,
    item_size: Bound<'py, PyAny>,
    tensors_in: Bound<'py, PyAny>,
    tensor: Bound<'py, PyAny>,
    plain_tensors: Vec<Bound<'py, PyAny>>,
    whole_up_to: usize,
}

/// The signatures of a model's subtrees at one moment.
#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Signatures {
    /// A module's place in `subtrees`, by its address.
    places: HashMap<usize, usize>,
    subtrees: Vec<Option<(u64, usize)>>,
}

#[pymethods]
impl Signatures {
    #[new]
    fn new<'py>(model: &Bound<'py, PyAny>, rules: Rules<'py>) -> PyResult<Self> {
        let mut found = Found::default();
        // Signatures are never stored, so they can use a faster hash than fingerprints do.
        let digests = digests_while(model.py(), XxHash3_64::oneshot, |add_run| {
            let found = &mut found;
            Visitor {
                rules,
                found,
                add_run,
            }
            .visit(model, 0);
        });
        found.interruption.map_or(Ok(()), Err)?;
        let mut subtrees: Vec<Option<(u64, usize)>> = Vec::with_capacity(found.modules.len());
        for module in found.modules {
            subtrees.push(module.and_then(|mut module| {
                digests[module.runs].hash(&mut module.hasher);
                let mut count = 1;
                for child in module.children {
                    let (signature, below) = subtrees[child]?;
                    signature.hash(&mut module.hasher);
                    count += below;
                }
                Some((module.hasher.finish(), count))
            }));
        }
        let places = found.places;
        Ok(Self { places, subtrees })
    }

    /// The signature of the subtree at `module`, and how many modules it has.
    fn of(&self, module: &Bound<PyAny>) -> Option<(u64, usize)> {
        self.subtrees[*self.places.get(&address(module))?]
    }
}

/// A usual module, before its tensors are read.
struct Module {
    hasher: DefaultHasher,
    runs: Range<usize>,
    children: Vec<usize>,
}

#[derive(Default)]
struct Found<'py> {
    /// What the rules said of a class or a dtype, by its address.
    answers: HashMap<usize, usize>,
    places: HashMap<usize, usize>,
    /// Children come before their parents.
    modules: Vec<Option<Module>>,
    runs: usize,
    /// The storages that the runs point into.
    alive: Vec<Bound<'py, PyAny>>,
    /// What a signal handler raised.
    interruption: Option<PyErr>,
}

/// `Err` means that a module or a tensor is unusual. It holds the exception, if one was raised.
type Usual<T> = Result<T, Option<PyErr>>;

struct Visitor<'a, 'py> {
    rules: Rules<'py>,
    found: &'a mut Found<'py>,
    add_run: &'a mut dyn FnMut(Elements),
}

impl<'py> Visitor<'_, 'py> {
    fn visit(&mut self, module: &Bound<'py, PyAny>, depth: usize) -> usize {
        if let Some(place) = self.found.places.get(&address(module)) {
            return *place;
        }
        let described = match depth < MAX_DEPTH && self.found.interruption.is_none() {
            true => self.module(module, depth),
            false => Err(None),
        };
        let described = described.map_err(|raised| {
            let interruption = raised.filter(|error| !shows_unusual(module.py(), error));
            self.found.interruption = self.found.interruption.take().or(interruption);
        });
        let place = self.found.modules.len();
        self.found.modules.push(described.ok());
        self.found.places.insert(address(module), place);
        place
    }

    fn module(&mut self, module: &Bound<'py, PyAny>, depth: usize) -> Usual<Module> {
        let py = module.py();
        let own = dict(module.getattr(intern!(py, "__dict__"))?)?;
        let (mut hasher, mut children) = (DefaultHasher::new(), Vec::new());
        for (name, child) in dict(own.get_item(intern!(py, "_modules"))?.ok_or(None)?)? {
            if !child.is_none() {
                name.hash()?.hash(&mut hasher);
                children.push(self.visit(&child, depth + 1));
            }
        }
        let (class, first_run) = (module.get_type().into_any(), self.found.runs);
        ask(&mut self.found.answers, &self.rules.is_usual_module, &class)?;
        (address(module), address(&class)).hash(&mut hasher);
        for (key, value) in &own {
            match key.cast::<PyString>().map_err(PyErr::from)?.to_str()? {
                "_parameters" => self.tensors(value, None, &mut hasher)?,
                "_buffers" => self.tensors(value, Some(&own), &mut hasher)?,
                "_forward_hooks" | "_forward_pre_hooks" if value.is_truthy()? => {
                    for handle in value.try_iter()? {
                        handle?.hash()?.hash(&mut hasher);
                    }
                }
                "_original_forward_func" => address(&value).hash(&mut hasher),
                "_state_dict_hooks" if value.len()? > 0 => return Err(None),
                "_hf_hook" => return Err(None),
                name if name.starts_with('_') => {}
                name => {
                    name.hash(&mut hasher);
                    self.attribute(value, &mut hasher, 0)?;
                }
            }
        }
        let runs = first_run..self.found.runs;
        Ok(Module {
            hasher,
            runs,
            children,
        })
    }

    /// Hashes parameters or buffers. `owner` is given for buffers, and says which persist.
    fn tensors(
        &mut self,
        container: Bound<'py, PyAny>,
        owner: Option<&Bound<'py, PyDict>>,
        hasher: &mut DefaultHasher,
    ) -> Usual<()> {
        address(&container).hash(hasher);
        let held = match container.cast_into_exact::<PyDict>() {
            Ok(usual) => usual,
            Err(other) => dict(self.rules.tensors_in.call1((other.into_inner(),))?)?,
        };
        for (name, tensor) in held.iter().filter(|(_, tensor)| !tensor.is_none()) {
            name.hash()?.hash(hasher);
            if let Some(owner) = owner {
                let transient = owner.get_item(intern!(name.py(), "_non_persistent_buffers_set"));
                transient?.ok_or(None)?.contains(&name)?.hash(hasher);
            }
            self.tensor(tensor, hasher)?;
        }
        Ok(())
    }

    fn attribute(
        &mut self,
        value: Bound<'py, PyAny>,
        hasher: &mut DefaultHasher,
        depth: usize,
    ) -> Usual<()> {
        address(&value.get_type()).hash(hasher);
        if value.is_instance_of::<PyInt>() {
            value.extract::<i64>()?.hash(hasher);
        } else if let Ok(number) = value.cast::<PyFloat>() {
            number.value().to_bits().hash(hasher);
        } else if let Ok(text) = value.cast::<PyString>() {
            text.to_str()?.hash(hasher);
        } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            // Python knows a list of other objects by its address alone.
            let len = value.len()?;
            (len <= 4096 && depth < 3).then_some(()).ok_or(None)?;
            (address(&value), len).hash(hasher);
            for item in value.try_iter()? {
                self.attribute(item?, hasher, depth + 1)?;
            }
        } else if depth == 0 && value.get_type().is_subclass(&self.rules.tensor)? {
            self.tensor(value, hasher)?;
        } else {
            address(&value).hash(hasher);
        }
        Ok(())
    }

    /// Hashes a tensor's metadata. Only a plain, row-major tensor in host memory is usual.
    fn tensor(&mut self, tensor: Bound<'py, PyAny>, hasher: &mut DefaultHasher) -> Usual<()> {
        let (py, class) = (tensor.py(), tensor.get_type());
        let get = |name| tensor.getattr(name);
        let call = |name| tensor.call_method0(name);
        let number = |value: Bound<PyAny>| value.extract::<usize>();
        let is_plain = self
            .rules
            .plain_tensors
            .iter()
            .any(|plain| plain.is(&class));
        if !is_plain || !get(intern!(py, "is_cpu"))?.is_truthy()? {
            return Err(None);
        }
        let dtype = get(intern!(py, "dtype"))?;
        let size = ask(&mut self.found.answers, &self.rules.item_size, &dtype)?;
        let shape = get(intern!(py, "shape"))?
            .cast_into::<PyTuple>()
            .map_err(PyErr::from)?;
        let strides = call(intern!(py, "stride"))?
            .cast_into::<PyTuple>()
            .map_err(PyErr::from)?;
        let mut count = 1;
        for (length, stride) in shape.iter().zip(&strides).rev() {
            let (length, stride) = (number(length)?, number(stride)?);
            (length, stride).hash(hasher);
            let is_dense = length == 1 || stride == count;
            count = is_dense.then_some(count * length).ok_or(None)?;
        }
        // All from one storage, which is kept: another thread may give the tensor other data. And an
        // offloader may have released it.
        let offset = number(call(intern!(py, "storage_offset"))?)? * size;
        let storage = call(intern!(py, "untyped_storage"))?;
        let base = number(storage.call_method0(intern!(py, "data_ptr"))?)?;
        let room = number(storage.call_method0(intern!(py, "nbytes"))?)?;
        if base == 0 || offset + count * size > room {
            return Err(None);
        }
        let start = base + offset;
        if !call(intern!(py, "is_inference"))?.is_truthy()? {
            number(get(intern!(py, "_version"))?)?.hash(hasher);
        }
        let requires_grad = get(intern!(py, "requires_grad"))?.is_truthy()?;
        (address(&tensor), address(&dtype), start, requires_grad).hash(hasher);
        for (first, step, len) in samples(count, count * size <= self.rules.whole_up_to) {
            (self.add_run)((start + first * size, size, len, step));
            self.found.runs += 1;
        }
        self.found.alive.push(storage);
        Ok(())
    }
}

/// Whether an odd module or tensor raises such an error.
fn shows_unusual(py: Python, error: &PyErr) -> bool {
    error.is_instance_of::<PyAttributeError>(py)
        || error.is_instance_of::<PyOverflowError>(py)
        || error.is_instance_of::<PyRuntimeError>(py)
        || error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyValueError>(py)
}

/// Calls a rule once for each subject. An answer of 0 or `False` means unusual.
fn ask(
    answers: &mut HashMap<usize, usize>,
    rule: &Bound<PyAny>,
    subject: &Bound<PyAny>,
) -> Usual<usize> {
    let answer = match answers.entry(address(subject)) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(place) => *place.insert(rule.call1((subject,))?.extract()?),
    };
    (answer > 0).then_some(answer).ok_or(None)
}

/// A mapping as a dict. Any but a plain dict is copied: an `OrderedDict` has its own order.
fn dict(value: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyDict>> {
    match value.cast_into_exact() {
        Ok(dict) => Ok(dict),
        Err(other) => PyDict::from_sequence(&other.into_inner().call_method0("items")?),
    }
}

fn address<T>(object: &Bound<T>) -> usize {
    object.as_ptr().addr()
}
