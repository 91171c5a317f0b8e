//! The engine for machines without io_uring: blocking calls on a pool of threads.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use tutti_sdk::Direction;

use super::{Address, Completion, DEPTH, Engine, Transfer};
use crate::monitor::Tally;
use tutti_os::thread_pool::{Task, ThreadPool};

/// Each thread keeps one command at the drives.
const THREADS_MAX: usize = 64;
/// Past this many waiting commands, a queue waits for the threads to catch up.
const BACKLOG_MAX: usize = 8 * DEPTH;

/// Made only by [`Engine::start`], whose caller keeps what it points to valid until it is reported.
pub(super) struct Call {
    tag: usize,
    direction: Direction,
    fd: RawFd,
    offset: u64,
    segments_address: usize,
    segments: usize,
}

impl Call {
    pub(super) fn new(tag: usize, transfer: &Transfer<'_>) -> Self {
        let Address::Offset(offset) = transfer.address else {
            unreachable!("passthrough has no blocking form")
        };
        Self {
            tag,
            direction: transfer.direction,
            fd: transfer.through.unwrap_or(transfer.handle.as_fd()).as_raw_fd(),
            offset,
            segments_address: transfer.segments.as_ptr() as usize,
            segments: transfer.segments.len(),
        }
    }

    pub(super) fn run(self) -> Completion {
        let call = if self.direction == Direction::Read { libc::preadv } else { libc::pwritev };
        let list = self.segments_address as *const libc::iovec;
        // SAFETY: the descriptor, the list and its memory stay valid until this is reported.
        let moved = unsafe { call(self.fd, list, self.segments as i32, self.offset as i64) };
        (self.tag, usize::try_from(moved).map_err(|_| io::Error::last_os_error()))
    }
}

pub(super) struct Job(Call, Sender<Completion>);

impl Task for Job {
    const THREAD_NAME: &str = "tutti-drive";
    const STACK_BYTES: usize = 128 << 10;
    type WorkerState = ();

    fn run(self, (): &mut (), mark_idle: impl FnOnce()) {
        let completion = self.0.run();
        mark_idle();
        let _ = self.1.send(completion);
    }
}

/// The threads that all queues of a datapath share.
pub(super) type Pool = ThreadPool<Job>;

pub(super) fn pool() -> Pool {
    ThreadPool::new(THREADS_MAX, Some(BACKLOG_MAX))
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
        self.held.push(Call::new(tag, &transfer));
    }

    fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<Completion>) -> io::Result<()> {
        // A caller that would only sleep until its lone command ends may as well run it.
        let run_here = timeout.is_none() && self.running == 0 && self.held.len() == 1;
        for call in self.held.drain(..) {
            if run_here {
                ended.push(call.run());
                continue;
            }
            match self.pool.submit(Job(call, self.reply.clone()), || Ok(())) {
                Ok(()) => self.running += 1,
                Err((Job(call, _), _)) => ended.push(call.run()),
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
