//! The engine for machines without io_uring: blocking calls on a pool of threads.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use tutti_os::thread_pool::{Task, ThreadPool};
use tutti_sdk::Direction;

use super::{Address, Completion, Engine, Transfer};
use crate::config::QUEUE_DEPTH;
use crate::stats::LocalCounts;

/// Each thread runs one command at a time, so this bounds the commands at the drives.
pub(super) const THREADS_MAX: usize = 64;
/// Past this many waiting commands, a queue waits for the threads to catch up.
pub(super) const BACKLOG_MAX: usize = 8 * QUEUE_DEPTH;

/// A `preadv` or `pwritev`. Only [`Engine::start`] makes one, so its pointers are valid until its
/// tag is reported.
pub(super) struct BlockingCall {
    tag: usize,
    direction: Direction,
    fd: RawFd,
    offset: u64,
    segments_address: usize,
    segments: usize,
}

impl BlockingCall {
    pub(super) fn new(tag: usize, transfer: &Transfer<'_>) -> Self {
        let Address::Offset(offset) = transfer.address else {
            unreachable!("passthrough has no blocking form")
        };
        Self {
            tag,
            direction: transfer.direction,
            fd: transfer.fd.as_raw_fd(),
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

pub(super) struct Job(BlockingCall, Sender<Completion>);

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

pub(super) struct Threads {
    pool: Arc<Pool>,
    deferred: Vec<BlockingCall>,
    running: usize,
    reply: Sender<Completion>,
    replies: Receiver<Completion>,
}

impl Threads {
    pub(super) fn new(pool: Arc<Pool>) -> Self {
        let (reply, replies) = bounded(QUEUE_DEPTH);
        Self { pool, deferred: Vec::new(), running: 0, reply, replies }
    }
}

impl Engine for Threads {
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, _: &mut LocalCounts) {
        self.deferred.push(BlockingCall::new(tag, &transfer));
    }

    fn wait(&mut self, timeout: Option<Duration>, done: &mut Vec<Completion>) -> io::Result<()> {
        // Run a lone command on this thread, which would otherwise only sleep until it ends.
        let run_here = timeout.is_none() && self.running == 0 && self.deferred.len() == 1;
        let earlier = done.len();
        for call in self.deferred.drain(..) {
            if run_here {
                done.push(call.run());
                continue;
            }
            match self.pool.submit(Job(call, self.reply.clone()), || Ok(())) {
                Ok(()) => self.running += 1,
                Err((Job(call, _), _)) => done.push(call.run()),
            }
        }
        let before = done.len();
        if before == earlier && self.running > 0 {
            done.extend(match timeout {
                None => self.replies.recv().ok(),
                Some(Duration::ZERO) => None,
                Some(timeout) => self.replies.recv_timeout(timeout).ok(),
            });
        }
        done.extend(self.replies.try_iter());
        self.running -= done.len() - before;
        Ok(())
    }
}

#[test]
fn a_wait_blocks_although_the_caller_has_kept_earlier_completions() {
    let mut engine = Threads::new(Arc::new(Pool::new(1, None)));
    let (reply, mut done) = (engine.reply.clone(), vec![(0, Ok(0))]);
    engine.running = 1;
    let slow_drive = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(20));
        reply.send((1, Ok(512))).unwrap();
    });
    engine.wait(None, &mut done).unwrap();
    assert!(matches!(done[..], [(0, Ok(0)), (1, Ok(512))]));
    slow_drive.join().unwrap();
}
