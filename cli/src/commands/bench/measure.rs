//! The times, counts and latencies that a benchmark measures.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Map, Value, json};
use tutti::DriveCounts;

/// The latency quantiles that are reported: JSON key, label and quantile.
pub(super) const QUANTILES: [(&str, &str, f64); 3] =
    [("p50", "median", 0.5), ("p99", "p99", 0.99), ("p999", "p99.9", 0.999)];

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

/// A result that is specific to one workload.
#[derive(Clone, Copy)]
pub(super) struct Metric {
    /// The key in the JSON report.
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

/// The results of one round's timed part, or the total of several rounds.
#[derive(Clone, Default)]
pub(super) struct Measurement {
    pub(super) elapsed: Duration,
    /// The CPU time of all the process's threads, including the kernel's io_uring workers.
    pub(super) cpu: Duration,
    pub(super) bytes: u64,
    pub(super) operations: u64,
    pub(super) latencies: Latencies,
    /// Each drive's traffic, as the backend counts it.
    pub(super) drives: Vec<Traffic>,
    pub(super) metrics: Vec<Metric>,
}

impl Measurement {
    /// Runs `work`, and adds the elapsed time and the CPU time that it took.
    pub(super) fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (cpu, start) = (cpu_time(), Instant::now());
        let result = work();
        self.elapsed += start.elapsed();
        self.cpu += cpu_time().saturating_sub(cpu);
        result
    }

    /// Adds each drive's traffic between two readings of the backend's counters.
    pub(super) fn add_counts(&mut self, before: &[DriveCounts], after: &[DriveCounts]) {
        self.add_traffic(before.iter().zip(after).map(|(before, after)| Traffic {
            commands: after.commands.saturating_sub(before.commands),
            bytes: after.bytes.saturating_sub(before.bytes),
        }));
    }

    fn add_traffic(&mut self, drives: impl ExactSizeIterator<Item = Traffic>) {
        self.drives.resize(self.drives.len().max(drives.len()), Traffic::default());
        for (total, more) in self.drives.iter_mut().zip(drives) {
            total.commands += more.commands;
            total.bytes += more.bytes;
        }
    }

    /// Adds up `rounds`. Their `metrics` are averaged instead.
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
        for (index, &metric) in rounds[0].metrics.iter().enumerate() {
            let sum: f64 = rounds.iter().map(|round| round.metrics[index].value).sum();
            total.metrics.push(Metric { value: sum / rounds.len() as f64, ..metric });
        }
        total
    }

    pub(super) fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64()
    }

    pub(super) fn gb_per_second(&self) -> f64 {
        self.per_second(self.bytes) / 1e9
    }

    pub(super) fn cpu_seconds_per_gb(&self) -> Option<f64> {
        (self.bytes > 0).then(|| self.cpu.as_secs_f64() / (self.bytes as f64 / 1e9))
    }

    pub(super) fn json(&self, verified: bool) -> Value {
        let latency = QUANTILES.map(|(key, _, at)| (key.into(), self.latencies.micros(at).into()));
        let drives = self.drives.iter().map(|drive| {
            let [bytes, commands] = [drive.bytes, drive.commands].map(|n| self.per_second(n));
            json!({"bytes_per_second": bytes, "commands_per_second": commands})
        });
        let mut json = json!({
            "seconds": self.elapsed.as_secs_f64(),
            "bytes": self.bytes,
            "operations": self.operations,
            "bytes_per_second": self.per_second(self.bytes),
            "iops": self.per_second(self.operations),
            "cpu_seconds_per_gb": self.cpu_seconds_per_gb(),
            "latency_us": Map::from_iter(latency),
            "drives": Vec::from_iter(drives),
            "verified": verified,
        });
        self.metrics.iter().for_each(|metric| json[metric.key] = metric.value.into());
        json
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
