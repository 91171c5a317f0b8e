//! A segment's journal: the tail that is still in memory, and reads of the pages that were written.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use tutti::{Code, Error, Request, Result};

use crate::backend::SegmentFile;
use crate::backend::aligned::AlignedBuffer;
use crate::format::page::{self, Address, PAIR_BYTES, PAYLOAD_BYTES, Page};
use crate::format::{BLOCK_BYTES, StoreId};
use crate::value::Span;

/// Entries lie end to end in the payloads of the pages. An entry's *position* is its offset in all the
/// payloads together.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) pages_written: u32,
    /// The checksum of the last page written.
    chain: u32,
    /// The entries that have not been written yet.
    tail: Vec<u8>,
    /// The pages of the tail that start with an entry, in order.
    starts: Vec<u32>,
    /// The label's salt, if the journal existed at the open. Old pages may lie beyond the end that the
    /// open found. Without the salt, a new page could equal their old predecessor, and chain them back
    /// in.
    salt: Option<u32>,
    /// How many pages the open found.
    pub(crate) pages_at_open: Option<u32>,
}

/// Where an entry can be had.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) enum EntrySource {
    /// The encoded entry itself, as its page has not been written yet.
    Unwritten(Vec<u8>),
    /// Its position in its segment's journal.
    Journal(Range<usize>),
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

    /// How many pages the journal will have once `more` bytes have been appended and everything is
    /// written.
    pub(crate) fn pages_with(&self, more: usize) -> u32 {
        self.pages_written + page::count(self.tail.len() + more)
    }

    fn written_bytes(&self) -> usize {
        self.pages_written as usize * PAYLOAD_BYTES
    }

    /// Appends an encoded entry, and returns its position.
    pub(crate) fn append(&mut self, entry: &[u8]) -> usize {
        let position = self.written_bytes() + self.tail.len();
        if position.is_multiple_of(PAYLOAD_BYTES) {
            self.starts.push(self.pages_with(0));
        }
        self.tail.extend(entry);
        position
    }

    pub(crate) fn source(&self, position: Range<usize>) -> EntrySource {
        match position.start.checked_sub(self.written_bytes()) {
            Some(start) => EntrySource::Unwritten(self.tail[start..][..position.len()].to_vec()),
            None => EntrySource::Journal(position),
        }
    }

    /// Pads the tail to whole pages and encodes them for writing. The tail is kept until
    /// [`Self::committed`], so a failed write can be retried.
    pub(crate) fn seal(&mut self, store: StoreId, file: &SegmentFile) -> (Commit, AlignedBuffer) {
        let pages = page::count(self.tail.len());
        self.tail.resize(pages as usize * PAYLOAD_BYTES, 0);
        let length = pages as usize * PAIR_BYTES as usize;
        let (mut buffer, mut chain) = (AlignedBuffer::with_capacity(length), self.chain);
        let pairs = buffer.push_zeros(length).rchunks_mut(PAIR_BYTES as usize);
        let payloads = self.tail.chunks(PAYLOAD_BYTES);
        for ((pair, payload), page) in pairs.zip(payloads).zip(self.pages_written..) {
            let starts = self.starts.binary_search(&page).map_or(0, |_| self.salt.unwrap_or(1));
            let at = Address { store, segment: file.number, page };
            chain = Page { previous: chain, starts, payload }.encode(at, pair);
        }
        let offset = page::offset(file.bytes, self.pages_written + pages - 1);
        (Commit { offset, pages, chain }, buffer)
    }

    pub(crate) fn committed(&mut self, commit: &Commit) {
        self.tail = self.tail.split_off(commit.pages as usize * PAYLOAD_BYTES);
        self.pages_written += commit.pages;
        self.starts.retain(|&page| page >= self.pages_written);
        self.chain = commit.chain;
    }
}

/// Requests that read both copies of a page into blocks `2 * pair` and `2 * pair + 1` of `memory`.
/// They are separate, so that a bad sector fails only one.
pub(crate) fn read_pair<'a>(
    file: &'a SegmentFile,
    page: u32,
    memory: &'a Span,
    pair: usize,
) -> [Request<'a>; 2] {
    [0, 1].map(|copy| {
        let offset = page::offset(file.bytes, page) + copy as u64 * BLOCK_BYTES;
        Request::read(&file.target, offset, &memory.memory, block(memory, 2 * pair + copy))
    })
}

fn block(memory: &Span, request: usize) -> Range<usize> {
    memory.cut(request * BLOCK_BYTES as usize, BLOCK_BYTES as usize)
}

/// What the requests of [`read_pair`] have read.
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
