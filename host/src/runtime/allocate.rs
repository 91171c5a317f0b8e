//! Allocates and registers memory, and makes streams.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use super::{Core, StorageRuntime};
use crate::cuda::device::Device;
use crate::cuda::stream::Stream;
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::memory::device::{DeviceAllocation, PinnedPages, check_pointer};
use crate::memory::pages::Pages;
use crate::memory::region::{MemoryKind, Region};
use crate::{Code, Result};

impl StorageRuntime {
    /// Allocates `length` zero bytes. Host memory is page-aligned, and on huge pages where the
    /// machine has them.
    ///
    /// [`MemoryKind::Device`] and [`MemoryKind::Managed`] need a GPU.
    pub fn allocate(&self, length: usize, kind: MemoryKind) -> Result<Memory> {
        let core = self.core()?;
        core.check_new_memory(length)?;
        let (address, owner): (usize, Box<dyn Send>) = match (kind, core.gpu.get()) {
            (MemoryKind::Host, _) | (MemoryKind::Pinned, None) => {
                let pages = Pages::new(length)?;
                (pages.address(), Box::new(pages))
            }
            (MemoryKind::Pinned, Some(gpu)) => {
                let pages = PinnedPages::new(&gpu.device, length)?;
                (pages.address(), Box::new(pages))
            }
            (MemoryKind::Device | MemoryKind::Managed, _) => {
                let allocation = DeviceAllocation::new(core.device()?, length, kind)?;
                (allocation.address(), Box::new(allocation))
            }
        };
        // SAFETY: `owner` keeps this new allocation alive, and nothing else knows its address.
        Ok(unsafe { core.memory(Region::new(&core.shared, address, length, kind, owner)) })
    }

    /// Takes over a vector's bytes as host memory, without copying them.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<Memory> {
        let (address, length) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the vector is the owner, and moving it leaves its bytes where they are.
        // Nothing else can reach them to replace their pages.
        unsafe { self.register_raw_pinned(address, length, MemoryKind::Host, bytes) }
    }

    /// Whether `memory` was allocated or registered with this runtime, which its requests need.
    #[doc(hidden)]
    pub fn owns(&self, memory: &Memory) -> bool {
        let both = self.core().ok().zip(memory.span().ok());
        both.is_some_and(|(core, span)| Arc::ptr_eq(&core.shared, &span.region.shared))
    }

    /// Registers memory that the caller allocated. `owner` is dropped once every [`Memory`] made
    /// from it and every request on it is gone, possibly on a thread of the runtime.
    ///
    /// With a GPU, the driver is asked whether the memory is of that `kind` and on this
    /// runtime's GPU.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range must stay mapped, initialised, and writable if it is
    /// ever read into or changed. Other uses of those bytes, and replacing their pages, must not
    /// conflict with a request in flight or with a view that [`Memory`] gave.
    pub unsafe fn register_raw(
        &self,
        address: *mut u8,
        length: usize,
        kind: MemoryKind,
        owner: impl Send + 'static,
    ) -> Result<Memory> {
        // SAFETY: the caller makes the same promise, and nothing will be pinned.
        unsafe { self.core()?.register(address as usize, length, kind, Box::new(owner), false) }
    }

    /// As [`register_raw`](Self::register_raw), but backends may keep the pages pinned, as they do
    /// those of allocated memory. That saves processor time on memory that is used over and over.
    ///
    /// # Safety
    ///
    /// As for `register_raw`. Also, the range must stay on the same pages until `owner` is dropped:
    /// after `MADV_DONTNEED`, a punched hole or a new mapping over it, I/O would use the old ones.
    pub unsafe fn register_raw_pinned(
        &self,
        address: *mut u8,
        length: usize,
        kind: MemoryKind,
        owner: impl Send + 'static,
    ) -> Result<Memory> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.core()?.register(address as usize, length, kind, Box::new(owner), true) }
    }

    /// Makes a CUDA stream on this runtime's GPU. It does not synchronize with the default stream.
    pub fn create_stream(&self) -> Result<Stream> {
        Stream::create(self.core()?.device()?)
    }

    /// Wraps the caller's `CUstream` or `cudaStream_t`, which must be in the primary context of
    /// this runtime's GPU. For the default stream pass `CU_STREAM_LEGACY` (1): null is refused.
    ///
    /// # Safety
    ///
    /// `raw` must be null or a stream that outlives the returned value.
    pub unsafe fn stream_from_raw(&self, raw: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller makes the same promise.
        unsafe { Stream::borrow(self.core()?.device()?, raw) }
    }
}

impl Core {
    fn check_new_memory(&self, length: usize) -> Result<()> {
        self.shared.gate.check_open()?;
        if length == 0 || length > isize::MAX as usize {
            return Err(Code::InvalidArgument
                .error(format!("memory cannot be {length} bytes long; ask for 1 to 2^63-1")));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`StorageRuntime::register_raw`] or, if it `may_pin`, `register_raw_pinned`.
    unsafe fn register(
        &self,
        address: usize,
        length: usize,
        kind: MemoryKind,
        owner: Box<dyn Send>,
        may_pin: bool,
    ) -> Result<Memory> {
        self.check_new_memory(length)?;
        if address == 0 || address.checked_add(length).is_none() {
            return Err(Code::InvalidArgument.error(format!(
                "{length} bytes at {address:#x} cannot be memory; pass an allocation's address"
            )));
        }
        if kind.needs_stream() || self.gpu.get().is_some() {
            check_pointer(self.device()?, address, length, kind)?;
        }
        let mut region = Region::new(&self.shared, address, length, kind, owner);
        region.may_pin = may_pin;
        // SAFETY: the caller vouches for the range.
        Ok(unsafe { self.memory(region) })
    }

    fn device(&self) -> Result<&Arc<Device>> {
        self.gpu().map(|gpu| &gpu.device)
    }

    pub(super) fn gpu(&self) -> Result<&Gpu> {
        self.gpu.get().ok_or_else(|| {
            Code::Unsupported
                .error("this runtime has no GPU; set `accelerator: {profile: CUDA}` in its config")
        })
    }

    /// # Safety
    ///
    /// As for [`StorageRuntime::register_raw`], or its pinned form if the region may be pinned.
    pub(super) unsafe fn memory(&self, region: Region) -> Memory {
        let device = self.device().ok().filter(|_| region.kind == MemoryKind::Device).cloned();
        // SAFETY: the caller vouches for the region.
        unsafe { Memory::new(region, device) }
    }
}
