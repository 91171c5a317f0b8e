//! A segment's journal: its unwritten end in memory, and reading its pages back.

use std::ops::Range;

use tutti::{Code, Error, Outcome, Request, Result};

use crate::Span;
use crate::format::page::{self, Address, PAIR_BYTES, PAYLOAD_BYTES, Page};
use crate::format::{BLOCK_BYTES, StoreId};
use crate::scratch::Scratch;
use crate::site::Object;

/// Entries lie end to end in the payloads of the pages, and are found by their position in those.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) pages_written: u32,
    /// The checksum of the last page written.
    chain: u32,
    /// The payload of the pages after that.
    tail: Vec<u8>,
    /// The pages of the tail that start with an entry, in order.
    starts: Vec<u32>,
    /// The label's salt, if the journal was read at the open. Pages may lie beyond the end that was
    /// found, and a new page that equalled the one before them would let them join.
    salt: Option<u32>,
    /// How many pages the open found.
    pub(crate) pages_at_open: Option<u32>,
}

/// Pages that are ready to be written.
pub(crate) struct Commit {
    pub(crate) offset: u64,
    pub(crate) pages: u32,
    pub(crate) chain: u32,
}

impl Journal {
    pub(crate) fn resume(pages_written: u32, chain: u32, salt: u32) -> Self {
        Self {
            pages_written,
            chain,
            salt: Some(salt),
            pages_at_open: Some(pages_written),
            ..Self::default()
        }
    }

    pub(crate) fn has_tail(&self) -> bool {
        !self.tail.is_empty()
    }

    /// How many pages it will have once `more` bytes have been appended, and all written.
    pub(crate) fn pages_with(&self, more: usize) -> u32 {
        self.pages_written + page::count(self.tail.len() + more)
    }

    fn written_bytes(&self) -> usize {
        self.pages_written as usize * PAYLOAD_BYTES
    }

    /// Gives the entry's position.
    pub(crate) fn append(&mut self, entry: &[u8]) -> usize {
        let position = self.written_bytes() + self.tail.len();
        if position.is_multiple_of(PAYLOAD_BYTES) {
            self.starts.push(self.pages_with(0));
        }
        self.tail.extend(entry);
        position
    }

    /// The entry at `position`, unless it has been written.
    pub(crate) fn unwritten(&self, position: &Range<usize>) -> Option<&[u8]> {
        Some(&self.tail[position.start.checked_sub(self.written_bytes())?..][..position.len()])
    }

    /// Pads the tail to whole pages and encodes them. It stays until [`Self::committed`].
    pub(crate) fn seal(&mut self, store: StoreId, object: &Object) -> (Commit, Scratch) {
        let pages = page::count(self.tail.len());
        self.tail.resize(pages as usize * PAYLOAD_BYTES, 0);
        let length = pages as usize * PAIR_BYTES as usize;
        let (mut scratch, mut chain) = (Scratch::with_capacity(length), self.chain);
        let pairs = scratch.push_zeros(length).rchunks_mut(PAIR_BYTES as usize);
        let payloads = self.tail.chunks(PAYLOAD_BYTES);
        for ((pair, payload), page) in pairs.zip(payloads).zip(self.pages_written..) {
            let starts = self.starts.binary_search(&page).map_or(0, |_| self.salt.unwrap_or(1));
            let at = Address { store, segment: object.number, page };
            chain = Page { previous: chain, starts, payload }.encode(at, pair);
        }
        let offset = page::offset(object.bytes, self.pages_written + pages - 1);
        (Commit { offset, pages, chain }, scratch)
    }

    pub(crate) fn committed(&mut self, commit: &Commit) {
        self.tail = self.tail.split_off(commit.pages as usize * PAYLOAD_BYTES);
        self.pages_written += commit.pages;
        self.starts.retain(|&page| page >= self.pages_written);
        self.chain = commit.chain;
    }
}

/// Reads both copies of a page into pair `pair` of `memory`, each on its own, so that a bad sector
/// fails only one. They are requests `2 * pair` and the next.
pub(crate) fn read_pair<'a>(
    object: &'a Object,
    page: u32,
    memory: &'a Span,
    pair: usize,
) -> [Request<'a>; 2] {
    [0, 1].map(|copy| {
        let offset = page::offset(object.bytes, page) + copy as u64 * BLOCK_BYTES;
        Request::read(&object.target, offset, &memory.memory, block(memory, 2 * pair + copy))
    })
}

fn block(memory: &Span, request: usize) -> Range<usize> {
    memory.cut(request * BLOCK_BYTES as usize, BLOCK_BYTES as usize)
}

/// What the requests of [`read_pair`] brought.
pub(crate) struct Pairs<'a> {
    pub(crate) memory: &'a Span,
    /// All of the span's memory.
    pub(crate) bytes: &'a [u8],
    pub(crate) results: &'a [Result<(), &'a Error>],
}

impl<'a> Pairs<'a> {
    /// The first copy that is intact and passes `fits`, with its checksum.
    pub(crate) fn page(
        &self,
        pair: usize,
        at: Address,
        fits: impl Fn(&Page<'_>) -> bool,
    ) -> Result<(Page<'a>, u32)> {
        let copies = [2 * pair, 2 * pair + 1];
        let read = copies.iter().filter(|&&request| self.results[request].is_ok());
        read.filter_map(|&request| Page::decode(at, &self.bytes[block(self.memory, request)]))
            .find(|(page, _)| fits(page))
            .ok_or_else(|| match copies.iter().find_map(|&request| self.results[request].err()) {
                Some(error) => error.clone(),
                None => Code::DataLoss.error("both copies of its journal page are damaged"),
            })
    }
}

pub(crate) fn results(outcome: &Outcome) -> Vec<Result<(), &Error>> {
    outcome.results().collect()
}
