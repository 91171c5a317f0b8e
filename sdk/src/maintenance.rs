//! Health reports and repair tasks, for backends that store data redundantly.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How much of a backend's redundancy is left. Start from the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Health {
    /// The backend's drives, in the order of the config.
    pub drives: Vec<DriveHealth>,
    /// How many objects the backend has.
    pub objects: u64,
    /// How many objects can be read, but have lost some redundancy.
    pub degraded_objects: u64,
    /// The objects that cannot be opened.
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
    /// A name that the operator recognises, such as the drive's path.
    pub name: String,
    /// What is wrong with the drive, and the remedy. `None` if it is healthy.
    pub problem: Option<String>,
}

impl DriveHealth {
    /// A drive with this `problem`, or a healthy one for `None`.
    pub fn new(name: impl Into<String>, problem: Option<String>) -> Self {
        Self { name: name.into(), problem }
    }
}

/// A list of faulty objects. All are counted, and the first 100 are described.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Findings {
    /// How many objects are faulty.
    pub count: u64,
    /// One message per object, with its name, the cause and the remedy.
    pub messages: Vec<String>,
}

impl Findings {
    /// Counts a faulty object, and keeps its message if there is room.
    pub fn add(&mut self, message: impl Into<String>) {
        self.count += 1;
        if self.messages.len() < 100 {
            self.messages.push(message.into());
        }
    }
}

/// A task that restores a backend's redundancy while other I/O continues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Maintenance {
    /// Verify every stored byte, and repair what is wrong. Needs [`SCRUB`](crate::Capability::SCRUB).
    Scrub,
    /// Rewrite the data that drives are known to lack. Needs
    /// [`REBUILD`](crate::Capability::REBUILD).
    Rebuild,
    /// Adopt these empty directories as replacements for the drives that were at those paths, and
    /// then rebuild. Needs [`REBUILD`](crate::Capability::REBUILD).
    Replace(Vec<PathBuf>),
}

impl Maintenance {
    /// What a backend must declare in order to do it.
    #[doc(hidden)]
    pub fn capability(&self) -> crate::Capability {
        if *self == Self::Scrub { crate::Capability::SCRUB } else { crate::Capability::REBUILD }
    }
}

/// How far a [`Maintenance`] has come. It starts as the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Progress {
    /// How many bytes of objects this run has to process.
    pub bytes_total: u64,
    /// How many of those bytes it has processed.
    pub bytes_done: u64,
    /// How many bytes it has rewritten on drives.
    pub bytes_repaired: u64,
    /// The objects that it could not check or could not repair.
    pub failed_objects: Findings,
    /// Whether the task has finished.
    pub finished: bool,
    /// Where to resume, in a format that the backend chooses. Empty at the start.
    pub cursor: String,
}
