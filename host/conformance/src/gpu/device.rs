//! The application's side of a check: kernels that work on a [`Model`]'s memories.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use tutti::{Batch, Memory, MemoryKind, Stream};
use tutti_kernels::{Graph, Kernels, pattern};

use crate::fault::{Checked, Fault, skip};
use crate::fixture::Fixture;
use crate::model::{Model, Move};

/// Far longer than a submission takes, and than the I/O of a batch that wrongly starts early.
const STALL: Duration = Duration::from_millis(400);
const STREAM_PER_THREAD: usize = 2;

/// A stream, and the kernels that run on it. Dropping it waits for them.
pub(super) struct Lane<'a> {
    pub(super) kernels: &'a Kernels,
    pub(super) stream: Stream,
}

/// A slow kernel that has been launched.
pub(super) struct Stall {
    start: Instant,
    length: Duration,
    /// The launch returned only when the kernel had ended, as with `CUDA_LAUNCH_BLOCKING=1`.
    blocked: bool,
}

impl<'a> Lane<'a> {
    pub(super) fn new(f: &'a Fixture) -> Checked<Self> {
        let Some(kernels) = &f.setup.kernels else { return skip(crate::suite::NO_GPU) };
        Ok(Self { kernels, stream: f.runtime.create_stream()? })
    }

    /// On the default stream of whichever thread uses it.
    pub(super) fn per_thread(f: &'a Fixture) -> Checked<Self> {
        let kernels = Self::new(f)?.kernels;
        // SAFETY: this handle names a live stream on every thread.
        Ok(Self { kernels, stream: unsafe { f.runtime.stream_from_raw(STREAM_PER_THREAD as _) }? })
    }

    pub(super) fn stall(&self) -> Checked<Stall> {
        self.stall_for(STALL)
    }

    pub(super) fn stall_for(&self, length: Duration) -> Checked<Stall> {
        let start = Instant::now();
        self.kernels.spin(&self.stream, length)?;
        Ok(Stall { start, length, blocked: start.elapsed() > length / 2 })
    }

    pub(super) fn submit(&self, model: &Model<'_>, moves: &[Move]) -> Checked<Batch> {
        Ok(model.fixture.runtime.submit_on(&self.stream, &model.requests(moves))?)
    }

    /// Launches a kernel that overwrites a memory, and gives what that will then hold.
    pub(super) fn fill(&self, memory: &Memory, seed: u64) -> Checked<Vec<u8>> {
        // SAFETY: the range is one whole device allocation, which no Rust reference can reach, and
        // freeing it waits for kernels.
        unsafe { self.kernels.fill(&self.stream, address(memory), memory.len(), seed) }?;
        Ok(pattern(seed, memory.len()))
    }

    /// Launches a kernel that copies one memory to another of the same length.
    pub(super) fn copy(&self, from: &Memory, to: &Memory) -> Checked {
        assert_eq!(from.len(), to.len());
        // SAFETY: as in `fill`, for both ranges.
        Ok(unsafe { self.kernels.copy(&self.stream, address(from), address(to), to.len()) }?)
    }

    /// The statuses of `batch`, which has `requests` requests, as a kernel launched now reads them.
    /// The host waits only for the stream. `scratch` must have room for them.
    pub(super) fn statuses(
        &self,
        batch: &Batch,
        requests: usize,
        scratch: &Memory,
    ) -> Checked<Vec<u32>> {
        let bytes = 4 * (1 + requests);
        assert!(bytes <= scratch.len());
        let from = batch.device_status();
        let from = from.ok_or_else(|| Fault::failed("a batch on a stream has no device status"))?;
        // SAFETY: `scratch` is as in `fill`. The batch has a word for itself and for each request,
        // and it is borrowed until the stream has been synchronized.
        unsafe { self.kernels.copy(&self.stream, from.cast(), address(scratch), bytes) }?;
        self.words(scratch, 1 + requests)
    }

    pub(super) fn capture(&self, work: impl FnOnce() -> Checked) -> Checked<Graph> {
        let mut worked = Ok(());
        let graph = self.kernels.capture(&self.stream, || {
            worked = work();
            Ok(())
        });
        worked.and_then(|()| Ok(graph?))
    }

    /// The graph's memory must still be allocated.
    pub(super) fn replay(&self, graph: &Graph) -> Checked {
        // SAFETY: checks capture only kernels on device memory, which they keep until they end.
        Ok(unsafe { graph.replay(&self.stream) }?)
    }

    /// The first words of `memory`, once the stream has been waited for.
    pub(super) fn words(&self, memory: &Memory, count: usize) -> Checked<Vec<u32>> {
        let mut bytes = vec![0; 4 * count];
        self.stream.synchronize()?;
        memory.copy_to(0, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }
}

fn address(memory: &Memory) -> *mut u8 {
    assert_eq!(memory.kind(), MemoryKind::Device);
    memory.as_ptr()
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        // A check that has got this far either saw the error or has failed for another reason.
        let _ = self.stream.synchronize();
    }
}

impl Stall {
    /// Makes the assertions that need work to be pending, unless launches block and none can be.
    pub(super) fn meanwhile(&self, assertions: impl FnOnce() -> Checked) -> Checked {
        if self.blocked {
            return Ok(());
        }
        let (taken, length) = (self.start.elapsed(), self.length);
        if taken >= length {
            return Err(Fault::Late(format!(
                "a call waited for a running kernel of {length:?}, and returned after {taken:.0?}"
            )));
        }
        assertions().map_err(|fault| {
            fault.during(format_args!("{:.0?} into a kernel of {length:?}", self.start.elapsed()))
        })
    }
}
