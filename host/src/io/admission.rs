//! Checks requests, turns them into ops, and guards their targets and memory until they end.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::RawRequest;

use super::backend::{Backend, BatchPermit};
use super::batch::{Batch, BatchState, Outcome};
use super::request::Request;
use super::scheduler::Scheduler;
use super::target::{Target, TargetGuard};
use crate::cuda::pins::PinGuard;
use crate::gate::GateGuard;
use crate::memory::Memory;
use crate::memory::borrow::{Access, BorrowGuard};
use crate::memory::region::MemoryKind;
use crate::op::{Op, Report, TransferPath};
use crate::shared::Shared;
use crate::{Code, Direction, Error, Result};

const ANY_BACKEND: usize = usize::MAX;
const BLOCKS_MAX: usize = 1 << 24;
/// The alignment that the SDK promises to a datapath that takes device memory.
const DEVICE_ALIGNMENT: usize = 4096;

/// Whether a batch is ordered on a GPU stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SubmitMode {
    Host,
    Stream,
    /// Ordered on a stream, and run any number of times.
    Prepared,
}

/// Checks one request, and returns its op before any block's shift is applied. The order of the
/// checks decides which error a request with several faults reports.
pub(super) fn check_request(
    shared: &Shared,
    request: &Request<'_>,
    mode: SubmitMode,
) -> Result<Op> {
    let Request { direction, offset, start, end, checksum, background, blocks, .. } = *request;
    if !(1..=BLOCKS_MAX).contains(&blocks.count) || blocks.count > 1 && checksum {
        return Err(Code::InvalidArgument.error(format!(
            "it has {} blocks; give it 1 to {BLOCKS_MAX}, and only one if it has a checksum",
            blocks.count
        )));
    }
    if end <= start {
        return Err(Code::InvalidArgument
            .error(format!("the memory range {start}..{end} is empty; move at least one byte")));
    }
    let (object, span) = (request.target.object()?, request.memory.span()?);
    shared.check_same(&object.backend.shared).and(shared.check_same(&span.region.shared))?;
    let length = end - start;
    let (shift_max, memory_shift_max) = blocks.shift_max();
    let address = span.locate(start.saturating_add(memory_shift_max), length)? - memory_shift_max;
    object.check_range(offset.saturating_add(shift_max), length as u64)?;
    if span.region.kind.needs_stream() && mode == SubmitMode::Host {
        let message = "GPU memory needs a stream to order its I/O; use `submit_on`";
        return Err(Code::Unsupported.error(message));
    }
    object.backend.check_direction(direction)?;
    object.backend.check_grant()?;
    let mut op = Op { backend: object.backend.index as u32, checksum, background, ..Op::BLANK };
    (op.raw.target, op.raw.offset, op.raw.length) = (object.token, offset, length);
    op.set_direction(direction);
    span.region.assign(&mut op, address);
    Ok(op)
}

/// Everything that a batch keeps alive. The fields drop in order, and the gate guard must be last.
pub(crate) struct BatchGuards {
    /// Each borrow and each target has the index of the backend that uses it.
    borrows: Vec<(usize, BorrowGuard)>,
    /// These drop before the targets, so that a resize never finds this batch's pin in its way.
    pins: Vec<Option<PinGuard>>,
    targets: Vec<(usize, TargetGuard)>,
    permits: Vec<BatchPermit>,
    _gate: GateGuard,
}

impl BatchGuards {
    /// Drops the guards, but leaks those that the backends in `abandoned` may still use.
    pub(crate) fn release(mut self, abandoned: &BTreeSet<usize>) {
        for backend in abandoned {
            let is_at_risk = |(user, _): &mut (usize, _)| [*backend, ANY_BACKEND].contains(user);
            self.borrows.extract_if(.., is_at_risk).for_each(std::mem::forget);
            self.targets.extract_if(.., |(user, _)| user == backend).for_each(std::mem::forget);
        }
    }
}

/// A batch that has been checked and not yet started. Dropping it undoes everything.
pub(crate) struct Admission {
    pub(crate) ops: Vec<Op>,
    pub(crate) guards: BatchGuards,
    /// How many requests were passed, rejected ones included.
    pub(crate) requests: usize,
    pub(crate) rejected: Vec<(usize, Error)>,
    mode: SubmitMode,
    /// Whether the last entry of `guards.pins` belongs to the last of `guards.targets`.
    has_tried_pin: bool,
    is_sorted: bool,
}

/// The result of checking one request, for reuse by others that differ only in their ranges.
pub(crate) struct OpTemplate {
    /// Its address is the start of the memory.
    op: Op,
    size: u64,
    try_in_place: bool,
    may_enqueue: bool,
}

impl Admission {
    pub(crate) fn new(shared: &Shared, requests: usize, mode: SubmitMode) -> Result<Self> {
        let (borrows, pins, targets, permits, rejected) = Default::default();
        let guards = BatchGuards { borrows, pins, targets, permits, _gate: shared.gate.enter()? };
        let mut ops = Vec::new();
        shared.spare_lists.reserve(&mut ops, requests);
        Ok(Self { ops, guards, requests, rejected, mode, has_tried_pin: false, is_sorted: true })
    }

    /// Adds request number `index`, if it is valid. `try_submit` passes how many requests each
    /// backend has `accepted` so far, which makes the backends' limits apply.
    pub(crate) fn add(
        &mut self,
        shared: &Shared,
        index: usize,
        request: &Request<'_>,
        accepted: Option<&mut [u64]>,
    ) -> Result<OpTemplate> {
        let mut op = check_request(shared, request, self.mode)?;
        let (object, span) = (request.target.object()?, request.memory.span()?);
        let access = Access::Transfer(request.direction);
        // Neighbours usually have the same target and memory, and then share their guards too.
        let BatchGuards { borrows, pins, targets, permits, .. } = &mut self.guards;
        let backend = object.backend.index;
        let is_borrowed =
            borrows.last().is_some_and(|last| last.0 == backend && last.1.covers(span, access));
        let borrow = (!is_borrowed).then(|| BorrowGuard::new(span, access)).transpose()?;
        let is_guarded = targets.last().is_some_and(|(_, guard)| guard.covers(object));
        let guard = (!is_guarded).then(|| TargetGuard::new(object)).transpose()?;
        if self.mode != SubmitMode::Prepared
            && !permits.iter().any(|permit| permit.0.index == backend)
        {
            permits.push(BatchPermit::new(&object.backend, accepted.is_some())?);
        }
        if let Some(accepted) = accepted {
            object.backend.check_room(accepted[backend])?;
            accepted[backend] += 1;
        }
        borrows.extend(borrow.map(|borrow| (backend, borrow)));
        targets.extend(guard.map(|guard| (backend, guard)));
        self.has_tried_pin &= is_guarded;
        let may_skip_staging = op.path == TransferPath::Staged && !op.checksum;
        let try_in_place = may_skip_staging && object.backend.is_mapped;
        if try_in_place && !std::mem::replace(&mut self.has_tried_pin, true) {
            pins.push(object.pin());
        }
        let may_enqueue = may_skip_staging
            && object.backend.takes_device_memory
            && (self.mode, span.region.kind) == (SubmitMode::Stream, MemoryKind::Device)
            && !op.background;
        op.raw.address = span.address;
        let template = OpTemplate { op, size: object.known_size(), try_in_place, may_enqueue };
        shared.spare_lists.reserve(&mut self.ops, request.blocks.count);
        for (shift, memory_shift) in (0..request.blocks.count).map(|n| request.blocks.shift(n)) {
            let (offset, start) = (request.offset + shift, request.start + memory_shift);
            self.push(&template, index, offset, start..start + op.raw.length);
        }
        Ok(template)
    }

    /// Adds all of `requests`, or names the first that is not valid.
    pub(crate) fn add_all(&mut self, shared: &Shared, requests: &[Request<'_>]) -> Result<()> {
        let mut last: Option<(&Request<'_>, OpTemplate)> = None;
        for (index, request) in requests.iter().enumerate() {
            // The GPU copies 4 KiB in 80 ns, so a full check would cost more than the transfer. For
            // a request like the previous one, check only the ranges.
            if let Some((previous, template)) = &last
                && request.is_like(previous)
                && request.fits(template.size)
            {
                self.push(template, index, request.offset, request.start..request.end);
                continue;
            }
            let locate = |error: Error| error.context(format_args!("request {index}"));
            last = Some((request, self.add(shared, index, request, None).map_err(locate)?));
        }
        Ok(())
    }

    #[inline]
    fn push(&mut self, template: &OpTemplate, index: usize, offset: u64, range: Range<usize>) {
        let (mut op, length) = (template.op, range.len());
        let address = op.raw.address + range.start;
        op.raw = RawRequest { tag: index as u64, offset, address, length, ..op.raw };
        if template.may_enqueue
            && (offset as usize | address | length).is_multiple_of(DEVICE_ALIGNMENT)
        {
            op.path = TransferPath::Enqueued;
        } else if let (true, Some(Some(pin))) = (template.try_in_place, self.guards.pins.last()) {
            op = pin.try_in_place(op);
        }
        self.is_sorted &= self.ops.last().is_none_or(|last| last.chunk_key() <= op.chunk_key());
        self.ops.push(op);
    }

    /// Puts the ops in the order that gives the ring the fewest chunks.
    pub(crate) fn sort(&mut self) {
        if !self.is_sorted {
            self.ops.sort_by_key(Op::chunk_key);
        }
    }

    /// Guards a target of a GPU-written list, and returns an op that refers to it.
    pub(crate) fn guard_target(&mut self, shared: &Shared, target: &Target) -> Result<Op> {
        let object = target.object()?;
        shared.check_same(&object.backend.shared)?;
        self.guards.targets.push((object.backend.index, TargetGuard::new(object)?));
        let raw = RawRequest { target: object.token, ..Op::BLANK.raw };
        Ok(Op { raw, backend: object.backend.index as u32, ..Op::BLANK })
    }

    /// Borrows a memory of such a list for both directions, and returns an op for all of it.
    pub(crate) fn guard_memory(&mut self, shared: &Shared, memory: &Memory) -> Result<Op> {
        let (span, mut op) = (memory.span()?, Op::BLANK);
        shared.check_same(&span.region.shared)?;
        for direction in [Direction::Read, Direction::Write] {
            let borrow = BorrowGuard::new(span, Access::Transfer(direction))?;
            self.guards.borrows.push((ANY_BACKEND, borrow));
        }
        span.region.assign(&mut op, span.address);
        op.raw.length = span.length;
        Ok(op)
    }

    /// The index of the backend, if all the requests have the same.
    pub(crate) fn sole_backend(&self) -> Option<usize> {
        let [only] = &self.guards.permits[..] else { return None };
        Some(only.0.index)
    }

    /// Splits the batch into its ops and the means to end it.
    pub(crate) fn into_parts(self) -> (Vec<Op>, BatchCompletion) {
        let Self { ops, guards, requests, rejected, .. } = self;
        let report = Report { failures: rejected, ..Report::default() };
        (ops, BatchCompletion { state: Arc::default(), requests, report, guards: Some(guards) })
    }

    /// Hands a batch on host memory to its backends' schedulers.
    pub(crate) fn dispatch(self, schedulers: &[Arc<Scheduler>]) -> Batch {
        let sole_backend = self.sole_backend();
        let (ops, completion) = self.into_parts();
        let parts: Vec<_> = match sole_backend {
            Some(only) => vec![(only, ops)],
            None => {
                let of = |index| ops.iter().filter(move |op| op.backend as usize == index);
                completion.backends().map(|b| (b.index, of(b.index).copied().collect())).collect()
            }
        };
        let (requests, state) = (completion.requests, completion.state.clone());
        let completion = Arc::new(Mutex::new(completion));
        for (index, ops) in parts {
            let completion = completion.clone();
            let on_done = Box::new(move |report| completion.lock().report.merge(report));
            schedulers[index].submit(ops, Some(state.clone()), on_done);
        }
        Batch::new(requests, state, None)
    }
}

/// Collects the results of a batch in flight. Dropping it ends the batch.
pub(crate) struct BatchCompletion {
    pub(crate) state: Arc<BatchState>,
    pub(crate) requests: usize,
    pub(crate) report: Report,
    /// `None` only during the drop.
    guards: Option<BatchGuards>,
}

impl BatchCompletion {
    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.guards.iter().flat_map(|guards| &guards.permits).map(|permit| &permit.0)
    }
}

impl Drop for BatchCompletion {
    fn drop(&mut self) {
        // Release the guards first, so that whoever sees the outcome finds the memory free.
        self.guards.take().into_iter().for_each(|guards| guards.release(&self.report.abandoned));
        self.state.outcome.set(Outcome::new(self.requests, std::mem::take(&mut self.report)));
    }
}
