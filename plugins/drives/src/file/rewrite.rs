//! Changes to a mapped file that need its filesystem. They go through a passing descriptor, for which
//! the commands of every process make way.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, OFlags};
use rustix::io::{pread, pwrite, retry_on_intr};
use tutti_sdk::Result;

use super::mapped::Mapped;
use super::{File, Handle, space};
use crate::Pages;
use crate::sys::PrivateFd;

const WHOLE_FILE: Range<u64> = 0..i64::MAX as u64;

impl File {
    /// The body of [`resize`](Self::resize). The size grows only over blocks that are written.
    pub(super) fn resize_mapped(self: &Arc<Self>, mapped: &Mapped, size: u64) -> Result<()> {
        self.rewrite(mapped, "resize", |fd| {
            let old = fs::fstat(fd)?.st_size as u64;
            self.refresh_page(fd, size.min(old))?;
            if size <= old {
                return Ok(retry_on_intr(|| fs::ftruncate(fd, size))?);
            }
            let grown = space::reserve_ahead(fd, old..size);
            let grown = grown.and_then(|()| self.write_out(fd, old..size));
            grown.inspect_err(|_| _ = fs::ftruncate(fd, old))
        })
    }

    /// The body of [`discard`](Self::discard). A hole could not be written again, so no space is freed.
    pub(super) fn discard_mapped(
        self: &Arc<Self>,
        mapped: &Mapped,
        bytes: Range<u64>,
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.rewrite(mapped, "discard part of", |fd| {
            let size = fs::fstat(fd)?.st_size as u64;
            let bytes = bytes.start.min(size)..bytes.end.min(size);
            self.refresh_page(fd, bytes.start)?;
            self.refresh_page(fd, bytes.end)?;
            self.write_out(fd, bytes)
        })
    }

    fn rewrite(
        self: &Arc<Self>,
        mapped: &Mapped,
        verb: &str,
        change: impl FnOnce(&PrivateFd) -> io::Result<()>,
    ) -> Result<()> {
        let handle = self.handle()?;
        mapped.rewriters.fetch_add(1, Relaxed);
        handle.lease().inspect(|lease| lease.let_go());
        let opened = self.reopen_for_writing(&handle).map_err(|error| self.error(verb, error));
        let result = opened.and_then(|fd| {
            let mut verdict = mapped.verdict.lock();
            self.patiently(|| Ok(fd.try_lock(&WHOLE_FILE)?.then_some(())))?;
            let changed = change(&fd).map_err(|error| self.error(verb, error));
            *verdict = self.survey(&fd, &mapped.volume).map(|map| mapped.map.store(map));
            changed.and(verdict.clone())
        });
        mapped.rewriters.fetch_sub(1, Relaxed);
        result
    }

    /// This waits until every lease on the file is given up.
    pub(super) fn reopen_for_writing(&self, handle: &Handle) -> io::Result<PrivateFd> {
        let open = || -> io::Result<OwnedFd> { handle.reopen(OFlags::RDWR) };
        self.table.with_descriptor(|| PrivateFd::new(open))
    }

    /// Gives the page that `offset` is inside the drive's bytes. The filesystem is about to write it
    /// back whole, and it may be older than a command: no call drops a page that a program has mapped.
    fn refresh_page(&self, fd: &PrivateFd, offset: u64) -> io::Result<()> {
        let page = u64::from(self.alignment.page);
        if offset.is_multiple_of(page) {
            return Ok(());
        }
        let (mut bytes, start) = (Pages::default(), offset / page * page);
        bytes.fit(page as usize).map_err(|_| io::ErrorKind::OutOfMemory)?;
        fs::fcntl_setfl(fd, OFlags::DIRECT)?;
        let length = retry_on_intr(|| pread(fd, &mut bytes[..page as usize], start))?;
        fs::fcntl_setfl(fd, OFlags::empty())?;
        match retry_on_intr(|| pwrite(fd, &bytes[..length], start))? == length {
            true => Ok(()),
            false => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// Writes zeros to `bytes` in order: whole pages directly, and the rest through the page cache.
    pub(super) fn write_out(&self, fd: &PrivateFd, bytes: Range<u64>) -> io::Result<()> {
        let [head, pages, tail] = space::split(bytes, self.alignment.page.into());
        let direct = if self.is_direct() { OFlags::DIRECT } else { OFlags::empty() };
        for (part, flags) in [(head, OFlags::empty()), (pages, direct), (tail, OFlags::empty())] {
            fs::fcntl_setfl(fd, flags)?;
            space::write_zeros(fd.as_fd(), part)?;
        }
        Ok(())
    }
}
