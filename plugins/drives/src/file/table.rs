//! The open files of one resolver, and the cache that bounds their descriptors.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix_futex_sync::{Mutex, RwLock};
use slab::Slab;
use tutti_sdk::{Diagnostics, Result};

use super::open::{Caching, Key, Opened};
use super::{File, space};
use crate::DrivePath;

/// Opens, makes, renames and removes files. All opens of one inode share one [`File`].
///
/// Idle descriptors past the capacity are closed, and reopened by name when needed. So a file is
/// given a descriptor before its name changes, and keeps it for as long as it has no name.
pub struct Files {
    by_inode: Mutex<HashMap<Key, Weak<File>>>,
    clock: Mutex<Clock>,
    /// Shared while a name changes, and exclusive while a descriptor is evicted.
    naming: RwLock<()>,
    capacity: AtomicUsize,
    pub(super) descriptors: AtomicUsize,
    pub(super) misses: AtomicU64,
    evictions: AtomicU64,
    pub(super) has_mapped_files: AtomicBool,
}

/// The files that have descriptors, visited in turn to find one that is not being used.
#[derive(Default)]
struct Clock {
    seats: Slab<Weak<File>>,
    hand: usize,
}

impl Files {
    /// An empty table, which may use half of the process's descriptor limit.
    pub fn new() -> Arc<Self> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Arc::new(Self {
            by_inode: Mutex::default(),
            clock: Mutex::default(),
            naming: RwLock::default(),
            capacity: AtomicUsize::new((limit / 2).max(1) as usize),
            descriptors: AtomicUsize::new(0),
            misses: AtomicU64::new(0),
            evictions: AtomicU64::new(0),
            has_mapped_files: AtomicBool::new(false),
        })
    }

    /// Opens a regular file for direct I/O: for reading only, if it may not be written.
    pub fn open(self: &Arc<Self>, place: DrivePath) -> Result<Arc<File>> {
        self.open_as(place, Caching::Direct)
    }

    /// The same with a choice of caching.
    pub fn open_as(self: &Arc<Self>, place: DrivePath, caching: Caching) -> Result<Arc<File>> {
        if let Some(found) = self.open_mapped(&place, true, caching) {
            return found;
        }
        self.make_room(1);
        match self.with_descriptor(|| Opened::existing(&place, caching)) {
            // An open for reading alone does not wait for a lease, which may be our own.
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock
                    && let Some(found) = self.open_mapped(&place, false, caching) =>
            {
                found
            }
            Ok(opened) if opened.kind.is_file() => Ok(self.share(opened, place)),
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EISDIR | libc::ENXIO)) => {
                Err(place.error("open", &error))
            }
            _ => Err(place.not_regular()),
        }
    }

    /// Makes a file of `size` zero bytes with its space reserved, and any parent directories. A
    /// failure leaves nothing behind.
    pub fn create(self: &Arc<Self>, place: DrivePath, size: u64) -> Result<Arc<File>> {
        self.create_as(place, size, Caching::Direct)
    }

    /// The same with a choice of caching.
    pub fn create_as(
        self: &Arc<Self>,
        place: DrivePath,
        size: u64,
        caching: Caching,
    ) -> Result<Arc<File>> {
        self.make_room(1);
        let create = || {
            let fd = place.create()?;
            let opened =
                space::grow_new(fd.as_fd(), size).and_then(|()| Opened::created(fd, caching));
            opened.inspect_err(|_| drop(place.unlink()))
        };
        let made = self.with_descriptor(|| place.with_parents(create));
        let opened = made.map_err(|error| place.error("create", &error))?;
        let file = self.share(opened, place);
        *file.is_blank.lock() = true;
        Ok(file)
    }

    /// Removes a regular file's name. [`DrivePath::sync_name`] makes that durable.
    pub fn remove(&self, place: &DrivePath) -> Result<()> {
        place.expect_file("remove")?;
        self.make_room(0);
        let removed = self.with_descriptor(|| {
            let _changing = self.naming.read();
            self.keep_open(place)?;
            place.unlink()
        });
        removed.map_err(|error| place.error("remove", &error))
    }

    /// Moves a regular file, atomically replacing any at `to`. [`Files::sync_rename`] makes that
    /// durable.
    pub fn rename(&self, from: &DrivePath, to: &DrivePath) -> Result<()> {
        from.expect_file("rename")?;
        to.exists()?;
        self.make_room(0);
        let renamed = self.with_descriptor(|| {
            let _changing = self.naming.read();
            let moved = self.keep_open(from)?;
            self.keep_open(to)?;
            to.with_parents(|| from.rename(to))?;
            moved.iter().for_each(|file| file.moved_to(to));
            Ok(())
        });
        renamed.map_err(|error| from.error("rename", &error))
    }

    /// Makes a rename durable.
    pub fn sync_rename(from: &DrivePath, to: &DrivePath) -> Result<()> {
        to.sync_name()?;
        if from.is_beside(to) { Ok(()) } else { from.sync_name() }
    }

    /// Gives a descriptor to each open file at `place`, whose name is about to change.
    fn keep_open(&self, place: &DrivePath) -> io::Result<Vec<Arc<File>>> {
        let Some(inode) = place.identity() else { return Ok(Vec::new()) };
        let keys = [Caching::Direct, Caching::Buffered]
            .map(|caching| [true, false].map(|writable| Key { inode, writable, caching }));
        let mut files = Vec::new();
        for file in keys.as_flattened().iter().filter_map(|key| self.find(key)) {
            // One that is not there had this inode number before, and is gone already.
            if file.reopen(place)?.is_some() {
                files.push(file);
            }
        }
        Ok(files)
    }

    /// The file at `place`, if it is open under passthrough. Opening it again would have to wait for
    /// its commands, which may be this very thread's.
    fn open_mapped(
        &self,
        place: &DrivePath,
        writable: bool,
        caching: Caching,
    ) -> Option<Result<Arc<File>>> {
        let inode = self.has_mapped_files.load(Relaxed).then(|| place.identity())??;
        let file = self.find(&Key { inode, writable, caching })?;
        // Only an open descriptor keeps the inode's number from being reused.
        file.cached_handle()?.lease()?;
        file.moved_to(place);
        Some(file.size().map(|_| file))
    }

    fn find(&self, key: &Key) -> Option<Arc<File>> {
        self.by_inode.lock().get(key)?.upgrade()
    }

    fn share(self: &Arc<Self>, mut opened: Opened, place: DrivePath) -> Arc<File> {
        let mut stale: Option<Arc<File>> = None;
        loop {
            let mut by_inode = self.by_inode.lock();
            let entry = by_inode.entry(opened.key).or_default();
            let is_stale = stale.as_ref().is_some_and(|stale| Arc::as_ptr(stale) == entry.as_ptr());
            let Some(known) = (!is_stale).then(|| entry.upgrade()).flatten() else {
                let file = File::new(self, opened, place);
                *entry = Arc::downgrade(&file);
                return file;
            };
            drop(by_inode);
            match known.join(opened, &place) {
                Ok(()) => return known,
                Err(other) => (opened, stale) = (other, Some(known)),
            }
        }
    }

    pub(super) fn forget(&self, file: &File) {
        let mut by_inode = self.by_inode.lock();
        if by_inode.get(&file.key).is_some_and(|entry| std::ptr::eq(entry.as_ptr(), file)) {
            by_inode.remove(&file.key);
        }
    }

    pub(super) fn seat(&self, owner: Weak<File>) -> usize {
        self.descriptors.fetch_add(1, Relaxed);
        self.clock.lock().seats.insert(owner)
    }

    pub(super) fn unseat(&self, seat: usize, descriptors: usize) {
        self.descriptors.fetch_sub(descriptors, Relaxed);
        self.clock.lock().seats.remove(seat);
    }

    pub(crate) fn set_capacity(&self, descriptors: usize) {
        self.capacity.store(descriptors, Relaxed);
        self.make_room(0);
    }

    /// Closes idle descriptors until `more` would fit, and says whether they do.
    pub(super) fn make_room(&self, more: usize) -> bool {
        while self.descriptors.load(Relaxed) + more > self.capacity.load(Relaxed) {
            if !self.evict_one() {
                return false;
            }
        }
        true
    }

    /// Runs `open`, closing idle descriptors for as long as the process has none to spare.
    pub(crate) fn with_descriptor<T>(
        &self,
        mut open: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let result = open();
            let errno = result.as_ref().err().and_then(Errno::from_io_error);
            if !(matches!(errno, Some(Errno::MFILE | Errno::NFILE)) && self.evict_one()) {
                return result;
            }
        }
    }

    fn evict_one(&self) -> bool {
        // The first turn may only clear the marks of recent use.
        let steps = 2 * self.clock.lock().seats.capacity();
        for _ in 0..steps {
            let mut clock = self.clock.lock();
            clock.hand = (clock.hand + 1) % clock.seats.capacity();
            let file = clock.seats.get(clock.hand).and_then(Weak::upgrade);
            drop(clock);
            if let Some(file) = file.filter(|file| file.is_cold()) {
                let _stable = self.naming.write();
                if file.evict() {
                    self.evictions.fetch_add(1, Relaxed);
                    return true;
                }
            }
        }
        false
    }

    pub(crate) fn report(tables: &[Arc<Self>], into: &mut Diagnostics) {
        let mut add = |name: &str, count: fn(&Self) -> u64| {
            into.counters.insert(name.into(), tables.iter().map(|table| count(table)).sum());
        };
        add("open_descriptors", |table| table.descriptors.load(Relaxed) as u64);
        add("descriptor_cache_misses", |table| table.misses.load(Relaxed));
        add("descriptor_cache_evictions", |table| table.evictions.load(Relaxed));
    }
}
