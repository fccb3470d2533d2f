//! One number for each subtree of a torch model, which changes whenever a survey of it would.
//!
//! Surveying 50,000 tensors in Python takes seconds. With these numbers a survey visits only the
//! subtrees that changed. A subtree with anything unusual in it gets no number and is always visited.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::fingerprints::{Elements, digests_while, samples};

/// Deeper modules and lists are left to Python, which has its own limits.
const MAX_DEPTH: usize = 64;

/// The package's answers to what is usual. `unchanged.py` describes each.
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
    fn new<'py>(model: &Bound<'py, PyAny>, rules: Rules<'py>) -> Self {
        let mut found = Found::default();
        let digests = digests_while(model.py(), |add_run| {
            let found = &mut found;
            Scan {
                rules,
                found,
                add_run,
            }
            .visit(model, 0);
        });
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
        Self { places, subtrees }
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
    /// The tensors that the runs point into.
    alive: Vec<Bound<'py, PyAny>>,
}

/// Its methods give `None` for what is unusual, which includes whatever raises.
struct Scan<'a, 'py> {
    rules: Rules<'py>,
    found: &'a mut Found<'py>,
    add_run: &'a mut dyn FnMut(Elements),
}

impl<'py> Scan<'_, 'py> {
    fn visit(&mut self, module: &Bound<'py, PyAny>, depth: usize) -> usize {
        if let Some(place) = self.found.places.get(&address(module)) {
            return *place;
        }
        let described = (depth < MAX_DEPTH).then(|| self.module(module, depth));
        let place = self.found.modules.len();
        self.found.modules.push(described.flatten());
        self.found.places.insert(address(module), place);
        place
    }

    fn module(&mut self, module: &Bound<'py, PyAny>, depth: usize) -> Option<Module> {
        let py = module.py();
        let own = dict(module.getattr(intern!(py, "__dict__")).ok()?)?;
        let (mut hasher, mut children) = (DefaultHasher::new(), Vec::new());
        for (name, child) in dict(own.get_item(intern!(py, "_modules")).ok()??)? {
            if !child.is_none() {
                name.hash().ok()?.hash(&mut hasher);
                children.push(self.visit(&child, depth + 1));
            }
        }
        let (class, first_run) = (module.get_type().into_any(), self.found.runs);
        ask(&mut self.found.answers, &self.rules.is_usual_module, &class)?;
        (address(module), address(&class)).hash(&mut hasher);
        for (key, value) in &own {
            match key.cast::<PyString>().ok()?.to_str().ok()? {
                "_parameters" => self.tensors(value, None, &mut hasher)?,
                "_buffers" => self.tensors(value, Some(&own), &mut hasher)?,
                "_forward_hooks" | "_forward_pre_hooks" => value.len().ok()?.hash(&mut hasher),
                "_state_dict_hooks" if value.len().ok()? > 0 => return None,
                "_hf_hook" => return None,
                name if name.starts_with('_') => {}
                name => {
                    name.hash(&mut hasher);
                    self.attribute(value, &mut hasher, 0)?;
                }
            }
        }
        let runs = first_run..self.found.runs;
        Some(Module {
            hasher,
            runs,
            children,
        })
    }

    /// `owner` is given for buffers, since it says which of them are persistent.
    fn tensors(
        &mut self,
        container: Bound<'py, PyAny>,
        owner: Option<&Bound<'py, PyDict>>,
        hasher: &mut DefaultHasher,
    ) -> Option<()> {
        address(&container).hash(hasher);
        let held = match container.cast_into_exact::<PyDict>() {
            Ok(usual) => usual,
            Err(other) => dict(self.rules.tensors_in.call1((other.into_inner(),)).ok()?)?,
        };
        for (name, tensor) in held.iter().filter(|(_, tensor)| !tensor.is_none()) {
            name.hash().ok()?.hash(hasher);
            if let Some(owner) = owner {
                let transient = owner.get_item(intern!(name.py(), "_non_persistent_buffers_set"));
                transient.ok()??.contains(&name).ok()?.hash(hasher);
            }
            self.tensor(tensor, hasher)?;
        }
        Some(())
    }

    fn attribute(
        &mut self,
        value: Bound<'py, PyAny>,
        hasher: &mut DefaultHasher,
        depth: usize,
    ) -> Option<()> {
        address(&value.get_type()).hash(hasher);
        if value.is_instance_of::<PyInt>() {
            value.extract::<i64>().ok()?.hash(hasher);
        } else if let Ok(number) = value.cast::<PyFloat>() {
            number.value().to_bits().hash(hasher);
        } else if let Ok(text) = value.cast::<PyString>() {
            text.to_str().ok()?.hash(hasher);
        } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            // Python knows a list of other objects by its address alone.
            let len = value.len().ok().filter(|n| *n <= 4096 && depth < 3)?;
            (address(&value), len).hash(hasher);
            for item in value.try_iter().ok()? {
                self.attribute(item.ok()?, hasher, depth + 1)?;
            }
        } else if depth == 0 && value.get_type().is_subclass(&self.rules.tensor).ok()? {
            self.tensor(value, hasher)?;
        } else {
            address(&value).hash(hasher);
        }
        Some(())
    }

    /// Usual is a plain, row-major tensor in the host's memory.
    fn tensor(&mut self, tensor: Bound<'py, PyAny>, hasher: &mut DefaultHasher) -> Option<()> {
        let (py, class) = (tensor.py(), tensor.get_type());
        let get = |name| tensor.getattr(name).ok();
        let call = |name| tensor.call_method0(name).ok();
        let number = |value: Bound<PyAny>| value.extract::<usize>().ok();
        let is_plain = self
            .rules
            .plain_tensors
            .iter()
            .any(|plain| plain.is(&class));
        if !is_plain || !get(intern!(py, "is_cpu"))?.is_truthy().ok()? {
            return None;
        }
        let dtype = get(intern!(py, "dtype"))?;
        let size = ask(&mut self.found.answers, &self.rules.item_size, &dtype)?;
        let shape = get(intern!(py, "shape"))?.cast_into::<PyTuple>().ok()?;
        let strides = call(intern!(py, "stride"))?.cast_into::<PyTuple>().ok()?;
        let mut count = 1;
        for (length, stride) in shape.iter().zip(&strides).rev() {
            let (length, stride) = (number(length)?, number(stride)?);
            (length, stride).hash(hasher);
            count = (length == 1 || stride == count).then_some(count * length)?;
        }
        // An offloader may have released the storage, and reading it would then crash.
        let start = number(call(intern!(py, "data_ptr"))?)?;
        let end = (number(call(intern!(py, "storage_offset"))?)? + count) * size;
        let storage = call(intern!(py, "untyped_storage"))?;
        if start == 0 || end > number(storage.call_method0(intern!(py, "nbytes")).ok()?)? {
            return None;
        }
        if !call(intern!(py, "is_inference"))?.is_truthy().ok()? {
            number(get(intern!(py, "_version"))?)?.hash(hasher);
        }
        let requires_grad = get(intern!(py, "requires_grad"))?.is_truthy().ok()?;
        (address(&tensor), address(&dtype), start, requires_grad).hash(hasher);
        for (first, step, len) in samples(count, count * size <= self.rules.whole_up_to) {
            (self.add_run)((start + first * size, size, len, step));
            self.found.runs += 1;
        }
        self.found.alive.push(tensor);
        Some(())
    }
}

/// Calls a rule once for each subject. An answer of 0 or `False` means unusual.
fn ask(
    answers: &mut HashMap<usize, usize>,
    rule: &Bound<PyAny>,
    subject: &Bound<PyAny>,
) -> Option<usize> {
    let call = || rule.call1((subject,))?.extract();
    let answer = answers.entry(address(subject));
    Some(*answer.or_insert_with(|| call().unwrap_or(0))).filter(|answer| *answer > 0)
}

/// Any other mapping is copied: an `OrderedDict` keeps its order apart from the dict that it is.
fn dict(value: Bound<'_, PyAny>) -> Option<Bound<'_, PyDict>> {
    if value.is_exact_instance_of::<PyDict>() {
        return value.cast_into().ok();
    }
    PyDict::from_sequence(&value.call_method0("items").ok()?).ok()
}

fn address<T>(object: &Bound<T>) -> usize {
    object.as_ptr().addr()
}
