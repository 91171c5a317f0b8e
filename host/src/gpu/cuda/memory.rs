//! Memory that the GPU can reach.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUmemorytype, CUpointer_attribute as Attribute};

use super::Device;
use super::driver::{check, output};
use crate::memory::Pages;
use crate::{Code, MemoryKind, Result};

/// Zeroed device or managed memory.
pub(crate) struct DeviceAllocation {
    device: Arc<Device>,
    address: CUdeviceptr,
}

impl DeviceAllocation {
    pub(crate) fn new(device: &Arc<Device>, length: usize, kind: MemoryKind) -> Result<Self> {
        let action = format!("cannot allocate {length} bytes on the GPU");
        let attach = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: both calls fill their output.
        let address = device.enter(|| unsafe {
            output(&action, |out| match kind {
                MemoryKind::Managed => sys::cuMemAllocManaged(out, length, attach),
                _ => sys::cuMemAlloc_v2(out, length),
            })
        })?;
        let allocation = Self { device: device.clone(), address };
        // SAFETY: this is the range that was just allocated.
        let zero = |stream| unsafe { sys::cuMemsetD8Async(address, 0, length, stream) };
        device.run(&action, zero)?;
        Ok(allocation)
    }

    pub(crate) fn address(&self) -> usize {
        self.address as usize
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the driver waits for kernels that still use it.
        self.device.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Host memory that is page-locked and mapped into the GPU.
pub(crate) struct Registration {
    device: Arc<Device>,
    address: usize,
    /// Where kernels find the first byte.
    pub(crate) device_address: usize,
}

impl Registration {
    /// # Safety
    ///
    /// The range must stay mapped, on the same pages, until this is dropped.
    pub(crate) unsafe fn new(device: &Arc<Device>, address: usize, length: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        device.enter(|| {
            // SAFETY: the caller vouches for the range.
            let pinned = unsafe { sys::cuMemHostRegister_v2(address as _, length, flags) };
            check(&format!("cannot pin {length} bytes"), pinned)
        })?;
        let mut registration = Self { device: device.clone(), address, device_address: 0 };
        // SAFETY: the address is registered, and the call fills its output.
        registration.device_address = device.enter(|| unsafe {
            let get = |out| sys::cuMemHostGetDevicePointer_v2(out, address as _, 0);
            output("cannot map pinned memory", get)
        })? as usize;
        Ok(registration)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address.
        self.device.release(|| unsafe { sys::cuMemHostUnregister(self.address as _) });
    }
}

/// Zeroed, registered host memory.
///
/// These are ordinary pages and not the driver's own, so that they can be huge ones and io_uring
/// can register them.
pub(crate) struct PinnedPages {
    registration: Registration,
    pages: Pages,
}

impl PinnedPages {
    pub(crate) fn new(device: &Arc<Device>, length: usize) -> Result<Self> {
        let pages = Pages::new(length)?;
        // SAFETY: the pages are dropped after the registration.
        let registration = unsafe { Registration::new(device, pages.address(), length) }?;
        Ok(Self { registration, pages })
    }

    pub(crate) fn address(&self) -> usize {
        self.pages.address()
    }

    pub(crate) fn device_address(&self) -> usize {
        self.registration.device_address
    }
}

/// What the driver knows of an address.
struct Pointer {
    kind: MemoryKind,
    ordinal: i32,
    allocation_end: usize,
}

impl Device {
    /// Checks that a range that the caller allocated is what the caller says.
    pub(crate) fn check_pointer(
        &self,
        address: usize,
        length: usize,
        kind: MemoryKind,
    ) -> Result<()> {
        let (first, last) = (self.pointer(address)?, self.pointer(address + length - 1)?);
        let fits = |found| found == kind || (kind, found) == (MemoryKind::Host, MemoryKind::Pinned);
        let fault = if !fits(first.kind) {
            format!("is {:?} memory, not {kind:?}; register it as what it is", first.kind)
        } else if kind == MemoryKind::Device && first.ordinal != self.ordinal() {
            format!("is on GPU {}; use a runtime with that `accel_id`", first.ordinal)
        } else if !fits(last.kind)
            || (kind.needs_stream() && address + length > first.allocation_end)
        {
            format!("has fewer than {length} bytes after it; pass the allocation's length")
        } else {
            return Ok(());
        };
        Err(Code::InvalidArgument.error(format!("the address {address:#x} {fault}")))
    }

    fn pointer(&self, address: usize) -> Result<Pointer> {
        let (mut place, mut managed, mut ordinal) = (0_u32, 0_u32, 0_i32);
        let (mut start, mut size) = (0_usize, 0_usize);
        let mut asked = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut answers: [*mut c_void; 5] = [
            (&raw mut place).cast(),
            (&raw mut managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
        ];
        self.enter(|| {
            // SAFETY: each answer has room for its attribute. An unknown address leaves defaults.
            let result = unsafe {
                sys::cuPointerGetAttributes(
                    5,
                    asked.as_mut_ptr(),
                    answers.as_mut_ptr(),
                    address as _,
                )
            };
            check("cannot look up the address", result)
        })?;
        let kind = match place {
            _ if managed != 0 => MemoryKind::Managed,
            _ if place == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 => MemoryKind::Device,
            _ if place == CUmemorytype::CU_MEMORYTYPE_HOST as u32 => MemoryKind::Pinned,
            _ => MemoryKind::Host,
        };
        Ok(Pointer { kind, ordinal, allocation_end: start.saturating_add(size) })
    }
}
