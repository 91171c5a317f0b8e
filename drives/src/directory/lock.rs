//! Many readers-writer locks in one empty file, shared by threads and processes alike.

use std::io;

use rustix::fs::OFlags;
use tutti_sdk::Result;

use super::Place;
use crate::sys::LockFd;

/// Locks on numbered slots, held until this is dropped or its process ends.
///
/// Slot `n` is byte `2n + 1`. Byte `2n` is its gate, which a writer shuts while it waits, so that a
/// stream of readers cannot keep it out.
pub struct LockFile(Vec<LockFd>);

impl LockFile {
    /// Waits for sole use of each slot of each file, making those and their directories if needed.
    pub fn exclusive(slots: &[(Place, u32)]) -> Result<Self> {
        let mut wanted = Vec::new();
        for (place, slot) in slots {
            let open = || LockFd::new(|| place.open(OFlags::RDWR | OFlags::CREATE));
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
            this.pass_gate(slot, true).map_err(|error| place.error("lock", &error))?;
        }
        Ok(this)
    }

    /// Waits until `slot` has no writer. It is `None` if no writer has ever made the file.
    pub fn shared(place: &Place, slot: u32) -> Result<Option<Self>> {
        let opened = place.patiently(|| LockFd::new(|| place.open(OFlags::NONBLOCK)));
        let opened = opened.map(|fd| Self(vec![fd]));
        match opened.and_then(|this| this.pass_gate(slot, false).map(|()| this)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            locked => locked.map(Some).map_err(|error| place.error("lock", &error)),
        }
    }

    /// Takes a slot of the last file.
    fn pass_gate(&self, slot: u32, exclusive: bool) -> io::Result<()> {
        let (fd, gate) = (self.0.last().expect("a file is open"), 2 * u64::from(slot));
        fd.lock(&(gate..gate + 1), exclusive)?;
        fd.lock(&(gate + 1..gate + 2), exclusive)?;
        fd.unlock(&(gate..gate + 1))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned has a copy of the descriptor.
        self.0.iter().for_each(|fd| drop(fd.unlock(&(0..2 << u32::BITS))));
    }
}
