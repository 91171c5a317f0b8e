//! A record, outside the drives, of which ones have missed changes.
//!
//! The labels of the other drives show that a drive is stale, but a store may next be opened on stale
//! drives alone. So for each such drive the machine also keeps an empty file, whose name is all that it
//! says. Nobody can guess that name without reading a label.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::format::StoreId;
use crate::stepping;

/// It outlives a reboot, and every user can write to it.
const DIRECTORY: &str = "/var/tmp";

/// Says whether the drive at one path has missed changes to one store.
pub(crate) struct Witness(PathBuf);

impl Witness {
    pub(crate) fn new(store: StoreId, path: u64) -> Self {
        // Each user has a file of their own, as no other could remove it.
        let user = rustix::process::geteuid().as_raw();
        let hash = store.hash(&store.prefix("stale drive"), format!("{path} {user}").as_bytes());
        let directory = if stepping::is_stepped() { "/dev/shm" } else { DIRECTORY };
        Self(format!("{directory}/tutti-store-{:016x}.stale", hash.0).into())
    }

    pub(super) fn is_stale(&self) -> bool {
        self.0.symlink_metadata().is_ok()
    }

    /// The labels are the record that counts, so a machine with nowhere to keep this one goes on.
    pub(super) fn mark_stale(&self) {
        if !stepping::is_killed()
            && File::options().write(true).create_new(true).mode(0o600).open(&self.0).is_ok()
            && let Some(directory) = self.0.parent()
        {
            let _ = File::open(directory).and_then(|directory| directory.sync_all());
        }
    }

    pub(crate) fn clear(&self) {
        if !stepping::is_killed() {
            let _ = fs::remove_file(&self.0);
        }
    }
}
