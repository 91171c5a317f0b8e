//! Checks requests, and takes hold of what they use.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::RawRequest;

use super::backend::Booking;
use super::driver::Driver;
use super::scheduler::Lease;
use super::{Backend, BatchState, Op, Outcome, Report, Request};
use crate::memory::{Loan, Purpose};
use crate::runtime::gate::Pass;
use crate::runtime::shared::Shared;
use crate::target::Use;
use crate::{Capability, Code, Direction, Error, Result};

/// Whether a batch is ordered on a GPU stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Host,
    Stream,
}

/// Checks one request, in the order that decides which fault is reported.
pub(super) fn check(shared: &Arc<Shared>, request: &Request<'_>, route: Route) -> Result<Op> {
    let Request { direction, offset, start, end, checksum, .. } = *request;
    if end <= start {
        return Err(Code::InvalidArgument
            .error(format!("the memory range {start}..{end} is empty; move at least one byte")));
    }
    let (object, claim) = (request.target.object()?, request.memory.claim()?);
    if !Arc::ptr_eq(&object.backend.shared, shared) || !Arc::ptr_eq(&claim.region.shared, shared) {
        return Err(Code::InvalidArgument
            .error("the target or the memory is another runtime's; get both from this one"));
    }
    let length = end - start;
    let address = claim.locate(start, length)?;
    object.check_range(offset, length as u64)?;
    if claim.region.kind.needs_stream() && route == Route::Host {
        return Err(
            Code::Unsupported.error("GPU memory needs a stream to order its I/O; use `submit_on`")
        );
    }
    let (needs, flags) = match direction {
        Direction::Read => (Capability::READ, 0),
        Direction::Write => (Capability::WRITE, RawRequest::WRITE),
    };
    object.backend.require(needs)?;
    object.backend.check_grant()?;
    let (region, target) = (&claim.region, object.token);
    let raw = RawRequest {
        tag: 0,
        target,
        offset,
        address,
        length,
        region_id: region.id,
        region_address: region.address,
        region_length: region.length,
        flags,
    };
    let backend = object.backend.index as u32;
    Ok(Op { raw, backend, checksum, on_device: region.kind.needs_stream() })
}

/// Everything that a batch keeps alive. Fields drop in order, the runtime's pass last.
pub(crate) struct Holds {
    /// Each with the index of the backend that it is for.
    loans: Vec<(usize, Loan)>,
    targets: Vec<(usize, Use)>,
    bookings: Vec<Booking>,
    _pass: Pass,
}

impl Holds {
    /// Lets go of everything, except what a plugin that abandoned a request may still use.
    pub(crate) fn release(mut self, report: &Report) {
        for backend in &report.abandoned {
            self.loans.extract_if(.., |(user, _)| user == backend).for_each(std::mem::forget);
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
}

impl Admission {
    pub(crate) fn new(shared: &Shared, requests: usize, route: Route) -> Result<Self> {
        let (loans, targets, bookings) = Default::default();
        let holds = Holds { loans, targets, bookings, _pass: shared.gate.enter()? };
        Ok(Self { ops: Vec::with_capacity(requests), holds, requests, rejected: Vec::new(), route })
    }

    /// Adds request number `index`, if it is valid. A partial commit passes how many requests each
    /// backend has `accepted`, and is held to the backends' limits.
    pub(crate) fn add(
        &mut self,
        shared: &Arc<Shared>,
        index: usize,
        request: &Request<'_>,
        accepted: Option<&mut [u64]>,
    ) -> Result<()> {
        let mut op = check(shared, request, self.route)?;
        let (object, claim) = (request.target.object()?, request.memory.claim()?);
        let purpose = Purpose::Transfer(request.direction);
        // Neighbours usually share a target and a memory, and then share the holds too.
        let Holds { loans, targets, bookings, .. } = &mut self.holds;
        let user = object.backend.index;
        let lent = loans.last().is_some_and(|last| last.0 == user && last.1.covers(claim, purpose));
        let loan = (!lent).then(|| Loan::new(claim, purpose)).transpose()?;
        let used = targets.last().is_some_and(|(_, using)| using.covers(object));
        let using = (!used).then(|| Use::new(object)).transpose()?;
        if !bookings.iter().any(|booking| booking.backend().index == user) {
            bookings.push(Booking::new(&object.backend, accepted.is_some())?);
        }
        if let Some(accepted) = accepted {
            object.backend.check_room(accepted[user])?;
            accepted[user] += 1;
        }
        loans.extend(loan.map(|loan| (user, loan)));
        targets.extend(using.map(|using| (user, using)));
        op.raw.tag = index as u64;
        self.ops.push(op);
        Ok(())
    }

    /// The index of the backend, if all the requests have the same.
    pub(crate) fn sole_backend(&self) -> Option<usize> {
        match &self.holds.bookings[..] {
            [only] => Some(only.backend().index),
            _ => None,
        }
    }

    /// Runs the batch to its end on the calling thread.
    pub(crate) fn run_on(self, mut lease: Lease) -> Outcome {
        let (mut driver, mut report) = (Driver::default(), Report::default());
        self.ops.iter().for_each(|&op| driver.push(op, ()));
        while !driver.is_empty() {
            driver.progress(&mut lease, None, |(), op, answer| report.record(op, answer));
        }
        drop(lease);
        self.holds.release(&report);
        Outcome::new(self.requests, report)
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
            backends[index].run(ops, Box::new(move |report| join.gathered.lock().0.merge(report)));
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
        holds.into_iter().for_each(|holds| holds.release(&report));
        self.state.finish(Outcome::new(self.requests, report));
    }
}
