//! Three stages that overlap: a layer is read, then computed, then written.
//!
//! Each stage takes the layers in order. With device memory the stages are streams joined by
//! events; with host memory they are threads joined by channels.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use tutti::{Batch, Request, Result, StorageRuntime, Stream};
use tutti_kernels::{Event, Gemm, Kernels};

use crate::bench::pool::Place;
use crate::bench::{join, spawn};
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

pub(super) enum Pipeline {
    Threads,
    Streams(Box<Streams>),
}

impl Pipeline {
    pub(super) fn new(
        runtime: &StorageRuntime,
        place: Place,
        layers: usize,
        gemm_n: usize,
        sms: u32,
    ) -> Result<Self> {
        if place == Place::Host {
            return Ok(Self::Threads);
        }
        let kernels = Kernels::new(runtime.spec().accel_id())?;
        let stage = || Stage::new(runtime, &kernels, layers);
        let (read, compute, write) = (stage()?, stage()?, stage()?);
        let gemm = kernels.gemm(runtime, gemm_n)?;
        Ok(Self::Streams(Box::new(Streams { read, compute, write, gemm, sms })))
    }

    /// Runs one request to its end, with `compute` for each layer.
    pub(super) fn run(
        &self,
        runtime: &StorageRuntime,
        layers: &[Layer],
        compute: Duration,
    ) -> Result<Timings> {
        match self {
            Self::Threads => run_on_threads(runtime, layers, compute),
            Self::Streams(streams) => streams.run(runtime, layers, compute),
        }
    }
}

fn run_on_threads(
    runtime: &StorageRuntime,
    layers: &[Layer],
    compute: Duration,
) -> Result<Timings> {
    let transfer = |requests: &[Request]| match requests {
        [] => Ok(()),
        _ => runtime.submit(requests)?.wait().status(),
    };
    let (was_read, to_compute) = mpsc::channel();
    let (was_computed, to_write) = mpsc::channel();
    thread::scope(|scope| {
        let reader =
            spawn(scope, || host_stage(layers, Some(was_read), |layer| transfer(&layer.reads)))?;
        let writer = spawn(scope, || host_stage(to_write, None, |layer| transfer(&layer.writes)))?;
        // The processor is idle while a GPU computes, and so it is here.
        let computes = host_stage(to_compute, Some(was_computed), |_| {
            thread::sleep(compute);
            Ok(())
        });
        let (reads, writes) = (join(reader), join(writer));
        Ok(Timings { reads: reads?, computes: computes?, writes: writes? })
    })
}

/// Works on each layer that arrives, and passes it on. Stops early if the next stage has failed.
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

pub(super) struct Streams {
    read: Stage,
    compute: Stage,
    write: Stage,
    gemm: Gemm,
    sms: u32,
}

impl Streams {
    fn run(
        &self,
        runtime: &StorageRuntime,
        layers: &[Layer],
        compute: Duration,
    ) -> Result<Timings> {
        let mut batches = Vec::with_capacity(2 * layers.len());
        let enqueued = self.enqueue(runtime, layers, compute, &mut batches);
        // The only host wait. It comes even after an error, as the streams still use the memory.
        let ended =
            [&self.read, &self.compute, &self.write].map(|stage| stage.stream.synchronize());
        enqueued?;
        ended.into_iter().collect::<Result<()>>()?;
        batches.iter().try_for_each(|batch| batch.wait().status())?;
        Ok(Timings {
            reads: self.read.times()?,
            computes: self.compute.times()?,
            writes: self.write.times()?,
        })
    }

    /// Step L enqueues read(L), compute(L-1) and write(L-2), so that an event is always recorded
    /// before a stream is told to wait for it, and no work is enqueued behind work that runs later.
    fn enqueue(
        &self,
        runtime: &StorageRuntime,
        layers: &[Layer],
        compute: Duration,
        batches: &mut Vec<Batch>,
    ) -> Result<()> {
        let mut transfer = |stream: &Stream, requests: &[Request]| {
            if !requests.is_empty() {
                batches.push(runtime.submit_on(stream, requests)?);
            }
            Ok(())
        };
        for step in 0..layers.len() + 2 {
            interrupt::check()?;
            let behind = |lag| step.checked_sub(lag).filter(|&layer| layer < layers.len());
            if let Some(layer) = behind(0) {
                self.read.enqueue(layer, None, |stream| transfer(stream, &layers[layer].reads))?;
            }
            if let Some(layer) = behind(1) {
                self.compute.enqueue(layer, Some(&self.read), |stream| match compute {
                    Duration::ZERO => Ok(()),
                    _ => self.gemm.run(stream, self.sms, compute),
                })?;
            }
            if let Some(layer) = behind(2) {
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
            earlier.spans[layer].1.hold(&self.stream)?;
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
