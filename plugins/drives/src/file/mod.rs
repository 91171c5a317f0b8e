//! Open files. A [`File`] outlives its descriptor, which the cache may close when it is idle.
//!
//! Read this file first, and then `table.rs`, which opens files. `operations.rs` and
//! `passthrough.rs` add the calls that use a file. `open`, `handle` and `space` lie beneath.

pub(crate) mod device;
pub(crate) mod handle;
pub(crate) mod open;
mod operations;
mod passthrough;
mod space;
pub(crate) mod table;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use arc_swap::ArcSwapOption;
use handle::{Descriptor, EdgeLock, Handle};
use open::{Alignment, Caching, FileKey, Opened};
use rustix::fs::OFlags;
use rustix_futex_sync::{Mutex, RwLock};
use tutti_os::fork::PrivateFd;
use tutti_os::lock::{LOCK_TIMEOUT, wait_for};
use tutti_sdk::{Code, Error, Result};

use crate::descriptor_cache::{DescriptorCache, Evict};
use crate::drive_path::DrivePath;
use crate::engine::Medium;
use crate::passthrough::Passthrough;
use crate::passthrough::lease::FileLease;
use crate::sys::fs::{generation, is_mostly_cached, write_back};

/// A regular file or a block device that is open in this runtime. Its methods may block.
pub struct File {
    table: Arc<InodeTable>,
    pub(crate) cache: Arc<DescriptorCache>,
    key: FileKey,
    birth: (i64, u32),
    pub(crate) alignment: Alignment,
    known_size: AtomicU64,
    /// `None` while evicted. It is read without a lock, and changed only with `name` locked.
    handle: ArcSwapOption<Handle>,
    recently_used: AtomicBool,
    name: Mutex<Name>,
    durability: Mutex<Durability>,
    pub(crate) is_device: bool,
    pub(crate) medium: Medium,
    /// The file was just created, so passthrough must fill it with zeros before using its extents.
    is_blank: Mutex<bool>,
    /// Set once the file is under passthrough.
    pub(crate) passthrough: OnceLock<Box<Passthrough>>,
}

struct Name {
    path: DrivePath,
    /// The file cannot be reopened by `path`, so its descriptor is never evicted.
    must_stay_open: bool,
    /// The inode's generation at eviction, after which another file may get the inode's number.
    generation: Option<libc::c_long>,
}

#[derive(Default)]
struct Durability {
    name_synced: bool,
    /// The first failure. The kernel reports a failed write-back once and drops the data, so a
    /// later sync that succeeds proves nothing.
    failure: Option<Error>,
}

/// The open files of one resolver. Each removes itself when it is dropped.
#[derive(Default)]
struct InodeTable {
    by_inode: Mutex<HashMap<FileKey, Weak<File>>>,
    /// Held shared while a file's name changes, and exclusively while a descriptor is evicted.
    naming: RwLock<()>,
    has_passthrough_files: AtomicBool,
}

impl File {
    fn new(
        table: Arc<InodeTable>,
        cache: Arc<DescriptorCache>,
        opened: Opened,
        path: DrivePath,
    ) -> Arc<Self> {
        let (is_device, medium) = (!opened.kind.is_file(), opened.medium());
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            table,
            key: opened.key,
            birth: opened.birth,
            alignment: opened.alignment,
            known_size: AtomicU64::new(opened.size),
            handle: Some(Handle::new(opened.fd, cache.insert(Some(this.clone())))).into(),
            cache,
            recently_used: AtomicBool::new(true),
            // Closing a device would end its claim.
            name: Mutex::new(Name { path, must_stay_open: is_device, generation: None }),
            durability: Mutex::default(),
            is_device,
            medium,
            is_blank: Mutex::new(false),
            passthrough: OnceLock::new(),
        })
    }

    /// The path at which this runtime last saw the file.
    pub fn path(&self) -> DrivePath {
        self.name.lock().path.clone()
    }

    /// The size as this runtime last saw or set it.
    pub fn known_size(&self) -> u64 {
        self.known_size.load(Relaxed)
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.alignment != Alignment::NONE
    }

    pub(crate) fn was_refused_direct(&self) -> bool {
        self.key.caching == Caching::Direct && !self.is_direct()
    }

    /// Whether most of the file is in the page cache. It is false where the kernel will not say.
    pub fn is_mostly_cached(self: &Arc<Self>) -> bool {
        let sample = |handle: Arc<Handle>| is_mostly_cached(handle.as_fd(), self.known_size());
        matches!(self.handle().map(sample), Ok(Ok(true)))
    }

    /// Whether a transfer may have any offset, length and address that are multiples of `bytes`.
    pub fn takes_multiples_of(&self, bytes: usize) -> bool {
        self.alignment.block.max(self.alignment.memory) as usize <= bytes
    }

    /// Fails with `NOT_READY` if the file's drive was unmounted or moved since it was opened.
    pub fn expect_mounted(&self) -> Result<()> {
        self.name.lock().path.root.expect_mounted()
    }

    /// Whether the file has no name left, so that its data is lost when it closes. This opens
    /// nothing, so a file whose descriptor was evicted also counts as unlinked if it was moved.
    pub fn is_unlinked(&self) -> bool {
        let name = self.name.lock();
        match &*self.handle.load() {
            Some(handle) => rustix::fs::fstat(handle).is_ok_and(|stat| stat.st_nlink == 0),
            None => name.path.identity() != Some(self.key.inode),
        }
    }

    /// Fails if the file is open for reading only.
    pub fn expect_writable(&self) -> Result<()> {
        if self.key.writable {
            return Ok(());
        }
        let remedy = match self.is_device {
            true => "run `blockdev --setrw` on it, and start again",
            false => "change its permissions or its mount, and open it again",
        };
        Err(Code::PermissionDenied.error(format!("{} is read-only; {remedy}", self.path())))
    }

    pub(crate) fn error(&self, verb: &str, error: impl Into<io::Error>) -> Error {
        self.describe(verb, &error.into())
    }

    pub(crate) fn describe(&self, verb: &str, error: &io::Error) -> Error {
        use io::ErrorKind::{StorageFull, UnexpectedEof};
        // The kernel gives a drive that has gone a size of 0.
        let cause = if self.is_device && matches!(error.kind(), StorageFull | UnexpectedEof) {
            "the drive has gone or shrunk; check it and the kernel log".into()
        } else if error.raw_os_error() == Some(libc::EINVAL) {
            format!("{error}; check that its filesystem supports that, and the kernel log")
        } else {
            return self.path().error(verb, error);
        };
        Code::DeviceError.error(format!("cannot {verb} {}: {cause}", self.path()))
    }

    /// Waits until no other queue, runtime or process has locked `bytes`, and locks them.
    pub fn lock(self: &Arc<Self>, bytes: Range<u64>) -> Result<EdgeLock> {
        self.expect_writable()?;
        let handle = self.handle()?;
        let mut lock = None;
        self.wait_for_lock(|| {
            lock = handle.try_lock(bytes.clone())?;
            Ok(lock.is_some())
        })?;
        Ok(lock.expect("the wait ends when the lock is taken"))
    }

    fn wait_for_lock(&self, try_lock: impl FnMut() -> io::Result<bool>) -> Result<()> {
        let locked = wait_for(Instant::now() + LOCK_TIMEOUT, try_lock);
        let is_locked = locked.map_err(|error| self.error("lock", error))?;
        if is_locked { Ok(()) } else { Err(self.lock_timeout_error()) }
    }

    pub(crate) fn lock_timeout_error(&self) -> Error {
        Code::Busy.error(format!(
            "cannot change {}: it has been locked for {LOCK_TIMEOUT:?}; find the holder with \
             `lslocks`",
            self.path()
        ))
    }

    /// The descriptor, if it is open. This takes no lock.
    pub(crate) fn cached_handle(&self) -> Option<Arc<Handle>> {
        if !self.recently_used.load(Relaxed) {
            self.recently_used.store(true, Relaxed);
        }
        self.handle.load_full()
    }

    /// The descriptor, reopened if it was evicted. If no other is idle, the cache overflows.
    pub(crate) fn handle(self: &Arc<Self>) -> Result<Arc<Handle>> {
        if let Some(handle) = self.cached_handle() {
            return Ok(handle);
        }
        self.cache.make_room(1);
        loop {
            let path = self.path();
            match self.cache.with_fd_retry(|| self.reopen(&path)) {
                Ok(Some(handle)) => return Ok(handle),
                // The file was renamed and evicted again meanwhile, so try its new path.
                _ if path != self.path() => {}
                Ok(None) => {
                    return Err(Code::NotFound.error(format!(
                        "{path} was removed or replaced from outside while its descriptor was \
                         closed; open it again, or raise `handle_cache_capacity` and `ulimit -n`"
                    )));
                }
                Err(error) => return Err(path.error("reopen", &error)),
            }
        }
    }

    /// The descriptor, from `path` if it was evicted, or `None` if the file is not there.
    fn reopen(self: &Arc<Self>, path: &DrivePath) -> io::Result<Option<Arc<Handle>>> {
        if let Some(handle) = self.cached_handle() {
            return self.try_leasable(handle).map(Some);
        }
        let opened = Opened::with_access(path, self.key.writable, self.key.caching);
        let mut name = self.name.lock();
        if let Some(handle) = self.cached_handle() {
            return Ok(Some(handle));
        }
        match opened {
            Ok(opened) if self.is_same_file(&opened, &name) => {
                self.cache.misses.fetch_add(1, Relaxed);
                let handle = self.install(opened);
                name.path = path.clone();
                drop(name);
                self.try_leasable(handle).map(Some)
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(None),
        }
    }

    /// Whether `opened` is this evicted file, and not a later one with its inode number.
    fn is_same_file(&self, opened: &Opened, name: &Name) -> bool {
        (opened.key, opened.birth) == (self.key, self.birth)
            && generation(&opened.fd) == name.generation
    }

    fn install(self: &Arc<Self>, opened: Opened) -> Arc<Handle> {
        if !self.is_direct() && opened.alignment != Alignment::NONE {
            // Requests are planned for the first open, which had no O_DIRECT. This cannot fail.
            let _ = rustix::fs::fcntl_setfl(&opened.fd, OFlags::empty());
        }
        self.set_handle(opened.fd)
    }

    fn set_handle(self: &Arc<Self>, fd: Descriptor) -> Arc<Handle> {
        let handle = Handle::new(fd, self.cache.insert(Some(Arc::<Self>::downgrade(self))));
        self.handle.store(Some(handle.clone()));
        handle
    }

    /// Under passthrough, replaces an ordinary descriptor with one that can carry a lease. This
    /// evicts nothing, so the caller may hold the `naming` lock.
    fn try_leasable(self: &Arc<Self>, handle: Arc<Handle>) -> io::Result<Arc<Handle>> {
        let kind = self.passthrough.get().and_then(|state| state.volume.lease);
        let Some(kind) = kind.filter(|_| handle.lease().is_none()) else { return Ok(handle) };
        let lease = FileLease::new(PrivateFd::new(|| handle.reopen(OFlags::RDONLY))?, kind)?;
        let _name = self.name.lock();
        if let Some(other) = self.handle.load_full().filter(|other| other.lease().is_some()) {
            return Ok(other);
        }
        Ok(self.set_handle(Descriptor::Leasable(lease)))
    }

    /// Adopts another open of this inode number, or returns it if it is of a different file.
    fn merge_open(self: &Arc<Self>, opened: Opened, path: &DrivePath) -> Result<(), Opened> {
        let (mut name, size) = (self.name.lock(), opened.size);
        if self.cached_handle().is_none() {
            if !self.is_same_file(&opened, &name) {
                return Err(opened);
            }
            self.install(opened);
        }
        (name.path, name.must_stay_open) = (path.clone(), false);
        self.known_size.store(size, Relaxed);
        Ok(())
    }

    fn moved_to(&self, path: &DrivePath) {
        let mut name = self.name.lock();
        (name.path, name.must_stay_open) = (path.clone(), false);
    }
}

impl Evict for File {
    fn evict(&self) -> bool {
        if self.recently_used.swap(false, Relaxed) {
            return false;
        }
        let _stable = self.table.naming.write();
        let mut name = self.name.lock();
        let Some(handle) = self.handle.load_full() else { return false };
        if name.must_stay_open || Arc::strong_count(&handle) > 2 {
            return false;
        }
        name.must_stay_open = name.path.identity() != Some(self.key.inode);
        if !name.must_stay_open {
            // Waiting could deadlock, as a flush takes `durability` before `name`.
            let Some(mut durability) = self.durability.try_lock() else { return false };
            // With no descriptor open, the kernel may forget that a write-back failed.
            if let Err(error) = write_back(&handle) {
                durability.failure.get_or_insert(name.path.error("flush", &error));
            }
            name.generation = generation(&handle);
            self.handle.store(None);
        }
        !name.must_stay_open
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let mut by_inode = self.table.by_inode.lock();
        if by_inode.get(&self.key).is_some_and(|entry| std::ptr::eq(entry.as_ptr(), self)) {
            by_inode.remove(&self.key);
        }
    }
}
