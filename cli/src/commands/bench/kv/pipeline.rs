//! Three stages that overlap: a layer is read, then computed, then written.
//!
//! Each stage takes the layers in order. With device memory the stages are streams joined by
//! events; with host memory they are threads joined by channels.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use tutti::{Batch, Request, Result, StorageRuntime, Stream};
use tutti_kernels::{Event, Gemm, Kernels};

use crate::commands::bench::block_pool::MemoryType;
use crate::commands::bench::harness::{join, spawn};
use crate::interrupt;

/// The two batches of one layer. Either may be empty.
#[derive(Clone, Default)]
pub(super) struct Layer<'a> {
    pub(super) reads: Vec<Request<'a>>,
    pub(super) writes: Vec<Request<'a>>,
}

/// How long each layer spent in each stage.
pub(super) struct Timings {
    pub(super) reads: Vec<Duration>,
    pub(super) computes: Vec<Duration>,
    pub(super) writes: Vec<Duration>,
}

pub(super) struct Pipeline<'a> {
    runtime: &'a StorageRuntime,
    /// `None` for host memory.
    streams: Option<Streams<'a>>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(
        runtime: &'a StorageRuntime,
        memory: MemoryType,
        layers: usize,
        gemm_n: usize,
        sms: u32,
    ) -> Result<Self> {
        if memory == MemoryType::Host {
            return Ok(Self { runtime, streams: None });
        }
        let kernels = Kernels::new(runtime.spec().accel_id())?;
        let stage = || Stage::new(runtime, &kernels, layers);
        let (read, compute, write) = (stage()?, stage()?, stage()?);
        let gemm = kernels.gemm(runtime, gemm_n)?;
        Ok(Self { runtime, streams: Some(Streams { runtime, read, compute, write, gemm, sms }) })
    }

    /// Takes every layer through the three stages, spending `compute` on each in the middle one.
    pub(super) fn run(&self, layers: &[Layer], compute: Duration) -> Result<Timings> {
        match &self.streams {
            None => self.run_on_threads(layers, compute),
            Some(streams) => streams.run(layers, compute),
        }
    }

    fn run_on_threads(&self, layers: &[Layer], compute: Duration) -> Result<Timings> {
        let transfer = |requests: &[Request]| match requests {
            [] => Ok(()),
            _ => self.runtime.submit(requests)?.wait().status(),
        };
        let (was_read, to_compute) = mpsc::channel();
        let (was_computed, to_write) = mpsc::channel();
        thread::scope(|scope| {
            let reader = spawn(scope, || {
                host_stage(layers, Some(was_read), |layer| transfer(&layer.reads))
            })?;
            let writer =
                spawn(scope, || host_stage(to_write, None, |layer| transfer(&layer.writes)))?;
            // Simulate compute by sleeping, since the CPU is idle while a GPU computes.
            let computes = host_stage(to_compute, Some(was_computed), |_| {
                thread::sleep(compute);
                Ok(())
            });
            let (reads, writes) = (join(reader), join(writer));
            Ok(Timings { reads: reads?, computes: computes?, writes: writes? })
        })
    }
}

/// Times `work` on each layer, and passes the layer on. Stops if the next stage has failed.
fn host_stage<'a, 'r>(
    layers: impl IntoIterator<Item = &'a Layer<'r>>,
    next: Option<mpsc::Sender<&'a Layer<'r>>>,
    work: impl Fn(&Layer) -> Result<()>,
) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for layer in layers {
        interrupt::check()?;
        let start = Instant::now();
        work(layer)?;
        times.push(start.elapsed());
        if next.as_ref().is_some_and(|next| next.send(layer).is_err()) {
            break;
        }
    }
    Ok(times)
}

struct Streams<'a> {
    runtime: &'a StorageRuntime,
    read: Stage,
    compute: Stage,
    write: Stage,
    gemm: Gemm,
    sms: u32,
}

impl Streams<'_> {
    fn run(&self, layers: &[Layer], compute: Duration) -> Result<Timings> {
        let stages = [&self.read, &self.compute, &self.write];
        let mut batches = Vec::with_capacity(2 * layers.len());
        let enqueued = self.enqueue(layers, compute, &mut batches);
        // The host waits only here. Wait even after an error, as the streams still use the memory.
        let ended = stages.map(|stage| stage.stream.synchronize());
        enqueued?;
        ended.into_iter().collect::<Result<()>>()?;
        batches.iter().try_for_each(|batch| batch.wait().status())?;
        let [reads, computes, writes] = stages.map(Stage::times);
        Ok(Timings { reads: reads?, computes: computes?, writes: writes? })
    }

    /// Step L enqueues read(L), compute(L-1) and write(L-2). In this order an event is recorded
    /// before a stream is told to wait for it, and nothing is queued behind work that runs later.
    fn enqueue(&self, layers: &[Layer], compute: Duration, batches: &mut Vec<Batch>) -> Result<()> {
        let mut transfer = |stream: &Stream, requests: &[Request]| {
            if !requests.is_empty() {
                batches.push(self.runtime.submit_on(stream, requests)?);
            }
            Ok(())
        };
        for step in 0..layers.len() + 2 {
            interrupt::check()?;
            let layer_at = |lag| step.checked_sub(lag).filter(|&layer| layer < layers.len());
            if let Some(layer) = layer_at(0) {
                self.read.enqueue(layer, None, |stream| transfer(stream, &layers[layer].reads))?;
            }
            if let Some(layer) = layer_at(1) {
                self.compute.enqueue(layer, Some(&self.read), |stream| match compute {
                    Duration::ZERO => Ok(()),
                    _ => self.gemm.run(stream, self.sms, compute),
                })?;
            }
            if let Some(layer) = layer_at(2) {
                let write = |stream: &Stream| transfer(stream, &layers[layer].writes);
                self.write.enqueue(layer, Some(&self.compute), write)?;
            }
        }
        Ok(())
    }
}

struct Stage {
    stream: Stream,
    /// For each layer, when this stage began and ended it.
    spans: Vec<(Event, Event)>,
}

impl Stage {
    fn new(runtime: &StorageRuntime, kernels: &Kernels, layers: usize) -> Result<Self> {
        let spans = (0..layers).map(|_| Ok((kernels.event()?, kernels.event()?)));
        Ok(Self { stream: runtime.create_stream()?, spans: spans.collect::<Result<_>>()? })
    }

    fn enqueue(
        &self,
        layer: usize,
        after: Option<&Self>,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        if let Some(earlier) = after {
            earlier.spans[layer].1.make_stream_wait(&self.stream)?;
        }
        let (began, ended) = &self.spans[layer];
        began.record(&self.stream)?;
        work(&self.stream)?;
        ended.record(&self.stream)
    }

    fn times(&self) -> Result<Vec<Duration>> {
        self.spans.iter().map(|(began, ended)| ended.since(began)).collect()
    }
}
