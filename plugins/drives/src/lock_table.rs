//! Numbered locks between processes, any number of which cost one descriptor.

use rustix::fs::OFlags;
use rustix::io::Errno;
use tutti_sdk::Result;

use crate::DrivePath;
use crate::sys::PrivateFd;

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// Not at all.
    Unlocked,
    /// Together with others who share it.
    Shared,
    /// Alone.
    Exclusive,
}

/// Locks on the bytes of an empty file. They end with this value or its process, and a forked child
/// does not inherit them. Two values on one file exclude each other, even in one process.
pub struct LockTable {
    place: DrivePath,
    identity: Option<(u64, u64)>,
    fd: PrivateFd,
    /// Why the file is open for reading only.
    refusal: Option<Errno>,
}

impl LockTable {
    /// Opens the file, making it and its directories first if `create` is set. If it is read-only,
    /// its locks can only be shared.
    pub fn open(place: DrivePath, create: bool) -> Result<Self> {
        let mut refusal = None;
        let open = || match place.open(OFlags::RDWR) {
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::ROFS | Errno::ACCESS)) =>
            {
                refusal = Errno::from_io_error(&error);
                place.open(OFlags::NONBLOCK)
            }
            Err(_) if create => place.with_parents(|| place.open_or_create()),
            opened => opened,
        };
        let fd = PrivateFd::new(open).map_err(|error| place.error("open", &error))?;
        let identity = rustix::fs::fstat(&fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        Ok(Self { place, identity, fd, refusal })
    }

    /// Whether `place` leads to this file.
    pub fn is_at(&self, place: &DrivePath) -> bool {
        self.identity.is_some() && place.identity() == self.identity
    }

    /// Changes how lock `number` is held, without waiting. `false` means that another holder is in
    /// the way, and nothing has changed.
    pub fn set(&self, number: u64, hold: LockMode) -> Result<bool> {
        let byte = number..number + 1;
        let changed = match hold {
            LockMode::Unlocked => self.fd.unlock(&byte).map(|()| true),
            LockMode::Shared => self.fd.try_share(&byte),
            LockMode::Exclusive => {
                self.refusal.map_or_else(|| self.fd.try_lock(&byte), |why| Err(why.into()))
            }
        };
        changed.map_err(|error| self.place.error("lock", &error))
    }
}
