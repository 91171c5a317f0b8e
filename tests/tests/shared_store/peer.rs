//! A process that opens the store, and does what a case tells it through a pipe.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Resource, Signal, WaitOptions, kill_process, waitpid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tutti::{Memory, Result};
use tutti_store::{Options, Status, Verification};

use crate::handle::{Handle, Interface};
use crate::{PATIENCE, sandbox, trap};

pub(crate) const FLAG: &str = "--peer";
/// The most keys in one call to the store. Calls use the two interfaces in turn.
const BATCH_KEYS: usize = 12;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Runs `mount` with these arguments.
    Mount(Vec<PathBuf>),
    Open(Vec<PathBuf>, u64),
    OpenReadOnly(Vec<PathBuf>),
    OpenForMaintenance(Vec<PathBuf>),
    /// Uses up all its descriptors but so many or, with `None`, gives them back.
    LeaveDescriptors(Option<usize>),
    /// Puts this version of each key.
    Put(Range<u64>, u64),
    /// Puts version 1, and stops itself when the store first touches the values' memory. By then the
    /// store has reserved their space, and has written nothing.
    PutAndStop(Range<u64>, Interface),
    /// The same, but only the threads that touch the memory wait, until [`Peer::release`]. It replies
    /// once when they start to, and again when the put ends.
    PutAndHang(Range<u64>, Interface),
    /// Starts a thread for each key, which puts each version of it up to this one.
    PutInThreads(Vec<u64>, u64),
    Get(Range<u64>),
    /// Starts one get of all the keys, and does not wait for it.
    StartGet(Range<u64>, Interface),
    Delete(Range<u64>),
    Flush,
    Id,
    Status,
    Verify,
    /// Leaves a child that does nothing until the pipe of requests closes.
    Fork,
    Close,
}

/// Dropping it kills the process.
pub(crate) struct Peer {
    child: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
}

impl Peer {
    /// `command` must run this program with [`FLAG`].
    pub(crate) fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (requests, replies) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        Self { child, requests, replies: BufReader::new(replies) }
    }

    /// A process that has not opened the store yet.
    pub(crate) fn new() -> Self {
        Self::start(crate::this_program(FLAG))
    }

    pub(crate) fn open(directories: &[PathBuf], capacity_bytes: u64) -> Self {
        let mut peer = Self::new();
        peer.call::<()>(&Request::Open(directories.into(), capacity_bytes));
        peer
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn send(&mut self, request: &Request) {
        writeln!(self.requests, "{}", json!(request)).unwrap();
    }

    #[track_caller]
    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> T {
        let (mut line, patience) = (String::new(), PATIENCE.try_into().unwrap());
        if self.replies.buffer().is_empty() {
            let pipe = PollFd::new(self.replies.get_ref(), PollFlags::IN);
            assert_ne!(poll(&mut [pipe], Some(&patience)).unwrap(), 0, "a peer does not answer");
        }
        assert_ne!(self.replies.read_line(&mut line).unwrap(), 0, "a peer has failed");
        serde_json::from_str(&line).unwrap()
    }

    #[track_caller]
    pub(crate) fn call<T: DeserializeOwned>(&mut self, request: &Request) -> T {
        self.send(request);
        self.receive()
    }

    /// Returns the error of each key that failed.
    #[track_caller]
    pub(crate) fn try_put(&mut self, keys: Range<u64>, version: u64) -> Vec<String> {
        self.call(&Request::Put(keys, version))
    }

    #[track_caller]
    pub(crate) fn put(&mut self, keys: Range<u64>, version: u64) {
        let errors = self.try_put(keys, version);
        assert_eq!(errors.first(), None, "{} puts failed", errors.len());
    }

    #[track_caller]
    pub(crate) fn try_get(&mut self, keys: Range<u64>) -> Vec<Result<Option<u64>, String>> {
        self.call(&Request::Get(keys))
    }

    /// The version of each key that hits.
    #[track_caller]
    pub(crate) fn get(&mut self, keys: Range<u64>) -> Vec<Option<u64>> {
        self.try_get(keys).into_iter().collect::<Result<_, _>>().unwrap()
    }

    /// Checks that each key has `version`, or misses if that is `None`.
    #[track_caller]
    pub(crate) fn expect(&mut self, keys: Range<u64>, version: Option<u64>) {
        let found = self.get(keys.clone());
        assert!(found.iter().all(|&one| one == version), "{keys:?} are {found:?}, not {version:?}");
    }

    #[track_caller]
    pub(crate) fn delete(&mut self, keys: Range<u64>) {
        assert_eq!(self.call::<Vec<String>>(&Request::Delete(keys)).first(), None);
    }

    #[track_caller]
    pub(crate) fn try_flush(&mut self) -> Vec<String> {
        self.call(&Request::Flush)
    }

    #[track_caller]
    pub(crate) fn flush(&mut self) {
        assert_eq!(self.try_flush().first(), None);
    }

    #[track_caller]
    pub(crate) fn status(&mut self) -> Status {
        self.call(&Request::Status)
    }

    /// Gets and puts wait for a handover too, but not for long enough on a busy machine.
    #[track_caller]
    pub(crate) fn wait_to_take_over(&mut self) {
        assert_eq!(self.status().processes[0].pid, self.pid());
    }

    #[track_caller]
    pub(crate) fn expect_no_damage(&mut self) {
        let verification: Verification = self.call(&Request::Verify);
        assert!(verification.is_clean(), "{verification:?}");
        assert_eq!(self.status().statistics.damaged, 0);
    }

    #[track_caller]
    pub(crate) fn close(mut self) {
        self.call(&Request::Close)
    }

    pub(crate) fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }

    pub(crate) fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        self.wait_until_stopped();
    }

    pub(crate) fn wait_until_stopped(&self) {
        let waited = waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED);
        assert!(waited.unwrap().unwrap().1.stopped(), "a peer has ended instead of stopping");
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Lets a [`Request::PutAndHang`] go on.
    pub(crate) fn release(&self) {
        kill_process(Pid::from_child(&self.child), trap::RELEASE).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The peer's side.
pub(crate) fn serve() {
    let (handle, mut descriptors) = (std::cell::OnceCell::new(), Vec::new());
    let open = |directories: Vec<PathBuf>, options: Options| {
        // Threads that never end may use it.
        let opened: &Handle = Box::leak(Box::new(Handle::open(&directories, &options)));
        json!(assert!(handle.set(opened).is_ok(), "a peer opens only one store"))
    };
    for line in std::io::stdin().lines() {
        let reply = match serde_json::from_str(&line.unwrap()).unwrap() {
            Request::Mount(arguments) => {
                json!(assert!(Command::new("mount").args(arguments).status().unwrap().success()))
            }
            Request::Open(paths, capacity_bytes) => open(paths, Options::new(capacity_bytes)),
            Request::OpenReadOnly(paths) => open(paths, Options::existing().read_only(true)),
            Request::OpenForMaintenance(paths) => {
                open(paths, Options::existing().for_maintenance())
            }
            Request::LeaveDescriptors(None) => json!(descriptors.clear()),
            Request::LeaveDescriptors(Some(spare)) => {
                sandbox::limit(Resource::Nofile, 1024);
                descriptors.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
                json!(descriptors.truncate(descriptors.len() - spare))
            }
            request => answer(handle.get().unwrap(), request),
        };
        println!("{reply}");
    }
}

fn answer(handle: &'static Handle, request: Request) -> serde_json::Value {
    let store = &handle.store;
    match request {
        Request::Put(keys, version) => errors(in_batches(keys, |keys, interface| {
            handle.put(keys, &handle.fill(keys, &vec![version; keys.len()]), interface)
        })),
        Request::PutAndStop(keys, by) => put_with_trap(handle, keys, by, trap::stop_at_first_touch),
        Request::PutAndHang(keys, by) => put_with_trap(handle, keys, by, trap::hang_at_first_touch),
        Request::PutInThreads(keys, last) => {
            let start = |key| thread::spawn(move || put_each_version(handle, key, last));
            let threads = Vec::from_iter(keys.into_iter().map(start));
            errors(threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect())
        }
        Request::StartGet(keys, by) => {
            json!(drop(thread::spawn(move || handle.get(&Vec::from_iter(keys), by))))
        }
        Request::Get(keys) => {
            let found = in_batches(keys, |keys, interface| handle.get(keys, interface)).into_iter();
            json!(Vec::from_iter(found.map(|found| found.map_err(|error| error.to_string()))))
        }
        Request::Delete(keys) => errors(vec![handle.delete(&Vec::from_iter(keys))]),
        Request::Flush => errors(vec![store.flush()]),
        Request::Id => json!(store.id()),
        Request::Status => json!(store.status().unwrap()),
        Request::Verify => json!(store.verify(|_| ControlFlow::Continue(())).unwrap()),
        Request::Fork => json!(fork_an_idle_child()),
        Request::Close => json!(store.close().unwrap()),
        _ => unreachable!("`serve` answers the others"),
    }
}

fn put_with_trap(
    handle: &Handle,
    keys: Range<u64>,
    by: Interface,
    set_trap: fn(&Memory),
) -> serde_json::Value {
    let keys = Vec::from_iter(keys);
    let memory = handle.fill(&keys, &vec![1; keys.len()]);
    set_trap(&memory);
    errors(handle.put(&keys, &memory, by))
}

fn put_each_version(handle: &Handle, key: u64, last: u64) -> Vec<Result<()>> {
    let put = |version| handle.put(&[key], &handle.fill(&[key], &[version]), Interface::Plain);
    (1..=last).flat_map(put).collect()
}

fn in_batches<T>(keys: Range<u64>, call: impl Fn(&[u64], Interface) -> Vec<T>) -> Vec<T> {
    let (keys, interfaces) = (Vec::from_iter(keys), [Interface::Plain, Interface::Paged]);
    let batches = keys.chunks(BATCH_KEYS).zip(interfaces.into_iter().cycle());
    batches.flat_map(|(keys, interface)| call(keys, interface)).collect()
}

fn errors(results: Vec<Result<()>>) -> serde_json::Value {
    results.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect()
}

fn fork_an_idle_child() {
    let stdin = std::io::stdin();
    // SAFETY: the child makes only system calls.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    if pid == 0 {
        let _ = poll(&mut [PollFd::new(&stdin, PollFlags::HUP)], None);
        // SAFETY: it ends the process without running the parent's destructors.
        unsafe { libc::_exit(0) }
    }
}
