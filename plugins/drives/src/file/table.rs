//! Opening, making, renaming and removing the files of one resolver.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tutti_sdk::Result;

use super::open::{Caching, FileKey, Opened};
use super::{File, InodeTable, space};
use crate::descriptor_cache::DescriptorCache;
use crate::drive_path::{DrivePath, if_found};

/// Opens, makes, renames and removes files. All opens of one inode share one [`File`].
///
/// Idle descriptors past the capacity are closed, and reopened by name when needed. So a file is
/// given a descriptor before its name changes, and keeps it for as long as it has no name.
#[derive(Clone, Default)]
pub struct FileTable {
    pub(super) table: Arc<InodeTable>,
    pub(crate) cache: Arc<DescriptorCache>,
}

impl FileTable {
    /// Opens a regular file: for reading only, if it may not be written.
    pub fn open(&self, path: DrivePath, caching: Caching) -> Result<Arc<File>> {
        if let Some(found) = self.find_leased(&path, true, caching) {
            return found;
        }
        self.cache.make_room(1);
        match self.cache.with_fd_retry(|| Opened::existing(&path, caching)) {
            // A read-only open does not wait for a lease, which may be this runtime's own.
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock
                    && let Some(found) = self.find_leased(&path, false, caching) =>
            {
                found
            }
            Ok(opened) if opened.kind.is_file() => Ok(self.share(opened, path)),
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EISDIR | libc::ENXIO)) => {
                Err(path.error("open", &error))
            }
            _ => Err(path.not_regular()),
        }
    }

    /// Makes a file of `size` zero bytes with its space reserved, and any parent directories. A
    /// failure leaves nothing behind.
    pub fn create(&self, path: DrivePath, size: u64, caching: Caching) -> Result<Arc<File>> {
        self.cache.make_room(1);
        let create = || {
            let fd = path.create()?;
            let opened = space::grow_new(&fd, size).and_then(|()| Opened::created(fd, caching));
            opened.inspect_err(|_| drop(path.unlink()))
        };
        let made = self.cache.with_fd_retry(|| path.with_parents(create));
        let opened = made.map_err(|error| path.error("create", &error))?;
        let file = self.share(opened, path);
        *file.is_blank.lock() = true;
        Ok(file)
    }

    /// Removes a regular file's name. [`DrivePath::sync_name`] makes that durable.
    pub fn remove(&self, path: &DrivePath) -> Result<()> {
        path.expect_file("remove")?;
        self.cache.make_room(0);
        let removed = self.cache.with_fd_retry(|| {
            let _changing = self.table.naming.read();
            self.keep_open(path)?;
            path.unlink()
        });
        removed.map_err(|error| path.error("remove", &error))
    }

    /// Moves a regular file, atomically replacing any at `to`. [`FileTable::sync_rename`] makes that
    /// durable.
    pub fn rename(&self, from: &DrivePath, to: &DrivePath) -> Result<()> {
        from.expect_file("rename")?;
        to.exists()?;
        self.cache.make_room(0);
        let renamed = self.cache.with_fd_retry(|| {
            let _changing = self.table.naming.read();
            let moved = self.keep_open(from)?;
            self.keep_open(to)?;
            to.with_parents(|| from.rename(to))?;
            moved.iter().for_each(|file| file.moved_to(to));
            Ok(())
        });
        renamed.map_err(|error| from.error("rename", &error))
    }

    /// Replaces the record at `path`, atomically and durably, by way of the file `temporary`.
    pub fn replace(&self, path: &DrivePath, temporary: &DrivePath, record: &[u8]) -> Result<()> {
        if_found(self.remove(temporary))?;
        let file = self.create(temporary.clone(), 0, Caching::Buffered)?;
        let written = file.write_record(record).and_then(|()| file.sync_data());
        let moved = written.and_then(|()| self.rename(temporary, path));
        moved.inspect_err(|_| drop(self.remove(temporary)))?;
        Self::sync_rename(temporary, path)
    }

    /// Makes a rename durable.
    pub fn sync_rename(from: &DrivePath, to: &DrivePath) -> Result<()> {
        to.sync_name()?;
        if from.is_beside(to) { Ok(()) } else { from.sync_name() }
    }

    /// Reopens each evicted file at `path`, which could not be done once its name has changed.
    fn keep_open(&self, path: &DrivePath) -> io::Result<Vec<Arc<File>>> {
        let Some(inode) = path.identity() else { return Ok(Vec::new()) };
        let keys = [Caching::Direct, Caching::Buffered]
            .map(|caching| [true, false].map(|writable| FileKey { inode, writable, caching }));
        let mut files = Vec::new();
        for file in keys.as_flattened().iter().filter_map(|key| self.find(key)) {
            // `None` is a removed file that had this inode number earlier.
            if file.reopen(path)?.is_some() {
                files.push(file);
            }
        }
        Ok(files)
    }

    /// The file at `path`, if it is open under passthrough. Another open would wait for its lease,
    /// and so for its commands, which this very thread may have to reap.
    fn find_leased(
        &self,
        path: &DrivePath,
        writable: bool,
        caching: Caching,
    ) -> Option<Result<Arc<File>>> {
        let inode = self.table.has_passthrough_files.load(Relaxed).then(|| path.identity())??;
        let file = self.find(&FileKey { inode, writable, caching })?;
        // Only an open descriptor keeps the inode's number from being reused.
        file.cached_handle()?.lease()?;
        file.moved_to(path);
        Some(file.size().map(|_| file))
    }

    fn find(&self, key: &FileKey) -> Option<Arc<File>> {
        self.table.by_inode.lock().get(key)?.upgrade()
    }

    /// The [`File`] that already has this inode open, or else a new one.
    fn share(&self, mut opened: Opened, path: DrivePath) -> Arc<File> {
        let mut stale: Option<Arc<File>> = None;
        loop {
            let mut by_inode = self.table.by_inode.lock();
            let entry = by_inode.entry(opened.key).or_default();
            let is_stale = stale.as_ref().is_some_and(|stale| Arc::as_ptr(stale) == entry.as_ptr());
            let Some(known) = (!is_stale).then(|| entry.upgrade()).flatten() else {
                let file = File::new(self.table.clone(), self.cache.clone(), opened, path);
                *entry = Arc::downgrade(&file);
                return file;
            };
            drop(by_inode);
            match known.merge_open(opened, &path) {
                Ok(()) => return known,
                Err(other) => (opened, stale) = (other, Some(known)),
            }
        }
    }
}
