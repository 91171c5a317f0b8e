//! Reading the journal entries of values, which have their keys and checksums.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tutti::{Code, Error, Request, Result, StorageRuntime};

use crate::backend::SegmentFile;
use crate::backend::aligned::AlignedBuffer;
use crate::format::StoreId;
use crate::format::page::{Address, PAIR_BYTES, PAYLOAD_BYTES};
use crate::journal::{self, EntrySource, Pairs};
use crate::value::Span;

/// Reads of the journal pages that hold some entries. A page is read once, however many of the entries
/// it has.
#[derive(Default)]
pub(crate) struct EntryReads {
    pages: Vec<(Arc<SegmentFile>, u32)>,
    /// Indices into `pages`, by the address of the segment's file and the page's number.
    numbers: HashMap<(usize, u32), usize>,
    memory: Option<Span>,
}

/// The pages that [`EntryReads`] has read and verified.
pub(crate) struct Entries<'a> {
    reads: &'a EntryReads,
    payloads: Vec<Result<Vec<u8>>>,
}

fn pages(position: &Range<usize>) -> Range<u32> {
    (position.start / PAYLOAD_BYTES) as u32..position.end.div_ceil(PAYLOAD_BYTES) as u32
}

impl EntryReads {
    pub(crate) fn new<'a>(
        runtime: &StorageRuntime,
        sources: impl Iterator<Item = (&'a Arc<SegmentFile>, &'a EntrySource)>,
    ) -> Result<Self> {
        let mut reads = Self::default();
        for (file, source) in sources {
            let EntrySource::Journal(position) = source else { continue };
            for page in pages(position) {
                reads.numbers.entry((Arc::as_ptr(file).addr(), page)).or_insert_with(|| {
                    reads.pages.push((file.clone(), page));
                    reads.pages.len() - 1
                });
            }
        }
        let bytes = reads.pages.len() * PAIR_BYTES as usize;
        reads.memory = (bytes > 0).then(|| AlignedBuffer::zeroed(runtime, bytes)).transpose()?;
        Ok(reads)
    }

    pub(crate) fn request_count(&self) -> usize {
        2 * self.pages.len()
    }

    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        let Some(memory) = &self.memory else { return Vec::new() };
        let pages = self.pages.iter().enumerate();
        pages
            .flat_map(|(pair, (file, page))| journal::read_pair(file, *page, memory, pair))
            .collect()
    }

    /// Verifies the pages. The batch must have started with [`Self::requests`].
    pub(crate) fn verify(&self, store: StoreId, results: &[Result<(), &Error>]) -> Entries<'_> {
        let payload = |memory: &Span, (pair, (file, page)): (usize, &(Arc<SegmentFile>, u32))| {
            let at = Address { store, segment: file.number, page: *page };
            let bytes = &memory.memory.bytes()?;
            Ok(Pairs { memory, bytes, results }.page(pair, at, |_| true)?.0.payload.to_vec())
        };
        let payloads = self.memory.iter().flat_map(|memory| {
            self.pages.iter().enumerate().map(move |page| payload(memory, page))
        });
        Entries { reads: self, payloads: payloads.collect() }
    }
}

impl Entries<'_> {
    /// The encoded entry of one of the sources that [`EntryReads::new`] was given.
    pub(crate) fn bytes<'a>(
        &self,
        file: &Arc<SegmentFile>,
        source: &'a EntrySource,
    ) -> Result<Cow<'a, [u8]>> {
        let position = match source {
            EntrySource::Unwritten(bytes) => return Ok(bytes.into()),
            EntrySource::Journal(position) => position,
        };
        let (mut joined, mut skip) = (Vec::new(), position.start % PAYLOAD_BYTES);
        for page in pages(position) {
            let payload =
                self.payloads[self.reads.numbers[&(Arc::as_ptr(file).addr(), page)]].as_ref();
            let rest = payload.map_err(Error::clone)?.get(std::mem::take(&mut skip)..);
            let rest = rest.ok_or_else(mismatch)?;
            joined.extend(&rest[..rest.len().min(position.len() - joined.len())]);
        }
        Ok(joined.into())
    }
}

pub(crate) fn mismatch() -> Error {
    Code::DataLoss.error("its checksum does not match; unless a crash tore it, check the drive")
}

/// Whether a get's error may mean that the value is damaged. A truncated segment gives `OutOfRange`.
pub(crate) fn is_damage(error: &Error) -> bool {
    matches!(error.code(), Code::DataLoss | Code::OutOfRange)
}
