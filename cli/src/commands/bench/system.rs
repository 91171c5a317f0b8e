//! Describes the machine that a benchmark ran on.

use std::num::NonZero;

use serde::Serialize;
use tutti::{ByteSize, PluginInfo, Result, StorageRuntime};

use super::drive::{DriveInfo, topology};
use crate::machine::memory;
use crate::machine::sysroot::SysRoot;

#[derive(Default, Serialize)]
pub(super) struct SystemInfo {
    pub(super) cpu: Option<String>,
    pub(super) cores: usize,
    pub(super) memory_bytes: Option<u64>,
    pub(super) kernel: String,
    pub(super) gpu: Option<Gpu>,
    pub(super) drives: Vec<DriveInfo>,
    pub(super) topology: &'static str,
    pub(super) version: &'static str,
    pub(super) build: &'static str,
    pub(super) plugins: Vec<PluginInfo>,
    pub(super) engine: String,
    pub(super) fallbacks: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Gpu {
    pub(super) id: i32,
    pub(super) name: String,
    pub(super) memory_bytes: u64,
}

impl SystemInfo {
    /// Call this after the rounds, so that it includes every fallback that they caused.
    pub(super) fn describe(
        runtime: &StorageRuntime,
        backend: &str,
        drives: &[DriveInfo],
    ) -> Result<Self> {
        let statistics = runtime.statistics()?.into_iter().find(|each| each.backend == backend);
        let (engine, fallbacks) = statistics.map(|s| (s.engine, s.fallbacks)).unwrap_or_default();
        let id = runtime.spec().accel_id();
        let gpu = if id < 0 { None } else { tutti::accelerators()?.into_iter().nth(id as usize) };
        Ok(Self {
            gpu: gpu.map(|gpu| Gpu { id, name: gpu.name, memory_bytes: gpu.memory_bytes }),
            drives: drives.to_vec(),
            topology: topology(drives),
            plugins: runtime.spec().plugins().to_vec(),
            engine,
            fallbacks,
            ..Self::machine()
        })
    }

    /// Describes the machine alone, with no backend, drive or GPU.
    pub(super) fn machine() -> Self {
        let root = SysRoot::default();
        let model = root.field("proc/cpuinfo", "model name");
        let uname = rustix::system::uname();
        let kernel = [uname.sysname(), uname.release(), uname.machine()];
        Self {
            cpu: model.map(|line| line.trim_start_matches(':').trim().into()),
            cores: cores(),
            memory_bytes: root.memory_bytes("MemTotal"),
            kernel: kernel.map(|part| part.to_string_lossy()).join(" "),
            topology: topology(&[]),
            version: env!("CARGO_PKG_VERSION"),
            build: env!("TUTTI_BUILD"),
            ..Self::default()
        }
    }

    /// The rows about the machine, which every workload's report has.
    pub(super) fn machine_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        let mut row = |label: &str, text: String| rows.push(vec![label.to_owned(), text]);
        row("CPU", format!("{}, {} cores", or_unknown(&self.cpu), self.cores));
        row("Memory", or_unknown(&self.memory_bytes.map(|bytes| ByteSize(bytes).to_string())));
        let describe =
            |gpu: &Gpu| format!("{}: {}, {}", gpu.id, gpu.name, ByteSize(gpu.memory_bytes));
        row("GPU", self.gpu.as_ref().map_or_else(|| "not used".into(), describe));
        row("Kernel", self.kernel.clone());
        row("Build", format!("tutti {}, {}", self.version, self.build));
        if cfg!(debug_assertions) {
            row("", "a debug build: use --release for figures that mean something".into());
        }
        rows
    }
}

pub(super) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

pub(super) fn check_memory(bytes: u64) -> Result<()> {
    memory::check_available(bytes, "the benchmark", "make it smaller")
}

pub(super) fn or_unknown(text: &Option<String>) -> String {
    text.clone().unwrap_or_else(|| "unknown".into())
}
