//! Checks requests, and takes hold of what they use.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::RawRequest;

use super::backend::Booking;
use super::{Backend, BatchState, Op, Outcome, Report, Request, Way};
use crate::gpu::PinUse;
use crate::memory::{Loan, Purpose};
use crate::runtime::gate::Pass;
use crate::runtime::shared::Shared;
use crate::target::Use;
use crate::{Code, Direction, Error, Memory, MemoryKind, Result, Target};

const ANY_BACKEND: usize = usize::MAX;
const BLOCKS_MAX: usize = 1 << 24;
/// What a datapath that takes device memory is promised.
const DEVICE_ALIGNMENT: usize = 4096;

/// Whether a batch is ordered on a GPU stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Host,
    Stream,
    /// On a stream, any number of times.
    Prepared,
}

/// Checks one request, in the order that decides which fault is reported. The op has yet to be
/// shifted to each of its blocks.
pub(super) fn check(shared: &Arc<Shared>, request: &Request<'_>, route: Route) -> Result<Op> {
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
    let (object, claim) = (request.target.object()?, request.memory.claim()?);
    expect_ours(shared, &object.backend.shared).and(expect_ours(shared, &claim.region.shared))?;
    let length = end - start;
    let (reach, memory_reach) = blocks.reach();
    let address = claim.locate(start.saturating_add(memory_reach), length)? - memory_reach;
    object.check_range(offset.saturating_add(reach), length as u64)?;
    if claim.region.kind.needs_stream() && route == Route::Host {
        return Err(
            Code::Unsupported.error("GPU memory needs a stream to order its I/O; use `submit_on`")
        );
    }
    object.backend.allow(direction)?;
    object.backend.check_grant()?;
    let mut op = Op { backend: object.backend.index as u32, checksum, background, ..Op::BLANK };
    (op.raw.target, op.raw.offset, op.raw.length) = (object.token, offset, length);
    op.set_direction(direction);
    op.set_memory(&claim.region, address);
    Ok(op)
}

fn expect_ours(ours: &Arc<Shared>, theirs: &Arc<Shared>) -> Result<()> {
    let fault = "the target or the memory is another runtime's; get both from this one";
    Arc::ptr_eq(ours, theirs).then_some(()).ok_or_else(|| Code::InvalidArgument.error(fault))
}

/// Everything that a batch keeps alive. Fields drop in order, the runtime's pass last.
pub(crate) struct Holds {
    /// Each with the index of the backend that it is for.
    loans: Vec<(usize, Loan)>,
    /// Before the targets, so that an object which can be resized again is not pinned for us.
    pins: Vec<Option<PinUse>>,
    targets: Vec<(usize, Use)>,
    bookings: Vec<Booking>,
    _pass: Pass,
}

impl Holds {
    /// Lets go of everything, except what a plugin that abandoned a request may still use.
    pub(crate) fn release(mut self, abandoned: &BTreeSet<usize>) {
        for backend in abandoned {
            let is_at_risk = |(user, _): &mut (usize, _)| [*backend, ANY_BACKEND].contains(user);
            self.loans.extract_if(.., is_at_risk).for_each(std::mem::forget);
            self.targets.extract_if(.., |(user, _)| user == backend).for_each(std::mem::forget);
        }
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.bookings.iter().map(Booking::backend)
    }
}

/// A batch that has been checked and not yet started. Dropping it undoes everything.
pub(crate) struct Admission {
    pub(crate) ops: Vec<Op>,
    pub(crate) holds: Holds,
    /// How many requests were passed, rejected ones included.
    pub(crate) requests: usize,
    pub(crate) rejected: Vec<(usize, Error)>,
    route: Route,
    /// Whether the last of the pins is for the last of the targets.
    has_sought_pin: bool,
    is_sorted: bool,
}

/// What a request that has been admitted has in common with all that are like it.
pub(crate) struct Pattern {
    /// Its address is that of the memory's start.
    op: Op,
    size: u64,
    may_pin: bool,
    may_enqueue: bool,
}

impl Admission {
    pub(crate) fn new(shared: &Shared, requests: usize, route: Route) -> Result<Self> {
        let (loans, pins, targets, bookings, rejected) = Default::default();
        let holds = Holds { loans, pins, targets, bookings, _pass: shared.gate.enter()? };
        let mut ops = Vec::new();
        shared.spare_lists.reserve(&mut ops, requests);
        Ok(Self { ops, holds, requests, rejected, route, has_sought_pin: false, is_sorted: true })
    }

    /// Adds request number `index`, if it is valid. A partial commit passes how many requests each
    /// backend has `accepted`, and is held to the backends' limits.
    pub(crate) fn add(
        &mut self,
        shared: &Arc<Shared>,
        index: usize,
        request: &Request<'_>,
        accepted: Option<&mut [u64]>,
    ) -> Result<Pattern> {
        let mut op = check(shared, request, self.route)?;
        let (object, claim) = (request.target.object()?, request.memory.claim()?);
        let purpose = Purpose::Transfer(request.direction);
        // Neighbours usually share a target and a memory, and then share the holds too.
        let Holds { loans, pins, targets, bookings, .. } = &mut self.holds;
        let user = object.backend.index;
        let lent = loans.last().is_some_and(|last| last.0 == user && last.1.covers(claim, purpose));
        let loan = (!lent).then(|| Loan::new(claim, purpose)).transpose()?;
        let used = targets.last().is_some_and(|(_, using)| using.covers(object));
        let using = (!used).then(|| Use::new(object)).transpose()?;
        if self.route != Route::Prepared
            && !bookings.iter().any(|booking| booking.backend().index == user)
        {
            bookings.push(Booking::new(&object.backend, accepted.is_some())?);
        }
        if let Some(accepted) = accepted {
            object.backend.check_room(accepted[user])?;
            accepted[user] += 1;
        }
        loans.extend(loan.map(|loan| (user, loan)));
        targets.extend(using.map(|using| (user, using)));
        self.has_sought_pin &= used;
        let has_shortcuts = op.way == Way::Staged && !op.checksum;
        let may_pin = has_shortcuts && object.backend.is_mapped;
        if may_pin && !std::mem::replace(&mut self.has_sought_pin, true) {
            pins.push(object.pinned());
        }
        let may_enqueue = has_shortcuts
            && object.backend.takes_device_memory
            && (self.route, claim.region.kind) == (Route::Stream, MemoryKind::Device)
            && !op.background;
        op.raw.address = claim.address;
        let pattern = Pattern { op, size: object.known_size(), may_pin, may_enqueue };
        shared.spare_lists.reserve(&mut self.ops, request.blocks.count);
        for (shift, memory_shift) in (0..request.blocks.count).map(|n| request.blocks.shift(n)) {
            let (offset, start) = (request.offset + shift, request.start + memory_shift);
            self.push(&pattern, index, offset, start..start + op.raw.length);
        }
        Ok(pattern)
    }

    /// Adds all of `requests`, or names the first that is not valid.
    pub(crate) fn add_all(&mut self, shared: &Arc<Shared>, requests: &[Request<'_>]) -> Result<()> {
        let mut last: Option<(&Request<'_>, Pattern)> = None;
        for (index, request) in requests.iter().enumerate() {
            // The GPU copies 4 KiB in 80 ns, so a request like the last gets only its ranges checked.
            if let Some((model, pattern)) = &last
                && request.is_like(model)
                && request.fits(pattern.size)
            {
                self.push(pattern, index, request.offset, request.start..request.end);
                continue;
            }
            let added = self.add(shared, index, request, None);
            last = Some((
                request,
                added.map_err(|error| error.context(format_args!("request {index}")))?,
            ));
        }
        Ok(())
    }

    #[inline]
    fn push(&mut self, pattern: &Pattern, index: usize, offset: u64, range: Range<usize>) {
        let (mut op, length) = (pattern.op, range.len());
        let address = op.raw.address + range.start;
        op.raw = RawRequest { tag: index as u64, offset, address, length, ..op.raw };
        if pattern.may_enqueue
            && (offset as usize | address | length).is_multiple_of(DEVICE_ALIGNMENT)
        {
            op.way = Way::Enqueued;
        } else if let (true, Some(Some(pinned))) = (pattern.may_pin, self.holds.pins.last()) {
            op = pinned.shorten(op);
        }
        self.is_sorted &= self.ops.last().is_none_or(|last| last.kind() <= op.kind());
        self.ops.push(op);
    }

    /// Puts the ops in the order that gives the ring the fewest chunks.
    pub(crate) fn sort(&mut self) {
        if !self.is_sorted {
            self.ops.sort_by_key(Op::kind);
        }
    }

    /// For a list: holds a target, and gives an op that names it.
    pub(crate) fn hold_target(&mut self, shared: &Arc<Shared>, target: &Target) -> Result<Op> {
        let object = target.object()?;
        expect_ours(shared, &object.backend.shared)?;
        self.holds.targets.push((object.backend.index, Use::new(object)?));
        let raw = RawRequest { target: object.token, ..Op::BLANK.raw };
        Ok(Op { raw, backend: object.backend.index as u32, ..Op::BLANK })
    }

    /// For a list: lends a memory both ways, to any backend, and gives an op for all of it.
    pub(crate) fn hold_memory(&mut self, shared: &Arc<Shared>, memory: &Memory) -> Result<Op> {
        let (claim, mut op) = (memory.claim()?, Op::BLANK);
        expect_ours(shared, &claim.region.shared)?;
        for direction in [Direction::Read, Direction::Write] {
            self.holds.loans.push((ANY_BACKEND, Loan::new(claim, Purpose::Transfer(direction))?));
        }
        op.set_memory(&claim.region, claim.address);
        op.raw.length = claim.length;
        Ok(op)
    }

    /// The index of the backend, if all the requests have the same.
    pub(crate) fn sole_backend(&self) -> Option<usize> {
        match &self.holds.bookings[..] {
            [only] => Some(only.backend().index),
            _ => None,
        }
    }

    /// Hands the batch to its backends' threads.
    pub(crate) fn dispatch(self, backends: &[Arc<Backend>], state: &Arc<BatchState>) {
        let parts: Vec<_> = match self.sole_backend() {
            Some(only) => vec![(only, self.ops)],
            None => {
                let of = |index| self.ops.iter().filter(move |op| op.backend as usize == index);
                self.holds.backends().map(|b| (b.index, of(b.index).copied().collect())).collect()
            }
        };
        let report = Report { failures: self.rejected, ..Report::default() };
        let join = Arc::new(Join {
            state: state.clone(),
            requests: self.requests,
            gathered: Mutex::new((report, Some(self.holds))),
        });
        for (index, ops) in parts {
            let join = join.clone();
            let on_done = Box::new(move |report| join.gathered.lock().0.merge(report));
            backends[index].run(ops, Some(state.clone()), on_done);
        }
    }
}

/// Gathers the reports of a batch's backends. Whoever drops it last ends the batch.
struct Join {
    state: Arc<BatchState>,
    requests: usize,
    gathered: Mutex<(Report, Option<Holds>)>,
}

impl Drop for Join {
    fn drop(&mut self) {
        let (report, holds) = std::mem::take(self.gathered.get_mut());
        // Holds go first, so that whoever sees the outcome finds its memory free.
        holds.into_iter().for_each(|holds| holds.release(&report.abandoned));
        self.state.outcome.set(Outcome::new(self.requests, report));
    }
}
