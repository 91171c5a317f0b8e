//! The machine that a benchmark ran on. What it does not tell is reported as unknown.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statvfs, statx};
use serde::Serialize;
use tutti::{ByteSize, Code, Error, PluginInfo, Result, StorageRuntime};

const SECTOR_BYTES: u64 = 512;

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

/// A directory that holds objects, and what is under it.
#[derive(Clone, Serialize)]
pub(super) struct Drive {
    pub(super) directory: String,
    pub(super) filesystem: Option<String>,
    pub(super) device: Option<String>,
    pub(super) model: Option<String>,
    #[serde(skip)]
    sysfs: PathBuf,
    #[serde(skip)]
    free_bytes: u64,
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

fn topology(drives: &[Drive]) -> &'static str {
    let mut remote: Vec<_> = drives.iter().filter(|d| d.is_remote()).map(|d| &d.device).collect();
    remote.sort();
    remote.dedup();
    match remote.len() {
        0 => "single-end",
        1 => "end-to-end",
        _ => "multi-end",
    }
}

fn field(file: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

fn meminfo_bytes(key: &str) -> Option<u64> {
    Some(field("/proc/meminfo", key)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

impl Drive {
    pub(super) fn describe(directory: &Path) -> Result<Self> {
        let failed = |errno: rustix::io::Errno| {
            Error::io(
                format_args!("cannot use the directory {}", directory.display()),
                &errno.into(),
            )
        };
        let status = statx(CWD, directory, AtFlags::empty(), StatxFlags::MNT_ID).map_err(failed)?;
        let space = statvfs(directory).map_err(failed)?;
        let (major, minor) = (status.stx_dev_major, status.stx_dev_minor);
        let sysfs = PathBuf::from(format!("/sys/dev/block/{major}:{minor}"));
        let (filesystem, device) = mount(status.stx_mnt_id).unzip();
        Ok(Self {
            directory: directory.display().to_string(),
            filesystem,
            device,
            model: device_attribute(&sysfs, "model"),
            sysfs,
            free_bytes: space.f_bavail.saturating_mul(space.f_frsize),
        })
    }

    /// The block device's name, and the bytes that it has read and written since it appeared.
    pub(super) fn traffic(&self) -> Option<(String, u64)> {
        let text = fs::read_to_string(self.sysfs.join("stat")).ok()?;
        let sectors = |column| text.split_whitespace().nth(column)?.parse::<u64>().ok();
        Some((self.device.clone()?, (sectors(2)? + sectors(6)?) * SECTOR_BYTES))
    }

    fn is_remote(&self) -> bool {
        let network = ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre"];
        let transport = device_attribute(&self.sysfs, "transport");
        self.filesystem.as_deref().is_some_and(|name| network.contains(&name))
            || matches!(transport.as_deref(), Some("tcp" | "rdma" | "fc"))
    }
}

/// A partition has its disk's attributes one level up.
fn device_attribute(sysfs: &Path, name: &str) -> Option<String> {
    let read = |device: &str| fs::read_to_string(sysfs.join(device).join(name)).ok();
    Some(read("device").or_else(|| read("../device"))?.trim().to_owned())
}

/// The filesystem type and source of a mount.
fn mount(id: u64) -> Option<(String, String)> {
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    let (mounts, start) = (String::from_utf8_lossy(&mounts), format!("{id} "));
    let line = mounts.lines().find(|line| line.starts_with(&start))?;
    let mut fields = line.split_once(" - ")?.1.split(' ').map(String::from);
    Some((fields.next()?, fields.next()?))
}

/// Refuses to spread `stored_bytes` over drives that lack the space. Gives how many of those bytes
/// would be kept in memory.
pub(super) fn check_space(drives: &[Drive], stored_bytes: u64) -> Result<u64> {
    let share = stored_bytes.div_ceil(drives.len().max(1) as u64);
    for drive in drives {
        let sharers = drives.iter().filter(|other| other.sysfs == drive.sysfs).count();
        let needed = share.saturating_mul(sharers as u64);
        if needed > drive.free_bytes {
            return Err(Code::ResourceExhausted.error(format!(
                "{}: the benchmark needs {} on this filesystem, and {} is free; make it smaller or \
                 pass another --directory",
                drive.directory,
                ByteSize(needed),
                ByteSize(drive.free_bytes)
            )));
        }
    }
    let in_memory = drives.iter().filter(|drive| drive.filesystem.as_deref() == Some("tmpfs"));
    Ok(share.saturating_mul(in_memory.count() as u64))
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
