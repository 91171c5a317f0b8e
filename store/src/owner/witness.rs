//! A copy of a store's roster, outside its drives.
//!
//! The labels of the other drives show that a drive is stale, but a store may next be opened on stale
//! drives alone. So the machine keeps the roster of each store that has several drives. An old copy does
//! no harm, as a roster excludes no member that joined after it, and vouches for no newer label.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;
use tutti_os::lock::FileLock;

use crate::format::StoreId;
use crate::format::label::LABEL_BYTES;
use crate::format::roster::Roster;
use crate::stepping;

/// It outlives a reboot, and every user can write to it.
pub(super) const DIRECTORY: &str = "/var/tmp";
/// It has the format's version, so that no release reads or replaces a file that it does not know.
const EXTENSION: &str = "roster-v1";

pub(crate) struct Witness(PathBuf);

/// Tells the machine's other processes that a store has an owner, even if they list none of its drives.
pub(super) struct Ownership {
    _held: FileLock,
    pub(super) has_rival: bool,
}

impl Witness {
    pub(crate) fn of(store: StoreId) -> Self {
        // Each user has a file of their own, as no other could replace it.
        let hash = store.hash(&store.prefix("witness"), &geteuid().as_raw().to_le_bytes());
        let directory = if stepping::is_stepped() { "/dev/shm" } else { DIRECTORY };
        Self(format!("{directory}/tutti-store-{:016x}.{EXTENSION}", hash.0).into())
    }

    pub(super) fn read(&self) -> Option<Roster> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(&self.0).ok()?;
        file.metadata().ok().filter(|found| found.uid() == geteuid().as_raw())?;
        let mut bytes = Vec::new();
        file.take(LABEL_BYTES).read_to_end(&mut bytes).ok()?;
        Roster::decode(&mut &bytes[..])
    }

    /// Call it before any label gets `roster`. A machine with nowhere to keep it goes on without one.
    pub(super) fn update(&self, roster: &Roster) {
        if roster.drives.len() > 1 && !stepping::is_killed() {
            let draft = self.0.with_extension(format!("{:x}", tutti_os::random().unwrap_or(0)));
            if self.replace(&draft, roster).is_err() {
                // The old copy would vouch for a drive that this roster expels.
                let _ = [fs::remove_file(&draft), fs::remove_file(&self.0)];
            }
        }
    }

    fn replace(&self, draft: &Path, roster: &Roster) -> io::Result<()> {
        let mut bytes = Vec::new();
        roster.encode(&mut bytes);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(draft)?;
        file.write_all(&bytes).and_then(|()| file.sync_all())?;
        fs::rename(draft, &self.0)?;
        self.0.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    }

    #[cfg(test)]
    pub(crate) fn clear(&self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Ownership {
    /// Returns `None` on a machine that has no place for a witness.
    pub(super) fn announce(store: StoreId) -> Option<Self> {
        let byte = store.hash(&store.prefix("witness"), b"owner").0 >> 2;
        let (held, byte) = (FileLock::open(|| File::open(DIRECTORY)).ok()?, byte..byte + 1);
        held.try_share(&byte).ok()?;
        Some(Self { has_rival: held.is_held_by_another(&byte).ok()?, _held: held })
    }
}
