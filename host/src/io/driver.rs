//! Passes ops to one plugin queue, and reaps their completions.
#![allow(unsafe_code)]

use std::time::Duration;

use abi_stable::std_types::{RBox, RVec};
use slab::Slab;
use tutti_sdk::abi::{QueueBox, RawCompletion, RawRequest};

use super::backend::Backend;
use crate::op::{Counts, Op, OpResult, TransferPath};
use crate::plugins::plugin_result;
use crate::{Direction, Error};

/// The ops in flight on one queue, each with a `T` that keeps its target and memory alive. Once
/// warm it allocates nothing. It must be empty when it is dropped or moves to another queue.
pub(super) struct QueueDriver<T> {
    in_flight: Slab<InFlight<T>>,
    pub(super) bytes: usize,
    pub(super) background_bytes: usize,
    /// The number of foreground reads.
    reads: usize,
    /// The keys of background ops that are ready for their next slice.
    to_slice: Vec<usize>,
    /// The requests for the next call of the plugin.
    unsent: Vec<RawRequest>,
    done: RVec<RawCompletion>,
    /// Completed ops, held back until the statistics have counted them.
    ended: Vec<(T, Op, OpResult)>,
}

struct InFlight<T> {
    op: Op,
    owner: T,
    /// How many of its bytes the plugin has yet to be given.
    unsent_bytes: usize,
}

impl<T> Default for QueueDriver<T> {
    fn default() -> Self {
        let (in_flight, to_slice, unsent, done, ended) = Default::default();
        Self { in_flight, bytes: 0, background_bytes: 0, reads: 0, to_slice, unsent, done, ended }
    }
}

impl<T> QueueDriver<T> {
    pub(super) fn len(&self) -> usize {
        self.in_flight.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub(super) fn has_reads(&self) -> bool {
        self.reads > 0
    }

    /// Adds an op for the next [`progress`](Self::progress) to start.
    pub(super) fn push(&mut self, op: Op, owner: T) {
        assert_eq!(op.path, TransferPath::Host, "queues take host memory only");
        let unsent_bytes = if op.background { op.raw.length } else { 0 };
        self.bytes += op.raw.length;
        self.background_bytes += unsent_bytes;
        self.reads += usize::from(is_foreground_read(&op));
        let key = self.in_flight.insert(InFlight { op, owner, unsent_bytes });
        match op.background {
            true => self.to_slice.push(key),
            false => self.unsent.push(RawRequest { tag: key as u64, ..op.raw }),
        }
    }

    /// A background op goes to the plugin one slice at a time, so that reads can get in between.
    fn slice_background_ops(&mut self, backend: &Backend) {
        if self.has_reads() {
            backend.priority.note_read();
        }
        for key in self.to_slice.drain(..) {
            let InFlight { op: Op { raw, .. }, unsent_bytes, .. } = &mut self.in_flight[key];
            let sent = raw.length - *unsent_bytes;
            let (offset, address) = (raw.offset + sent as u64, raw.address + sent);
            let length = backend.priority.slice_bytes(offset, *unsent_bytes);
            *unsent_bytes -= length;
            self.unsent.push(RawRequest { tag: key as u64, offset, address, length, ..*raw });
        }
    }

    /// Starts new ops, waits up to `timeout` for a completion, and passes each one to `on_end`. If
    /// the queue fails, every op fails and `queue` becomes `None`, to be made again.
    pub(super) fn progress(
        &mut self,
        backend: &Backend,
        queue: &mut Option<QueueBox>,
        timeout: Option<Duration>,
        mut on_end: impl FnMut(T, &Op, OpResult),
    ) {
        if self.is_empty() {
            return;
        }
        self.slice_background_ops(backend);
        let wait_ns = timeout.and_then(|wait| wait.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        let polled = match backend.ensure_queue(queue) {
            Ok(queue) => {
                // SAFETY: an `Op`'s target and memory stay valid until it completes, and are leaked
                // if it is abandoned. Ops are routed only to their own backend's queues.
                let raw =
                    unsafe { queue.progress(self.unsent[..].into(), wait_ns, &mut self.done) };
                plugin_result(raw).map_err(|error| (error, true))
            }
            // With no queue, the plugin has seen none of the ops.
            Err(error) => Err((error, false)),
        };
        self.unsent.clear();
        self.reap();
        if let Err((error, abandoned)) = polled {
            tracing::error!("a queue of backend {} failed: {error}", backend.info.id);
            *queue = None;
            self.fail_all(&error, abandoned);
        }
        self.count(backend);
        self.ended.drain(..).for_each(|(owner, op, result)| on_end(owner, &op, result));
    }

    fn reap(&mut self) {
        for RawCompletion { tag, error, abandoned } in self.done.drain(..) {
            let Some(entry) = self.in_flight.get(tag as usize) else { continue };
            if entry.unsent_bytes > 0 && error.is_none() {
                self.to_slice.push(tag as usize);
                continue;
            }
            let InFlight { op, owner, .. } = self.in_flight.remove(tag as usize);
            self.bytes -= op.raw.length;
            self.background_bytes -= if op.background { op.raw.length } else { 0 };
            self.reads -= usize::from(is_foreground_read(&op));
            let result = match error.into_option() {
                None => Ok(op.checksum.then(|| op.crc32c())),
                Some(error) => Err(RBox::into_inner(error).into()),
            };
            self.ended.push((owner, op, OpResult { result, abandoned }));
        }
    }

    fn fail_all(&mut self, error: &Error, abandoned: bool) {
        (self.bytes, self.background_bytes, self.reads) = (0, 0, 0);
        self.to_slice.clear();
        let failed = |InFlight { op, owner, .. }| {
            (owner, op, OpResult { result: Err(error.clone()), abandoned })
        };
        self.ended.extend(self.in_flight.drain().map(failed));
    }

    fn count(&self, backend: &Backend) {
        let mut counts = Counts::default();
        for (_, op, ended) in &self.ended {
            counts.add_op(op, ended);
            if ended.abandoned {
                backend.shared.note_abandoned_request();
            }
        }
        backend.totals.add(&counts, false);
    }
}

fn is_foreground_read(op: &Op) -> bool {
    !op.background && op.direction() == Direction::Read
}
