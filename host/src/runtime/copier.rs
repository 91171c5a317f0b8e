//! Staging buffers for a caller that reads and checks bytes itself, and then scatters them.
#![allow(unsafe_code)]

use std::sync::Arc;

use tutti_sdk::abi::copy_shared;

use super::StorageRuntime;
use super::gate::Pass;
use crate::gpu::{DeviceCopier, PinnedPages};
use crate::memory::{Claim, Loan, Purpose, Region};
use crate::{Code, Direction, Memory, MemoryKind, Result};

/// A host buffer that a [`Copier`] can reach.
pub struct Staging {
    memory: Memory,
    /// Set if it is for device memory.
    device_address: Option<usize>,
}

/// Copies between staging buffers and either host or device memory, one batch at a time.
pub struct Copier(Option<DeviceCopier>);

/// Memories that count as in use by requests of one direction, as long as this lives.
pub struct LentMemory {
    direction: Direction,
    claims: Vec<(Arc<Claim>, Loan)>,
    _pass: Pass,
}

/// One contiguous copy.
#[derive(Clone, Copy)]
pub struct Run {
    /// Where it starts in its staging buffer.
    pub staged_at: usize,
    /// An index into the lent memories.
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
        for_device.then(|| core.gpu()?.copier()).transpose().map(Copier)
    }

    /// Lends memories for copiers to fill (`Read`) or to copy from (`Write`).
    #[doc(hidden)]
    pub fn lend<'a>(
        &self,
        memories: impl Iterator<Item = &'a Memory>,
        direction: Direction,
    ) -> Result<LentMemory> {
        let _pass = self.core()?.shared.gate.enter()?;
        let lend = |memory: &Memory| {
            let claim = memory.claim()?;
            Ok((claim.clone(), Loan::new(claim, Purpose::Transfer(direction))?))
        };
        Ok(LentMemory { direction, claims: memories.map(lend).collect::<Result<_>>()?, _pass })
    }
}

impl Staging {
    /// The buffer, for requests to read into and write from.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Its bytes, unless a request is using them.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.memory.bytes_mut()
    }
}

impl Copier {
    /// Copies each buffer's runs to or from their memories, as the loan has it, and waits.
    pub fn copy<'a>(
        &mut self,
        lent: &LentMemory,
        batch: impl Iterator<Item = (&'a mut Staging, &'a [Run])>,
    ) -> Result<()> {
        let mut segments = Vec::new();
        for (staging, runs) in batch {
            let host_start = staging.bytes_mut()?.as_ptr() as usize;
            let (buffer, start) = (staging.memory.claim()?, staging.device_address);
            for run in runs {
                let claim = &lent.claims[run.memory].0;
                if !Arc::ptr_eq(&claim.region.shared, &buffer.region.shared)
                    || [claim.region.kind.needs_stream(), start.is_some()] != [self.0.is_some(); 2]
                {
                    return Err(Code::InvalidArgument.error("the copier is for other memory"));
                }
                let within = buffer.locate(run.staged_at, run.bytes)? - host_start;
                let (staged, other) =
                    (start.unwrap_or(host_start) + within, claim.locate(run.at, run.bytes)?);
                segments.push(match lent.direction {
                    Direction::Read => [staged, other, run.bytes],
                    Direction::Write => [other, staged, run.bytes],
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
            // whose loan rules out a conflicting view. The copy tolerates other requests.
            unsafe { copy_shared(from as *const u8, to as *mut u8, bytes) };
        }
        Ok(())
    }
}
