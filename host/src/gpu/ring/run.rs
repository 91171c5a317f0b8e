//! The host's side of one run of a batch: moves each chunk through drive I/O and a GPU copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::chunker::{Chunker, OpPart};
use super::commands::CommandQueue;
use super::control_block::ControlBlock;
use super::slots::{SLOT_BYTES, Slot, SlotClass, Slots};
use crate::checksum::join_checksums;
use crate::op::TransferPath::{Host, InPlace, Staged};
use crate::op::{Counts, Op, Report};
use crate::{Code, Direction, Error};

/// What one run is to do.
#[derive(Default)]
pub(crate) struct RunInput {
    /// Sorted by [`Op::chunk_key`].
    pub(crate) ops: Arc<Vec<Op>>,
    /// Requests that have failed already.
    pub(crate) failures: Vec<(usize, Error)>,
}

/// Whoever guards a batch's memory and targets. It is dropped once nothing uses them.
///
/// The poller makes these calls, so none may block or use CUDA.
pub(crate) trait BatchOwner: Send + Sync {
    /// The stream has reached the kernel.
    fn begin(&self) -> RunInput;
    /// Neither the kernel nor a backend uses the batch's memory for this run any more.
    fn end(&self, run: u64, report: Report);
    /// No run from number `runs` on will be served, because of `cause`.
    fn close(&self, runs: u64, cause: &Error);
}

/// A batch's id, and the number of one of its runs.
pub(crate) type RunId = (u64, u64);

/// The backends, as the ring sees them.
pub(crate) trait Backends: Send {
    /// Starts the drive I/O of a run's chunk, whose report must reach [`Run::on_transfer_done`]. If
    /// the ops are staged, `staging` is the offset of their slot in the staging memory.
    fn issue(&self, run: RunId, chunk: usize, staging: Option<usize>, ops: Vec<Op>);
    /// Adds ops that the kernel copied in place, which no backend saw, to the statistics.
    fn count_in_place(&self, backend: u32, counts: &Counts);
}

/// What the poller lends to each run.
pub(crate) struct PollerContext {
    pub(crate) slots: Slots,
    pub(crate) backends: Box<dyn Backends>,
}

/// Parts of ops that have the same [`Op::chunk_key`], and that move together.
struct Chunk {
    parts: Vec<OpPart>,
    slot: Option<Slot>,
    /// Its first transfer has ended. In a second one, each part has its own op.
    is_retry: bool,
}

pub(super) struct Run {
    control: Arc<ControlBlock>,
    /// Dropped before the owner, which can then reuse the list of ops.
    chunker: Chunker,
    owner: Arc<dyn BatchOwner>,
    pub(super) id: RunId,
    /// The chunks under way.
    chunks: Slab<Chunk>,
    commands: CommandQueue,
    /// How many chunks are at a backend.
    transfers: usize,
    report: Report,
    checksums: Vec<(OpPart, u32)>,
    last_progress: Instant,
    /// The statuses are final, and nothing more is started.
    is_finalized: bool,
    pub(super) has_kernel_exited: bool,
}

pub(super) fn gave_up_error() -> Error {
    Code::Timeout.error("the GPU gave up waiting for this process; do not suspend it")
}

impl Run {
    pub(super) fn new(
        control: Arc<ControlBlock>,
        owner: Arc<dyn BatchOwner>,
        id: RunId,
        input: RunInput,
    ) -> Self {
        Self {
            control,
            owner,
            id,
            chunker: Chunker::new(input.ops),
            chunks: Slab::new(),
            commands: CommandQueue::default(),
            transfers: 0,
            report: Report { failures: input.failures, ..Report::default() },
            checksums: Vec::new(),
            last_progress: Instant::now(),
            is_finalized: false,
            has_kernel_exited: false,
        }
    }

    /// Acts on what the kernel has written, and returns whether there was anything new.
    pub(super) fn poll_kernel(&mut self, poller: &mut PollerContext, now: Instant) -> bool {
        let has_exited = !self.has_kernel_exited && self.control.has_ended(self.id.1);
        let mut has_progressed = has_exited;
        while let Some(chunk) = self.commands.take_done(&self.control) {
            (has_progressed, self.last_progress) = (true, now);
            let op = self.first_op(chunk);
            if op.path == Staged && op.direction() == Direction::Write && !self.is_finalized {
                self.transfer(poller, chunk);
                continue;
            }
            if op.path == InPlace {
                let mut counts = Counts::default();
                let parts = self.chunks[chunk].parts.iter();
                parts.for_each(|part| counts.add(op.direction(), part.length, true));
                poller.backends.count_in_place(op.backend, &counts);
            }
            self.end_chunk(poller, chunk);
        }
        if has_exited {
            self.on_kernel_exit(poller, self.control.has_given_up().then(gave_up_error));
        } else if self.chunker.rest().is_empty() && self.chunks.is_empty() {
            self.finalize(poller);
        }
        has_progressed
    }

    /// Starts the next chunk if it is of `class` and a slot is free. Returns whether it did.
    pub(super) fn start_chunk(&mut self, poller: &mut PollerContext, class: SlotClass) -> bool {
        let is_due = |op: &&Op| !self.is_finalized && SlotClass::of(op) == class;
        let Some(&op) = self.chunker.rest().first().filter(is_due) else { return false };
        let needs_slot = op.path != Host;
        let slot = needs_slot.then(|| poller.slots.take(class)).flatten();
        if needs_slot && slot.is_none() {
            return false;
        }
        let chunk = self.chunks.insert(Chunk { parts: self.chunker.cut(), slot, is_retry: false });
        match (op.path, op.direction()) {
            (Host, _) | (Staged, Direction::Read) => self.transfer(poller, chunk),
            _ => self.copy(poller, chunk),
        }
        true
    }

    pub(super) fn on_transfer_done(
        &mut self,
        poller: &mut PollerContext,
        key: usize,
        report: Report,
    ) {
        self.transfers -= 1;
        self.last_progress = Instant::now();
        let (op, chunk) = (self.first_op(key), &mut self.chunks[key]);
        let is_abandoned = !report.abandoned.is_empty();
        self.report.abandoned.extend(report.abandoned);
        if is_abandoned {
            // The plugin may use the slot for ever.
            chunk.slot.take().into_iter().for_each(|slot| poller.slots.retire(slot));
        }
        if self.is_finalized {
            return self.end_chunk(poller, key);
        }
        self.checksums.extend(report.checksums.iter().map(|&(at, sum)| (chunk.parts[at], sum)));
        let retries = self.note_failures(key, report.failures, !is_abandoned);
        if !retries.is_empty() {
            return self.issue(poller, key, retries);
        }
        if (op.path, op.direction()) != (Staged, Direction::Read) {
            return self.end_chunk(poller, key);
        }
        if is_abandoned {
            let error = Code::Internal.error("a plugin failed in mid-batch; submit it again");
            self.abort(poller, &error);
            return self.end_chunk(poller, key);
        }
        self.copy(poller, key);
    }

    /// Fails a chunk's parts. If it `may_retry`, it instead returns an op for each part of a joined op,
    /// so that no request fails because of its neighbour.
    fn note_failures(
        &mut self,
        key: usize,
        failures: Vec<(usize, Error)>,
        may_retry: bool,
    ) -> Vec<Op> {
        let (chunker, Chunk { parts, is_retry, .. }) = (&self.chunker, &mut self.chunks[key]);
        let (mut retries, mut failed) = (Vec::new(), Vec::new());
        for (first, error) in failures {
            let is_joined = |pair: &&[OpPart]| !*is_retry && chunker.can_join(&pair[0], &pair[1]);
            let joined = parts[first..].windows(2).take_while(is_joined).count();
            match joined > 0 && may_retry {
                true => {
                    retries.extend((first..=first + joined).map(|at| chunker.op(&parts[at], at)));
                }
                false => failed.extend((first..=first + joined).map(|at| (at, error.clone()))),
            }
        }
        for (at, error) in failed {
            self.report.failures.push((chunker.ops[parts[at].op].index(), error));
            // Skip the copy of this part, or the GPU would get the bytes of an earlier request.
            parts[at].length = 0;
        }
        *is_retry = true;
        retries
    }

    /// Sends the kernel a heartbeat, and aborts the run if it has stalled for `timeout`.
    pub(super) fn tick(&mut self, poller: &mut PollerContext, now: Instant, timeout: Duration) {
        self.control.heartbeat();
        if now.saturating_duration_since(self.last_progress) > timeout {
            let message = format!(
                "no transfer of the batch ended for {timeout:?}; check the drives and `dmesg`"
            );
            self.abort(poller, &Code::Timeout.error(message));
        }
    }

    /// If the kernel exited for an abnormal `cause`, its stream did not wait, so all requests fail.
    pub(super) fn on_kernel_exit(&mut self, poller: &mut PollerContext, cause: Option<Error>) {
        if let Some(error) = cause.filter(|_| !self.has_kernel_exited) {
            self.report.fail(self.chunker.ops.iter(), &error);
            self.is_finalized = true;
        }
        self.has_kernel_exited = true;
        self.commands.abandon().into_iter().for_each(|chunk| self.end_chunk(poller, chunk));
    }

    /// Whether the next step is the kernel's, which the poller sees only by polling.
    pub(super) fn awaits_kernel(&self) -> bool {
        !self.has_kernel_exited && (self.is_finalized || !self.commands.is_empty())
    }

    pub(super) fn is_over(&self) -> bool {
        self.has_kernel_exited && self.transfers == 0
    }

    /// Joins the checksums of each op's parts, and gives the report to the owner.
    pub(super) fn end(mut self) {
        self.report.sort_failures();
        self.checksums.sort_unstable_by_key(|(part, _)| (part.op, part.within));
        for sums in self.checksums.chunk_by(|a, b| a.0.op == b.0.op) {
            let request = self.chunker.ops[sums[0].0.op].index();
            if self.report.failures.binary_search_by_key(&request, |failure| failure.0).is_err() {
                let append =
                    |sum, (part, next): &(OpPart, u32)| join_checksums(sum, *next, part.length);
                self.report.checksums.push((request, sums[1..].iter().fold(sums[0].1, append)));
            }
        }
        self.owner.end(self.id.1, self.report);
    }

    fn first_op(&self, chunk: usize) -> Op {
        self.chunker.ops[self.chunks[chunk].parts[0].op]
    }

    fn transfer(&mut self, poller: &mut PollerContext, key: usize) {
        self.issue(poller, key, self.chunker.joined_ops(&self.chunks[key].parts));
    }

    fn issue(&mut self, poller: &mut PollerContext, key: usize, ops: Vec<Op>) {
        self.transfers += 1;
        let staging = self.chunks[key].slot.as_ref().map(|slot| slot.number * SLOT_BYTES);
        poller.backends.issue(self.id, key, staging, ops);
    }

    fn copy(&mut self, poller: &mut PollerContext, key: usize) {
        let Chunk { parts, slot, .. } = &self.chunks[key];
        let (slots, slot) = (&poller.slots, slot.as_ref().expect("a chunk to copy has a slot"));
        let staging = slots.address(slot);
        let segments =
            slots.fill(slot, parts.iter().map(|part| self.chunker.segment(part, staging)));
        self.commands.add(&self.control, (key, slot.number, segments));
    }

    fn end_chunk(&mut self, poller: &mut PollerContext, chunk: usize) {
        self.chunks.remove(chunk).slot.into_iter().for_each(|slot| poller.slots.free(slot));
    }

    /// Fails every request that has not ended, and lets the kernel exit, which releases the stream.
    fn abort(&mut self, poller: &mut PollerContext, error: &Error) {
        if !self.is_finalized {
            let parts = self.chunks.iter().flat_map(|(_, chunk)| &chunk.parts);
            let ops = parts.map(|part| &self.chunker.ops[part.op]).chain(self.chunker.rest());
            self.report.fail(ops, error);
            self.finalize(poller);
        }
    }

    fn finalize(&mut self, poller: &mut PollerContext) {
        if std::mem::replace(&mut self.is_finalized, true) {
            return;
        }
        self.report.sort_failures();
        if !self.control.has_given_up() {
            self.control.set_statuses(&self.report.failures);
        }
        for chunk in self.commands.stop(&self.control) {
            self.end_chunk(poller, chunk);
        }
    }
}
