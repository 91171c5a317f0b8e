//! Run-time borrow checking for memory, which keeps Rust slices and I/O on the same bytes apart.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::region::Region;
use crate::sync::AtomicU64;
use crate::{Code, Direction, Result};

const READ: u64 = 1;
const VIEW: u64 = 1 << 32;

/// A range of a region. The spans of one region that can still be borrowed never overlap.
pub(crate) struct Span {
    pub(crate) region: Arc<Region>,
    pub(crate) address: usize,
    pub(crate) length: usize,
    /// Counts reads in flight, which fill the span, in the low half, and views in the high half.
    /// They exclude each other, so they share one atomic word.
    reads_and_views: AtomicU64,
    /// Writes in flight. Only a mutable view conflicts with them.
    writes: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Transfer(Direction),
    View,
}

/// Keeps a span's memory alive, and refuses conflicting accesses to it.
pub(crate) struct BorrowGuard {
    pub(crate) span: Arc<Span>,
    access: Access,
}

impl Span {
    pub(crate) fn new(region: Arc<Region>, address: usize, length: usize) -> Arc<Self> {
        let (reads_and_views, writes) = Default::default();
        Arc::new(Self { region, address, length, reads_and_views, writes })
    }

    /// The address of `length` bytes at position `at`, if they fit.
    pub(crate) fn locate(&self, at: usize, length: usize) -> Result<usize> {
        if at.checked_add(length).is_some_and(|end| end <= self.length) {
            return Ok(self.address + at);
        }
        Err(Code::OutOfRange.error(format!(
            "{length} bytes at {at} end past the memory's {} bytes; fix the range",
            self.length
        )))
    }

    /// Whether any transfer is using the span.
    pub(crate) fn is_busy(&self) -> bool {
        self.reads_and_views.load(Ordering::Acquire) & (VIEW - 1) != 0
            || self.writes.load(Ordering::Acquire) != 0
    }

    fn counter(&self, access: Access) -> (&AtomicU64, u64) {
        match access {
            Access::Transfer(Direction::Read) => (&self.reads_and_views, READ),
            Access::Transfer(Direction::Write) => (&self.writes, 1),
            Access::View => (&self.reads_and_views, VIEW),
        }
    }
}

impl BorrowGuard {
    pub(crate) fn new(span: &Arc<Span>, access: Access) -> Result<Self> {
        let (counter, unit) = span.counter(access);
        let (reads_allowed, views_allowed, remedy) = match access {
            Access::Transfer(Direction::Write) => (u64::MAX, u64::MAX, ""),
            Access::Transfer(Direction::Read) => {
                (VIEW - 2, 0, "the memory is being viewed; drop the view before reading into it")
            }
            Access::View => (0, VIEW - 2, "a read is filling the memory; wait for it first"),
        };
        let take = |uses: u64| {
            (uses % VIEW <= reads_allowed && uses / VIEW <= views_allowed).then(|| uses + unit)
        };
        counter.fetch_update(Ordering::AcqRel, Ordering::Acquire, take).map_err(|_| {
            Code::Busy.error(format!("{remedy}, or use `split_off` to keep the parts apart"))
        })?;
        Ok(Self { span: span.clone(), access })
    }

    pub(crate) fn covers(&self, span: &Arc<Span>, access: Access) -> bool {
        Arc::ptr_eq(&self.span, span) && self.access == access
    }
}

impl Drop for BorrowGuard {
    fn drop(&mut self) {
        let (counter, unit) = self.span.counter(self.access);
        counter.fetch_sub(unit, Ordering::AcqRel);
    }
}
