//! Staging buffers for a caller that reads and checks bytes itself, and then scatters them.
#![allow(unsafe_code)]

use std::sync::Arc;

use tutti_sdk::abi::copy_shared;

use super::StorageRuntime;
use crate::gate::GateGuard;
use crate::gpu::copy::DeviceCopier;
use crate::memory::Memory;
use crate::memory::borrow::{Access, BorrowGuard};
use crate::memory::device::PinnedPages;
use crate::memory::region::{MemoryKind, Region};
use crate::{Code, Direction, Result};

/// A host buffer that a [`Copier`] can reach.
pub struct Staging {
    memory: Memory,
    /// The buffer as the GPU addresses it, if it is for copies to and from device memory.
    device_address: Option<usize>,
}

/// Copies between staging buffers and either host or device memory, one batch at a time.
pub struct Copier(Option<DeviceCopier>);

/// Memories that count as in use by requests of one direction, as long as this lives.
pub struct BorrowedMemory {
    direction: Direction,
    borrows: Vec<BorrowGuard>,
    _gate: GateGuard,
}

/// One contiguous copy.
#[derive(Clone, Copy)]
pub struct CopyRange {
    /// Where it starts in its staging buffer.
    pub staged_at: usize,
    /// An index into the [`BorrowedMemory`].
    pub memory: usize,
    /// Where it starts in that memory.
    pub at: usize,
    /// Its length.
    pub bytes: usize,
}

impl StorageRuntime {
    /// Makes buffers of `bytes` each, for device memory or for host memory.
    #[doc(hidden)]
    pub fn staging(&self, count: usize, bytes: usize, for_device: bool) -> Result<Vec<Staging>> {
        let (core, total) = (self.core()?, count.saturating_mul(bytes));
        let (mut memory, device_address) = if for_device {
            let pages = PinnedPages::new(&core.gpu()?.device, total)?;
            let (address, device_address) = (pages.address(), pages.device_address());
            let region =
                Region::new(&core.shared, address, total, MemoryKind::Pinned, Box::new(pages));
            // SAFETY: `pages` keeps this new allocation alive, and nothing else knows its address.
            (unsafe { core.memory(region) }, Some(device_address))
        } else {
            (self.allocate(total, MemoryKind::Host)?, None)
        };
        let mut all = Vec::with_capacity(count);
        for at in (1..count).rev().map(|number| number * bytes) {
            let device_address = device_address.map(|start| start + at);
            all.push(Staging { memory: memory.split_off(at)?, device_address });
        }
        all.push(Staging { memory, device_address });
        Ok(all)
    }

    /// Makes a copier for device memory or for host memory.
    #[doc(hidden)]
    pub fn copier(&self, for_device: bool) -> Result<Copier> {
        let core = self.core()?;
        for_device.then(|| DeviceCopier::new(core.gpu()?)).transpose().map(Copier)
    }

    /// Borrows memories for copiers to fill (`Read`) or to copy from (`Write`).
    #[doc(hidden)]
    pub fn borrow_memory<'a>(
        &self,
        memories: impl Iterator<Item = &'a Memory>,
        direction: Direction,
    ) -> Result<BorrowedMemory> {
        let _gate = self.core()?.shared.gate.enter()?;
        let borrow =
            |memory: &Memory| BorrowGuard::new(memory.span()?, Access::Transfer(direction));
        let borrows = memories.map(borrow).collect::<Result<_>>()?;
        Ok(BorrowedMemory { direction, borrows, _gate })
    }
}

impl Staging {
    /// The buffer, for requests to read into and write from.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The buffer, once no copier needs it.
    pub fn into_memory(self) -> Memory {
        self.memory
    }

    /// Its bytes, unless a request is using them.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.memory.bytes_mut()
    }
}

impl Copier {
    /// Copies each buffer's ranges to or from `borrowed`, in its direction, and waits.
    pub fn copy<'a>(
        &mut self,
        borrowed: &BorrowedMemory,
        batch: impl Iterator<Item = (&'a mut Staging, &'a [CopyRange])>,
    ) -> Result<()> {
        let mut segments = Vec::new();
        for (staging, ranges) in batch {
            let host_start = staging.bytes_mut()?.as_ptr() as usize;
            let (buffer, start) = (staging.memory.span()?, staging.device_address);
            for range in ranges {
                let span = &borrowed.borrows[range.memory].span;
                if !Arc::ptr_eq(&span.region.shared, &buffer.region.shared)
                    || [span.region.kind.needs_stream(), start.is_some()] != [self.0.is_some(); 2]
                {
                    return Err(Code::InvalidArgument.error("the copier is for other memory"));
                }
                let within = buffer.locate(range.staged_at, range.bytes)? - host_start;
                let (staged, other) =
                    (start.unwrap_or(host_start) + within, span.locate(range.at, range.bytes)?);
                segments.push(match borrowed.direction {
                    Direction::Read => [staged, other, range.bytes],
                    Direction::Write => [other, staged, range.bytes],
                });
            }
        }
        if let Some(gpu) = &mut self.0 {
            // SAFETY: every range was located in a pinned buffer or in device memory of one runtime,
            // and both are borrowed until the call returns.
            return unsafe { gpu.copy(&segments) };
        }
        for [from, to, bytes] in segments {
            // SAFETY: every range was located in a buffer that is ours alone, or in host memory
            // whose borrow rules out a conflicting view. The copy tolerates other requests.
            unsafe { copy_shared(from as *const u8, to as *mut u8, bytes) };
        }
        Ok(())
    }
}
