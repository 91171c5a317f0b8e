//! `--beside-writes`: writes that saturate the drives while a benchmark runs.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use tutti::{Direction, MemoryKind, Result};

use crate::commands::bench::harness::{Harness, join, spawn};
use crate::commands::bench::measure::{Measurement, Metric};
use crate::commands::bench::pattern::Pattern;

pub(super) const BYTES: usize = 64 << 20;
const REQUEST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum WritePriority {
    Background,
    Foreground,
}

/// How many bytes the competing writer has written so far.
pub(super) struct BytesWritten(AtomicU64);

impl BytesWritten {
    /// Runs `timed`, and adds the rate of the competing writes during it to `metrics`.
    pub(super) fn record_rate<T>(&self, metrics: &mut Vec<Metric>, timed: impl FnOnce() -> T) -> T {
        let (before, start) = (self.0.load(Relaxed), Instant::now());
        let result = timed();
        let value = (self.0.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64();
        let (key, label) = ("rival_bytes_per_second", "Writes beside them, GB/s");
        metrics.push(Metric { key, label, value, unit: 1e9 });
        result
    }
}

/// Keeps two batches of writes in flight while `round` runs, and then verifies them.
pub(super) fn run_during(
    harness: &Harness,
    priority: WritePriority,
    round: impl FnOnce(&BytesWritten) -> Result<Measurement>,
) -> Result<Measurement> {
    let (object, pattern) = (harness.create("rival", BYTES)?, Pattern::random());
    harness.fill(&object, Pattern::random())?;
    let mut memory = harness.runtime.allocate(BYTES, MemoryKind::Host)?;
    pattern.at(0).fill(memory.bytes_mut()?);
    let request = |at: usize| {
        let write = object.request(Direction::Write, at as u64, &memory, at..at + REQUEST_BYTES);
        if priority == WritePriority::Background { write.in_background() } else { write }
    };
    let requests: Vec<_> = (0..BYTES).step_by(REQUEST_BYTES).map(request).collect();
    let (first, second) = requests.split_at(requests.len() / 2);
    let (stop, written) = (AtomicBool::new(false), BytesWritten(AtomicU64::new(0)));
    let write = || {
        let mut older = harness.runtime.submit(first)?;
        for half in [second, first].iter().cycle() {
            std::mem::replace(&mut older, harness.runtime.submit(half)?).wait().status()?;
            written.0.fetch_add(BYTES as u64 / 2, Relaxed);
            if stop.load(Relaxed) {
                break;
            }
        }
        older.wait().status()
    };
    let measured = thread::scope(|scope| {
        let (writer, measured) = (spawn(scope, write)?, round(&written));
        stop.store(true, Relaxed);
        join(writer).and(measured)
    })?;
    harness.verify(&object, REQUEST_BYTES, &|block| pattern.at((block * REQUEST_BYTES) as u64))?;
    Ok(measured)
}
