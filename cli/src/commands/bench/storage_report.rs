//! Builds the report of a workload that ran on a [`Harness`]: every workload but `ec`.

use serde_json::{Value, json};
use tutti::Result;

use super::harness::Harness;
use super::measure::{Measurement, QUANTILES};
use super::system::{SystemInfo, or_unknown};
use crate::report::{Chart, OutputArgs, Report, rounded};

pub(super) struct StorageReport<'a> {
    pub(super) workload: &'static str,
    /// Lines of text that describe the workload.
    pub(super) description: Vec<String>,
    /// The workload's flags, with defaults filled in.
    pub(super) parameters: Value,
    /// What `iops` counts, in the plural.
    pub(super) operations: &'static str,
    /// What each latency sample times, such as `Batch`.
    pub(super) latency_of: &'static str,
    /// Which bytes were verified, if any.
    pub(super) verified: Option<&'static str>,
    pub(super) rounds: &'a [Measurement],
}

impl StorageReport<'_> {
    pub(super) fn print(&self, harness: &Harness, outputs: &OutputArgs) -> Result<()> {
        let system = SystemInfo::describe(&harness.runtime, &harness.backend.id, &harness.drives)?;
        let (total, verified) = (Measurement::total(self.rounds), self.verified.is_some());
        let json = json!({
            "system": system,
            "config": {
                "workload": self.workload,
                "parameters": self.parameters,
                "backend": harness.backend,
                "spec": harness.runtime.spec(),
            },
            "rounds": self.rounds.iter().map(|round| round.json(verified)).collect::<Vec<_>>(),
            "summary": total.json(verified),
        });
        let report = Report {
            command: format!("bench {}", self.workload),
            setup: self.setup(harness, &system),
            results: self.results(&total),
            number_columns: (1..=self.rounds.len() + 1).collect(),
            footnote: match self.verified {
                Some(what) => format!("Verified: {what}."),
                None => "Not verified: the bytes were not compared.".into(),
            },
            charts: self.charts(&total),
            json,
        };
        report.print(outputs)
    }

    fn charts(&self, total: &Measurement) -> Vec<Chart> {
        let (title, rate): (_, fn(&Measurement) -> f64) = match total.bytes {
            0 => (format!("{} per second", self.operations), |m| m.per_second(m.operations)),
            _ => ("Throughput, GB/s".into(), Measurement::gb_per_second),
        };
        let rounds = self.rounds.iter().zip(1..).map(|(m, n)| (format!("Round {n}"), rate(m)));
        let latencies = QUANTILES.map(|(_, name, at)| (name.into(), total.latencies.micros(at)));
        let mut charts = vec![
            Chart { title, bars: rounds.collect() },
            Chart { title: format!("{}, us", self.latency_of), bars: latencies.into() },
        ];
        if total.drives.len() > 1 {
            let rates = total.drives.iter().map(|drive| total.per_second(drive.bytes) / 1e9);
            let bars = rates.enumerate().map(|(n, rate)| (format!("Drive {n}"), rate)).collect();
            charts.push(Chart { title: "Each drive, GB/s".into(), bars });
        }
        charts
    }

    fn setup(&self, harness: &Harness, system: &SystemInfo) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        let mut row = |label: &str, text: String| rows.push(vec![label.to_owned(), text]);
        for (index, line) in self.description.iter().enumerate() {
            row(if index == 0 { "Workload" } else { "" }, line.clone());
        }
        let SystemInfo { engine, topology, .. } = system;
        row("Backend", format!("{}, engine {engine}, {topology}", harness.backend.contract));
        system.fallbacks.iter().for_each(|fallback| row("Fallback", fallback.clone()));
        if system.fallbacks.is_empty() {
            row("Fallbacks", "none".into());
        }
        for plugin in &system.plugins {
            row("Plugin", format!("{} {}, {}", plugin.name, plugin.version, plugin.origin));
        }
        for drive in &system.drives {
            let model = drive.model.as_ref().map_or(String::new(), |model| format!(" ({model})"));
            let remote = drive.remote.as_ref().map_or(String::new(), |to| format!(", over {to}"));
            let (kind, device) =
                (drive.filesystem.as_deref().unwrap_or("raw"), or_unknown(&drive.device));
            let text = format!("{}, {kind} on {device}{model}{remote}", drive.path);
            row(&format!("Drive {}", drive.index), text);
        }
        rows.extend(system.machine_rows());
        rows
    }

    fn results(&self, total: &Measurement) -> Vec<Vec<String>> {
        let names = (1..=self.rounds.len()).map(|number| format!("Round {number}"));
        let mut rows = vec![[String::new()].into_iter().chain(names).collect::<Vec<_>>()];
        rows[0].push("Overall".into());
        let mut row = |label: String, value: &dyn Fn(&Measurement) -> f64| {
            let cells = self.rounds.iter().chain([total]).map(|each| rounded(value(each)));
            rows.push([label].into_iter().chain(cells).collect());
        };
        if total.bytes > 0 {
            row("Throughput, GB/s".into(), &|m| m.gb_per_second());
        }
        for n in 0..total.drives.len() {
            row(format!("  drive {n}"), &|m| m.per_second(m.drives[n].bytes) / 1e9);
        }
        row(format!("{} per second", self.operations), &|m| m.per_second(m.operations));
        for n in 0..total.drives.len() {
            row(format!("  drive {n}, commands"), &|m| m.per_second(m.drives[n].commands));
        }
        if total.bytes > 0 {
            row("CPU seconds per GB".into(), &|m| m.cpu_seconds_per_gb().unwrap_or(0.0));
        }
        for (_, name, at) in QUANTILES {
            row(format!("{} {name}, us", self.latency_of), &|m| m.latencies.micros(at));
        }
        for (index, metric) in total.metrics.iter().enumerate() {
            row(metric.label.into(), &|m| m.metrics[index].value / metric.unit);
        }
        rows
    }
}
