//! A [`File`] whose bytes move by NVMe commands, past its filesystem.
//!
//! Its descriptor is read-only, so that it can carry a lease. A resize or a discard opens a second
//! one for writing. That breaks the leases of every process, whose commands pause until it closes.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, OFlags};
use rustix::io::{Errno, pread, retry_on_intr};
use tutti_os::fork::PrivateFd;
use tutti_os::lock::{FileLock, WHOLE_FILE};
use tutti_sdk::{Code, Direction, Error, Result};

use super::handle::Handle;
use super::open::Caching;
use super::{File, space};
use crate::config::OR_AUTO;
use crate::pages::Pages;
use crate::passthrough::Passthrough;
use crate::passthrough::extent_map::ExtentMap;
use crate::passthrough::lease::ExtentGuard;
use crate::passthrough::volume::{Volume, Volumes};
use crate::sys::fs::extents;

impl File {
    /// Puts the file under passthrough. After a later open, this reads and checks its extents
    /// again.
    pub(crate) fn enable_passthrough(self: &Arc<Self>, volumes: &Volumes) -> Result<()> {
        if self.key.caching == Caching::Buffered {
            let fault = format!("it is read from the page cache; remove `page_cache`, {OR_AUTO}");
            return Err(self.passthrough_error(Code::Unsupported.error(fault)));
        }
        let mut is_blank = self.is_blank.lock();
        let handle = self.handle()?;
        let volume = volumes.of(handle.as_fd(), &self.cache);
        let volume = volume.map_err(|error| self.passthrough_error(error))?;
        if *is_blank {
            let opened = self.reopen_for_writing(&handle);
            let written = opened.and_then(|fd| self.write_out(&fd, 0..self.known_size()));
            written.map_err(|error| self.error("write out", error))?;
            *is_blank = false;
        }
        let map = self.read_extent_map(&handle, &volume)?;
        let state = self.passthrough.get_or_init(|| Box::new(Passthrough::new(volume)));
        let mut health = state.health.lock();
        state.map.store(map);
        *health = Ok(());
        drop(health);
        self.table.has_passthrough_files.store(true, Relaxed);
        self.leasable(handle).map(drop)
    }

    fn passthrough_error(&self, error: Error) -> Error {
        error.context(format_args!("cannot use passthrough on {}", self.path()))
    }

    fn read_extent_map(&self, file: &impl AsFd, volume: &Volume) -> Result<Arc<ExtentMap>> {
        if self.is_device {
            return Ok(Arc::new(ExtentMap::whole(self.known_size().min(volume.size()))));
        }
        let stat = fs::statx(file, c"", fs::AtFlags::EMPTY_PATH, fs::StatxFlags::SIZE);
        let stat = stat.map_err(|error| self.error("stat", error))?;
        // Check the attribute, as inline encryption shows in neither the extents nor the alignment.
        if stat.stx_attributes.contains(fs::StatxAttributes::ENCRYPTED) {
            let fault = format!("it is encrypted; use a directory without fscrypt, {OR_AUTO}");
            return Err(self.passthrough_error(Code::Unsupported.error(fault)));
        }
        let size = stat.stx_size;
        let extents = extents(file.as_fd(), size).map_err(|error| self.error("map", error))?;
        let block = volume.block_bytes.max(self.alignment.block.into());
        // The filesystem may have been grown into more of its device since that was measured.
        let map = ExtentMap::new(&extents, size, block, volume.size())
            .or_else(|_| ExtentMap::new(&extents, size, block, volume.refresh_size()))
            .map_err(|error| self.passthrough_error(error))?;
        if u64::from(self.alignment.block) < volume.block_bytes {
            let fault = format!("it refuses O_DIRECT; turn data journalling off, {OR_AUTO}");
            return Err(self.passthrough_error(Code::Unsupported.error(fault)));
        }
        self.known_size.store(size, Relaxed);
        Ok(Arc::new(map))
    }

    /// Replaces an ordinary descriptor with one that can carry a lease.
    pub(crate) fn leasable(self: &Arc<Self>, handle: Arc<Handle>) -> Result<Arc<Handle>> {
        if handle.lease().is_some() {
            return Ok(handle);
        }
        let leasable = self.cache.with_fd_retry(|| self.try_leasable(handle.clone()));
        leasable.map_err(|error| self.error("reopen", error))
    }

    /// Keeps the extents in place for one command. `handle` must be [leasable](Self::leasable).
    /// `None` means that someone else has the file open or is changing it, so try again soon.
    pub(crate) fn pin_extents(
        &self,
        state: &Passthrough,
        handle: &Handle,
        direction: Direction,
    ) -> Result<Option<ExtentGuard>> {
        if self.is_device {
            return Ok(Some(ExtentGuard::fixed(state.map.load_full())));
        }
        if state.rewriters.load(Relaxed) > 0 {
            return Ok(None);
        }
        if direction == Direction::Write && !state.is_modified.load(Relaxed) {
            state.is_modified.store(true, Relaxed);
        }
        let lease = handle.lease().expect("the descriptor is leasable");
        let mut is_rereading = false;
        let guard = lease.pin_extents(|| {
            is_rereading = true;
            self.reread_extent_map(state, handle)
        });
        // An error from reading the extents names the file already.
        guard.map_err(|error| if is_rereading { error } else { self.passthrough_error(error) })
    }

    fn reread_extent_map(&self, state: &Passthrough, handle: &Handle) -> Result<Arc<ExtentMap>> {
        let mut health = state.health.lock();
        health.clone()?;
        let map = self.read_extent_map(handle, &state.volume).and_then(|map| {
            let Some(offset) = map.first_move(&state.map.load()) else { return Ok(map) };
            Err(self.passthrough_error(Code::DataLoss.error(format!(
                "its extent at byte {offset} was moved from outside while it was open; check its \
                 contents, and open it again"
            ))))
        });
        match &map {
            Ok(map) => state.map.store(map.clone()),
            Err(error) if error.code() == Code::DataLoss => *health = Err(error.clone()),
            Err(_) => {}
        }
        map
    }

    /// Grows the file by writing zeros, so that its size never covers an unwritten extent.
    pub(super) fn resize_passthrough(self: &Arc<Self>, size: u64) -> Result<()> {
        self.rewrite("resize", &|fd| {
            let old = fs::fstat(fd)?.st_size as u64;
            self.refresh_page(fd, size.min(old))?;
            if size <= old {
                return Ok(retry_on_intr(|| fs::ftruncate(fd, size))?);
            }
            let grown = match space::reserve(fd, old..size, fs::FallocateFlags::KEEP_SIZE) {
                Ok(()) | Err(Errno::OPNOTSUPP) => self.write_out(fd, old..size),
                Err(error) => Err(error.into()),
            };
            grown.inspect_err(|_| _ = fs::ftruncate(fd, old))
        })
    }

    /// Writes zeros and frees no space, because an NVMe command could not write to a hole.
    pub(super) fn discard_passthrough(self: &Arc<Self>, bytes: Range<u64>) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.rewrite("discard part of", &|fd| {
            let size = fs::fstat(fd)?.st_size as u64;
            let bytes = bytes.start.min(size)..bytes.end.min(size);
            self.refresh_page(fd, bytes.start)?;
            self.refresh_page(fd, bytes.end)?;
            self.write_out(fd, bytes)
        })
    }

    /// Runs `change` through the filesystem with every process's commands paused and the whole file
    /// locked, and then reads the extents again.
    fn rewrite(
        self: &Arc<Self>,
        verb: &str,
        change: &dyn Fn(&PrivateFd) -> io::Result<()>,
    ) -> Result<()> {
        let state = self.passthrough.get().expect("the file is under passthrough");
        let handle = self.handle()?;
        state.rewriters.fetch_add(1, Relaxed);
        handle.lease().inspect(|lease| lease.release());
        let opened = self.reopen_for_writing(&handle).map_err(|error| self.error(verb, error));
        let result = opened.and_then(|fd| {
            let mut health = state.health.lock();
            self.wait_for_lock(|| fd.try_lock(&WHOLE_FILE))?;
            let changed = change(&fd).map_err(|error| self.error(verb, error));
            *health = self.read_extent_map(&*fd, &state.volume).map(|map| state.map.store(map));
            changed.and(health.clone())
        });
        state.rewriters.fetch_sub(1, Relaxed);
        result
    }

    /// The open blocks until every lease on the file has been released.
    fn reopen_for_writing(&self, handle: &Handle) -> io::Result<FileLock> {
        self.cache.with_fd_retry(|| FileLock::open(|| handle.reopen(OFlags::RDWR)))
    }

    /// Copies the page around `offset` from the drive to the page cache, which is about to write it
    /// back whole. The cached page may be stale, as a page that is mmapped cannot be dropped.
    fn refresh_page(&self, fd: &PrivateFd, offset: u64) -> io::Result<()> {
        let page = u64::from(self.alignment.page);
        if offset.is_multiple_of(page) {
            return Ok(());
        }
        let start = offset / page * page;
        let mut bytes = Pages::new(page as usize).map_err(|_| io::ErrorKind::OutOfMemory)?;
        fs::fcntl_setfl(fd, OFlags::DIRECT)?;
        let length = retry_on_intr(|| pread(fd, &mut bytes[..page as usize], start))?;
        fs::fcntl_setfl(fd, OFlags::empty())?;
        space::write_all_at(fd, &bytes[..length], start)
    }

    /// Writes zeros to `bytes` in order: whole pages directly, and the rest through the page cache.
    fn write_out(&self, fd: &PrivateFd, bytes: Range<u64>) -> io::Result<()> {
        let [head, pages, tail] = space::split(bytes, self.alignment.page.into());
        let direct = if self.is_direct() { OFlags::DIRECT } else { OFlags::empty() };
        for (part, flags) in [(head, OFlags::empty()), (pages, direct), (tail, OFlags::empty())] {
            fs::fcntl_setfl(fd, flags)?;
            space::write_zeros(fd, part)?;
        }
        Ok(())
    }
}
