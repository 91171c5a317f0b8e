//! Deciding whether a value that a get could not verify is damaged.
//!
//! A get's checksum is of the caller's memory, which something else may have written meanwhile. So
//! the value is read again into memory of our own, and is dropped only if that fails as well.

use std::sync::Arc;

use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};
use tutti::{Code, Error, Request, Result};

use crate::entries::{self, EntryReads, EntrySource};
use crate::format::entry::Entry;
use crate::format::{BLOCK_BYTES, KeyHash};
use crate::index::ValueId;
use crate::journal;
use crate::scratch::Scratch;
use crate::shared::Shared;
use crate::site::Object;

const READ_BYTES_MAX: u64 = 4 << 20;

struct Suspect {
    hash: KeyHash,
    id: ValueId,
    object: Arc<Object>,
    offset: u64,
    entry: EntrySource,
}

impl Shared {
    /// Reads a key's value, and drops it if it is damaged. It blocks.
    pub(crate) fn drop_if_damaged(&self, hash: KeyHash) {
        let state = self.state();
        let Some(place) = state.index.find(hash) else { return };
        let (segment, record) = state.index.at(place);
        let (object, entry) = (segment.object.clone(), segment.entry_source(record));
        let suspect =
            Suspect { hash, id: segment.id(record), object, offset: record.offset, entry };
        drop(state);
        let uri = self.site.segment_uri(suspect.object.number);
        let value = format!("the value at byte {} of {uri}", suspect.offset);
        let cause = match suspect.is_intact(self) {
            Ok(false) => Some(entries::mismatch()),
            Err(error) if self.is_final(&suspect, &error) => Some(error),
            Err(error) => {
                tracing::warn!("cannot read {value}, and kept it: {error}");
                None
            }
            Ok(true) => {
                tracing::warn!(
                    "{value} failed a get's check, and is intact; make sure that nothing else \
                     writes to a buffer until its get has ended"
                );
                None
            }
        };
        let mut state = self.state();
        let cause = cause.filter(|_| state.index.holds(hash, suspect.id));
        if cause.is_some() {
            state.counts.damaged += 1;
            self.delete(&mut state, &[hash]);
        }
        drop(state);
        drop(suspect);
        self.progress.notify_all();
        cause.inspect(|cause| tracing::warn!("dropped {value}: {}", cause.message()));
    }

    /// Whether a read failed because its segment has been removed or cut short. Any other failure may
    /// pass: a backend with parity reports bytes as lost while too many of its drives are away.
    fn is_final(&self, suspect: &Suspect, error: &Error) -> bool {
        self.suspect_loss(&mut self.state(), error);
        may_be_loss(error) && self.site.is_lost(&suspect.object)
    }
}

impl Suspect {
    /// An error is a read's. Bytes that were read and are wrong give `false`.
    fn is_intact(&self, shared: &Shared) -> Result<bool> {
        let runtime = &shared.site.runtime;
        let reads = EntryReads::new(runtime, [(&self.object, &self.entry)].into_iter())?;
        let outcome = runtime.run(&reads.requests())?;
        let entries = reads.conclude(shared.id, &journal::results(&outcome));
        let Ok(bytes) = entries.bytes(self.object.number, &self.entry) else {
            return outcome.status().map(|()| false);
        };
        let is_ours = |entry: &Entry<'_>| (entry.hash, entry.offset) == (self.hash, self.offset);
        let Some(entry) = Entry::decode(&bytes).filter(is_ours) else { return Ok(false) };
        let most = entry.value_bytes().min(READ_BYTES_MAX) + BLOCK_BYTES;
        let (scratch, mut offset) = (Scratch::zeroed(runtime, most as usize)?, self.offset);
        for part in entry.parts() {
            let (mut digest, end) = (Digest::new(Crc32Iscsi), offset + u64::from(part.bytes));
            while offset < end {
                let bytes = (end - offset).min(READ_BYTES_MAX);
                let range = scratch.cut((offset % BLOCK_BYTES) as usize, bytes as usize);
                let read =
                    Request::read(&self.object.target, offset, &scratch.memory, range.clone());
                runtime.run(&[read])?.status()?;
                digest.update(&scratch.memory.bytes()?[range]);
                offset += bytes;
            }
            if digest.finalize() as u32 != part.crc {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether an error from an open object may mean that its files have been removed.
pub(crate) fn may_be_loss(error: &Error) -> bool {
    matches!(error.code(), Code::DataLoss | Code::NotFound | Code::OutOfRange)
}
