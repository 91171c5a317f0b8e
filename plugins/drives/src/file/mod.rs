//! Open files, which outlive their descriptors.

mod device;
mod handle;
mod mapped;
mod open;
mod record;
mod rewrite;
mod space;
mod table;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
pub use device::Device;
pub use handle::EdgeLock;
pub(crate) use handle::Handle;
pub use open::Caching;
pub(crate) use open::{Alignment, BLOCK_BYTES_MAX};
use open::{Key, Opened};
use rustix_futex_sync::Mutex;
pub use table::Files;
use tutti_sdk::{Code, Error, Result};

use crate::{DrivePath, sys};

/// A regular file, or a [`Device`], that is open in this runtime. Its methods may block.
pub struct File {
    table: Arc<Files>,
    key: Key,
    birth: (i64, u32),
    pub(crate) alignment: Alignment,
    known_size: AtomicU64,
    /// `None` while evicted. It is read without a lock, and changed under `name`.
    handle: ArcSwapOption<Handle>,
    used_lately: AtomicBool,
    name: Mutex<Name>,
    durability: Mutex<space::Durability>,
    pub(crate) is_device: bool,
    /// It is on tmpfs, where a transfer is a copy and waits for no drive.
    pub(crate) is_in_memory: bool,
    /// It was made here, and passthrough has not written it out.
    is_blank: Mutex<bool>,
    /// Set once the file is under passthrough.
    pub(crate) mapped: OnceLock<Box<mapped::Mapped>>,
}

struct Name {
    place: DrivePath,
    /// `place` no longer leads to the file, so its descriptor must stay open.
    lost: bool,
    /// Noted at eviction, when the inode number stops being ours alone.
    generation: Option<libc::c_long>,
}

impl File {
    fn new(table: &Arc<Files>, opened: Opened, place: DrivePath) -> Arc<Self> {
        let is_device = !opened.kind.is_file();
        let is_in_memory = opened.is_in_memory();
        Arc::new_cyclic(|this| Self {
            table: table.clone(),
            key: opened.key,
            birth: opened.birth,
            alignment: opened.alignment,
            known_size: AtomicU64::new(opened.size),
            handle: Some(Handle::new(opened.fd, table, this.clone())).into(),
            used_lately: AtomicBool::new(true),
            // Closing a device would end its claim.
            name: Mutex::new(Name { place, lost: is_device, generation: None }),
            durability: Mutex::default(),
            is_device,
            is_in_memory,
            is_blank: Mutex::new(false),
            mapped: OnceLock::new(),
        })
    }

    /// Where this runtime last saw the file.
    pub fn place(&self) -> DrivePath {
        self.name.lock().place.clone()
    }

    /// The size as this runtime last saw or set it.
    pub fn known_size(&self) -> u64 {
        self.known_size.load(Relaxed)
    }

    pub(crate) fn table(&self) -> &Arc<Files> {
        &self.table
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.alignment != Alignment::NONE
    }

    /// Whether a transfer may have any offset, length and address that are multiples of `bytes`.
    pub fn takes_multiples_of(&self, bytes: usize) -> bool {
        self.alignment.block.max(self.alignment.memory) as usize <= bytes
    }

    /// Fails with `NOT_READY` if the file's drive was unmounted or moved since it was opened.
    pub fn expect_mounted(&self) -> Result<()> {
        self.name.lock().place.expect_mounted()
    }

    /// Whether the file has lost its last name, so that what is written to it goes when it closes.
    /// It opens no descriptor, so a file that has none counts as lost once it has been moved.
    pub fn is_unlinked(&self) -> bool {
        let name = self.name.lock();
        match &*self.handle.load() {
            Some(handle) => rustix::fs::fstat(handle).is_ok_and(|stat| stat.st_nlink == 0),
            None => name.place.identity() != Some(self.key.inode),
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
        Err(Code::PermissionDenied.error(format!("{} is read-only; {remedy}", self.place())))
    }

    pub(crate) fn error(&self, verb: &str, error: impl Into<io::Error>) -> Error {
        self.describe(verb, &error.into())
    }

    pub(crate) fn describe(&self, verb: &str, error: &io::Error) -> Error {
        use io::ErrorKind::{StorageFull, UnexpectedEof};
        // The kernel gives a drive that has gone a size of 0.
        if self.is_device && matches!(error.kind(), StorageFull | UnexpectedEof) {
            return Code::DeviceError.error(format!(
                "cannot {verb} {}: the drive has gone or shrunk; check it and the kernel log",
                self.place()
            ));
        }
        if error.raw_os_error() == Some(libc::EINVAL) {
            return Code::DeviceError.error(format!(
                "cannot {verb} {}: {error}; check that its filesystem supports that, and the kernel log",
                self.place()
            ));
        }
        self.place().error(verb, error)
    }

    /// The descriptor, if it is open. This takes no lock.
    pub(crate) fn cached_handle(&self) -> Option<Arc<Handle>> {
        if !self.used_lately.load(Relaxed) {
            self.used_lately.store(true, Relaxed);
        }
        self.handle.load_full()
    }

    /// Makes room in the cache for the descriptor, and says whether there is any.
    pub(crate) fn make_room(&self) -> bool {
        self.table.make_room(1)
    }

    /// The descriptor, even if every other is in use and the cache has to overflow.
    pub(crate) fn handle(self: &Arc<Self>) -> Result<Arc<Handle>> {
        if let Some(handle) = self.cached_handle() {
            return Ok(handle);
        }
        self.make_room();
        loop {
            let place = self.place();
            match self.table.with_descriptor(|| self.reopen(&place)) {
                Ok(Some(handle)) => return Ok(handle),
                // A rename, and another eviction, came in between.
                _ if place != self.place() => {}
                Ok(None) => {
                    return Err(Code::NotFound.error(format!(
                        "{place} was removed or replaced from outside while its descriptor was \
                         closed; open it again, or raise `handle_cache_capacity` and `ulimit -n`"
                    )));
                }
                Err(error) => return Err(place.error("reopen", &error)),
            }
        }
    }

    /// The descriptor, from `place` if it was evicted, or `None` if the file is not there.
    fn reopen(self: &Arc<Self>, place: &DrivePath) -> io::Result<Option<Arc<Handle>>> {
        if let Some(handle) = self.cached_handle() {
            return self.try_leasable(handle).map(Some);
        }
        let opened = Opened::with_access(place, self.key.writable, self.key.caching);
        let mut name = self.name.lock();
        if let Some(handle) = self.cached_handle() {
            return Ok(Some(handle));
        }
        match opened {
            Ok(opened) if self.is(&opened, &name) => {
                self.table.misses.fetch_add(1, Relaxed);
                let handle = self.install(opened, &mut name, place);
                drop(name);
                self.try_leasable(handle).map(Some)
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(None),
        }
    }

    /// Whether `opened` is this evicted file, and not a later one with its inode number.
    fn is(&self, opened: &Opened, name: &Name) -> bool {
        (opened.key, opened.birth) == (self.key, self.birth)
            && sys::generation(&opened.fd) == name.generation
    }

    fn install(
        self: &Arc<Self>,
        opened: Opened,
        name: &mut Name,
        place: &DrivePath,
    ) -> Arc<Handle> {
        if !self.is_direct() && opened.alignment != Alignment::NONE {
            // Requests are planned by the first open's rules. Clearing this flag cannot fail.
            let _ = rustix::fs::fcntl_setfl(&opened.fd, rustix::fs::OFlags::empty());
        }
        let handle = Handle::new(opened.fd, &self.table, Arc::downgrade(self));
        self.handle.store(Some(handle.clone()));
        name.place = place.clone();
        handle
    }

    /// Takes in another open of this inode number, or gives it back if it is of another file.
    fn join(self: &Arc<Self>, opened: Opened, place: &DrivePath) -> Result<(), Opened> {
        let mut name = self.name.lock();
        let size = opened.size;
        if self.cached_handle().is_some() {
            name.place = place.clone();
        } else if self.is(&opened, &name) {
            self.install(opened, &mut name, place);
        } else {
            return Err(opened);
        }
        name.lost = false;
        self.known_size.store(size, Relaxed);
        Ok(())
    }

    fn moved_to(&self, place: &DrivePath) {
        let mut name = self.name.lock();
        (name.place, name.lost) = (place.clone(), false);
    }

    /// Whether the file has gone unused since this was last asked.
    fn is_cold(&self) -> bool {
        !self.used_lately.swap(false, Relaxed)
    }

    /// Closes the descriptor if nothing uses it and the name can bring it back.
    fn evict(&self) -> bool {
        let mut name = self.name.lock();
        let Some(handle) = self.handle.load_full() else { return false };
        if name.lost || Arc::strong_count(&handle) > 2 {
            return false;
        }
        name.lost = name.place.identity() != Some(self.key.inode);
        if !name.lost {
            // A flush takes these two locks in the other order.
            let Some(mut durability) = self.durability.try_lock() else { return false };
            // With no descriptor open, the kernel may forget that a write-back failed.
            if let Err(error) = sys::write_back(&handle) {
                durability.failure.get_or_insert(name.place.error("flush", &error));
            }
            name.generation = sys::generation(&handle);
            self.handle.store(None);
        }
        !name.lost
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.table.forget(self);
    }
}

/// The size that an open has just seen. The host asks for it at once, so keeping it for that one
/// answer saves every open a system call.
pub struct OpeningSize(AtomicU64);

impl OpeningSize {
    const TAKEN: u64 = u64::MAX;

    /// Keeps `size` for one [`take`](Self::take).
    pub fn new(size: u64) -> Self {
        Self(AtomicU64::new(size))
    }

    /// The size, the first time.
    pub fn take(&self) -> Option<u64> {
        Some(self.0.swap(Self::TAKEN, Relaxed)).filter(|&size| size != Self::TAKEN)
    }
}
