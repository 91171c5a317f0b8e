//! Looking after backends that keep redundancy.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How much of a backend's redundancy is left. Start from the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Health {
    /// Its drives, in the order of the config.
    pub drives: Vec<DriveHealth>,
    /// How many objects it has.
    pub objects: u64,
    /// How many of them can be read, but have lost some redundancy.
    pub degraded_objects: u64,
    /// Those that cannot be opened.
    pub failed_objects: Findings,
}

impl Health {
    /// Whether no drive and no object has a problem.
    pub fn is_healthy(&self) -> bool {
        self.drives.iter().all(|drive| drive.problem.is_none())
            && self.degraded_objects + self.failed_objects.count == 0
    }
}

/// One drive of a [`Health`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DriveHealth {
    /// What the operator knows it by, such as its path.
    pub name: String,
    /// What is wrong with it, and the remedy.
    pub problem: Option<String>,
}

impl DriveHealth {
    /// A drive that is well, or has `problem`.
    pub fn new(name: impl Into<String>, problem: Option<String>) -> Self {
        Self { name: name.into(), problem }
    }
}

/// Objects that something is wrong with: all are counted, and the first 100 are described.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Findings {
    /// How many there are.
    pub count: u64,
    /// Each gives a name, the cause and the remedy.
    pub messages: Vec<String>,
}

impl Findings {
    /// Adds an object.
    pub fn add(&mut self, message: impl Into<String>) {
        self.count += 1;
        if self.messages.len() < 100 {
            self.messages.push(message.into());
        }
    }
}

/// Work that restores a backend's redundancy, beside its other I/O.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Maintenance {
    /// Verify every stored byte, and repair what is wrong. Needs [`SCRUB`](crate::Capability::SCRUB).
    Scrub,
    /// Write what drives are known to lack. Needs [`REBUILD`](crate::Capability::REBUILD).
    Rebuild,
    /// Take these empty directories in place of the drives that were there, and then rebuild. Needs
    /// [`REBUILD`](crate::Capability::REBUILD).
    Replace(Vec<PathBuf>),
}

/// How far a [`Maintenance`] has come. It starts as the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes of objects that this run has to go through.
    pub bytes_total: u64,
    /// Those that it has gone through.
    pub bytes_done: u64,
    /// The bytes that it has rewritten on drives.
    pub bytes_repaired: u64,
    /// Objects that it could not check or could not repair.
    pub failed_objects: Findings,
    /// Whether it is over.
    pub finished: bool,
    /// The backend's own note of where to go on. Empty at the start.
    pub cursor: String,
}
