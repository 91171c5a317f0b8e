//! Plays the application in a GPU check: a stream, with kernels that use a [`Model`]'s memories.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use tutti::{Batch, Memory, MemoryKind, Stream};
use tutti_kernels::{Graph, Kernels, pattern};

use crate::assert::{Result, Stop, skip};
use crate::fixture::{Fixture, NO_GPU};
use crate::model::{Model, Op};

/// How long a stall lasts. It is far longer than a submission or a batch's I/O, so a batch that
/// wrongly starts before its stream reaches it is caught.
const STALL: Duration = Duration::from_millis(400);
const STREAM_PER_THREAD: usize = 2;

/// An application's stream, and the kernels that run on it. Dropping it waits for them.
pub(super) struct AppStream<'a> {
    pub(super) kernels: &'a Kernels,
    pub(super) stream: Stream,
}

/// A slow kernel that has been launched, which keeps later work on its stream pending.
pub(super) struct Stall {
    start: Instant,
    duration: Duration,
    /// Whether the launch waited for the kernel to end, as with `CUDA_LAUNCH_BLOCKING=1`.
    blocked: bool,
}

impl<'a> AppStream<'a> {
    pub(super) fn new(f: &'a Fixture) -> Result<Self> {
        let Some(kernels) = &f.setup.kernels else { return skip(NO_GPU) };
        Ok(Self { kernels, stream: f.runtime.create_stream()? })
    }

    /// Uses CUDA's per-thread default stream, which is a different stream on each thread.
    pub(super) fn per_thread(f: &'a Fixture) -> Result<Self> {
        let kernels = Self::new(f)?.kernels;
        // SAFETY: this handle names a live stream on every thread.
        Ok(Self { kernels, stream: unsafe { f.runtime.stream_from_raw(STREAM_PER_THREAD as _) }? })
    }

    pub(super) fn stall(&self) -> Result<Stall> {
        self.stall_for(STALL)
    }

    pub(super) fn stall_for(&self, duration: Duration) -> Result<Stall> {
        let start = Instant::now();
        self.kernels.spin(&self.stream, duration)?;
        Ok(Stall { start, duration, blocked: start.elapsed() > duration / 2 })
    }

    pub(super) fn submit(&self, model: &Model<'_>, ops: &[Op]) -> Result<Batch> {
        Ok(model.fixture.runtime.submit_on(&self.stream, &model.requests(ops))?)
    }

    /// Launches a kernel that overwrites `memory`, and returns the bytes that it will write.
    pub(super) fn fill(&self, memory: &Memory, seed: u64) -> Result<Vec<u8>> {
        // SAFETY: the range is one whole device allocation, which no Rust reference can reach, and
        // freeing it waits for kernels.
        unsafe { self.kernels.fill(&self.stream, address(memory), memory.len(), seed) }?;
        Ok(pattern(seed, memory.len()))
    }

    /// Launches a kernel that copies one memory to another of the same length.
    pub(super) fn copy(&self, from: &Memory, to: &Memory) -> Result {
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
    ) -> Result<Vec<u32>> {
        let bytes = 4 * (1 + requests);
        assert!(bytes <= scratch.len());
        let from = batch.device_status();
        let from = from.ok_or_else(|| Stop::failed("a batch on a stream has no device status"))?;
        // SAFETY: `scratch` is as in `fill`. The batch has a word for itself and for each request,
        // and it is borrowed until the stream has been synchronized.
        unsafe { self.kernels.copy(&self.stream, from.cast(), address(scratch), bytes) }?;
        self.read_words(scratch, 1 + requests)
    }

    pub(super) fn capture(&self, work: impl FnOnce() -> Result) -> Result<Graph> {
        let mut result = Ok(());
        let graph = self.kernels.capture(&self.stream, || {
            result = work();
            Ok(())
        });
        result.and_then(|()| Ok(graph?))
    }

    /// Launches `graph`, whose memory must still be allocated.
    pub(super) fn replay(&self, graph: &Graph) -> Result {
        // SAFETY: checks capture only kernels on device memory, which they keep until they end.
        Ok(unsafe { graph.replay(&self.stream) }?)
    }

    /// Waits for the stream, and returns the first `count` 32-bit words of `memory`.
    pub(super) fn read_words(&self, memory: &Memory, count: usize) -> Result<Vec<u32>> {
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

impl Drop for AppStream<'_> {
    fn drop(&mut self) {
        // Ignore an error: the check has either seen it, or has failed for another reason.
        let _ = self.stream.synchronize();
    }
}

impl Stall {
    /// Runs assertions that hold only while the kernel runs. With blocking launches it skips them.
    pub(super) fn while_running(&self, assertions: impl FnOnce() -> Result) -> Result {
        if self.blocked {
            return Ok(());
        }
        let (elapsed, duration) = (self.start.elapsed(), self.duration);
        if elapsed >= duration {
            return Err(Stop::Late(format!(
                "a call waited for a running kernel of {duration:?}, and returned after \
                 {elapsed:.0?}"
            )));
        }
        assertions().map_err(|stop| {
            stop.during(format_args!("{:.0?} into a kernel of {duration:?}", self.start.elapsed()))
        })
    }
}
