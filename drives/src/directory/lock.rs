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
pub struct LockFile(LockFd);

impl LockFile {
    /// Waits for sole use of `slots`, making the file and its directories if needed.
    pub fn exclusive(place: &Place, slots: &[u32]) -> Result<Self> {
        // One order for everyone rules out deadlock.
        let mut slots = slots.to_vec();
        slots.sort_unstable();
        let lock = || {
            let this = place.with_parents(|| Self::open(place, OFlags::RDWR | OFlags::CREATE))?;
            slots.iter().try_for_each(|&slot| this.pass_gate(slot, true))?;
            Ok(this)
        };
        place.patiently(lock).map_err(|error| place.error("lock", &error))
    }

    /// Waits until `slot` has no writer. It is `None` if no writer has ever made the file.
    pub fn shared(place: &Place, slot: u32) -> Result<Option<Self>> {
        let opened = place.patiently(|| Self::open(place, OFlags::NONBLOCK));
        match opened.and_then(|this| this.pass_gate(slot, false).map(|()| this)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            locked => locked.map(Some).map_err(|error| place.error("lock", &error)),
        }
    }

    fn open(place: &Place, flags: OFlags) -> io::Result<Self> {
        LockFd::new(|| place.open(flags)).map(Self)
    }

    fn pass_gate(&self, slot: u32, exclusive: bool) -> io::Result<()> {
        let gate = 2 * u64::from(slot);
        self.0.lock(&(gate..gate + 1), exclusive)?;
        self.0.lock(&(gate + 1..gate + 2), exclusive)?;
        self.0.unlock(&(gate..gate + 1))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned has a copy of the descriptor.
        let _ = self.0.unlock(&(0..2 << u32::BITS));
    }
}
