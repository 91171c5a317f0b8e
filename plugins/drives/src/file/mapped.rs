//! A file whose bytes move by NVMe commands, past its filesystem.
//!
//! Its descriptor is read-only, so that it can carry a [`Lease`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use rustix::fs::{self, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix_futex_sync::Mutex;
use tutti_sdk::{Code, Direction, Result};

use super::handle::Descriptor;
use super::{File, Handle};
use crate::passthrough::{Grip, Lease, Map, OR_AUTO, Volume, Volumes};
use crate::sys::{self, PrivateFd};

pub(crate) struct Mapped {
    pub(crate) volume: Arc<Volume>,
    /// The layout as last seen. It guides planning, but only a [`Grip`] may place a command.
    pub(super) map: ArcSwap<Map>,
    /// Held while the file is mapped. It has the fault that stops I/O until the next open.
    pub(super) verdict: Mutex<Result<()>>,
    /// How many of this runtime's own calls are changing the file.
    pub(super) rewriters: AtomicUsize,
    is_modified: AtomicBool,
}

impl Mapped {
    /// Where a command that starts at `offset` must end: with its extent, or at the drive's limit.
    pub(crate) fn limit(&self, offset: u64) -> u64 {
        let window = (offset | (self.volume.command_bytes - 1)) + 1;
        let run = self.map.load().locate(offset);
        run.map_or(window, |run| window.min(offset + (run.end - run.start)))
    }
}

impl File {
    /// Puts the file under passthrough, or checks it again after another open.
    pub(crate) fn map(self: &Arc<Self>, volumes: &Volumes) -> Result<()> {
        let mut is_blank = self.is_blank.lock();
        let handle = self.handle()?;
        let volume = volumes.of(handle.as_fd(), &self.table).map_err(self.in_passthrough())?;
        if *is_blank {
            let pages = 0..self.known_size();
            let written =
                self.reopen_for_writing(&handle).and_then(|fd| self.write_out(&fd, pages));
            written.map_err(|error| self.error("write out", error))?;
            *is_blank = false;
        }
        let map = self.survey(&handle, &volume)?;
        let mapped = self.mapped.get_or_init(|| {
            Box::new(Mapped {
                volume,
                map: ArcSwap::default(),
                verdict: Mutex::new(Ok(())),
                rewriters: AtomicUsize::new(0),
                is_modified: AtomicBool::new(false),
            })
        });
        let mut verdict = mapped.verdict.lock();
        mapped.map.store(map);
        *verdict = Ok(());
        drop(verdict);
        self.table.has_mapped_files.store(true, Relaxed);
        self.leasable(handle).map(drop).map_err(|error| self.error("reopen", error))
    }

    fn in_passthrough(&self) -> impl Fn(tutti_sdk::Error) -> tutti_sdk::Error {
        |error| error.context(format_args!("cannot use passthrough on {}", self.place()))
    }

    pub(super) fn survey(&self, file: &impl AsFd, volume: &Volume) -> Result<Arc<Map>> {
        if self.is_device {
            return Ok(Arc::new(Map::whole(self.known_size().min(volume.size()))));
        }
        let stat = fs::statx(file, c"", fs::AtFlags::EMPTY_PATH, fs::StatxFlags::SIZE);
        let stat = stat.map_err(|error| self.error("stat", error))?;
        // With inline encryption, neither the extents nor the alignment show it.
        if stat.stx_attributes.contains(fs::StatxAttributes::ENCRYPTED) {
            let fault = format!("it is encrypted; use a directory without fscrypt, {OR_AUTO}");
            return Err(self.in_passthrough()(Code::Unsupported.error(fault)));
        }
        let size = stat.stx_size;
        let extents = sys::extents(file.as_fd(), size).map_err(|error| self.error("map", error))?;
        let block = volume.block_bytes.max(self.alignment.block.into());
        // The filesystem may have been grown into more of its device since that was measured.
        let map = Map::new(&extents, size, block, volume.size())
            .or_else(|_| Map::new(&extents, size, block, volume.measure()))
            .map_err(self.in_passthrough())?;
        if u64::from(self.alignment.block) < volume.block_bytes {
            let fault = format!("it refuses O_DIRECT; turn data journalling off, {OR_AUTO}");
            return Err(self.in_passthrough()(Code::Unsupported.error(fault)));
        }
        self.known_size.store(size, Relaxed);
        Ok(Arc::new(map))
    }

    /// Replaces an ordinary descriptor of a mapped file with one that can carry a lease.
    pub(crate) fn leasable(self: &Arc<Self>, handle: Arc<Handle>) -> io::Result<Arc<Handle>> {
        match handle.lease() {
            Some(_) => Ok(handle),
            None => self.table.with_descriptor(|| self.try_leasable(handle.clone())),
        }
    }

    /// It evicts no descriptor, so the caller may be changing a name.
    pub(super) fn try_leasable(self: &Arc<Self>, handle: Arc<Handle>) -> io::Result<Arc<Handle>> {
        let kind = self.mapped.get().and_then(|mapped| mapped.volume.lease);
        let Some(kind) = kind.filter(|_| handle.lease().is_none()) else { return Ok(handle) };
        let lease = Lease::new(PrivateFd::new(|| handle.reopen(OFlags::RDONLY))?, kind)?;
        let _name = self.name.lock();
        if let Some(other) = self.handle.load_full().filter(|other| other.lease().is_some()) {
            return Ok(other);
        }
        let leasable = Handle::new(Descriptor::Leasable(lease), &self.table, Arc::downgrade(self));
        self.handle.store(Some(leasable.clone()));
        Ok(leasable)
    }

    /// Holds the layout still for one command, on a [leasable](Self::leasable) descriptor. `None`
    /// means that someone else has the file for now.
    pub(crate) fn grip(
        &self,
        mapped: &Mapped,
        handle: &Handle,
        direction: Direction,
    ) -> Result<Option<Grip>> {
        if self.is_device {
            return Ok(Some(Grip::fixed(mapped.map.load_full())));
        }
        if mapped.rewriters.load(Relaxed) > 0 {
            return Ok(None);
        }
        if direction == Direction::Write && !mapped.is_modified.load(Relaxed) {
            mapped.is_modified.store(true, Relaxed);
        }
        let lease = handle.lease().expect("the descriptor is leasable");
        let mut is_described = false;
        let grip = lease.grip(|| {
            is_described = true;
            self.survey_again(mapped, handle)
        });
        grip.map_err(|error| if is_described { error } else { self.in_passthrough()(error) })
    }

    fn survey_again(&self, mapped: &Mapped, handle: &Handle) -> Result<Arc<Map>> {
        let mut verdict = mapped.verdict.lock();
        verdict.clone()?;
        let map = self.survey(handle, &mapped.volume).and_then(|map| {
            let Some(offset) = map.first_move(&mapped.map.load()) else { return Ok(map) };
            Err(self.in_passthrough()(Code::DataLoss.error(format!(
                "its extent at byte {offset} was moved from outside while it was open; check its \
                 contents, and open it again"
            ))))
        });
        match &map {
            Ok(map) => mapped.map.store(map.clone()),
            Err(error) if error.code() == Code::DataLoss => *verdict = Err(error.clone()),
            Err(_) => {}
        }
        map
    }

    /// Does for a flush what the filesystem would have, had it seen the writes.
    pub(super) fn flush_mapped(&self, mapped: &Mapped, handle: &Handle) -> io::Result<()> {
        // Always: a write that the last flush counted may have ended only after it.
        handle.lease().inspect(|lease| lease.drop_cached_pages());
        if mapped.is_modified.swap(false, Relaxed) {
            touch(handle.as_fd());
        }
        mapped.volume.flush()
    }
}

/// Backup tools go by the time of modification. It is no part of the data, so it may fail.
fn touch(file: BorrowedFd<'_>) {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(UTIME_OMIT), last_modification: time(UTIME_NOW) };
    let _ = fs::futimens(file, &times);
}
