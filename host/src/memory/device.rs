//! Allocates memory that the GPU can reach, and checks the memory that a caller registers.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUmemorytype, CUpointer_attribute as Attribute};

use super::pages::Pages;
use super::region::MemoryKind;
use crate::cuda::device::Device;
use crate::cuda::pins::Registration;
use crate::{Code, Result};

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
        let address = unsafe {
            device.get(&action, |out| match kind {
                MemoryKind::Managed => sys::cuMemAllocManaged(out, length, attach),
                _ => sys::cuMemAlloc_v2(out, length),
            })
        }?;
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
struct PointerInfo {
    kind: MemoryKind,
    ordinal: i32,
    allocation_end: usize,
}

/// Checks that a range that the caller allocated is of the `kind` that it says, and on this GPU.
pub(crate) fn check_pointer(
    device: &Device,
    address: usize,
    length: usize,
    kind: MemoryKind,
) -> Result<()> {
    let (first, last) = (look_up(device, address)?, look_up(device, address + length - 1)?);
    let fits = |found| found == kind || (kind, found) == (MemoryKind::Host, MemoryKind::Pinned);
    let problem = if !fits(first.kind) {
        format!("is {:?} memory, not {kind:?}; register it as what it is", first.kind)
    } else if kind == MemoryKind::Device && first.ordinal != device.ordinal {
        format!("is on GPU {}; use a runtime with that `accel_id`", first.ordinal)
    } else if !fits(last.kind) || (kind.needs_stream() && address + length > first.allocation_end) {
        format!("has fewer than {length} bytes after it; pass the allocation's length")
    } else {
        return Ok(());
    };
    Err(Code::InvalidArgument.error(format!("the address {address:#x} {problem}")))
}

fn look_up(device: &Device, address: usize) -> Result<PointerInfo> {
    let (mut memory_type, mut managed, mut ordinal) = (0_u32, 0_u32, 0_i32);
    let (mut start, mut size) = (0_usize, 0_usize);
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut values = [
        (&raw mut memory_type).cast(),
        (&raw mut managed).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut size).cast(),
    ];
    let (attributes, values) = (attributes.as_mut_ptr(), values.as_mut_ptr());
    // SAFETY: each value has room for its attribute. An unknown address leaves the defaults.
    let get = || unsafe { sys::cuPointerGetAttributes(5, attributes, values, address as _) };
    device.call("cannot look up the address", get)?;
    let kind = match memory_type {
        _ if managed != 0 => MemoryKind::Managed,
        _ if memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 => MemoryKind::Device,
        _ if memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u32 => MemoryKind::Pinned,
        _ => MemoryKind::Host,
    };
    Ok(PointerInfo { kind, ordinal, allocation_end: start.saturating_add(size) })
}
