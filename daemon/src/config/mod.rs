//! The daemon's validated config. `schema.rs` has the YAML keys, and `load.rs` reads and checks them
//! without touching any hardware.

mod load;
mod schema;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tutti_daemon_protocol::Endpoint;

pub(crate) const DRIVES_MAX: usize = 256;

/// A valid config. `docs/reference/daemon.md` describes every key, and `Display` prints their values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub(crate) endpoint: Endpoint,
    pub(crate) allow_remote: bool,
    /// By accelerator id.
    pub(crate) view_roots: BTreeMap<i32, PathBuf>,
    /// By device id.
    pub(crate) drives: BTreeMap<i32, DriveConfig>,
    pub(crate) queues_default: u32,
    pub(crate) queues_max: u32,
    pub(crate) heartbeat_interval_sec: u32,
    pub(crate) timeout_sec: u32,
    pub(crate) state_file: PathBuf,
    pub(crate) unmount_interval: Duration,
    pub(crate) unmount_attempts: u32,
    notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DriveConfig {
    pub(crate) source: Source,
    /// Where the drive is mounted, or the directory that serves as the drive.
    pub(crate) backing: PathBuf,
    /// The accelerators that may use it. Sorted, and never empty.
    pub(crate) allowed: Vec<i32>,
    pub(crate) queue_capacity: u32,
}

/// What a drive is. A PCI `address` is normalized to the form that sysfs uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Pci { address: String, namespace_id: u32, auto_mount: bool },
    Directory { create: bool },
}

impl Config {
    /// Warnings about keys that are deprecated or have no effect.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

/// The effective config, as `path = value` lines with the canonical key names.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |path: &str, value: &dyn fmt::Debug| writeln!(f, "{path} = {value:?}");
        line("grpc.endpoint", &self.endpoint.to_string())?;
        line("grpc.allow_remote", &self.allow_remote)?;
        for (index, (id, root)) in self.view_roots.iter().enumerate() {
            line(&format!("accelerators[{index}].accel_id"), id)?;
            line(&format!("accelerators[{index}].view_root"), root)?;
        }
        for (index, (id, drive)) in self.drives.iter().enumerate() {
            let at = |key| format!("nvmes[{index}].{key}");
            line(&at("device_id"), id)?;
            match &drive.source {
                Source::Directory { create } => line(&at("create"), create)?,
                Source::Pci { address, namespace_id, auto_mount } => {
                    line(&at("pci_addr"), address)?;
                    line(&at("namespace_id"), namespace_id)?;
                    line(&at("auto_mount"), auto_mount)?;
                }
            }
            line(&at("backing_mount_path"), &drive.backing)?;
            line(&at("allowed_accel_ids"), &drive.allowed)?;
            line(&at("queue_capacity"), &drive.queue_capacity)?;
        }
        line("queue_pool.default_per_client", &self.queues_default)?;
        line("queue_pool.max_per_client", &self.queues_max)?;
        line("lease.heartbeat_interval_sec", &self.heartbeat_interval_sec)?;
        line("lease.timeout_sec", &self.timeout_sec)?;
        line("lease.state_file", &self.state_file)?;
        line("unmount_retry.interval_ms", &self.unmount_interval.as_millis())?;
        line("unmount_retry.max", &self.unmount_attempts)
    }
}

#[cfg(test)]
pub(crate) mod tests;
