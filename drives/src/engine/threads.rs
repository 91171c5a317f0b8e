//! The engine for machines without io_uring: blocking calls on a pool of threads.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use rustix_futex_sync::Mutex;
use tutti_sdk::Direction;

use super::{Address, Completion, DEPTH, Engine, Transfer};
use crate::monitor::Tally;

/// Each thread keeps one command at the drives.
const THREADS_MAX: usize = 64;
/// Past this many waiting commands, a queue waits for the threads to catch up.
const BACKLOG_MAX: usize = 8 * DEPTH;
const STACK_BYTES: usize = 128 << 10;

/// Made only by [`Engine::start`], whose caller keeps what it points to valid until it is reported.
struct Call {
    tag: usize,
    direction: Direction,
    fd: RawFd,
    offset: u64,
    segments_address: usize,
    segments: usize,
}

impl Call {
    fn run(self) -> Completion {
        let call = if self.direction == Direction::Read { libc::preadv } else { libc::pwritev };
        let list = self.segments_address as *const libc::iovec;
        // SAFETY: the descriptor, the list and its memory stay valid until this is reported.
        let moved = unsafe { call(self.fd, list, self.segments as i32, self.offset as i64) };
        (self.tag, usize::try_from(moved).map_err(|_| io::Error::last_os_error()))
    }
}

type Job = (Call, Sender<Completion>);

/// The threads that all queues of a datapath share, started as they are needed.
pub(super) struct Pool {
    jobs: Sender<Job>,
    backlog: Receiver<Job>,
    unfinished: Arc<AtomicUsize>,
    started: AtomicUsize,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Pool {
    pub(super) fn new() -> Self {
        let (jobs, backlog) = bounded(BACKLOG_MAX);
        let (unfinished, started, threads) = Default::default();
        Self { jobs, backlog, unfinished, started, threads }
    }

    /// Starts a thread if one more job would have to wait, and says whether there is any.
    fn staff(&self) -> bool {
        let wanted = (self.unfinished.load(Relaxed) + 1).min(THREADS_MAX);
        if self.started.load(Relaxed) >= wanted {
            return true;
        }
        let mut threads = self.threads.lock();
        if threads.len() < wanted {
            let (backlog, unfinished) = (self.backlog.clone(), self.unfinished.clone());
            let builder = thread::Builder::new().name("tutti-drive".into()).stack_size(STACK_BYTES);
            threads.extend(builder.spawn(move || {
                for (call, reply) in backlog {
                    let completion = call.run();
                    unfinished.fetch_sub(1, Relaxed);
                    let _ = reply.send(completion);
                }
            }));
            self.started.store(threads.len(), Relaxed);
        }
        !threads.is_empty()
    }

    fn send(&self, job: Job) {
        self.unfinished.fetch_add(1, Relaxed);
        self.jobs.send(job).expect("the pool keeps a receiver");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // The threads end when the last sender goes.
        self.jobs = bounded(0).0;
        self.threads.get_mut().drain(..).for_each(|thread| drop(thread.join()));
    }
}

pub(super) struct Threads {
    pool: Arc<Pool>,
    held: Vec<Call>,
    running: usize,
    reply: Sender<Completion>,
    replies: Receiver<Completion>,
}

impl Threads {
    pub(super) fn new(pool: Arc<Pool>) -> Self {
        let (reply, replies) = bounded(DEPTH);
        Self { pool, held: Vec::new(), running: 0, reply, replies }
    }
}

impl Engine for Threads {
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, _: &mut Tally) {
        let Address::Offset(offset) = transfer.address else {
            unreachable!("passthrough has no fallback")
        };
        self.held.push(Call {
            tag,
            direction: transfer.direction,
            fd: transfer.through.unwrap_or(transfer.handle.as_fd()).as_raw_fd(),
            offset,
            segments_address: transfer.segments.as_ptr() as usize,
            segments: transfer.segments.len(),
        });
    }

    fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<Completion>) -> io::Result<()> {
        // A caller that would only sleep until its lone command ends may as well run it.
        let run_here = timeout.is_none() && self.running == 0 && self.held.len() == 1;
        for call in self.held.drain(..) {
            if !run_here && self.pool.staff() {
                self.pool.send((call, self.reply.clone()));
                self.running += 1;
            } else {
                ended.push(call.run());
            }
        }
        let before = ended.len();
        if ended.is_empty() && self.running > 0 {
            ended.extend(match timeout {
                None => self.replies.recv().ok(),
                Some(Duration::ZERO) => None,
                Some(timeout) => self.replies.recv_timeout(timeout).ok(),
            });
        }
        ended.extend(self.replies.try_iter());
        self.running -= ended.len() - before;
        Ok(())
    }
}
