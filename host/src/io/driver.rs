//! Feeds one plugin queue and reaps it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use abi_stable::std_types::{RBox, RVec};
use slab::Slab;
use tutti_sdk::abi::{RawCompletion, RawRequest};

use super::scheduler::Lease;
use super::{Backend, Op};
use crate::runtime::shared::answer;
use crate::{Direction, Error, Result};

/// How an op ended.
pub(crate) struct Answer {
    /// On success, the checksum if the op asked for one.
    pub(crate) result: Result<Option<u32>>,
    /// The plugin may still use the op's memory and target, so they must be leaked.
    pub(crate) abandoned: bool,
}

impl Answer {
    pub(super) fn is_plain_success(&self) -> bool {
        matches!(self.result, Ok(None))
    }
}

/// The ops in flight on one queue, each with a `T` that keeps it valid. Once warm it allocates
/// nothing. It must be empty when dropped or used with another lease.
pub(super) struct Driver<T> {
    in_flight: Slab<(Op, T)>,
    bytes: usize,
    unsent: Vec<RawRequest>,
    done: RVec<RawCompletion>,
    /// Ops that have ended, held back until the statistics count them.
    ended: Vec<(T, Op, Answer)>,
}

impl<T> Default for Driver<T> {
    fn default() -> Self {
        let (in_flight, unsent, done, ended) = Default::default();
        Self { in_flight, bytes: 0, unsent, done, ended }
    }
}

impl<T> Driver<T> {
    pub(super) fn len(&self) -> usize {
        self.in_flight.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds an op for the next [`progress`](Self::progress) to start.
    pub(super) fn push(&mut self, op: Op, owner: T) {
        assert!(!op.on_device, "plugins take host memory only");
        self.bytes += op.raw.length;
        let tag = self.in_flight.insert((op, owner)) as u64;
        self.unsent.push(RawRequest { tag, ..op.raw });
    }

    /// Starts new ops, waits up to `timeout` for one to end, and passes on each that has.
    pub(super) fn progress(
        &mut self,
        lease: &mut Lease,
        timeout: Option<Duration>,
        mut on_end: impl FnMut(T, &Op, Answer),
    ) {
        if self.is_empty() {
            return;
        }
        let wait_ns = timeout.and_then(|wait| wait.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        let polled = match lease.queue() {
            Ok(queue) => {
                // SAFETY: an `Op`'s target and memory stay valid until it is answered, and are
                // leaked if it is abandoned. Ops are routed to their own backend's lease.
                let raw =
                    unsafe { queue.progress(self.unsent[..].into(), wait_ns, &mut self.done) };
                answer(raw).map_err(|error| (error, true))
            }
            // With no queue, the plugin has seen none of the ops.
            Err(error) => Err((error, false)),
        };
        self.unsent.clear();
        self.reap();
        if let Err((error, abandoned)) = polled {
            tracing::error!("a queue of backend {} failed: {error}", lease.backend.info.id);
            lease.queue = None;
            self.fail_all(&error, abandoned);
        }
        self.count(&lease.backend);
        self.ended.drain(..).for_each(|(owner, op, answer)| on_end(owner, &op, answer));
    }

    fn reap(&mut self) {
        for RawCompletion { tag, error, abandoned } in self.done.drain(..) {
            let Some((op, owner)) = self.in_flight.try_remove(tag as usize) else { continue };
            self.bytes -= op.raw.length;
            let result = match error.into_option() {
                None => Ok(op.checksum.then(|| op.crc32c())),
                Some(error) => Err(RBox::into_inner(error).into()),
            };
            self.ended.push((owner, op, Answer { result, abandoned }));
        }
    }

    fn fail_all(&mut self, error: &Error, abandoned: bool) {
        self.bytes = 0;
        let failed = |(op, owner)| (owner, op, Answer { result: Err(error.clone()), abandoned });
        self.ended.extend(self.in_flight.drain().map(failed));
    }

    fn count(&self, backend: &Backend) {
        let (mut failed, mut read, mut written) = (0, 0, 0);
        for (_, op, answer) in &self.ended {
            match (&answer.result, op.direction()) {
                (Err(_), _) => failed += 1,
                (Ok(_), Direction::Read) => read += op.raw.length,
                (Ok(_), Direction::Write) => written += op.raw.length,
            }
            if answer.abandoned {
                backend.shared.taint();
            }
        }
        let totals = &backend.totals;
        for (total, amount) in [
            (&totals.requests, self.ended.len()),
            (&totals.failed_requests, failed),
            (&totals.bytes_read, read),
            (&totals.bytes_written, written),
        ] {
            if amount > 0 {
                total.fetch_add(amount as u64, Relaxed);
            }
        }
    }
}
