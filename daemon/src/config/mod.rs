//! The daemon's config, validated. Reading it touches no hardware.

mod dump;
mod schema;
mod validate;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tutti_daemon_protocol::Endpoint;
use tutti_sdk::{Code, Error, Result};

pub(crate) const DRIVES_MAX: usize = 256;

/// A valid config. `docs/daemon.md` describes every key, and `Display` prints their values.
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
    pub(crate) backing: PathBuf,
    /// Sorted, and never empty.
    pub(crate) allowed: Vec<i32>,
    pub(crate) queue_capacity: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// `address` is spelt as in sysfs.
    Pci {
        address: String,
        namespace_id: u32,
        auto_mount: bool,
    },
    Directory {
        create: bool,
    },
}

impl Config {
    /// Reads a YAML file. Its relative paths start at the file's directory or, for a pipe, at the
    /// working directory. Every failure is [`Code::InvalidArgument`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (document, dir) = tutti_yaml::read_file(path.as_ref())?;
        // A restart knows each drive by its path, however the config's own path is spelt.
        let dir = Path::new(".").join(dir.unwrap_or(".".as_ref())).canonicalize().map_err(|e| {
            Code::InvalidArgument
                .error(Error::io("cannot find the config's directory", &e).message())
        })?;
        validate::config(tutti_sdk::config::parse("", &document)?, &dir)
    }

    /// Remarks on keys that are deprecated or have no effect.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

#[cfg(test)]
pub(crate) mod tests;
