//! The memory under a tensor, and the Rust types that it can be seen as.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;

use crate::state::DType;
use crate::sys::buffer::Buffer;
use crate::sys::stream::Stream;

#[cfg(target_endian = "big")]
compile_error!("tensors are stored as they lie in memory, which must be little-endian");

pub(super) enum Memory {
    /// Reachable only through its tensor, so it can be changed in place.
    Owned(Box<dyn sealed::Storage>),
    /// Perhaps seen by others, so never changed.
    Shared(Bytes),
    /// Not at hand. Only a binding makes such a tensor, and only to have it committed.
    Streamed(AssertUnwindSafe<Arc<dyn Stream>>),
}

impl Memory {
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(storage) => storage.bytes(),
            Self::Shared(bytes) => bytes,
            Self::Streamed(_) => &[],
        }
    }
}

/// A Rust number type that a tensor can be made from and seen as. It cannot be implemented
/// outside this crate.
pub trait Element: sealed::Cast + Copy + Send + Sync + 'static {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

mod sealed {
    use std::panic::{RefUnwindSafe, UnwindSafe};

    pub trait Storage: Send + Sync + UnwindSafe + RefUnwindSafe {
        fn bytes(&self) -> &[u8];
        fn bytes_mut(&mut self) -> &mut [u8];
    }

    /// Keeps `bytemuck` out of the public bounds.
    pub trait Cast: Sized {
        fn store(elements: Vec<Self>) -> Box<dyn Storage>;
        fn view(bytes: &[u8]) -> Option<&[Self]>;
        fn view_mut(bytes: &mut [u8]) -> Option<&mut [Self]>;
    }
}

impl sealed::Storage for Buffer {
    fn bytes(&self) -> &[u8] {
        self
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        self
    }
}

macro_rules! elements {
    ($($element:ty: $dtype:ident),*) => {$(
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Storage for Vec<$element> {
            fn bytes(&self) -> &[u8] {
                bytemuck::cast_slice(self)
            }

            fn bytes_mut(&mut self) -> &mut [u8] {
                bytemuck::cast_slice_mut(self)
            }
        }

        impl sealed::Cast for $element {
            fn store(elements: Vec<Self>) -> Box<dyn sealed::Storage> {
                Box::new(elements)
            }

            fn view(bytes: &[u8]) -> Option<&[Self]> {
                bytemuck::try_cast_slice(bytes).ok()
            }

            fn view_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
                bytemuck::try_cast_slice_mut(bytes).ok()
            }
        }
    )*};
}

elements!(
    u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64, f32: F32, f64: F64
);
