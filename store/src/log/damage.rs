//! Deciding whether a value that a get could not verify is damaged.
//!
//! A get's checksum is of the caller's memory, which something else may have written meanwhile. So
//! the value is read again into memory of our own, and is dropped only if that fails as well.

use std::sync::Arc;

use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};
use tutti::{Error, Request, Result};

use super::state::Log;
use crate::backend::aligned::AlignedBuffer;
use crate::backend::{SegmentFile, may_be_loss};
use crate::format::entry::Entry;
use crate::format::{BLOCK_BYTES, KeyHash};
use crate::index::ValueId;
use crate::journal::EntrySource;
use crate::read::entries::{self, EntryReads};

const READ_BYTES_MAX: u64 = 4 << 20;

struct Suspect {
    hash: KeyHash,
    id: ValueId,
    file: Arc<SegmentFile>,
    offset: u64,
    entry: EntrySource,
}

impl Log {
    /// Reads a key's value again, and drops it from the store if it is damaged. Returns whether it
    /// was, or an error if it cannot be read and is kept.
    pub(crate) fn drop_if_damaged(&self, hash: KeyHash) -> Result<bool> {
        let state = self.state();
        let Some(id) = state.index.find(hash) else { return Ok(false) };
        let (segment, record) = state.index.at(id);
        let (file, entry) = (segment.file.clone(), segment.extent(record).entry);
        let suspect = Suspect { hash, id: segment.id(record), file, offset: record.offset, entry };
        drop(state);
        let uri = self.backend.segment_uri(suspect.file.number);
        let value = format!("the value at byte {} of {uri}", suspect.offset);
        let cause = match suspect.is_intact(self) {
            Ok(true) => Ok(None),
            Ok(false) => Ok(Some(entries::mismatch())),
            Err(error) if self.is_segment_lost(&suspect, &error) => Ok(Some(error)),
            Err(error) => Err(error),
        };
        let Suspect { id, file, .. } = suspect;
        drop(file);
        let mut state = self.state();
        let cause = cause.map(|cause| cause.filter(|_| state.index.has_value(hash, id)));
        if let Ok(Some(_)) = cause {
            self.counts().damaged += 1;
            self.common.gate.lock().note_loss([hash].into_iter());
            self.delete(&mut state, hash);
        }
        drop(state);
        self.progress.notify_all();
        match &cause {
            Ok(None) => {}
            Ok(Some(cause)) => tracing::warn!("dropped {value}: {}", cause.message()),
            Err(error) => tracing::warn!("cannot read {value}, and kept it: {error}"),
        }
        cause.map(|cause| cause.is_some())
    }

    /// Whether a read failed because its segment has been removed or truncated. Any other failure may
    /// be transient: a backend with parity reports bytes as lost while too many of its drives are
    /// away.
    fn is_segment_lost(&self, suspect: &Suspect, error: &Error) -> bool {
        self.suspect(error);
        may_be_loss(error) && self.backend.is_lost(&suspect.file)
    }
}

impl Suspect {
    /// Returns false if the bytes are wrong, and an error only if they could not be read.
    fn is_intact(&self, log: &Log) -> Result<bool> {
        let runtime = &log.backend.runtime;
        let reads = EntryReads::new(runtime, [(&self.file, &self.entry)].into_iter())?;
        let outcome = log.backend.run(&reads.requests(), 0)?;
        let entries = reads.verify(log.common.id, &Vec::from_iter(outcome.results()));
        let Ok(bytes) = entries.bytes(&self.file, &self.entry) else {
            return outcome.status().map(|()| false);
        };
        let is_ours = |entry: &Entry<'_>| (entry.hash, entry.offset) == (self.hash, self.offset);
        let Some(entry) = Entry::decode(&bytes).filter(is_ours) else { return Ok(false) };
        let most = entry.value_bytes().min(READ_BYTES_MAX) + BLOCK_BYTES;
        let (buffer, mut offset) = (AlignedBuffer::zeroed(runtime, most as usize)?, self.offset);
        for part in entry.parts() {
            let (mut digest, end) = (Digest::new(Crc32Iscsi), offset + u64::from(part.bytes));
            while offset < end {
                let bytes = (end - offset).min(READ_BYTES_MAX);
                let range = buffer.cut((offset % BLOCK_BYTES) as usize, bytes as usize);
                let read = Request::read(&self.file.target, offset, &buffer.memory, range.clone());
                log.backend.run(&[read], range.len())?.status()?;
                digest.update(&buffer.memory.bytes()?[range]);
                offset += bytes;
            }
            if digest.finalize() as u32 != part.crc {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
