//! Keeps a store to one writer, or to any number of readers.
//!
//! The locks belong to open file descriptions, so nothing else that the process opens or closes ends
//! them, and they work between containers that share a volume. Each directory has two. One is on the
//! file `NAME.lock`, which every release takes and which names the holder. The other is on a byte of
//! the directory itself, which holds when someone removes that file.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{process, thread};

use siphasher::sip::SipHasher13;
use tutti::{Code, Error, Result};
use tutti_os::access::{Access, NEW_FILE_MODE};
use tutti_os::fork::PrivateFd;

use crate::format::StoreId;
use crate::shared::lock;
use crate::site::Site;

/// Where the locks are for a backend that names no directories.
const MACHINE_DIRECTORY: &str = "/dev/shm";
const OPENING_PATIENCE: Duration = Duration::from_secs(30);
const EVERY_BYTE: Range<u64> = 0..i64::MAX as u64;

/// The stores in memory that are open, by process id, as a forked child has a copy of the list.
static IN_MEMORY: Mutex<Vec<(u32, String)>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(crate) struct Lock {
    directories: Vec<DirectoryLock>,
    in_memory: Option<(u32, String)>,
    /// Keeps other opens out while the label, whose id names the lock, is read or made.
    opening: Option<Held>,
}

struct DirectoryLock {
    path: PathBuf,
    file_name: String,
    is_writer: bool,
    /// The file is removed with its lock.
    is_temporary: bool,
    has_moved: bool,
    file: Option<Held>,
    directory: Option<Held>,
}

/// A descriptor that has locks, and the device and inode of its file.
struct Held(PrivateFd, (u64, u64));

impl Lock {
    /// Locks each drive that works, so any two openers meet on one of them.
    pub(crate) fn take(site: &Site, name: &str, is_writer: bool) -> Result<Self> {
        let mut this = Self::default();
        if !site.directories.is_empty() {
            let one = |path: &PathBuf| DirectoryLock::new(path, format!("{name}.lock"), is_writer);
            this.directories = site.directories.iter().map(one).collect();
            this.renew()?;
        } else if site.is_durable {
            this.opening = Some(wait_to_open(&site.stem)?);
        } else {
            let claim = (process::id(), format!("{:p} {}", Arc::as_ptr(&site.runtime), site.stem));
            let mut open = lock(&IN_MEMORY);
            if open.contains(&claim) {
                return Err(busy(&format!("this process ({})", claim.0)));
            }
            open.push(claim.clone());
            this.in_memory = Some(claim);
        }
        Ok(this)
    }

    /// Where the backend names no directories, the lock is this machine's, by the store's id.
    pub(crate) fn take_by_id(&mut self, id: StoreId, is_writer: bool) -> Result<()> {
        let Some(_opening) = self.opening.take() else { return Ok(()) };
        let name = format!("tutti-store-{:032x}.lock", u128::from_be_bytes(id.0));
        let mut one = DirectoryLock::new(Path::new(MACHINE_DIRECTORY), name, is_writer);
        one.is_temporary = is_writer;
        self.directories.push(one);
        self.renew()
    }

    /// Locks whatever the names lead to now. [`Code::Busy`] means that the store has another holder.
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

impl DirectoryLock {
    fn new(path: &Path, file_name: String, is_writer: bool) -> Self {
        // The process may change its working directory later.
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        Self {
            path,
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

    /// Takes each of the two locks, unless it has it on what the name leads to.
    fn take(&mut self) -> Result<()> {
        let path = self.file_path();
        let failed = |error| Error::io(format!("cannot lock {}", path.display()), &error);
        let is_current = |held: &Option<Held>, path| held.as_ref().is_some_and(|it| it.is_at(path));
        let had_directory = is_current(&self.directory, &self.path);
        if !had_directory && self.directory.as_ref().is_some_and(Held::exists) {
            // The backend goes on in the directory that it opened, and so do the locks.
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
        // The file goes first, as of two that try it at once, one succeeds. Whoever has a new file
        // in a directory that we hold is about to be refused.
        let has_file = had_file || self.take_file().map_err(failed)?;
        let is_held = had_directory || has_file && self.take_directory().map_err(failed)?;
        if !is_held {
            self.file = None;
            return Err(busy(&self.holder().unwrap_or_else(|| "another process".into())));
        }
        if let Some(Held(file, _)) = self.file.as_ref().filter(|_| self.is_writer && !had_file) {
            let command = fs::read_to_string("/proc/self/comm").unwrap_or_default();
            let system = rustix::system::uname();
            let host = system.nodename().to_string_lossy();
            let holder = format!("process {} ({}) on {host}\n", process::id(), command.trim());
            // The name is a courtesy, and a full disk must not keep the store from opening.
            let _ = rustix::fs::ftruncate(file, 0);
            let _ = rustix::io::pwrite(file, holder.as_bytes(), 0);
        }
        Ok(())
    }

    /// A directory has only shared locks. So writers share one byte and readers the next, and each
    /// then looks for a rival.
    fn take_directory(&mut self) -> io::Result<bool> {
        let held = Held::open(|| File::open(&self.path))?;
        let writers = byte_for(&self.file_name);
        let (own, rivals) = if self.is_writer { (0, 2) } else { (1, 1) };
        let is_alone =
            held.0.try_share(&(writers + own..writers + own + 1)).and_then(|is_shared| {
                Ok(is_shared && !held.0.is_held_by_another(&(writers..writers + rivals))?)
            });
        // Some network and user-space filesystems lock only files.
        let is_alone = is_alone.unwrap_or(true);
        self.directory = is_alone.then_some(held);
        Ok(is_alone)
    }

    fn take_file(&mut self) -> io::Result<bool> {
        let path = self.file_path();
        let held = match Held::open(|| self.open_file(&path)) {
            Err(error) if !self.is_writer && error.kind() == ErrorKind::NotFound => {
                return Ok(true);
            }
            opened => opened?,
        };
        let take = if self.is_writer { PrivateFd::try_lock } else { PrivateFd::try_share };
        if !take(&held.0, &EVERY_BYTE)? || !held.is_at(&path) {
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

    /// The file names the last writer, which is the holder only if it still has its lock.
    fn holder(&self) -> Option<String> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOFOLLOW);
        let Held(file, _) = &Held::open(|| options.open(self.file_path())).ok()?;
        let mut holder = [0; 256];
        let length = rustix::io::pread(file, &mut holder, 0).ok()?;
        let is_holder = length > 0 && file.is_locked_by_another(&EVERY_BYTE).ok()?;
        is_holder.then(|| String::from_utf8_lossy(&holder[..length]).trim().into())
    }
}

impl Held {
    fn open(open: impl Fn() -> io::Result<File>) -> io::Result<Self> {
        let fd = PrivateFd::new(|| open().map(Into::into))?;
        let found = rustix::fs::fstat(&fd)?;
        Ok(Self(fd, (found.st_dev, found.st_ino)))
    }

    fn exists(&self) -> bool {
        rustix::fs::fstat(&self.0).is_ok_and(|found| found.st_nlink > 0)
    }

    fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found: Metadata| (found.dev(), found.ino()) == self.1)
    }
}

/// An even offset that stands for a name. Every release must choose the same.
fn byte_for(name: &str) -> u64 {
    SipHasher13::new().hash(name.as_bytes()) >> 3 << 1
}

/// Waits for its turn among this machine's opens of stores that have this scheme and name.
fn wait_to_open(stem: &str) -> Result<Held> {
    let failed = |error| Error::io(format!("cannot lock {MACHINE_DIRECTORY}"), &error);
    let held = Held::open(|| File::open(MACHINE_DIRECTORY)).map_err(failed)?;
    let (byte, start) = (byte_for(stem), Instant::now());
    while !held.0.try_share_alone(&(byte..byte + 1)).map_err(failed)? {
        if start.elapsed() > OPENING_PATIENCE {
            return Err(busy("another process, which is opening it"));
        }
        // Two that backed off together must not come back together.
        thread::sleep(Duration::from_micros(getrandom::u64().unwrap_or(0) % 5000));
    }
    Ok(held)
}

fn busy(holder: &str) -> Error {
    Code::Busy.error(format!(
        "the store is open in {holder}; close it there, or give this one another `name`"
    ))
}

impl Drop for Held {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned has a copy of the descriptor.
        let _ = self.0.unlock(&EVERY_BYTE);
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        if self.is_temporary && self.file.is_some() {
            let _ = fs::remove_file(self.file_path());
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(claim) = &self.in_memory {
            lock(&IN_MEMORY).retain(|other| other != claim);
        }
    }
}
