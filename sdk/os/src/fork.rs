//! Keeps a forked child away from its parent's state.
//!
//! A child has copies of its parent's memory and descriptors, but none of its threads, and it shares
//! the parent's rings and file locks. One set of `pthread_atfork` handlers serves every guard here.
//!
//! | To | Use |
//! |---|---|
//! | Refuse a parent's handle in a child | [`Process`] |
//! | Also keep the child from dropping it | [`ProcessLocal`] |
//! | Close a descriptor in the child | [`PrivateFd`], or [`ClosedInChild`] for one that a library owns |
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockWriteGuard, Weak};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, dup3};
use slab::Slab;
use tutti_sdk::{Code, Result};

type Descriptors = MutexGuard<'static, Slab<RawFd>>;
type Held = (RwLockWriteGuard<'static, ()>, Descriptors);

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// Goes up as each fork begins and again as it ends, so it is odd during one.
static FORK_SEQUENCE: AtomicU64 = AtomicU64::new(0);
// The standard locks are bare futexes, so a child can unlock them without its parent's threads.
/// Every open and close takes this lock, so nothing that may wait for a drive is done under it.
static PRIVATE_DESCRIPTORS: Mutex<Slab<RawFd>> = Mutex::new(Slab::new());
static FORK_GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<Held>> = const { Cell::new(None) };
}

fn private_descriptors() -> Descriptors {
    PRIVATE_DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
fn watch_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the child's handler only changes atomics, closes descriptors and unlocks a futex,
        // and a plugin is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn before_fork() {
    let locks = (FORK_GATE.write().unwrap_or_else(PoisonError::into_inner), private_descriptors());
    FORK_SEQUENCE.fetch_add(1, SeqCst);
    let _ = HELD_ACROSS_FORK.try_with(|held| held.set(Some(locks)));
}

extern "C" fn in_parent() {
    FORK_SEQUENCE.fetch_add(1, SeqCst);
    let _ = HELD_ACROSS_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORK_SEQUENCE.fetch_add(1, SeqCst);
    GENERATION.fetch_add(1, Relaxed);
    let Ok(Some((_gate, mut descriptors))) = HELD_ACROSS_FORK.try_with(Cell::take) else { return };
    for fd in descriptors.drain() {
        // SAFETY: as promised to `ClosedInChild::new`, the child neither uses nor closes it.
        unsafe { libc::close(fd) };
    }
}

/// The process that made a handle. Comparing it with the running process costs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// The running process.
    #[inline]
    pub fn current() -> Self {
        watch_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// False in a child that was forked since this value was made.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    /// Fails in a forked child, with the error that every inherited handle gives.
    #[inline]
    pub fn check(self) -> Result<()> {
        self.is_current().then_some(()).ok_or_else(|| {
            Code::InvalidArgument.error(
                "this handle belongs to the parent of a forked process; make the runtime or the \
                 store again in the child",
            )
        })
    }
}

/// A value that only the process that made it can reach or drop. A forked child leaks it.
#[derive(Clone)]
pub struct ProcessLocal<T> {
    /// `None` only while being dropped.
    value: Option<T>,
    owner: Process,
}

impl<T> ProcessLocal<T> {
    /// Ties `value` to the running process.
    pub fn new(value: T) -> Self {
        Self { value: Some(value), owner: Process::current() }
    }

    /// The value, or an error in a forked child.
    pub fn get(&self) -> Result<&T> {
        self.owner.check().map(|()| self.peek())
    }

    /// The value to change, or an error in a forked child.
    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.owner.check().map(|()| self.value.as_mut().expect("only `drop` takes the value"))
    }

    /// The value even in a forked child. Read only plain fields of it: nothing that locks or waits.
    pub fn peek(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Tells whether the process has been forking at any time since the watch started.
pub struct ForkWatch(u64);

impl ForkWatch {
    /// Starts watching.
    pub fn start() -> Self {
        watch_forks();
        Self(FORK_SEQUENCE.load(SeqCst))
    }

    /// Whether a fork has been under way since the start.
    pub fn has_seen_a_fork(&self) -> bool {
        self.0 % 2 == 1 || self.0 != FORK_SEQUENCE.load(SeqCst)
    }
}

/// Runs `work` while any thread that forks waits.
pub fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    let _gate = FORK_GATE.read().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// While this lives, a forked child closes a descriptor.
pub struct ClosedInChild {
    key: usize,
    owner: Process,
}

impl ClosedInChild {
    /// # Safety
    ///
    /// `fd` must stay open until this is dropped, and no forked child may use or close it.
    pub unsafe fn new(fd: RawFd) -> Self {
        let owner = Process::current();
        Self { key: private_descriptors().insert(fd), owner }
    }
}

impl Drop for ClosedInChild {
    fn drop(&mut self) {
        if self.owner.is_current() {
            private_descriptors().remove(self.key);
        }
    }
}

/// A file that is on no drive, and so closes at once. All [`PrivateFd`]s share it.
fn placeholder() -> Option<Arc<OwnedFd>> {
    static SHARED: Mutex<Weak<OwnedFd>> = Mutex::new(Weak::new());
    // A fork waits for this lock, so no child inherits the next one locked.
    let _descriptors = private_descriptors();
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let fd = shared.upgrade().or_else(|| eventfd(0, EventfdFlags::CLOEXEC).ok().map(Arc::new))?;
    *shared = Arc::downgrade(&fd);
    Some(fd)
}

/// A descriptor that is closed in a forked child.
///
/// A lock on an open file description lasts as long as any copy of its descriptor. If a child kept
/// a copy, a parent that died with the lock would block everyone else until the child ended too.
/// Likewise a removed file would keep its space.
pub struct PrivateFd {
    _closed_in_child: ClosedInChild,
    fd: ProcessLocal<OwnedFd>,
    placeholder: Option<Arc<OwnedFd>>,
}

impl PrivateFd {
    /// Calls `open`, and again if a fork overlapped the call, as that child may keep a copy. So
    /// `open` must make a new open file description each time.
    pub fn new(mut open: impl FnMut() -> io::Result<OwnedFd>) -> io::Result<Self> {
        loop {
            let watch = ForkWatch::start();
            let fd = Self::adopt(open()?);
            if !watch.has_seen_a_fork() {
                return Ok(fd);
            }
        }
    }

    /// Takes an open descriptor. A child forked since the open keeps its copy, so never lock this one.
    pub fn adopt(fd: OwnedFd) -> Self {
        let fd = ProcessLocal::new(fd);
        // SAFETY: the descriptor is dropped after the guard. A child leaks it, and its owners refuse a child.
        let _closed_in_child = unsafe { ClosedInChild::new(fd.peek().as_raw_fd()) };
        Self { _closed_in_child, fd, placeholder: placeholder() }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        !self.fd.owner.is_current()
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.peek().as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        // Close the file but keep its number, so that no fork lands between the close and the end of
        // `ClosedInChild`. This may wait for the drive, and holds up no other thread.
        if let (Ok(fd), Some(placeholder)) = (self.fd.get_mut(), &self.placeholder) {
            let _ = dup3(placeholder, fd, DupFlags::CLOEXEC);
        }
    }
}

/// A socket that lingers over unsent bytes stands in for a file on a drive that hangs.
#[test]
fn a_close_that_hangs_holds_up_no_other_descriptor() {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 1 << 16]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::from_secs(30))).unwrap();
    let link = format!("/proc/self/fd/{}", socket.as_raw_fd());
    let (file, fd) = (std::fs::read_link(&link).ok(), PrivateFd::adopt(socket.into()));
    let closing = std::thread::spawn(move || drop(fd));
    while std::fs::read_link(&link).ok() == file {
        std::thread::yield_now();
    }
    drop(PrivateFd::adopt(tempfile::tempfile().unwrap().into()));
    std::thread::sleep(Duration::from_millis(50));
    assert!(!closing.is_finished());
    drop(listener);
    closing.join().unwrap();
}
