//! A benchmark's figures, with all that is needed to judge them.

use serde::Serialize;
use serde_json::{Map, Value, json};
use tutti::{ByteSize, Result};

use super::measure::Measurement;
use super::page::{Chart, Outputs, Page};
use super::rig::Rig;
use super::system::System;

const QUANTILES: [(&str, &str, f64); 3] =
    [("p50", "median", 0.5), ("p99", "p99", 0.99), ("p999", "p99.9", 0.999)];

pub(super) struct Report<'a, P> {
    pub(super) workload: &'static str,
    /// The workload in words, a line each.
    pub(super) description: Vec<String>,
    /// The workload's flags, with defaults filled in.
    pub(super) parameters: &'a P,
    /// What `iops` counts, in the plural.
    pub(super) operations: &'static str,
    /// What a latency is the time of.
    pub(super) latency_of: &'static str,
    /// What was compared with the expected bytes, unless nothing was.
    pub(super) verified: Option<&'static str>,
    pub(super) rounds: &'a [Measurement],
}

impl<P: Serialize> Report<'_, P> {
    pub(super) fn print(&self, rig: &Rig, outputs: &Outputs) -> Result<()> {
        let system = System::describe(&rig.runtime, &rig.backend.id, &rig.drives)?;
        let total = Measurement::total(self.rounds);
        let json = json!({
            "system": system,
            "config": {
                "workload": self.workload,
                "parameters": self.parameters,
                "backend": rig.backend,
                "spec": rig.runtime.spec(),
            },
            "rounds": self.rounds.iter().map(|round| self.json(round)).collect::<Vec<_>>(),
            "summary": self.json(&total),
        });
        let page = Page {
            workload: self.workload,
            setting: self.setting(rig, &system),
            figures: self.figures(&total),
            number_columns: (1..=self.rounds.len() + 1).collect(),
            verdict: match self.verified {
                Some(what) => format!("Verified: {what}."),
                None => "Not verified: the bytes were not compared.".into(),
            },
            charts: self.charts(&total),
            json,
        };
        page.publish(outputs)
    }

    fn charts(&self, total: &Measurement) -> Vec<Chart> {
        let by_round = |title: String, figure: fn(&Measurement) -> f64| {
            let bars = self
                .rounds
                .iter()
                .zip(1..)
                .map(|(m, number)| (format!("Round {number}"), figure(m)));
            Chart { title, bars: bars.collect() }
        };
        let rate = match total.bytes {
            0 => {
                by_round(format!("{} per second", self.operations), |m| m.per_second(m.operations))
            }
            _ => by_round("Throughput, GB/s".into(), |m| m.per_second(m.bytes) / 1e9),
        };
        let latencies = QUANTILES.map(|(_, name, at)| (name.into(), total.latencies.micros(at)));
        let drives = total.drives.iter().enumerate();
        let drives =
            drives.map(|(n, one)| (format!("Drive {n}"), total.per_second(one.bytes) / 1e9));
        let mut charts =
            vec![rate, Chart { title: format!("{}, us", self.latency_of), bars: latencies.into() }];
        charts.extend(
            (drives.len() > 1)
                .then(|| Chart { title: "Each drive, GB/s".into(), bars: drives.collect() }),
        );
        charts
    }

    fn json(&self, measured: &Measurement) -> Value {
        measurement_json(measured, self.verified.is_some())
    }

    fn setting(&self, rig: &Rig, system: &System) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        let mut row = |label: &str, text: String| rows.push(vec![label.to_owned(), text]);
        for (index, line) in self.description.iter().enumerate() {
            row(if index == 0 { "Workload" } else { "" }, line.clone());
        }
        let System { engine, topology, .. } = system;
        row("Backend", format!("{}, engine {engine}, {topology}", rig.backend.contract));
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
                (drive.filesystem.as_deref().unwrap_or("raw"), known(&drive.device));
            let text = format!("{}, {kind} on {device}{model}{remote}", drive.path);
            row(&format!("Drive {}", drive.index), text);
        }
        rows.extend(system.machine_rows());
        rows
    }

    fn figures(&self, total: &Measurement) -> Vec<Vec<String>> {
        let names = (1..=self.rounds.len()).map(|number| format!("Round {number}"));
        let mut rows = vec![[String::new()].into_iter().chain(names).collect::<Vec<_>>()];
        rows[0].push("Overall".into());
        let mut row = |label: String, figure: &dyn Fn(&Measurement) -> f64| {
            let cells = self.rounds.iter().chain([total]).map(|each| rounded(figure(each)));
            rows.push([label].into_iter().chain(cells).collect());
        };
        if total.bytes > 0 {
            row("Throughput, GB/s".into(), &|m| m.per_second(m.bytes) / 1e9);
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
        for (index, extra) in total.extras.iter().enumerate() {
            row(extra.label.into(), &|m| m.extras[index].value / extra.unit);
        }
        rows
    }
}

impl System {
    /// The lines of a report that every workload has.
    pub(super) fn machine_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        let mut row = |label: &str, text: String| rows.push(vec![label.to_owned(), text]);
        row("CPU", format!("{}, {} cores", known(&self.cpu), self.cores));
        row("Memory", known(&self.memory_bytes.map(|bytes| ByteSize(bytes).to_string())));
        let gpu = self.gpu.as_ref();
        let gpu =
            gpu.map(|gpu| format!("{}: {}, {}", gpu.id, gpu.name, ByteSize(gpu.memory_bytes)));
        row("GPU", gpu.unwrap_or_else(|| "not used".into()));
        row("Kernel", self.kernel.clone());
        row("Build", format!("tutti {}, {}", self.version, self.build));
        if cfg!(debug_assertions) {
            row("", "a debug build: use --release for figures that mean something".into());
        }
        rows
    }
}

fn known(text: &Option<String>) -> String {
    text.clone().unwrap_or_else(|| "unknown".into())
}

pub(super) fn measurement_json(measured: &Measurement, verified: bool) -> Value {
    let latency = QUANTILES.map(|(key, _, at)| (key.into(), measured.latencies.micros(at).into()));
    let drives = measured.drives.iter().map(|drive| {
        let [bytes, commands] = [drive.bytes, drive.commands].map(|n| measured.per_second(n));
        json!({"bytes_per_second": bytes, "commands_per_second": commands})
    });
    let mut figures = json!({
        "seconds": measured.elapsed.as_secs_f64(),
        "bytes": measured.bytes,
        "operations": measured.operations,
        "bytes_per_second": measured.per_second(measured.bytes),
        "iops": measured.per_second(measured.operations),
        "cpu_seconds_per_gb": measured.cpu_seconds_per_gb(),
        "latency_us": Map::from_iter(latency),
        "drives": Vec::from_iter(drives),
        "verified": verified,
    });
    measured.extras.iter().for_each(|extra| figures[extra.key] = extra.value.into());
    figures
}

/// At least three significant digits, down to a thousandth.
pub(super) fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
