//! `tutti bench open`: compares `open_batch` with `open` in a loop and with the bare system calls.

use std::fs::File;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::json;
use tutti::{Code, Error, Result, Target};

use super::args::{StorageArgs, up_to};
use super::harness::{BenchObject, Harness, HarnessOptions, join, spawn};
use super::measure::{Latencies, Measurement, Metric};
use super::pattern::Pattern;
use super::storage_report::StorageReport;
use super::system;
use crate::failure::CommandResult;
use crate::interrupt;
use crate::temporary::TemporaryObject;

const OBJECT_BYTES: usize = 4096;
/// How many times a round measures each way of opening.
const REPEATS: usize = 15;
const BARE_THREADS_MAX: usize = 16;
const BARE_OPENS_PER_THREAD_MIN: usize = 32;

#[derive(clap::Args, Serialize)]
pub(crate) struct Open {
    #[command(flatten)]
    #[serde(skip)]
    storage: StorageArgs,
    /// How many objects to open
    #[arg(long, default_value_t = 500, value_parser = up_to(1_000_000))]
    objects: usize,
}

impl Open {
    pub(super) fn run(self) -> CommandResult {
        // Striped objects are padded to whole stripes, so use a small stripe unit.
        let drives = self.storage.directories().len().max(1);
        let stored_bytes = (self.objects * OBJECT_BYTES * drives) as u64;
        let stripe_unit = Some(OBJECT_BYTES);
        let options = HarnessOptions { stored_bytes, stripe_unit, ..HarnessOptions::default() };
        let harness = Harness::new(&self.storage, &options)?;
        let rounds = harness.rounds(&mut || self.round(&harness))?;
        let report = StorageReport {
            workload: "open",
            description: vec![format!(
                "open_batch of {} objects with warm caches, {REPEATS} times a round",
                self.objects
            )],
            parameters: json!(self),
            operations: "Opens",
            latency_of: "open_batch",
            verified: Some("each handle of a batch reads its own object's bytes"),
            rounds: &rounds,
        };
        Ok(report.print(&harness, &self.storage.outputs)?)
    }

    fn round(&self, harness: &Harness) -> Result<Measurement> {
        let (runtime, scheme) = (&harness.runtime, &harness.backend.scheme);
        harness.phase("writing the objects");
        let (mut names, mut long_uris, pattern) = (Vec::new(), Vec::new(), Pattern::random());
        let contents = |index: usize| pattern.at((index * OBJECT_BYTES) as u64);
        for index in 0..self.objects {
            let (name, target) =
                TemporaryObject::create(runtime, scheme, "open", OBJECT_BYTES as u64)?;
            long_uris.push(target.long_uri().to_owned());
            harness.fill(&BenchObject::whole(target, OBJECT_BYTES), contents(index))?;
            names.push(name);
        }
        let uris: Vec<_> = names.iter().map(TemporaryObject::uri).collect();
        let paths: Option<Vec<_>> = long_uris.iter().map(|uri| file_of(uri)).collect();
        let batch = || runtime.open_batch(&uris).into_iter().collect::<Result<Vec<_>>>();
        let one_by_one = || uris.iter().map(|uri| runtime.open(uri)).collect();

        harness.phase("measuring");
        let mut measured = Measurement::default();
        let (mut serial, mut bare) = (Latencies::default(), Latencies::default());
        drop(batch()?);
        for _ in 0..REPEATS {
            interrupt::check()?;
            let before = measured.elapsed;
            drop(measured.time(batch)?);
            measured.latencies.record(measured.elapsed - before);
            serial.record(time::<Vec<Target>>(one_by_one)?);
            if let Some(paths) = &paths {
                bare.record(time(|| open_bare(paths))?);
            }
        }

        harness.phase("verifying");
        for (index, target) in batch()?.into_iter().enumerate() {
            if target.size()? != OBJECT_BYTES as u64 {
                return Err(Code::DataLoss.error(format!(
                    "verification failed: {} has changed size; run `tutti conformance` on this backend",
                    target.uri()
                )));
            }
            let object = BenchObject::whole(target, OBJECT_BYTES);
            harness.verify(&object, OBJECT_BYTES, &|_| contents(index))?;
        }
        measured.operations = (REPEATS * self.objects) as u64;
        measured.metrics = metrics(&measured.latencies, &serial, paths.map(|_| &bare));
        Ok(measured)
    }
}

/// The file that stores an object, if the object's long URI is a path.
fn file_of(long_uri: &str) -> Option<&Path> {
    Some(Path::new(long_uri.split_once("://")?.1)).filter(|path| path.has_root() && path.is_file())
}

/// Times `open`, but not the closing of what it returns.
fn time<T>(open: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    let _opened = open()?;
    Ok(start.elapsed())
}

fn open_bare(paths: &[&Path]) -> Result<Vec<Vec<File>>> {
    let open = |path: &&Path| {
        let file = File::options().read(true).write(true).open(path);
        file.and_then(|file| rustix::fs::fstat(&file).map(|_| file).map_err(Into::into))
            .map_err(|error| Error::io(format_args!("cannot open {}", path.display()), &error))
    };
    let threads = system::cores().min(BARE_THREADS_MAX);
    let mut shares = paths.chunks(paths.len().div_ceil(threads).max(BARE_OPENS_PER_THREAD_MIN));
    let own = shares.next().unwrap_or_default();
    let open_all = |share: &[&Path]| share.iter().map(open).collect::<Result<Vec<_>>>();
    thread::scope(|scope| {
        let others = shares.map(|share| spawn(scope, move || open_all(share)));
        let others = others.collect::<Result<Vec<_>>>()?;
        [open_all(own)].into_iter().chain(others.into_iter().map(join)).collect()
    })
}

fn metrics(batch: &Latencies, serial: &Latencies, bare: Option<&Latencies>) -> Vec<Metric> {
    let median = |times: &Latencies| times.micros(0.5);
    let mut metrics = vec![
        ("one_by_one_us", "One by one median, us", median(serial)),
        ("speedup", "  over open_batch", median(serial) / median(batch)),
    ];
    if let Some(bare) = bare {
        metrics.push(("bare_us", "Bare parallel open and fstat, us", median(bare)));
        metrics.push(("bare_ratio", "  open_batch over that", median(batch) / median(bare)));
    }
    metrics.into_iter().map(|(key, label, value)| Metric { key, label, value, unit: 1.0 }).collect()
}
