//! Many readers-writer locks in one empty file, shared by threads and processes alike.

use std::io;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use tutti_sdk::{Code, Result};

use super::DrivePath;
use crate::sys::PrivateFd;

/// Locks on numbered slots, held until this is dropped or its process ends.
///
/// Slot `n` is byte `2n + 1`. Byte `2n` is its gate, which a writer shuts while it waits, so that a
/// stream of readers cannot keep it out.
pub struct NameLock(Vec<PrivateFd>);

impl NameLock {
    /// A change takes a few syncs, so a holder that takes this long has been stopped.
    pub const PATIENCE: Duration = Duration::from_secs(30);

    /// Waits for sole use of each slot of each file, making those and their directories if needed.
    pub fn exclusive(slots: &[(DrivePath, u32)]) -> Result<Self> {
        let mut wanted = Vec::new();
        for (place, slot) in slots {
            let open = || PrivateFd::new(|| place.open_or_create());
            let opened = place.patiently(|| place.with_parents(open));
            let found = opened.and_then(|fd| Ok((rustix::fs::fstat(&fd)?, fd)));
            let (stat, fd) = found.map_err(|error| place.error("lock", &error))?;
            wanted.push(((stat.st_dev, stat.st_ino), *slot, fd, place));
        }
        // One order for everyone rules out deadlock, and so does one descriptor for each file.
        wanted.sort_unstable_by_key(|&(inode, slot, ..)| (inode, slot));
        let (mut this, mut last) = (Self(Vec::new()), None);
        for (inode, slot, fd, place) in wanted {
            if last.replace(inode) != Some(inode) {
                this.0.push(fd);
            }
            this.pass_gate(place, slot, PrivateFd::try_lock, Self::PATIENCE)?;
        }
        Ok(this)
    }

    /// Waits until `slot` has no writer. It is `None` if no writer has ever made the file.
    pub fn shared(place: &DrivePath, slot: u32, patience: Duration) -> Result<Option<Self>> {
        let this = match place.patiently(|| PrivateFd::new(|| place.open(OFlags::NONBLOCK))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => Self(vec![opened.map_err(|error| place.error("lock", &error))?]),
        };
        this.pass_gate(place, slot, PrivateFd::try_share, patience).map(|()| Some(this))
    }

    /// Takes a slot of the last file. The kernel's own wait has no deadline, so this polls.
    fn pass_gate(
        &self,
        place: &DrivePath,
        slot: u32,
        try_to_take: fn(&PrivateFd, &std::ops::Range<u64>) -> io::Result<bool>,
        patience: Duration,
    ) -> Result<()> {
        let (fd, gate) = (self.0.last().expect("a file is open"), 2 * u64::from(slot));
        let (failed, start) = (|error| place.error("lock", &error), Instant::now());
        for byte in [gate, gate + 1] {
            while !try_to_take(fd, &(byte..byte + 1)).map_err(failed)? {
                if start.elapsed() > patience {
                    return Err(Code::Busy.error(format!(
                        "another process has held the name for {patience:?}; find it with \
                         `fuser {place}`, and resume or end it"
                    )));
                }
                std::thread::sleep(
                    Duration::from_micros(50) + start.elapsed().min(patience / 100) / 8,
                );
            }
        }
        fd.unlock(&(gate..gate + 1)).map_err(failed)
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned has a copy of the descriptor.
        self.0.iter().for_each(|fd| drop(fd.unlock(&(0..2 << u32::BITS))));
    }
}
