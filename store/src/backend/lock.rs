//! Keeps a drive to one owner, or to any number of readers that have no owner.
//!
//! Each of the backend's directories has two locks. One is on the file `NAME.lock`, which every
//! release takes and which names the holder. The other is on a byte of the directory itself, and still
//! holds if someone removes that file.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustix_futex_sync::Mutex;
use tutti::{Code, Error, Result};
use tutti_os::access::{Access, NEW_FILE_MODE};
use tutti_os::fork::{PrivateFd, Process};
use tutti_os::lock::{FileLock, LOCK_TIMEOUT, WHOLE_FILE, wait_for};

use super::StoreBackend;
use super::directory::stable_hash;
use crate::format::StoreId;

/// Where the locks are for a backend that names no directories.
const MACHINE_DIRECTORY: &str = "/dev/shm";

/// The open stores on backends in memory, each with its process, as a forked child has a copy of the
/// list.
static IN_MEMORY: Mutex<Vec<(Process, String)>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(crate) struct StoreLock {
    directories: Vec<DirectoryLock>,
    in_memory: Option<(Process, String)>,
    /// For a backend with no directories: keeps other opens out while the label, whose id names the
    /// lock, is read or created.
    opening: Option<FileLock>,
}

struct DirectoryLock {
    path: PathBuf,
    file_name: String,
    is_writer: bool,
    /// The file is removed with its lock.
    is_temporary: bool,
    /// The warning that the directory has moved has been logged.
    has_moved: bool,
    file: Option<FileLock>,
    directory: Option<FileLock>,
}

impl StoreLock {
    /// Locks every directory that works, so that any two openers meet on at least one.
    pub(crate) fn take(backend: &StoreBackend, is_writer: bool) -> Result<Self> {
        let (mut this, name, _watch) = (Self::default(), &backend.name, backend.monitor.watch(0));
        if !backend.directories.is_empty() {
            let one = |path: &PathBuf| DirectoryLock::new(path, format!("{name}.lock"), is_writer);
            this.directories = backend.directories.iter().map(one).collect();
            this.renew()?;
        } else if backend.is_durable {
            this.opening = Some(wait_to_open(&backend.uri_prefix)?);
        } else {
            let name = format!("{:p} {}", Arc::as_ptr(&backend.runtime), backend.uri_prefix);
            let claim = (Process::current(), name);
            let mut open = IN_MEMORY.lock();
            if open.contains(&claim) {
                return Err(busy(&format!("this process ({})", process::id())));
            }
            open.push(claim.clone());
            this.in_memory = Some(claim);
        }
        Ok(this)
    }

    /// Whether another writer has one of the backend's directories.
    pub(crate) fn is_taken(backend: &StoreBackend) -> bool {
        let lock =
            |path: &PathBuf| DirectoryLock::new(path, format!("{}.lock", backend.name), false);
        backend.directories.iter().any(|path| lock(path).holder().is_some())
    }

    /// If the backend names no directories, takes a lock that is named after the store's id. It covers
    /// this machine only.
    pub(crate) fn take_by_id(
        &mut self,
        backend: &StoreBackend,
        id: StoreId,
        is_writer: bool,
    ) -> Result<()> {
        let Some(_opening) = self.opening.take() else { return Ok(()) };
        let drive = if backend.is_in_set { format!("-{}", backend.info.scheme) } else { "".into() };
        let name = format!("tutti-store-{id}{drive}.lock");
        let mut one = DirectoryLock::new(Path::new(MACHINE_DIRECTORY), name, is_writer);
        one.is_temporary = is_writer;
        self.directories.push(one);
        self.renew()
    }

    /// Locks again any lock file or directory that has been replaced. [`Code::Busy`] means that the
    /// store has another holder.
    pub(crate) fn renew(&mut self) -> Result<()> {
        let (mut failure, mut is_held) = (None, self.directories.is_empty());
        for directory in &mut self.directories {
            match directory.take() {
                Ok(()) => is_held = true,
                Err(error) if error.code() == Code::Busy => return Err(error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.filter(|_| !is_held).map_or(Ok(()), Err)
    }
}

/// Shows that a process has the store open, even in the moment when nobody owns it.
pub(crate) struct Presence(#[expect(dead_code, reason = "it holds the locks")] Vec<FileLock>);

impl Presence {
    pub(crate) fn announce(backend: &StoreBackend) -> Self {
        let announced = Self::bytes(backend).filter(|(held, byte)| held.try_share(byte).is_ok());
        Self(announced.map(|(held, _)| held).collect())
    }

    pub(crate) fn is_any(backend: &StoreBackend) -> bool {
        Self::bytes(backend).any(|(held, byte)| held.is_held_by_another(&byte).unwrap_or(false))
    }

    fn bytes(backend: &StoreBackend) -> impl Iterator<Item = (FileLock, Range<u64>)> {
        let byte = byte_for(&format!("{}.sock", backend.name));
        let opened = backend.directories.iter().map(|path| FileLock::open(|| File::open(path)));
        opened.flatten().map(move |held| (held, byte..byte + 1))
    }
}

/// When a lock file was last taken by an owner. A reader with an index of its own compares these to
/// learn that the index is out of date.
#[derive(PartialEq, Eq)]
struct LockStamp(Vec<Option<(u64, SystemTime)>>);

/// The stamps of a store's drives.
#[derive(Default)]
pub(crate) struct LockStamps(Vec<(StoreBackend, LockStamp)>);

impl LockStamps {
    /// Returns once a new owner would change them.
    pub(crate) fn take<'a>(backends: impl Iterator<Item = &'a StoreBackend>) -> Self {
        let stamps: Vec<_> = backends.map(|it| (it.clone(), LockStamp::of(it))).collect();
        stamps.iter().for_each(|(_, stamp)| stamp.wait_for_tick());
        Self(stamps)
    }

    pub(crate) fn have_changed(&self) -> bool {
        self.0.iter().any(|(backend, stamp)| LockStamp::of(backend) != *stamp)
    }
}

impl LockStamp {
    fn of(backend: &StoreBackend) -> Self {
        let stamp = |directory: &PathBuf| {
            let found = directory.join(format!("{}.lock", backend.name)).metadata().ok()?;
            Some((found.ino(), found.modified().ok()?))
        };
        Self(backend.directories.iter().map(stamp).collect())
    }

    /// A file's times advance in ticks.
    fn wait_for_tick(&self) {
        const TICK: Duration = Duration::from_millis(10);
        if self.0.iter().flatten().any(|(_, time)| time.elapsed().is_ok_and(|age| age < TICK)) {
            std::thread::sleep(TICK);
        }
    }
}

impl DirectoryLock {
    fn new(path: &Path, file_name: String, is_writer: bool) -> Self {
        Self {
            path: path.into(),
            file_name,
            is_writer,
            is_temporary: false,
            has_moved: false,
            file: None,
            directory: None,
        }
    }

    fn file_path(&self) -> PathBuf {
        self.path.join(&self.file_name)
    }

    /// Takes each of the two locks, unless it is already held on the file that the path now leads to.
    fn take(&mut self) -> Result<()> {
        let path = self.file_path();
        let failed = |error| Error::io(format!("cannot lock {}", path.display()), &error);
        let is_current =
            |held: &Option<FileLock>, path| held.as_ref().is_some_and(|it| is_at(it, path));
        let had_directory = is_current(&self.directory, &self.path);
        if !had_directory && self.directory.as_ref().is_some_and(is_linked) {
            // The backend keeps using the directory that it opened, so the locks stay there too.
            if !std::mem::replace(&mut self.has_moved, true) {
                tracing::warn!(
                    "{} was moved or unmounted under an open store, whose files are no longer at \
                     that path; put it back, or open the store again",
                    self.path.display()
                );
            }
            return Ok(());
        }
        let had_file = is_current(&self.file, &path);
        // Lock the file first, since of two processes that try it at once, exactly one succeeds. If we
        // hold the directory, a rival that has locked a new file is about to be refused.
        let has_file = had_file || self.take_file().map_err(failed)?;
        let is_held = had_directory || has_file && self.take_directory().map_err(failed)?;
        if !is_held {
            self.file = None;
            return Err(busy(&self.holder().unwrap_or_else(|| "another process".into())));
        }
        if let Some(file) = self.file.as_deref().filter(|_| self.is_writer && !had_file) {
            let command = fs::read_to_string("/proc/self/comm").unwrap_or_default();
            let system = rustix::system::uname();
            let host = system.nodename().to_string_lossy();
            let holder = format!("process {} ({}) on {host}\n", process::id(), command.trim());
            // The holder's name is only for error messages, and a full disk must not keep the store
            // from opening.
            let _ = rustix::fs::ftruncate(file, 0);
            let _ = rustix::io::pwrite(file, holder.as_bytes(), 0);
        }
        Ok(())
    }

    /// A directory can be opened only for reading, so it allows only read locks. Writers therefore
    /// lock one byte and readers the next, and each then checks that it has no rival.
    fn take_directory(&mut self) -> io::Result<bool> {
        let held = FileLock::open(|| File::open(&self.path))?;
        let writers = byte_for(&self.file_name);
        let (own, rivals) = if self.is_writer { (0, 2) } else { (1, 1) };
        let is_alone = held.try_share(&(writers + own..writers + own + 1)).and_then(|is_shared| {
            Ok(is_shared && !held.is_held_by_another(&(writers..writers + rivals))?)
        });
        // Some network and user-space filesystems lock only files.
        let is_alone = is_alone.unwrap_or(true);
        self.directory = is_alone.then_some(held);
        Ok(is_alone)
    }

    fn take_file(&mut self) -> io::Result<bool> {
        let path = self.file_path();
        let held = match FileLock::open(|| self.open_file(&path)) {
            Err(error) if !self.is_writer && error.kind() == ErrorKind::NotFound => {
                return Ok(true);
            }
            opened => opened?,
        };
        let take = if self.is_writer { PrivateFd::try_lock } else { PrivateFd::try_share };
        if !take(&held, &WHOLE_FILE)? || !is_at(&held, &path) {
            return Ok(false);
        }
        self.file = Some(held);
        Ok(true)
    }

    fn open_file(&self, path: &Path) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(self.is_writer).custom_flags(libc::O_NOFOLLOW).mode(NEW_FILE_MODE);
        match options.open(path) {
            Err(error) if self.is_writer && error.kind() == ErrorKind::NotFound => {
                let file = options.create(true).open(path)?;
                Access::of_directory(&self.path)?.grant(&file).map(|()| file)
            }
            opened => opened,
        }
    }

    /// Describes the process that holds the lock. The file names the last writer, which counts only if
    /// it still has its lock.
    fn holder(&self) -> Option<String> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOFOLLOW);
        let file = &*FileLock::open(|| options.open(self.file_path())).ok()?;
        let mut holder = [0; 256];
        let length = rustix::io::pread(file, &mut holder, 0).ok()?;
        let is_holder = length > 0 && file.is_locked_by_another(&WHOLE_FILE).ok()?;
        is_holder.then(|| String::from_utf8_lossy(&holder[..length]).trim().into())
    }
}

fn is_linked(file: &FileLock) -> bool {
    rustix::fs::fstat(&**file).is_ok_and(|found| found.st_nlink > 0)
}

fn is_at(file: &FileLock, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| (found.dev(), found.ino()) == file.identity())
}

/// The even offset of a name's lock within its directory. Every release must choose the same.
fn byte_for(name: &str) -> u64 {
    stable_hash(name.as_bytes()) >> 3 << 1
}

/// Waits until no other process on this machine is opening a store of this scheme and name.
fn wait_to_open(uri_prefix: &str) -> Result<FileLock> {
    let failed = |error| Error::io(format!("cannot lock {MACHINE_DIRECTORY}"), &error);
    let held = FileLock::open(|| File::open(MACHINE_DIRECTORY)).map_err(failed)?;
    let (byte, deadline) = (byte_for(uri_prefix), Instant::now() + LOCK_TIMEOUT);
    let is_alone =
        wait_for(deadline, || held.try_share_alone(&(byte..byte + 1))).map_err(failed)?;
    is_alone.then_some(held).ok_or_else(|| busy("another process, which is opening it"))
}

fn busy(holder: &str) -> Error {
    Code::Busy.error(format!(
        "the store is open in {holder}; close it there, or give this one another `name`"
    ))
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        if self.is_temporary && self.file.is_some() {
            let _ = fs::remove_file(self.file_path());
        }
    }
}

impl Drop for StoreLock {
    fn drop(&mut self) {
        if let Some(claim) = &self.in_memory {
            IN_MEMORY.lock().retain(|other| other != claim);
        }
    }
}
