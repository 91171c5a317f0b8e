//! Feeds one plugin queue and reaps it.
#![allow(unsafe_code)]

use std::time::Duration;

use abi_stable::std_types::{RBox, RVec};
use slab::Slab;
use tutti_sdk::abi::{RawCompletion, RawRequest};

use super::scheduler::Lease;
use super::{Backend, Op, Tally, Way};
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
    in_flight: Slab<Flying<T>>,
    bytes: usize,
    background_bytes: usize,
    /// How many of the ops are reads that are not in the background.
    reads: usize,
    /// The keys of background ops whose next slice is due.
    unsliced: Vec<usize>,
    unsent: Vec<RawRequest>,
    done: RVec<RawCompletion>,
    /// Ops that have ended, held back until the statistics count them.
    ended: Vec<(T, Op, Answer)>,
}

struct Flying<T> {
    op: Op,
    owner: T,
    /// How many of its bytes the plugin has yet to be given.
    unsent_bytes: usize,
}

impl<T> Default for Driver<T> {
    fn default() -> Self {
        let (in_flight, unsliced, unsent, done, ended) = Default::default();
        Self { in_flight, bytes: 0, background_bytes: 0, reads: 0, unsliced, unsent, done, ended }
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

    pub(super) fn has_reads(&self) -> bool {
        self.reads > 0
    }

    pub(super) fn background_bytes(&self) -> usize {
        self.background_bytes
    }

    /// Adds an op for the next [`progress`](Self::progress) to start.
    pub(super) fn push(&mut self, op: Op, owner: T) {
        assert_eq!(op.way, Way::Host, "queues take host memory only");
        let unsent_bytes = if op.background { op.raw.length } else { 0 };
        self.bytes += op.raw.length;
        self.background_bytes += unsent_bytes;
        self.reads += usize::from(is_urgent(&op));
        let key = self.in_flight.insert(Flying { op, owner, unsent_bytes });
        match op.background {
            true => self.unsliced.push(key),
            false => self.unsent.push(RawRequest { tag: key as u64, ..op.raw }),
        }
    }

    fn slice(&mut self, backend: &Backend) {
        if self.has_reads() {
            backend.priority.note_read();
        }
        for key in self.unsliced.drain(..) {
            let Flying { op: Op { raw, .. }, unsent_bytes, .. } = &mut self.in_flight[key];
            let sent = raw.length - *unsent_bytes;
            let (offset, address) = (raw.offset + sent as u64, raw.address + sent);
            let length = backend.priority.slice(offset, *unsent_bytes);
            *unsent_bytes -= length;
            self.unsent.push(RawRequest { tag: key as u64, offset, address, length, ..*raw });
        }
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
        self.slice(&lease.backend);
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
            let Some(flying) = self.in_flight.get(tag as usize) else { continue };
            if flying.unsent_bytes > 0 && error.is_none() {
                self.unsliced.push(tag as usize);
                continue;
            }
            let Flying { op, owner, .. } = self.in_flight.remove(tag as usize);
            self.bytes -= op.raw.length;
            self.background_bytes -= if op.background { op.raw.length } else { 0 };
            self.reads -= usize::from(is_urgent(&op));
            let result = match error.into_option() {
                None => Ok(op.checksum.then(|| op.crc32c())),
                Some(error) => Err(RBox::into_inner(error).into()),
            };
            self.ended.push((owner, op, Answer { result, abandoned }));
        }
    }

    fn fail_all(&mut self, error: &Error, abandoned: bool) {
        (self.bytes, self.background_bytes, self.reads) = (0, 0, 0);
        self.unsliced.clear();
        let failed = |Flying { op, owner, .. }| {
            (owner, op, Answer { result: Err(error.clone()), abandoned })
        };
        self.ended.extend(self.in_flight.drain().map(failed));
    }

    fn count(&self, backend: &Backend) {
        let mut tally = Tally::default();
        for (_, op, answer) in &self.ended {
            tally.add(op.direction(), op.raw.length, answer.result.is_ok());
            if answer.abandoned {
                backend.shared.taint();
            }
        }
        backend.totals.add(&tally, false);
    }
}

fn is_urgent(op: &Op) -> bool {
    !op.background && op.direction() == Direction::Read
}
