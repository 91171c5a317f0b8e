//! A put's three requests: begin it, reserve space on one drive, and commit what was written there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tutti::Result;

use super::link::{Hold, Link};
use crate::backend::{SegmentFile, StoreBackend};
use crate::format::entry::Part;
use crate::protocol::message::{
    Assigned, Begin, Failure, Reply, Request, Reserved, expect_reply, unexpected,
};
use crate::sizing::CAPACITY_BYTES_MAX;

/// The keys of a put that go to one drive, and have no space yet. Dropping it fails them.
pub(crate) struct Assignment {
    pub(crate) drive: usize,
    /// Their indices in the put.
    pub(crate) positions: VecDeque<usize>,
    /// The size of each value of the put.
    sizes: Arc<[u64]>,
    hold: Hold,
}

/// Space in one segment. Dropping it fails its values.
pub(crate) struct Space {
    /// Declared before the hold, so that the segment is closed before the owner releases it.
    pub(crate) file: Arc<SegmentFile>,
    pub(crate) extent: Range<u64>,
    /// Each value's index in the put, and its offset.
    pub(crate) values: Vec<(usize, u64)>,
    hold: Hold,
}

/// What became of an assignment's first keys.
pub(crate) struct Step {
    /// Keys that have succeeded, as later changes have overtaken them.
    pub(crate) overtaken: Vec<usize>,
    pub(crate) space: Option<Space>,
}

/// Makes a put's keys absent, and learns their drives. A key that gets none has succeeded.
pub(crate) fn begin(link: &Arc<Link>, begin: Begin, drives: usize) -> Result<Vec<Assignment>> {
    let mut is_assigned = vec![false; begin.values.len()];
    let sizes: Arc<[_]> = begin.values.iter().map(|offer| offer.bytes).collect();
    let all = expect_reply!(link.call(Request::Begin(begin))?, Reply::Begun(all) => all)?;
    let assignment = |Assigned { drive, hold, positions }| {
        let positions = positions.into_iter().map(|position| position as usize).collect();
        Assignment {
            drive: drive.into(),
            positions,
            sizes: sizes.clone(),
            hold: Hold::new(link, Some(hold)),
        }
    };
    let all: Vec<_> = all.into_iter().map(assignment).collect();
    let mut is_new =
        |&at: &usize| is_assigned.get_mut(at).is_some_and(|it| !std::mem::replace(it, true));
    let is_valid =
        all.iter().all(|one| one.drive < drives && one.positions.iter().all(&mut is_new));
    is_valid.then_some(all).ok_or_else(unexpected)
}

/// The indices of the `keys` of a put that none of `assignments` has.
pub(crate) fn unassigned(
    assignments: &[Assignment],
    keys: usize,
) -> impl Iterator<Item = usize> + use<> {
    let mut is_assigned = vec![false; keys];
    assignments.iter().flat_map(|one| &one.positions).for_each(|&at| is_assigned[at] = true);
    (0..keys).filter(move |&at| !is_assigned[at])
}

impl Assignment {
    /// Reserves space for its first keys, up to about `limit_bytes`. After a failure it keeps its
    /// positions, all of which have failed.
    pub(crate) fn reserve(&mut self, backend: &StoreBackend, limit_bytes: u64) -> Result<Step> {
        let (hold, link) = (self.hold.take()?, self.hold.link.clone());
        let reply = link.call(Request::Reserve { hold, limit_bytes })?;
        let is_valid = |count| (1..=self.positions.len()).contains(&count);
        let Reserved { offsets, space } =
            expect_reply!(reply, Reply::Reserved(it) if is_valid(it.offsets.len()) => it)?;
        if offsets.len() < self.positions.len() {
            self.hold.put_back(hold);
        }
        let (mut overtaken, mut values) = (Vec::new(), Vec::new());
        for (&position, offset) in self.positions.iter().zip(&offsets) {
            match *offset {
                Some(offset) => values.push((position, offset)),
                None => overtaken.push(position),
            }
        }
        let placed = || values.iter().map(|&(position, offset)| (offset, self.sizes[position]));
        let is_filled =
            |space: &(_, _, _)| fills(&space.2, placed(), backend.space.write_unit_bytes);
        if space.is_none() != values.is_empty() || !space.iter().all(is_filled) {
            return Err(unexpected());
        }
        let space = space.map(|(hold, segment, extent)| {
            let hold = Hold::new(&link, Some(hold));
            link.segment(backend, &segment).map(|file| Space { file, extent, values, hold })
        });
        let space = space.transpose()?;
        self.positions.drain(..offsets.len());
        Ok(Step { overtaken, space })
    }
}

/// Whether values, each an offset and a size, lie in order in `extent`, with no more than padding left.
fn fills(
    extent: &Range<u64>,
    values: impl IntoIterator<Item = (u64, u64)>,
    unit_bytes: u64,
) -> bool {
    let is_padding = |from: u64, to: u64| to.checked_sub(from).is_some_and(|gap| gap <= unit_bytes);
    let next = |end, (offset, bytes): (u64, u64)| {
        offset.checked_add(bytes).filter(|_| is_padding(end, offset))
    };
    let end = values.into_iter().try_fold(extent.start, next);
    extent.end <= CAPACITY_BYTES_MAX && end.is_some_and(|end| is_padding(end, extent.end))
}

impl Space {
    /// Commits the values that were `written`, and returns each one's index in the put with its result.
    pub(crate) fn commit(self, written: Vec<Result<Vec<Part>>>) -> Vec<(usize, Result<()>)> {
        let Self { file, values, mut hold, .. } = self;
        drop(file);
        let results: Vec<_> =
            written.iter().map(|it| it.as_ref().map(drop).map_err(Clone::clone)).collect();
        let written = written.into_iter().map(|parts| parts.map_err(Failure::from)).collect();
        let committed = hold
            .take()
            .and_then(|id| hold.link.call(Request::Commit { hold: id, written }).map(drop));
        let results = results.into_iter().map(|result| result.and_then(|()| committed.clone()));
        values.into_iter().map(|(position, _)| position).zip(results).collect()
    }
}

#[test]
fn a_reservation_with_overlaps_or_long_gaps_is_told_apart() {
    assert!(fills(&(4096..16384), [(4096, 100), (8192, 0), (8192, 5000)], 4096));
    assert!(!fills(&(0..8192), [(0, 5000), (4096, 1)], 4096));
    assert!(!fills(&(0..4096), [(0, 5000)], 4096));
    assert!(!fills(&(0..1 << 40), [(0, 1)], 4096));
}
