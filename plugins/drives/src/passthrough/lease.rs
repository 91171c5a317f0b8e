//! Uses the kernel's file leases to keep a file's blocks in place while commands address them.
//!
//! Whatever moves or frees blocks must first open the file for writing, or truncate it. While a
//! lease is held, the kernel makes such a call wait, and signals the watcher thread. No more
//! commands start, the lease is released after the last one, and the next command reads the extents
//! again.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustix::fs::{Advice, fadvise, fstat};
use rustix::time::{ClockId, clock_gettime};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tutti_os::fork::{PrivateFd, Process};
use tutti_sdk::{Code, Error, Result};

use super::extent_map::ExtentMap;
use crate::config::OR_AUTO;
use crate::sys::lease::{LeaseKind, end_lease, has_lease, on_lease_signal, take_lease};

/// How long a lease is used without checking it. The kernel revokes the lease of a process that has
/// been stopped for `fs.lease-break-time`, which is whole seconds.
const TRUSTED_FOR: Duration = Duration::from_millis(100);
/// How long commands wait for another program to close the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// A time from the coarse clock, which costs no more to read than a load from memory.
#[derive(Clone, Copy)]
struct CoarseInstant(Duration);

impl CoarseInstant {
    fn now() -> Self {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        Self(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    fn elapsed(self) -> Duration {
        Self::now().0.saturating_sub(self.0)
    }
}

/// A read-only descriptor, and the kernel's file lease (`F_SETLEASE`) on it while that is held.
pub(crate) struct FileLease {
    pub(crate) fd: PrivateFd,
    kind: LeaseKind,
    watcher: Arc<LeaseWatcher>,
    key: usize,
    state: Mutex<State>,
}

struct State {
    /// `Some` while the lease is held.
    map: Option<Arc<ExtentMap>>,
    guards: usize,
    is_releasing: bool,
    last_checked: CoarseInstant,
    refused_since: Option<CoarseInstant>,
}

/// While this lives, the file's blocks stay where `map` says.
pub(crate) struct ExtentGuard {
    pub(crate) map: Arc<ExtentMap>,
    lease: Option<Arc<FileLease>>,
}

impl ExtentGuard {
    /// For a device, whose blocks cannot move.
    pub(crate) fn fixed(map: Arc<ExtentMap>) -> Self {
        Self { map, lease: None }
    }
}

impl Drop for ExtentGuard {
    fn drop(&mut self) {
        if let Some(lease) = &self.lease {
            let mut state = lease.state.lock();
            state.guards -= 1;
            lease.release_if_unused(&mut state);
        }
    }
}

impl FileLease {
    pub(crate) fn new(fd: PrivateFd, kind: LeaseKind) -> io::Result<Arc<Self>> {
        let (watcher, last_checked) = (LeaseWatcher::of_this_process()?, CoarseInstant::now());
        let state =
            State { map: None, guards: 0, is_releasing: false, last_checked, refused_since: None };
        Ok(Arc::new_cyclic(|this| {
            let key = watcher.leases.lock().insert(this.clone());
            Self { fd, kind, watcher, key, state: Mutex::new(state) }
        }))
    }

    /// Keeps the extents in place, calling `read_map` if they may have changed. `None` means that
    /// the lease is unavailable, so try again soon.
    pub(crate) fn pin_extents(
        self: &Arc<Self>,
        read_map: impl FnOnce() -> Result<Arc<ExtentMap>>,
    ) -> Result<Option<ExtentGuard>> {
        let mut state = self.state.lock();
        if state.map.is_some() && state.last_checked.elapsed() > TRUSTED_FOR {
            self.recheck(&mut state);
        }
        if state.map.is_none() && self.try_acquire(&mut state)? {
            state.map = Some(read_map().inspect_err(|_| end_lease(&self.fd))?);
        }
        let Some(map) = state.map.clone().filter(|_| !state.is_releasing) else { return Ok(None) };
        state.guards += 1;
        Ok(Some(ExtentGuard { map, lease: Some(self.clone()) }))
    }

    fn try_acquire(&self, state: &mut State) -> Result<bool> {
        let idle = state.last_checked.elapsed();
        state.refused_since.take_if(|_| idle > BUSY_TIMEOUT);
        let is_recent = |since: CoarseInstant| since.elapsed() < BUSY_TIMEOUT;
        if idle < RETRY_INTERVAL && state.refused_since.is_some_and(is_recent) {
            return Ok(false);
        }
        state.last_checked = CoarseInstant::now();
        match take_lease(&self.fd, self.kind, self.watcher.thread) {
            Ok(()) => state.refused_since = None,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(denied(&error)),
            Err(_) if is_recent(*state.refused_since.get_or_insert(state.last_checked)) => {}
            Err(_) => {
                return Err(Code::Busy.error(format!(
                    "another program or engine has had it open for {BUSY_TIMEOUT:?}, and could \
                     move its blocks; find it with `fuser` and close it there, {OR_AUTO}"
                )));
            }
        }
        Ok(state.refused_since.is_none())
    }

    /// Starts to release the lease if an opener is waiting for it, or the file has been truncated.
    fn recheck(&self, state: &mut State) {
        state.last_checked = CoarseInstant::now();
        // `open(O_RDONLY | O_TRUNC)` frees the blocks, and breaks no lease that lets readers in.
        let is_whole =
            |map: &ExtentMap| fstat(&self.fd).is_ok_and(|stat| stat.st_size as u64 >= map.size);
        let is_kept = |map: &Arc<ExtentMap>| has_lease(&self.fd, self.kind) && is_whole(map);
        state.is_releasing |= !state.map.as_ref().is_none_or(is_kept);
        self.release_if_unused(state);
    }

    /// Releases the lease as soon as no guard needs it.
    pub(crate) fn release(&self) {
        let mut state = self.state.lock();
        state.is_releasing = state.map.is_some();
        self.release_if_unused(&mut state);
    }

    fn release_if_unused(&self, state: &mut State) {
        if state.is_releasing && state.guards == 0 {
            // Drop the cache first, or the next opener's buffered write could put stale bytes back.
            self.drop_cached_pages();
            end_lease(&self.fd);
            (state.map, state.is_releasing) = (None, false);
        }
    }

    /// Drops the file's page cache, which NVMe commands make stale without the filesystem knowing.
    pub(crate) fn drop_cached_pages(&self) {
        if let Err(error) = fadvise(&self.fd, 0, None, Advice::DontNeed) {
            tracing::warn!("ordinary reads of a file may give its old bytes: {error}");
        }
    }
}

impl Drop for FileLease {
    fn drop(&mut self) {
        // A forked child has neither the descriptor nor the lease.
        if self.watcher.process.is_current() {
            self.release();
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
struct LeaseWatcher {
    process: Process,
    thread: libc::pid_t,
    leases: Arc<Mutex<Slab<Weak<FileLease>>>>,
}

impl LeaseWatcher {
    fn of_this_process() -> io::Result<Arc<Self>> {
        static CURRENT: ArcSwapOption<LeaseWatcher> = ArcSwapOption::const_empty();
        if let Some(watcher) = CURRENT.load_full().filter(|watcher| watcher.process.is_current()) {
            return Ok(watcher);
        }
        // Two threads may harmlessly start one each. A lock could deadlock a forked child.
        let leases = Arc::new(Mutex::new(Slab::<Weak<FileLease>>::new()));
        let watched = leases.clone();
        // Simultaneous signals arrive as one, so check every lease after each.
        let thread = on_lease_signal(move || {
            let all: Vec<_> = watched.lock().iter().map(|(_, lease)| lease.clone()).collect();
            all.iter().filter_map(Weak::upgrade).for_each(|one| one.recheck(&mut one.state.lock()));
        })?;
        let watcher = Arc::new(Self { process: Process::current(), thread, leases });
        CURRENT.store(Some(watcher.clone()));
        Ok(watcher)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn lease(path: &std::path::Path) -> Arc<FileLease> {
        std::fs::write(path, "abc").unwrap();
        let fd = PrivateFd::new(|| Ok(File::open(path)?.into())).unwrap();
        FileLease::new(fd, LeaseKind::AgainstWriters).unwrap()
    }

    fn pin(lease: &Arc<FileLease>, size: u64) -> Option<ExtentGuard> {
        lease.pin_extents(|| Ok(Arc::new(ExtentMap::whole(size)))).unwrap()
    }

    #[test]
    fn a_writer_waits_for_the_last_guard_and_then_the_extents_are_read_again() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let lease = lease(&path);
        let first = pin(&lease, 1).unwrap();
        assert_eq!(pin(&lease, 2).unwrap().map.size, 1);
        let writer = std::thread::scope(|scope| {
            let opening = scope.spawn(|| File::options().write(true).open(&path).unwrap());
            while pin(&lease, 2).is_some() {
                std::thread::yield_now();
            }
            assert!(!opening.is_finished());
            drop(first);
            opening.join().unwrap()
        });
        assert!(pin(&lease, 2).is_none());
        drop(writer);
        let next = std::iter::repeat_with(|| pin(&lease, 3)).flatten().next().unwrap();
        assert_eq!(next.map.size, 3);
    }

    #[test]
    fn a_reader_that_truncates_is_noticed_at_the_next_check() {
        use rustix::fs::{Mode, OFlags, open};
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let lease = lease(&path);
        drop(pin(&lease, 3).unwrap());
        open(&*path, OFlags::RDONLY | OFlags::TRUNC, Mode::empty()).unwrap();
        lease.recheck(&mut lease.state.lock());
        assert_eq!(pin(&lease, 0).unwrap().map.size, 0);
    }

    #[test]
    fn an_idle_lease_is_given_up_with_no_call() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let lease = lease(&path);
        for _ in 0..3 {
            drop(std::iter::repeat_with(|| pin(&lease, 1)).flatten().next());
            File::options().write(true).open(&path).unwrap();
            assert!(lease.state.lock().map.is_none());
        }
    }
}
