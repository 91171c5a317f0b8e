//! Reading and writing a store's label, and noticing that something else has changed it.

use tutti::{Code, Request, Result, Target};

use super::StoreBackend;
use super::aligned::AlignedBuffer;
use crate::format::label::{LABEL_BYTES, Label, SLOT_BYTES};

pub(crate) struct LabelFile {
    target: Target,
    /// The label on the drives or, unless it `is_stored`, the one that is still to be written.
    pub(crate) label: Label,
    is_stored: bool,
}

/// What a writer finds when it opens its label by name again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LabelState {
    Intact,
    /// It was gone or damaged, and has been written again.
    Restored,
    /// Another writer has opened the store, or has made a new one in its place.
    Foreign,
}

impl LabelFile {
    /// Reads the label, and changes nothing. Returns `None` if there is no store.
    pub(crate) fn open(backend: &StoreBackend) -> Result<Option<Self>> {
        let uri = backend.label_uri();
        let Some(target) = backend.open_unless_lost(&uri)? else { return Ok(None) };
        let label = read(backend, &target).map_err(|error| error.context(&uri))?;
        Ok(label.map(|label| Self { target, label, is_stored: true }))
    }

    /// Makes a blank label, in place of what is left of any other. `label` is staged for it.
    pub(crate) fn create(backend: &StoreBackend, label: Label) -> Result<Self> {
        let uri = backend.label_uri();
        if !backend.segments()?.is_empty() {
            tracing::warn!("{uri} is missing or blank, so the store's values there are dropped");
        }
        Ok(Self { target: backend.create(&uri, LABEL_BYTES)?, label, is_stored: false })
    }

    /// Replaces the label in memory. [`ensure_stored`](Self::ensure_stored) then writes it.
    pub(crate) fn stage(&mut self, label: Label) {
        (self.label, self.is_stored) = (label, false);
    }

    /// Writes a staged label to both slots, so that damage to one cannot bring back an older label. It
    /// writes one at a time, so that a crash leaves a slot that is intact or one that is blank.
    pub(crate) fn ensure_stored(&mut self, backend: &StoreBackend) -> Result<()> {
        if !self.is_stored {
            if self.target.size()? < LABEL_BYTES {
                self.target.resize(LABEL_BYTES)?;
            }
            (0..2).try_for_each(|_| self.write_slot(backend, self.label.clone()))?;
            self.is_stored = true;
        }
        Ok(())
    }

    /// Stores a label that differs from the last only in its list of segments, for which one slot is
    /// enough.
    pub(crate) fn update(&mut self, backend: &StoreBackend, label: Label) -> Result<()> {
        self.ensure_stored(backend)?;
        self.write_slot(backend, label)
    }

    fn write_slot(&mut self, backend: &StoreBackend, mut label: Label) -> Result<()> {
        label.generation = backend.successor(self.label.generation, "generation")?;
        let mut slot = AlignedBuffer::with_capacity(SLOT_BYTES);
        slot.push_zeros(SLOT_BYTES).copy_from_slice(&label.encode());
        backend.write(&self.target, label.offset(), &slot.register(&backend.runtime)?)?;
        backend.flush(&self.target)?;
        self.label = label;
        Ok(())
    }

    /// Reads and writes the label, to learn whether the drive works.
    pub(crate) fn probe(&mut self, backend: &StoreBackend) -> Result<()> {
        let span = AlignedBuffer::zeroed(&backend.runtime, SLOT_BYTES)?;
        self.update(backend, self.label.clone())?;
        let read = Request::read(&self.target, 0, &span.memory, span.range.clone());
        backend.run(&[read], SLOT_BYTES)?.status()
    }

    /// Checks that the label is still ours, and restores it if it is gone. It opens the label by name
    /// again, as an open object keeps working after it has been removed.
    pub(crate) fn check(&mut self, backend: &StoreBackend) -> Result<LabelState> {
        let uri = backend.label_uri();
        self.target = match backend.open_unless_lost(&uri)? {
            Some(target) => target,
            None => backend.create(&uri, LABEL_BYTES)?,
        };
        // A write of ours that failed may still have stored the next generation. Another writer's open
        // would have added two.
        let (id, ours) = (self.label.id, self.label.generation);
        match read(backend, &self.target) {
            Ok(Some(found)) if found.id != id || found.generation > ours.saturating_add(1) => {
                return Ok(LabelState::Foreign);
            }
            Err(error) if error.code() == Code::Unsupported => return Ok(LabelState::Foreign),
            Ok(Some(found)) if found.generation >= ours && self.target.size()? >= LABEL_BYTES => {
                return Ok(LabelState::Intact);
            }
            // A read that fails says nothing about the label.
            Err(error) if error.code() != Code::DataLoss => return Ok(LabelState::Intact),
            _ => self.is_stored = false,
        }
        self.ensure_stored(backend)?;
        tracing::warn!("{uri} was removed or damaged under the open store, and is written again");
        Ok(LabelState::Restored)
    }
}

fn read(backend: &StoreBackend, target: &Target) -> Result<Option<Label>> {
    let length = target.size()?.min(LABEL_BYTES) as usize;
    let span = AlignedBuffer::zeroed(&backend.runtime, length)?;
    let slots = (0..length).step_by(SLOT_BYTES).map(|at| {
        Request::read(target, at as u64, &span.memory, span.cut(at, SLOT_BYTES.min(length - at)))
    });
    let status = backend.run(&slots.collect::<Vec<_>>(), length)?.status();
    match Label::decode(&span.memory.bytes()?[span.range.clone()]) {
        Ok(Some(label)) => Ok(Some(label)),
        other => status.and(other),
    }
}
