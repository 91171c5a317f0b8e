//! What an object may hold, given what was done to it.

use std::collections::BTreeSet;
use std::ops::Range;

/// Written bytes are below this value, so that a set of possible bytes fits one `u64`.
pub(super) const VALUES: u8 = 64;
const ZERO: u64 = 1;

#[derive(Clone, Debug, Default)]
struct AllowedContents {
    sizes: BTreeSet<usize>,
    /// For each position, a bit for each value.
    bytes: Vec<u64>,
}

impl AllowedContents {
    fn exactly(bytes: &[u8]) -> Self {
        Self { sizes: [bytes.len()].into(), bytes: bytes.iter().map(|byte| 1 << byte).collect() }
    }

    fn widen(&mut self, other: &Self) {
        self.sizes.extend(&other.sizes);
        self.bytes.resize(self.bytes.len().max(other.bytes.len()), 0);
        self.bytes.iter_mut().zip(&other.bytes).for_each(|(ours, theirs)| *ours |= theirs);
    }
}

#[derive(Clone, Debug)]
pub(super) struct Model {
    /// What a read may give.
    now: AllowedContents,
    /// What a read may give after a crash.
    durable: AllowedContents,
}

impl Model {
    pub(super) fn new(bytes: &[u8]) -> Self {
        Self { now: AllowedContents::exactly(bytes), durable: AllowedContents::exactly(bytes) }
    }

    /// A change that failed may have been made in part.
    fn change(&mut self, succeeded: bool, edit: impl FnOnce(&mut AllowedContents)) {
        let mut after = self.now.clone();
        edit(&mut after);
        self.durable.widen(&after);
        if succeeded { self.now = after } else { self.now.widen(&after) }
    }

    pub(super) fn write(&mut self, succeeded: bool, offset: usize, bytes: &[u8]) {
        self.change(succeeded, |after| {
            after.bytes[offset..].iter_mut().zip(bytes).for_each(|(set, byte)| *set = 1 << byte);
        });
    }

    pub(super) fn resize(&mut self, succeeded: bool, old: usize, new: usize) {
        self.change(succeeded, |after| {
            after.sizes = [new].into();
            after.bytes.truncate(old.min(new));
            after.bytes.resize(new, ZERO);
        });
    }

    pub(super) fn flushed(&mut self) {
        self.durable = self.now.clone();
    }

    /// The object was closed, or its runtime died.
    pub(super) fn reopened(&mut self) {
        self.now = self.durable.clone();
    }

    /// Once a stable object has been read in full after an open, those are its only possible bytes.
    pub(super) fn observed(&mut self, bytes: &[u8]) {
        *self = Self::new(bytes);
    }

    pub(super) fn check_size(&self, size: usize) {
        assert!(self.now.sizes.contains(&size), "wrong size {size}, not {:?}", self.now.sizes);
    }

    pub(super) fn check(&self, range: Range<usize>, bytes: &[u8]) {
        assert_eq!(range.len(), bytes.len());
        for (at, &byte) in range.zip(bytes) {
            assert!(byte < VALUES && self.now.bytes[at] >> byte & 1 == 1, "wrong byte at {at}");
        }
    }
}
