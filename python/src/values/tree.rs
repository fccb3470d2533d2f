//! Plain Python values to the library's value tree, and back.

use std::collections::HashMap;
use std::sync::Mutex;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use stepkeep::state::{self, Int, Key, Map};
use stepkeep::{Tensor, Value};

use crate::runtime::blocking::lock;
use crate::runtime::errors::{Raise, internal, invalid};
use crate::values::allocator::Allocated;
use crate::values::memory;

/// A tensor of no framework. One object stands for one tensor, wherever it appears.
#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct RawTensor {
    #[pyo3(get)]
    dtype: String,
    #[pyo3(get)]
    shape: Vec<usize>,
    #[pyo3(get)]
    order: Vec<usize>,
    #[pyo3(get)]
    device: String,
    tensor: Mutex<Option<Tensor>>,
    /// The array in the host's memory that has the data, once there is one.
    array: Mutex<Option<Py<PyAny>>>,
}

#[pymethods]
impl RawTensor {
    #[new]
    fn new(
        dtype: &str,
        shape: Vec<usize>,
        order: Vec<usize>,
        device: &str,
        buffer: &Bound<PyAny>,
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        let bytes = memory::borrow(buffer, Some(owner))?;
        let build = || {
            let tensor = Tensor::from_bytes(dtype.parse()?, shape, bytes)?;
            Ok(tensor.with_order(order)?.with_device(device.parse()?))
        };
        build().map(Self::of).raise()
    }

    /// A row-major CPU tensor whose data lies at `address` for as long as `owner` lives.
    #[staticmethod]
    fn at(
        dtype: &str,
        shape: Vec<usize>,
        address: usize,
        len: usize,
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        let bytes = memory::at(address, len, owner);
        Tensor::from_bytes(dtype.parse().raise()?, shape, bytes)
            .map(Self::of)
            .raise()
    }

    fn digest(&self) -> PyResult<String> {
        Ok(stepkeep::Digest::of(self.tensor()?.bytes()).to_string())
    }

    #[getter]
    fn array(&self, py: Python) -> Option<Py<PyAny>> {
        lock(&self.array).as_ref().map(|array| array.clone_ref(py))
    }

    /// Copies the data into the memory of a new array, and keeps that in its place.
    fn move_into(&self, array: Py<PyAny>, memory: &Bound<PyAny>) -> PyResult<()> {
        memory::fill(memory, self.tensor()?.bytes())?;
        self.release();
        *lock(&self.array) = Some(array);
        Ok(())
    }

    /// Lets go of the data, so that a state is never in memory twice.
    fn release(&self) {
        let taken = (lock(&self.tensor).take(), lock(&self.array).take());
        drop(taken);
    }
}

impl RawTensor {
    pub(crate) fn of(tensor: Tensor) -> Self {
        Self {
            dtype: tensor.dtype().to_string(),
            shape: tensor.shape().to_vec(),
            order: tensor.order().to_vec(),
            device: tensor.device().to_string(),
            tensor: Mutex::new(Some(tensor)),
            array: Mutex::default(),
        }
    }

    /// A stored tensor, which may have been read into an array already.
    pub(crate) fn restored(py: Python, tensor: Tensor, allocated: &Allocated) -> Self {
        Self {
            array: Mutex::new(allocated.owner_of(py, tensor.bytes())),
            ..Self::of(tensor)
        }
    }

    pub(crate) fn tensor(&self) -> PyResult<Tensor> {
        let tensor = lock(&self.tensor).clone();
        tensor.ok_or_else(|| internal("this tensor's data was already taken"))
    }
}

/// A value with the name of its type.
#[pyclass(frozen, get_all, module = "stepkeep._native")]
pub(crate) struct Record {
    name: String,
    value: Py<PyAny>,
}

#[pymethods]
impl Record {
    #[new]
    fn new(name: String, value: Py<PyAny>) -> Self {
        Self { name, value }
    }
}

/// A device tag, such as `cuda:0`.
#[pyclass(frozen, get_all, module = "stepkeep._native")]
pub(crate) struct Device {
    tag: String,
}

#[pymethods]
impl Device {
    #[new]
    fn new(tag: String) -> Self {
        Self { tag }
    }
}

/// Converts a tree that the package has checked and reduced to these types.
pub(crate) fn from_python(object: &Bound<PyAny>) -> PyResult<Value> {
    let items = || {
        object
            .try_iter()?
            .map(|item| from_python(&item?))
            .collect::<PyResult<_>>()
    };
    Ok(if object.is_none() {
        Value::Null
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if object.is_instance_of::<PyInt>() {
        let signed = object.extract::<i128>().map(Int::from);
        Value::Int(signed.or_else(|_| object.extract::<u128>().map(Int::from))?)
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Value::Float(float.value())
    } else if let Ok(text) = object.cast::<PyString>() {
        Value::Str(text.to_str()?.to_owned())
    } else if object.is_instance_of::<PyBytes>() {
        Value::Bytes(memory::borrow(object, None)?)
    } else if object.is_instance_of::<PyList>() {
        Value::List(items()?)
    } else if object.is_instance_of::<PyTuple>() {
        Value::Tuple(items()?)
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let entries = dict
            .iter()
            .map(|(k, v)| Ok((key_from_python(&k)?, from_python(&v)?)));
        Value::Map(entries.collect::<PyResult<Map>>()?)
    } else if let Ok(raw) = object.cast::<RawTensor>() {
        Value::Tensor(raw.get().tensor()?)
    } else if let Ok(device) = object.cast::<Device>() {
        Value::Device(device.get().tag.parse().raise()?)
    } else {
        let Record { name, value } = object.cast::<Record>()?.get();
        Value::Record(state::Record::new(
            name,
            from_python(value.bind(object.py()))?,
        ))
    })
}

fn key_from_python(key: &Bound<PyAny>) -> PyResult<Key> {
    match from_python(key)? {
        Value::Str(text) => Ok(Key::Str(text)),
        Value::Int(int) => Ok(Key::Int(int)),
        Value::Bool(flag) => Ok(Key::Bool(flag)),
        _ => Err(internal("an encoded key is no str, int or bool")),
    }
}

/// The values that have a Python object already.
struct Seen<'a> {
    /// The tensors converted so far, by the address of their data.
    tensors: HashMap<usize, Vec<(Tensor, Py<PyAny>)>>,
    allocated: &'a Allocated,
}

pub(crate) fn to_python(py: Python, value: &Value, allocated: &Allocated) -> PyResult<Py<PyAny>> {
    let tensors = HashMap::new();
    convert(py, value, &mut Seen { tensors, allocated })
}

fn convert(py: Python, value: &Value, seen: &mut Seen) -> PyResult<Py<PyAny>> {
    let mut items = |items: &[Value]| -> PyResult<Vec<_>> {
        items.iter().map(|item| convert(py, item, seen)).collect()
    };
    match value {
        Value::Null => Ok(py.None()),
        Value::Bool(flag) => flag.into_py_any(py),
        Value::Int(int) => match i128::try_from(*int) {
            Ok(signed) => signed.into_py_any(py),
            Err(_) => u128::try_from(*int).raise()?.into_py_any(py),
        },
        Value::Float(float) => float.into_py_any(py),
        Value::Str(text) => text.into_py_any(py),
        Value::Bytes(bytes) => match seen.allocated.owner_of(py, bytes) {
            Some(filled) => Ok(filled),
            None => PyBytes::new(py, bytes).into_py_any(py),
        },
        Value::List(list) => items(list)?.into_py_any(py),
        Value::Tuple(tuple) => PyTuple::new(py, items(tuple)?)?.into_py_any(py),
        Value::Map(map) => {
            let dict = PyDict::new(py);
            for (key, value) in map.iter() {
                let key = convert(py, &key.clone().into(), seen)?;
                dict.set_item(key, convert(py, value, seen)?)?;
            }
            match dict.len() == map.len() {
                true => dict.into_py_any(py),
                false => Err(invalid(
                    "a stored map has keys that Python takes for one, such as 1 and True; read \
                     this state from Rust",
                )),
            }
        }
        Value::Device(device) => Device::new(device.to_string()).into_py_any(py),
        Value::Tensor(tensor) => {
            let known = seen
                .tensors
                .entry(tensor.bytes().as_ptr().addr())
                .or_default();
            if let Some((_, raw)) = known.iter().find(|(other, _)| other.ptr_eq(tensor)) {
                return Ok(raw.clone_ref(py));
            }
            let raw = RawTensor::restored(py, tensor.clone(), seen.allocated).into_py_any(py)?;
            known.push((tensor.clone(), raw.clone_ref(py)));
            Ok(raw)
        }
        Value::Record(record) => {
            Record::new(record.name().into(), convert(py, record.value(), seen)?).into_py_any(py)
        }
        other => Err(internal(&format!("Python has no type for {other:?}"))),
    }
}
