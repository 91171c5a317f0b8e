//! What is counted while the clock runs.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};

use super::rig::Rig;

/// Latencies in nanoseconds, up to an hour. Recording one allocates nothing.
#[derive(Clone)]
pub(super) struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are constants"))
    }
}

impl Latencies {
    #[inline]
    pub(super) fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    pub(super) fn count(&self) -> u64 {
        self.0.len()
    }

    pub(super) fn micros(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }
}

/// A figure that only one workload has.
#[derive(Clone, Copy)]
pub(super) struct Extra {
    /// Its name in JSON.
    pub(super) key: &'static str,
    pub(super) label: &'static str,
    pub(super) value: f64,
    /// The text report divides by this, to match the unit in the label.
    pub(super) unit: f64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) commands: u64,
    pub(super) bytes: u64,
}

/// The timed part of a round, or of several.
#[derive(Clone, Default)]
pub(super) struct Measurement {
    pub(super) elapsed: Duration,
    /// Of every thread of the process, the kernel's io_uring workers included.
    pub(super) cpu: Duration,
    pub(super) bytes: u64,
    pub(super) operations: u64,
    pub(super) latencies: Latencies,
    /// By the backend's count, for each of its drives.
    pub(super) drives: Vec<Traffic>,
    pub(super) extras: Vec<Extra>,
}

impl Measurement {
    /// Runs `work`, and adds the time, CPU time and drive traffic that it took.
    pub(super) fn time<T>(&mut self, rig: Option<&Rig>, work: impl FnOnce() -> T) -> T {
        let traffic = || rig.map(Rig::drive_counts).unwrap_or_default();
        let (before, cpu, start) = (traffic(), cpu_time(), Instant::now());
        let result = work();
        self.elapsed += start.elapsed();
        self.cpu += cpu_time().saturating_sub(cpu);
        self.add_traffic(before.iter().zip(traffic()).map(|(before, after)| Traffic {
            commands: after.commands.saturating_sub(before.commands),
            bytes: after.bytes.saturating_sub(before.bytes),
        }));
        result
    }

    fn add_traffic(&mut self, drives: impl ExactSizeIterator<Item = Traffic>) {
        self.drives.resize(self.drives.len().max(drives.len()), Traffic::default());
        for (total, more) in self.drives.iter_mut().zip(drives) {
            total.commands += more.commands;
            total.bytes += more.bytes;
        }
    }

    /// All of `rounds` as one. Extras are averaged.
    pub(super) fn total(rounds: &[Self]) -> Self {
        let mut total = Self::default();
        for round in rounds {
            total.elapsed += round.elapsed;
            total.cpu += round.cpu;
            total.bytes += round.bytes;
            total.operations += round.operations;
            total.latencies.add(&round.latencies);
            total.add_traffic(round.drives.iter().copied());
        }
        for (index, &extra) in rounds[0].extras.iter().enumerate() {
            let sum: f64 = rounds.iter().map(|round| round.extras[index].value).sum();
            total.extras.push(Extra { value: sum / rounds.len() as f64, ..extra });
        }
        total
    }

    pub(super) fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64()
    }

    pub(super) fn cpu_seconds_per_gb(&self) -> Option<f64> {
        (self.bytes > 0).then(|| self.cpu.as_secs_f64() / (self.bytes as f64 / 1e9))
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
