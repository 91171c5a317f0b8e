//! Keeps a file's blocks where they are while commands address them.
//!
//! Whatever moves or frees blocks must first open the file for writing, or truncate it. While a
//! lease is held, the kernel makes such a call wait and signals a thread here. Then no more commands
//! start, the lease is given up when the last has ended, and the next one maps the file anew.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::fs::{Advice, fadvise, fstat};
use rustix::time::{ClockId, clock_gettime};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tutti_sdk::{Code, Error, Result};

use super::{Map, OR_AUTO};
use crate::sys::{self, LeaseKind, PrivateFd};

/// The kernel takes a lease away from a process that has been stopped for `fs.lease-break-time`,
/// which counts in seconds. So one that was last seen longer ago than this is looked at again.
const TRUSTED_FOR: Duration = Duration::from_millis(100);
/// How long commands wait for another program to close the file.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(1);

/// A time by the kernel's tick, which costs a command no more than a load from memory.
#[derive(Clone, Copy)]
struct Tick(Duration);

impl Tick {
    fn now() -> Self {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        Self(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    fn elapsed(self) -> Duration {
        Self::now().0.saturating_sub(self.0)
    }
}

/// A read-only descriptor, and the lease on it while that is held.
pub(crate) struct Lease {
    pub(crate) fd: PrivateFd,
    kind: LeaseKind,
    watcher: Arc<Watcher>,
    key: usize,
    state: Mutex<State>,
}

struct State {
    /// `Some` while the lease is held.
    map: Option<Arc<Map>>,
    grips: usize,
    yielding: bool,
    last_asked: Tick,
    refused_since: Option<Tick>,
}

/// While it lives, the file's blocks are where `map` says.
pub(crate) struct Grip {
    pub(crate) map: Arc<Map>,
    lease: Option<Arc<Lease>>,
}

impl Grip {
    /// For a device, whose blocks cannot move.
    pub(crate) fn fixed(map: Arc<Map>) -> Self {
        Self { map, lease: None }
    }
}

impl Drop for Grip {
    fn drop(&mut self) {
        if let Some(lease) = &self.lease {
            let mut state = lease.state.lock();
            state.grips -= 1;
            lease.settle(&mut state);
        }
    }
}

impl Lease {
    pub(crate) fn new(fd: PrivateFd, kind: LeaseKind) -> io::Result<Arc<Self>> {
        let (watcher, last_asked) = (Watcher::of_this_process()?, Tick::now());
        let state = State { map: None, grips: 0, yielding: false, last_asked, refused_since: None };
        Ok(Arc::new_cyclic(|this| {
            let key = watcher.leases.lock().insert(this.clone());
            Self { fd, kind, watcher, key, state: Mutex::new(state) }
        }))
    }

    /// Holds the layout still, calling `survey` if it may have changed. `None` means "ask again soon".
    pub(crate) fn grip(
        self: &Arc<Self>,
        survey: impl FnOnce() -> Result<Arc<Map>>,
    ) -> Result<Option<Grip>> {
        let mut state = self.state.lock();
        if state.map.is_some() && state.last_asked.elapsed() > TRUSTED_FOR {
            self.look(&mut state);
        }
        if state.map.is_none() && self.take(&mut state)? {
            state.map = Some(survey().inspect_err(|_| sys::end_lease(&self.fd))?);
        }
        let Some(map) = state.map.clone().filter(|_| !state.yielding) else { return Ok(None) };
        state.grips += 1;
        Ok(Some(Grip { map, lease: Some(self.clone()) }))
    }

    fn take(&self, state: &mut State) -> Result<bool> {
        let idle = state.last_asked.elapsed();
        state.refused_since.take_if(|_| idle > PATIENCE);
        let is_patient = |since: Tick| since.elapsed() < PATIENCE;
        if idle < RETRY && state.refused_since.is_some_and(is_patient) {
            return Ok(false);
        }
        state.last_asked = Tick::now();
        match sys::take_lease(&self.fd, self.kind, self.watcher.thread) {
            Ok(()) => state.refused_since = None,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(denied(&error)),
            Err(_) if is_patient(*state.refused_since.get_or_insert(state.last_asked)) => {}
            Err(_) => {
                return Err(Code::Busy.error(format!(
                    "another program or engine has had it open for {PATIENCE:?}, and could move \
                     its blocks; find it with `fuser` and close it there, {OR_AUTO}"
                )));
            }
        }
        Ok(state.refused_since.is_none())
    }

    /// Gives the lease up as soon as no command needs it, if anyone is waiting for that.
    fn look(&self, state: &mut State) {
        state.last_asked = Tick::now();
        // `open(O_RDONLY | O_TRUNC)` frees the blocks, and breaks no lease that lets readers in.
        let is_whole =
            |map: &Map| fstat(&self.fd).is_ok_and(|stat| stat.st_size as u64 >= map.size);
        let is_kept = |map: &Arc<Map>| sys::has_lease(&self.fd, self.kind) && is_whole(map);
        state.yielding |= !state.map.as_ref().is_none_or(is_kept);
        self.settle(state);
    }

    /// Gives the lease up as soon as no command needs it.
    pub(crate) fn let_go(&self) {
        let mut state = self.state.lock();
        state.yielding = state.map.is_some();
        self.settle(&mut state);
    }

    fn settle(&self, state: &mut State) {
        if state.yielding && state.grips == 0 {
            // First, or a write through the page cache could put stale bytes back.
            self.drop_cached_pages();
            sys::end_lease(&self.fd);
            (state.map, state.yielding) = (None, false);
        }
    }

    /// The filesystem does not know that commands have changed the bytes under its cache.
    pub(crate) fn drop_cached_pages(&self) {
        if let Err(error) = fadvise(&self.fd, 0, None, Advice::DontNeed) {
            tracing::warn!("ordinary reads of a file may give its old bytes: {error}");
        }
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child has neither the descriptor nor the lease.
        if self.watcher.process == std::process::id() {
            self.let_go();
            self.watcher.leases.lock().remove(self.key);
        }
    }
}

fn denied(error: &io::Error) -> Error {
    Code::Unsupported.error(format!(
        "cannot take a lease on it: {error}; run as its owner or with CAP_LEASE, and with the \
         sysctl `fs.leases-enable` at 1, {OR_AUTO}"
    ))
}

/// The thread that the kernel signals. It sleeps otherwise, and ends with the process.
struct Watcher {
    process: u32,
    thread: libc::pid_t,
    leases: Arc<Mutex<Slab<Weak<Lease>>>>,
}

impl Watcher {
    fn of_this_process() -> io::Result<Arc<Self>> {
        static CURRENT: arc_swap::ArcSwapOption<Watcher> = arc_swap::ArcSwapOption::const_empty();
        let process = std::process::id();
        if let Some(watcher) = CURRENT.load_full().filter(|watcher| watcher.process == process) {
            return Ok(watcher);
        }
        // Two threads may each start one, which is harmless. A lock here could be inherited taken.
        let leases = Arc::new(Mutex::new(Slab::<Weak<Lease>>::new()));
        let watched = leases.clone();
        // Signals that come together arrive as one, so each is a reason to look at every lease.
        let thread = sys::on_lease_signal(move || {
            let all: Vec<_> = watched.lock().iter().map(|(_, lease)| lease.clone()).collect();
            all.iter().filter_map(Weak::upgrade).for_each(|one| one.look(&mut one.state.lock()));
        })?;
        let watcher = Arc::new(Self { process, thread, leases });
        CURRENT.store(Some(watcher.clone()));
        Ok(watcher)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn lease(path: &std::path::Path) -> Arc<Lease> {
        std::fs::write(path, "abc").unwrap();
        let fd = PrivateFd::new(|| Ok(File::open(path)?.into())).unwrap();
        Lease::new(fd, LeaseKind::AgainstWriters).unwrap()
    }

    fn grip(lease: &Arc<Lease>, size: u64) -> Option<Grip> {
        lease.grip(|| Ok(Arc::new(Map::whole(size)))).unwrap()
    }

    #[test]
    fn a_writer_waits_for_the_last_grip_and_then_the_file_is_mapped_again() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let lease = lease(&path);
        let first = grip(&lease, 1).unwrap();
        assert_eq!(grip(&lease, 2).unwrap().map.size, 1);
        let writer = std::thread::scope(|scope| {
            let opening = scope.spawn(|| File::options().write(true).open(&path).unwrap());
            while grip(&lease, 2).is_some() {
                std::thread::yield_now();
            }
            assert!(!opening.is_finished());
            drop(first);
            opening.join().unwrap()
        });
        assert!(grip(&lease, 2).is_none());
        drop(writer);
        let next = std::iter::repeat_with(|| grip(&lease, 3)).flatten().next().unwrap();
        assert_eq!(next.map.size, 3);
    }

    #[test]
    fn a_reader_that_truncates_is_noticed_at_the_next_look() {
        use rustix::fs::{Mode, OFlags, open};
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let lease = lease(&path);
        drop(grip(&lease, 3).unwrap());
        open(&*path, OFlags::RDONLY | OFlags::TRUNC, Mode::empty()).unwrap();
        lease.look(&mut lease.state.lock());
        assert_eq!(grip(&lease, 0).unwrap().map.size, 0);
    }

    #[test]
    fn an_idle_lease_is_given_up_with_no_call() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let lease = lease(&path);
        for _ in 0..3 {
            drop(std::iter::repeat_with(|| grip(&lease, 1)).flatten().next());
            File::options().write(true).open(&path).unwrap();
            assert!(lease.state.lock().map.is_none());
        }
    }
}
