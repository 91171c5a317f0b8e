//! Finds the CUDA driver and its GPUs, and translates its errors.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice, CUresult};
use serde::Serialize;

use crate::{Code, Result};

/// The CUDA version that the kernel's PTX was compiled for.
const DRIVER_VERSION_MIN: i32 = 12_080;

/// A GPU of this machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Accelerator {
    /// Its `accel_id`.
    pub id: i32,
    /// Its product name.
    pub name: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Its PCI address, such as `0000:3b:00.0`.
    pub pci_address: String,
}

/// The GPUs that this process can use: none if there is no CUDA driver. Makes no context on them.
pub fn accelerators() -> Result<Vec<Accelerator>> {
    (0..device_count()?).map(describe).collect()
}

fn describe(id: i32) -> Result<Accelerator> {
    let action = "cannot describe a GPU";
    let device = find_device(id)?;
    let text = |get: unsafe fn(*mut c_char, i32, CUdevice) -> CUresult| {
        let mut bytes = [0_u8; 256];
        // SAFETY: both getters write at most the length that they are given.
        check(action, unsafe { get(bytes.as_mut_ptr().cast(), 255, device) })?;
        let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
        Result::<_>::Ok(text.to_string_lossy().into())
    };
    // SAFETY: the call fills its output.
    let memory_bytes = unsafe { output(action, |out| sys::cuDeviceTotalMem_v2(out, device)) }?;
    Ok(Accelerator {
        id,
        name: text(sys::cuDeviceGetName)?,
        memory_bytes: memory_bytes as u64,
        pci_address: text(sys::cuDeviceGetPCIBusId)?,
    })
}

/// Starts the driver, if there is one. Make no other CUDA call unless this returns more than 0.
fn device_count() -> Result<i32> {
    let action = "cannot start the CUDA driver";
    // SAFETY: this loads the system's CUDA library, whose initializers are sound. Once it is there
    // the other calls can be made, and each fills its output.
    unsafe {
        if !sys::is_culib_present() {
            return Ok(0);
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
            result => check(action, result)?,
        }
        let version = output(action, |out| sys::cuDriverGetVersion(out))?;
        if version < DRIVER_VERSION_MIN {
            return Err(Code::Unsupported.error(format!(
                "the driver supports CUDA {}.{}; install one for CUDA 12.8 or later",
                version / 1000,
                version % 1000 / 10
            )));
        }
        output(action, |out| sys::cuDeviceGetCount(out))
    }
}

pub(super) fn find_device(accel_id: i32) -> Result<CUdevice> {
    match device_count()? {
        0 => Err(Code::NotFound.error(
            "no NVIDIA driver or GPU was found; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or \
             use the HOST profile",
        )),
        count if accel_id >= count => Err(Code::NotFound
            .error(format!("there is no GPU {accel_id}; choose one from 0 to {}", count - 1))),
        // SAFETY: the driver has started, and the call fills its output.
        _ => unsafe { output("cannot find the GPU", |out| sys::cuDeviceGet(out, accel_id)) },
    }
}

pub(crate) fn check(action: &str, result: CUresult) -> Result<()> {
    let (code, remedy) = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            (Code::ResourceExhausted, "free some memory or ask for less")
        }
        CUresult::CUDA_ERROR_INVALID_VALUE | CUresult::CUDA_ERROR_INVALID_HANDLE => {
            (Code::InvalidArgument, "check the addresses and streams that were passed")
        }
        CUresult::CUDA_ERROR_NOT_INITIALIZED => {
            (Code::NotReady, "CUDA does not survive a fork, so start the process afresh")
        }
        _ => (Code::DeviceError, "check `nvidia-smi`; after a kernel fault, restart the process"),
    };
    // A newer driver has codes that the bindings cannot name.
    let error = DriverError(result);
    let name = error.error_name().unwrap_or(c"an unknown error").to_string_lossy();
    Err(code.error(format!("{action}: {name}; {remedy}")))
}

/// The value that `call` stores through its pointer.
///
/// # Safety
///
/// `call` must store a valid `T` whenever it reports success.
pub(crate) unsafe fn output<T>(action: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(action, call(value.as_mut_ptr()))?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}
