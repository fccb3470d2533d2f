//! Arrays of numbers that are cheap to clone and copied only on a write.

mod memory;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt::{self, Debug};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;

pub use self::memory::Element;
use self::memory::Memory;
use super::{DType, Device};
use crate::limits::{NESTING, UNINTERRUPTED_BYTES};
use crate::sys::buffer::Buffer;
use crate::sys::stream::Stream;
use crate::{Error, Result};

/// A dense array: a dtype, a shape, an order of dimensions in memory, a device tag and bytes.
///
/// A clone is cheap, and is *the same tensor* ([`Tensor::ptr_eq`]): a state that holds it twice
/// stores it once and gets it back as one. Changing a tensor never changes its clones, so a
/// captured tensor is safe from whatever the loop does next.
///
/// The bytes are in host memory whatever the device tag says. They are little-endian, and
/// aligned for the dtype. `==` compares all five parts, bit for bit.
///
/// In a serde type it passes through [`to_value`](super::to_value) and
/// [`from_value`](super::from_value) without a copy. Other serde formats refuse it.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    layout: Layout,
    memory: Memory,
}

/// All of a tensor but its data.
#[derive(Clone, PartialEq)]
pub struct Layout {
    /// See [`Tensor::dtype`].
    pub dtype: DType,
    /// See [`Tensor::shape`].
    pub shape: Vec<usize>,
    /// See [`Tensor::order`].
    pub order: Vec<usize>,
    /// See [`Tensor::device`].
    pub device: Device,
}

impl Layout {
    /// On the CPU.
    pub(crate) fn row_major(dtype: DType, shape: Vec<usize>) -> Self {
        Self {
            dtype,
            order: (0..shape.len()).collect(),
            shape,
            device: Device::cpu(),
        }
    }

    /// Fails unless this is a valid layout for `given` bytes.
    pub(crate) fn check(&self, given: usize) -> Result<()> {
        let Self { dtype, shape, .. } = self;
        let needed = byte_len(*dtype, shape)?;
        if needed != given {
            return Err(Error::invalid(format!(
                "a tensor of {dtype} with shape {shape:?} takes {needed} bytes, not {given}"
            )));
        }
        check_order(&self.order, shape.len())
    }
}

fn check_order(order: &[usize], rank: usize) -> Result<()> {
    if order.len() != rank || !(0..rank).all(|dimension| order.contains(&dimension)) {
        let start = &order[..order.len().min(NESTING + 1)];
        return Err(Error::invalid(format!(
            "the order {start:?} must name each of the tensor's {rank} dimensions once"
        )));
    }
    Ok(())
}

impl Tensor {
    /// A row-major CPU tensor that takes `elements` over, with no copy.
    ///
    /// The shape `[]` holds one element.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the number of elements does not match the shape, or the shape is too
    /// large.
    pub fn from_vec<T: Element>(shape: impl Into<Vec<usize>>, elements: Vec<T>) -> Result<Self> {
        Self::new(T::DTYPE, shape.into(), Memory::Owned(T::store(elements)))
    }

    /// A row-major CPU tensor over `bytes`, which are copied only if misaligned for the dtype.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the length does not match the dtype and the shape, and
    /// [`Error::Storage`] if there is no memory for a copy.
    pub fn from_bytes(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        bytes: impl Into<Bytes>,
    ) -> Result<Self> {
        let bytes = bytes.into();
        if bytes.as_ptr().addr().is_multiple_of(dtype.alignment()) {
            Self::new(dtype, shape.into(), Memory::Shared(bytes))
        } else {
            Self::from_buffer(dtype, shape.into(), Buffer::copy_of(&bytes)?)
        }
    }

    /// A row-major CPU tensor that owns `buffer`.
    pub(crate) fn from_buffer(dtype: DType, shape: Vec<usize>, buffer: Buffer) -> Result<Self> {
        Self::new(dtype, shape, Memory::Owned(Box::new(buffer)))
    }

    /// For bindings: a tensor whose data the commit reads from `stream`. Its [`Tensor::bytes`] are
    /// empty. In an artifact it must be row-major, and not lent.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the layout does not match the stream's length.
    #[doc(hidden)]
    pub fn streamed(layout: Layout, stream: Arc<dyn Stream>) -> Result<Self> {
        layout.check(stream.len())?;
        let memory = Memory::Streamed(AssertUnwindSafe(stream));
        Ok(Self(Arc::new(Inner { layout, memory })))
    }

    pub(crate) fn stream(&self) -> Option<&Arc<dyn Stream>> {
        match &self.0.memory {
            Memory::Streamed(stream) => Some(stream),
            _ => None,
        }
    }

    /// The data in pieces, wherever it lies.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Result<Cow<'_, [u8]>>> {
        let len = self.stream().map_or(self.bytes().len(), |s| s.len());
        (0..len).step_by(UNINTERRUPTED_BYTES).map(move |start| {
            let end = len.min(start + UNINTERRUPTED_BYTES);
            let Some(stream) = self.stream() else {
                return Ok(self.bytes()[start..end].into());
            };
            let mut piece = vec![0; end - start];
            stream.read_at(&mut piece, start).map(|()| piece.into())
        })
    }

    fn new(dtype: DType, shape: Vec<usize>, memory: Memory) -> Result<Self> {
        let layout = Layout::row_major(dtype, shape);
        layout.check(memory.bytes().len())?;
        Ok(Self(Arc::new(Inner { layout, memory })))
    }

    /// Says in which order the dimensions lie in memory, outermost first: `[0, 1]` is a
    /// row-major matrix and `[1, 0]` a column-major one. The shape and the bytes stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `order` names each dimension once.
    pub fn with_order(self, order: impl Into<Vec<usize>>) -> Result<Self> {
        let order = order.into();
        check_order(&order, self.shape().len())?;
        Ok(self.with_layout(|layout| layout.order = order))
    }

    /// Sets the device tag. The bytes stay where they are.
    #[must_use]
    pub fn with_device(self, device: Device) -> Self {
        self.with_layout(|layout| layout.device = device)
    }

    fn with_layout(mut self, change: impl FnOnce(&mut Layout)) -> Self {
        if let Some(inner) = Arc::get_mut(&mut self.0) {
            change(&mut inner.layout);
            return self;
        }
        let mut layout = self.0.layout.clone();
        change(&mut layout);
        if layout == self.0.layout {
            return self;
        }
        let memory = Memory::Shared(self.to_bytes());
        Self(Arc::new(Inner { layout, memory }))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.layout.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.0.layout.shape
    }

    /// The dimensions as they lie in memory, outermost first.
    pub fn order(&self) -> &[usize] {
        &self.0.layout.order
    }

    /// The device that the tensor belongs on.
    pub fn device(&self) -> &Device {
        &self.0.layout.device
    }

    /// The data, in memory order.
    pub fn bytes(&self) -> &[u8] {
        self.0.memory.bytes()
    }

    /// The data, shared with no copy. While the result lives, a write to the tensor copies first.
    pub fn to_bytes(&self) -> Bytes {
        struct Owner(Tensor);

        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.bytes()
            }
        }

        match &self.0.memory {
            Memory::Shared(bytes) => bytes.clone(),
            _ => Bytes::from_owner(Owner(self.clone())),
        }
    }

    /// The elements, in memory order.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `T` is not the tensor's dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_dtype::<T>()?;
        T::view(self.bytes()).ok_or_else(misaligned)
    }

    /// The elements, to change. They are copied first whenever [`Tensor::bytes_mut`] would copy.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `T` is not the tensor's dtype, and [`Error::Storage`] if there is no
    /// memory for a copy.
    pub fn make_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_dtype::<T>()?;
        T::view_mut(self.bytes_mut()?).ok_or_else(misaligned)
    }

    /// The data, to change.
    ///
    /// There is no copy if the tensor has no clones and owns its memory, as one that was restored
    /// or made by [`Tensor::from_vec`] does. Otherwise it first becomes a separate tensor with a
    /// copy of the data.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if there is no memory for the copy.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if !Arc::get_mut(&mut self.0).is_some_and(|inner| matches!(inner.memory, Memory::Owned(_)))
        {
            self.0 = Arc::new(Inner {
                layout: self.0.layout.clone(),
                memory: Memory::Owned(Box::new(Buffer::copy_of(self.bytes())?)),
            });
        }
        match Arc::get_mut(&mut self.0).map(|inner| &mut inner.memory) {
            Some(Memory::Owned(storage)) => Ok(storage.bytes_mut()),
            _ => Err(Error::internal("a tensor is still shared after its copy")),
        }
    }

    /// Whether the two are the same tensor, not just equal: one is a clone of the other.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Equal for the same tensor, and different for any two that are alive together.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    fn check_dtype<T: Element>(&self) -> Result<()> {
        let (has, wanted) = (self.dtype(), T::DTYPE);
        if has == wanted {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the tensor holds {has}, not {wanted}"
        )))
    }
}

fn misaligned() -> Error {
    Error::internal("a tensor's memory is misaligned for its dtype")
}

fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    if shape.len() > NESTING {
        return Err(Error::invalid(format!(
            "a tensor has {} dimensions, above the limit of {NESTING}",
            shape.len()
        )));
    }
    let refuse = |why| Error::invalid(format!("a tensor of {dtype} with shape {shape:?} {why}"));
    // Zeros count as ones here, so that the strides of an empty tensor cannot overflow either.
    let bits = shape
        .iter()
        .try_fold(dtype.bits(), |bits, &len| bits.checked_mul(len.max(1)))
        .ok_or_else(|| refuse("is too large"))?;
    if shape.contains(&0) {
        Ok(0)
    } else if bits.is_multiple_of(8) {
        Ok(bits / 8)
    } else {
        Err(refuse("does not fill whole bytes"))
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let is_same = |pair| matches!(pair, (Ok(ours), Ok(theirs)) if ours == theirs);
        self.ptr_eq(other)
            || (self.0.layout == other.0.layout && self.pieces().zip(other.pieces()).all(is_same))
    }
}

impl Eq for Tensor {}

impl Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("dtype", &self.dtype())
            .field("shape", &self.shape())
            .field("order", &self.order())
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}
