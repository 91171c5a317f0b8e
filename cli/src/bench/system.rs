//! The machine that a benchmark ran on. What it does not tell is reported as unknown.

use std::fs;
use std::num::NonZero;

use serde::Serialize;
use tutti::{ByteSize, Code, PluginInfo, Result, StorageRuntime};

use super::drive::{Drive, topology};

#[derive(Serialize)]
pub(super) struct System {
    pub(super) cpu: Option<String>,
    pub(super) cores: usize,
    pub(super) memory_bytes: Option<u64>,
    pub(super) kernel: String,
    pub(super) gpu: Option<Gpu>,
    pub(super) drives: Vec<Drive>,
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

impl System {
    /// Call it after the rounds, so that it has every fallback that they took.
    pub(super) fn describe(
        runtime: &StorageRuntime,
        backend: &str,
        drives: &[Drive],
    ) -> Result<Self> {
        let statistics = runtime.statistics()?.into_iter().find(|each| each.backend == backend);
        let (engine, fallbacks) = statistics.map(|s| (s.engine, s.fallbacks)).unwrap_or_default();
        let gpu = match runtime.spec().accel_id() {
            id @ 0.. => tutti::accelerators()?.into_iter().nth(id as usize).map(|gpu| Gpu {
                id,
                name: gpu.name,
                memory_bytes: gpu.memory_bytes,
            }),
            _ => None,
        };
        Ok(Self {
            gpu,
            drives: drives.to_vec(),
            topology: topology(drives),
            plugins: runtime.spec().plugins().to_vec(),
            engine,
            fallbacks,
            ..Self::machine()
        })
    }

    /// With no backend, drive or GPU in use.
    pub(super) fn machine() -> Self {
        let uname = rustix::system::uname();
        let kernel = [uname.sysname(), uname.release(), uname.machine()];
        Self {
            cpu: field("/proc/cpuinfo", "model name"),
            cores: cores(),
            memory_bytes: meminfo_bytes("MemTotal"),
            kernel: kernel.map(|part| part.to_string_lossy()).join(" "),
            gpu: None,
            drives: Vec::new(),
            topology: topology(&[]),
            version: env!("CARGO_PKG_VERSION"),
            build: env!("TUTTI_BUILD"),
            plugins: Vec::new(),
            engine: String::new(),
            fallbacks: Vec::new(),
        }
    }
}

pub(super) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

fn field(file: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

fn meminfo_bytes(key: &str) -> Option<u64> {
    Some(field("/proc/meminfo", key)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// Allocating more than there is would succeed, and then the kernel would kill some process.
pub(super) fn check_memory(bytes: u64) -> Result<()> {
    match meminfo_bytes("MemAvailable") {
        Some(available) if bytes > available => Err(Code::ResourceExhausted.error(format!(
            "the benchmark needs {} of memory, and {} is available; make it smaller",
            ByteSize(bytes),
            ByteSize(available)
        ))),
        _ => Ok(()),
    }
}
