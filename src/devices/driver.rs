//! The few calls into the CUDA driver API that discovery needs, loaded at run time.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::ManuallyDrop;

use libloading::Library;

use crate::{Error, Result};

/// The driver's own name. The unversioned `libcuda.so` may be the toolkit's stub for linking.
const LIBRARY: &str = "libcuda.so.1";

// From `cuda.h`: `CUresult`, and `CUdevice_attribute`.
type Status = c_int;
const SUCCESS: Status = 0;
const NO_DEVICE: Status = 100;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

/// A `CUdevice`, which need not equal its index.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(c_int);

/// A function of the driver, and its name for messages.
struct Function<F> {
    name: &'static str,
    call: F,
}

pub(super) struct Driver {
    init: Function<unsafe extern "C" fn(c_uint) -> Status>,
    count: Function<unsafe extern "C" fn(*mut c_int) -> Status>,
    device: Function<unsafe extern "C" fn(*mut Handle, c_int) -> Status>,
    name: Function<unsafe extern "C" fn(*mut c_char, c_int, Handle) -> Status>,
    uuid: Function<unsafe extern "C" fn(*mut [u8; 16], Handle) -> Status>,
    attribute: Function<unsafe extern "C" fn(*mut c_int, c_int, Handle) -> Status>,
    error_name: Function<unsafe extern "C" fn(Status, *mut *const c_char) -> Status>,
}

/// # Safety
///
/// `F` must be the type of the function `name`, and `library` must never be unloaded.
unsafe fn find<F: Copy>(library: &Library, name: &'static str) -> Result<Function<F>> {
    // SAFETY: the caller vouches for the type, and for the life of the copied pointer.
    match unsafe { library.get::<F>(name.as_bytes()) } {
        Ok(call) => Ok(Function { name, call: *call }),
        Err(_) => Err(Error::device(format!(
            "the CUDA driver {LIBRARY} has no {name}; upgrade the NVIDIA driver"
        ))),
    }
}

impl Driver {
    pub(super) fn load() -> Result<Self> {
        // SAFETY: the driver is made to be loaded at run time, from any thread.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
            Error::device(format!(
                "cannot load the CUDA driver ({error}); install the NVIDIA driver, or give the \
                 container access to the GPUs"
            ))
        })?;
        // Never unloaded: once initialised, the driver has threads that run its code.
        let library = ManuallyDrop::new(library);
        // SAFETY: each field has the type that `cuda.h` gives its function; the library stays.
        unsafe {
            Ok(Self {
                init: find(&library, "cuInit")?,
                count: find(&library, "cuDeviceGetCount")?,
                device: find(&library, "cuDeviceGet")?,
                name: find(&library, "cuDeviceGetName")?,
                // Only `_v2` (CUDA 11.4) gives a MIG instance's own UUID.
                uuid: find(&library, "cuDeviceGetUuid_v2")
                    .or_else(|_| find(&library, "cuDeviceGetUuid"))?,
                attribute: find(&library, "cuDeviceGetAttribute")?,
                error_name: find(&library, "cuGetErrorName")?,
            })
        }
    }

    /// Initialises the driver, which may be done any number of times, and counts the visible GPUs.
    pub(super) fn start(&self) -> Result<u32> {
        // SAFETY: the flags must be 0.
        match unsafe { (self.init.call)(0) } {
            NO_DEVICE => return Ok(0),
            status => self.check(self.init.name, status)?,
        }
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        self.check(self.count.name, unsafe { (self.count.call)(&mut count) })?;
        unsigned(self.count.name, count)
    }

    /// `index` is below the count, so it fits a C `int`.
    pub(super) fn device(&self, index: u32) -> Result<Handle> {
        let mut handle = Handle(0);
        // SAFETY: the pointer is to a live handle, and the driver checks the index.
        let status = unsafe { (self.device.call)(&mut handle, index.cast_signed()) };
        self.check(self.device.name, status).map(|()| handle)
    }

    pub(super) fn name(&self, device: Handle) -> Result<String> {
        const LEN: c_int = 256;
        let mut name = [0_u8; LEN as usize];
        // SAFETY: the driver writes at most `LEN` bytes.
        let status = unsafe { (self.name.call)(name.as_mut_ptr().cast(), LEN, device) };
        self.check(self.name.name, status)?;
        let text = name.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(text).into_owned())
    }

    pub(super) fn uuid(&self, device: Handle) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: a `CUuuid` is 16 bytes, with no alignment.
        let status = unsafe { (self.uuid.call)(&mut uuid, device) };
        self.check(self.uuid.name, status).map(|()| uuid)
    }

    pub(super) fn compute_capability(&self, device: Handle) -> Result<(u32, u32)> {
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            let status = unsafe { (self.attribute.call)(&mut value, attribute, device) };
            self.check(self.attribute.name, status)?;
            unsigned(self.attribute.name, value)
        };
        Ok((
            read(COMPUTE_CAPABILITY_MAJOR)?,
            read(COMPUTE_CAPABILITY_MINOR)?,
        ))
    }

    fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the pointer is to a live pointer.
        let known = unsafe { (self.error_name.call)(status, &mut text) } == SUCCESS;
        let name = if known && !text.is_null() {
            // SAFETY: on success it points to a static string that ends in a zero.
            unsafe { CStr::from_ptr(text) }.to_string_lossy()
        } else {
            "an unknown error".into()
        };
        Err(Error::device(format!(
            "the CUDA driver's {function} failed with {name} ({status}); check that `nvidia-smi` \
             works here"
        )))
    }
}

fn unsigned(function: &str, value: c_int) -> Result<u32> {
    u32::try_from(value)
        .map_err(|_| Error::device(format!("the CUDA driver's {function} gave {value}")))
}
