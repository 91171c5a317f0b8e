//! Reading and writing a store's label, and noticing that something else has changed it.

use tutti::{Code, Request, Result, Target};

use crate::format::StoreId;
use crate::format::label::{LABEL_BYTES, Label, SLOT_BYTES};
use crate::scratch::Scratch;
use crate::site::Site;

pub(crate) struct LabelFile {
    target: Target,
    /// What the drives have or, unless it `is_stored`, are to have.
    pub(crate) label: Label,
    is_stored: bool,
}

/// What a writer finds under its label's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LabelState {
    Intact,
    /// It was gone or damaged, and has been written again.
    Restored,
    /// Another writer has opened the store, or has made a new one in its place.
    Foreign,
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        Code::Unsupported.error(format!("cannot get random bytes: {error}; allow `getrandom`"))
    })?;
    Ok(bytes)
}

impl LabelFile {
    /// `None` if there is no store. It changes nothing.
    pub(crate) fn open(site: &Site) -> Result<Option<Self>> {
        let uri = site.label_uri();
        let Some(target) = site.open_unless_lost(&uri)? else { return Ok(None) };
        let label = read(site, &target).map_err(|error| error.context(&uri))?;
        Ok(label.map(|label| Self { target, label, is_stored: true }))
    }

    /// Starts a new store, in place of what is left of any other.
    pub(crate) fn create(site: &Site) -> Result<Self> {
        let (uri, label) = (site.label_uri(), Label::new(StoreId(random()?)));
        if !site.segments()?.is_empty() {
            tracing::warn!("{uri} is missing or blank, so the store's values are dropped");
        }
        let mut file = Self { target: site.create(&uri, LABEL_BYTES)?, label, is_stored: false };
        file.ensure_stored(site).map(|()| file)
    }

    /// Changes what is to be stored, which [`ensure_stored`](Self::ensure_stored) then writes.
    pub(crate) fn stage(&mut self, label: Label) {
        (self.label, self.is_stored) = (label, false);
    }

    /// Writes both slots, so that damage to one cannot bring back an older label. They go one at a
    /// time, so that a crash leaves one that is intact or one that is blank.
    pub(crate) fn ensure_stored(&mut self, site: &Site) -> Result<()> {
        if !self.is_stored {
            if self.target.size()? < LABEL_BYTES {
                self.target.resize(LABEL_BYTES)?;
            }
            (0..2).try_for_each(|_| self.write_slot(site, self.label.clone()))?;
            self.is_stored = true;
        }
        Ok(())
    }

    /// Stores a label that differs from the last in its segments.
    pub(crate) fn update(&mut self, site: &Site, label: Label) -> Result<()> {
        self.ensure_stored(site)?;
        self.write_slot(site, label)
    }

    fn write_slot(&mut self, site: &Site, mut label: Label) -> Result<()> {
        label.generation = site.successor(self.label.generation, "generation")?;
        let mut slot = Scratch::with_capacity(SLOT_BYTES);
        slot.push_zeros(SLOT_BYTES).copy_from_slice(&label.encode());
        site.write(&self.target, label.offset(), &slot.register(&site.runtime)?)?;
        self.target.flush()?;
        self.label = label;
        Ok(())
    }

    /// Opens the label by its name again, as an open object works on after it has been removed.
    pub(crate) fn check(&mut self, site: &Site) -> Result<LabelState> {
        let uri = site.label_uri();
        self.target = match site.open_unless_lost(&uri)? {
            Some(target) => target,
            None => site.create(&uri, LABEL_BYTES)?,
        };
        // A write of ours that failed may have stored the next generation. An open stores two.
        let (id, ours) = (self.label.id, self.label.generation);
        match read(site, &self.target) {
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
        self.ensure_stored(site)?;
        tracing::warn!("{uri} was removed or damaged under the open store, and is written again");
        Ok(LabelState::Restored)
    }
}

fn read(site: &Site, target: &Target) -> Result<Option<Label>> {
    let length = target.size()?.min(LABEL_BYTES) as usize;
    let span = Scratch::zeroed(&site.runtime, length)?;
    let slots = (0..length).step_by(SLOT_BYTES).map(|at| {
        Request::read(target, at as u64, &span.memory, span.cut(at, SLOT_BYTES.min(length - at)))
    });
    let status = site.runtime.run(&slots.collect::<Vec<_>>())?.status();
    match Label::decode(&span.memory.bytes()?[span.range.clone()]) {
        Ok(Some(label)) => Ok(Some(label)),
        other => status.and(other),
    }
}
