//! Staging buffers for a caller that reads and checks bytes itself, and then scatters them.
#![allow(unsafe_code)]

use std::sync::Arc;

use tutti_sdk::abi::copy_shared;

use super::StorageRuntime;
use super::gate::Pass;
use crate::gpu::{DeviceCopier, PinnedPages};
use crate::memory::{Claim, Loan, Purpose};
use crate::{Code, Direction, Memory, MemoryKind, Result};

/// A host buffer, and the means to copy between it and either host or device memory.
pub struct Copier {
    staging: Memory,
    /// With the buffer's device address.
    gpu: Option<(DeviceCopier, usize)>,
}

/// Memories that count as in use by requests of one direction, as long as this lives.
pub struct LentMemory {
    direction: Direction,
    claims: Vec<(Arc<Claim>, Loan)>,
    _pass: Pass,
}

/// One contiguous copy.
#[derive(Clone, Copy)]
pub struct Run {
    /// Where it starts in the copier's buffer.
    pub staged_at: usize,
    /// An index into the lent memories.
    pub memory: usize,
    /// Where it starts in that memory.
    pub at: usize,
    /// Its length.
    pub bytes: usize,
}

impl StorageRuntime {
    /// Makes copiers with buffers of `bytes` each, for device memory or for host memory.
    #[doc(hidden)]
    pub fn copiers(&self, count: usize, bytes: usize, for_device: bool) -> Result<Vec<Copier>> {
        let core = self.core()?;
        let total = count.saturating_mul(bytes);
        let (mut memory, mut gpus) = (None, Vec::new());
        if for_device {
            let gpu = core.gpu()?;
            let pages = PinnedPages::new(&gpu.device, total)?;
            let addresses = (pages.device_address()..).step_by(bytes);
            gpus = gpu.copiers(count)?.into_iter().zip(addresses).collect();
            let address = pages.address();
            // SAFETY: `pages` keeps this new allocation alive, and nothing else knows its address.
            memory =
                Some(unsafe { core.memory(address, total, MemoryKind::Pinned, Box::new(pages)) });
        }
        let mut memory = memory.map_or_else(|| self.allocate(total, MemoryKind::Host), Ok)?;
        let mut copiers = Vec::with_capacity(count);
        for number in (1..count).rev() {
            copiers.push(Copier { staging: memory.split_off(number * bytes)?, gpu: gpus.pop() });
        }
        copiers.push(Copier { staging: memory, gpu: gpus.pop() });
        Ok(copiers)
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

impl Copier {
    /// The buffer, for requests to read into and write from.
    pub fn staging(&mut self) -> &mut Memory {
        &mut self.staging
    }

    /// Copies each run between the buffer and its memory, in the direction of the loan, and waits.
    pub fn copy(&mut self, lent: &LentMemory, runs: impl Iterator<Item = Run>) -> Result<()> {
        // This fails if a request is using the buffer.
        let host_start = self.staging.bytes_mut()?.as_ptr() as usize;
        let start = self.gpu.as_ref().map_or(host_start, |&(_, address)| address);
        let buffer = self.staging.claim()?;
        let segment = |run: Run| {
            let claim = &lent.claims[run.memory].0;
            if !Arc::ptr_eq(&claim.region.shared, &buffer.region.shared)
                || claim.region.kind.needs_stream() != self.gpu.is_some()
            {
                return Err(Code::InvalidArgument.error("the copier is for other memory"));
            }
            let staged = buffer.locate(run.staged_at, run.bytes)? - host_start + start;
            let other = claim.locate(run.at, run.bytes)?;
            Ok(match lent.direction {
                Direction::Read => [staged, other, run.bytes],
                Direction::Write => [other, staged, run.bytes],
            })
        };
        let segments = runs.map(segment).collect::<Result<Vec<_>>>()?;
        if let Some((gpu, _)) = &mut self.gpu {
            // SAFETY: every range was located in the pinned buffer or in device memory of this
            // runtime, and both are borrowed until the call returns.
            return unsafe { gpu.copy(lent.direction, &segments) };
        }
        for [from, to, bytes] in segments {
            // SAFETY: every range was located in the buffer, which is ours alone, or in host memory
            // whose loan rules out a conflicting view. The copy tolerates other requests.
            unsafe { copy_shared(from as *const u8, to as *mut u8, bytes) };
        }
        Ok(())
    }
}
