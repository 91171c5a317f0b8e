//! What a store tells its operator.

use serde::{Deserialize, Serialize};

use crate::statistics::Statistics;

/// What is in a store, on which drives, and who is using it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The store's random identity, in hexadecimal.
    pub id: String,
    /// Its state, and its counts since its owner opened it.
    #[serde(flatten)]
    pub statistics: Statistics,
    /// The bytes of the values that are present.
    pub bytes: u64,
    /// Hits as a share of the keys that gets have asked for, if there have been any.
    pub hit_rate: Option<f64>,
    /// Whether no drive has a problem.
    pub healthy: bool,
    /// In the order in which the owner lists them.
    pub drives: Vec<DriveStatus>,
    /// How many more drives have values of the store. The owner does not list them, so its first change
    /// expels them.
    pub unlisted_drives: u64,
    /// The URL of the last remote level that a process has opened it with.
    pub remote: Option<String>,
    /// Those that have values, the largest first.
    pub namespaces: Vec<NamespaceStatus>,
    /// The processes that have the store open, the owner first.
    pub processes: Vec<ProcessStatus>,
}

/// One drive of a [`Status`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DriveStatus {
    /// Its directory, as the owner sees it.
    pub name: String,
    /// What is wrong with it, and the remedy. `None` if it is healthy.
    pub problem: Option<String>,
    /// Its keys. `None` for a drive of a stripe or an erasure set, which has a piece of every value.
    pub keys: Option<u64>,
    /// What the store has reserved of it, if it holds whole values.
    pub used_bytes: Option<u64>,
    /// Its share of the capacity, if it holds whole values.
    pub capacity_bytes: Option<u64>,
}

/// One namespace of a [`Status`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NamespaceStatus {
    /// The first 256 bytes of its name. `None` if the store has only the name's hash, as in format 1.
    pub name: Option<String>,
    /// How many of its keys are present.
    pub keys: u64,
    /// The bytes of their values.
    pub bytes: u64,
}

/// One process of a [`Status`], as it describes itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessStatus {
    /// Its id in its own container.
    pub pid: u32,
    /// The name of its program.
    pub command: String,
    /// The name of its machine or container.
    pub host: String,
    /// `owner`, `writer`, `reader`, or `lookups` for one that moves no bytes.
    pub role: String,
}

impl ProcessStatus {
    pub(crate) fn current(role: &str) -> Self {
        let command = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        let host = rustix::system::uname().nodename().to_string_lossy().into();
        Self { pid: std::process::id(), command: command.trim().into(), host, role: role.into() }
    }
}

/// How far a [`verify`](crate::Store::verify) has come, and what it has found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    /// The bytes of the values that were present at its start.
    pub bytes_total: u64,
    /// The bytes of the values that it has checked.
    pub bytes_done: u64,
    /// How many values it has checked.
    pub keys: u64,
    /// How many failed their checks, and were dropped.
    pub damaged: u64,
    /// How many could not be read, and were kept.
    pub unreadable: u64,
    /// The problem of each drive that it could not check.
    pub unchecked_drives: Vec<String>,
    /// Whether it ran to its end.
    pub finished: bool,
}

impl Verification {
    /// Whether it has checked everything, and found nothing wrong.
    pub fn is_clean(&self) -> bool {
        self.finished && self.damaged + self.unreadable == 0 && self.unchecked_drives.is_empty()
    }
}
