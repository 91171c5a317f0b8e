//! Polls for the completions of small commands, on drives whose driver has poll queues.
//!
//! An interrupt costs about as much as a small command itself. But polling keeps a core busy, so
//! larger commands go to an ordinary ring, and the thread sleeps while it has only those.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::factory::Rings;
use super::uring::Uring;
use super::{Completion, Engine, Medium, Transfer};
use crate::stats::{Counter, Fallback, LocalCounts};

const POLLED_BYTES_MAX: usize = 16 << 10;
/// After this long with no completion the thread sleeps between polls, so that a hung drive takes no core.
const SPIN_MAX: Duration = Duration::from_millis(2);
const SLEEP: Duration = Duration::from_micros(100);

pub(super) struct Polling {
    ordinary: Uring,
    /// Made for the first command that can be polled.
    polled: Option<Uring>,
    is_refused: bool,
    /// When a poll first found nothing, if none has found anything since.
    idle_since: Option<Instant>,
    rings: Arc<Rings>,
}

impl Polling {
    pub(super) fn new(ordinary: Uring, rings: Arc<Rings>) -> Self {
        Self { ordinary, polled: None, is_refused: false, idle_since: None, rings }
    }

    fn polled_ring(&mut self) -> Option<&mut Uring> {
        if self.polled.is_none() && !self.is_refused {
            self.polled = self.rings.make(true).inspect_err(|error| self.refuse(error)).ok();
        }
        self.polled.as_mut().filter(|_| !self.is_refused)
    }

    fn refuse(&mut self, error: &io::Error) {
        self.is_refused = true;
        self.rings.stats.fall_back(Fallback::Polling, || {
            format!(
                "the kernel does not poll this drive ({error}), so commands end by interrupts; use \
                 Linux 6.1 or later, and restart after changing `poll_queues`"
            )
        });
    }

    /// Starts what is queued on both rings and takes what has ended, without waiting.
    fn poll(&mut self, done: &mut Vec<Completion>) -> io::Result<()> {
        let (before, polled) = (done.len(), self.polled.as_mut().expect("it has commands"));
        polled.wait(Some(Duration::ZERO), done)?;
        for (_, result) in &mut done[before..] {
            if let Err(error) = result
                && error.raw_os_error() == Some(libc::EOPNOTSUPP)
            {
                // The queue starts an interrupted command again, and it then goes to the other ring.
                self.refuse(error);
                *error = ErrorKind::Interrupted.into();
            }
        }
        self.ordinary.wait(Some(Duration::ZERO), done)
    }
}

impl Engine for Polling {
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, counts: &mut LocalCounts) {
        if transfer.medium == Medium::PolledDrive
            && transfer.bytes() <= POLLED_BYTES_MAX
            && let Some(ring) = self.polled_ring()
        {
            // SAFETY: the caller makes the same promise.
            unsafe { ring.start(tag, transfer, counts) };
            return counts.add(Counter::PolledCommands, 1);
        }
        // SAFETY: the caller makes the same promise.
        unsafe { self.ordinary.start(tag, transfer, counts) }
    }

    /// The kernel ignores a timeout on a polled ring, so this loop keeps the time.
    fn wait(&mut self, timeout: Option<Duration>, done: &mut Vec<Completion>) -> io::Result<()> {
        if self.polled.as_ref().is_none_or(Uring::is_empty) {
            return self.ordinary.wait(timeout, done);
        }
        let (before, mut started) = (done.len(), None);
        loop {
            self.poll(done)?;
            if done.len() > before {
                self.idle_since = None;
                return Ok(());
            }
            let now = Instant::now();
            let waited = now - *started.get_or_insert(now);
            let left = timeout.unwrap_or(Duration::MAX).saturating_sub(waited);
            if left.is_zero() {
                return Ok(());
            }
            if now - *self.idle_since.get_or_insert(now) > SPIN_MAX {
                std::thread::sleep(SLEEP.min(left));
            }
        }
    }
}
