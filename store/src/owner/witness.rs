//! A copy of a store's roster, outside its drives.
//!
//! The labels of the other drives show that a drive is stale, but a store may next be opened on stale
//! drives alone. So the machine keeps the roster of each store that has several drives. Each user has a
//! copy, as no other could replace it. It knows nothing of runs that had another [`DIRECTORY`].

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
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

/// What the names of a store's copies start with.
fn stem(store: StoreId) -> String {
    format!("tutti-store-{:016x}-", store.hash(&store.prefix("witness"), &[]).0)
}

/// A copy, and the user who wrote it.
fn read(path: &Path) -> Option<(Roster, u32)> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let (user, mut bytes) = (file.metadata().ok()?.uid(), Vec::new());
    file.take(LABEL_BYTES).read_to_end(&mut bytes).ok()?;
    Some((Roster::decode(&mut &bytes[..])?, user))
}

impl Witness {
    pub(crate) fn of(store: StoreId) -> Self {
        let directory = if stepping::is_stepped() { "/dev/shm" } else { DIRECTORY };
        Self(format!("{directory}/{}{}.{EXTENSION}", stem(store), geteuid().as_raw()).into())
    }

    /// The newest epoch that any user's copy has. Those cannot be trusted, so use it only to refuse.
    pub(super) fn newest_epoch(store: StoreId) -> u64 {
        let (stem, files) = (stem(store), fs::read_dir(DIRECTORY).into_iter().flatten().flatten());
        let copies =
            files.filter(|it| it.file_name().as_encoded_bytes().starts_with(stem.as_bytes()));
        copies.filter_map(|it| Some(read(&it.path())?.0.epoch)).max().unwrap_or(0)
    }

    pub(super) fn read(&self) -> Option<Roster> {
        read(&self.0).filter(|&(_, user)| user == geteuid().as_raw()).map(|(roster, _)| roster)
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
        let mut file = File::options().write(true).create_new(true).open(draft)?;
        // Other users must see that this one has run the store. It has only hashes and times.
        file.set_permissions(Permissions::from_mode(0o644))?;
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
