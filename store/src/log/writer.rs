//! The [`Writer`]: the state that only one thread at a time may use, and giving space to puts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::{Error, Result};

use super::removal::Removal;
use super::reservation::{Allocation, Put};
use super::state::Log;
use super::upkeep::Timers;
use crate::backend::label_file::LabelFile;
use crate::format::label::{Label, Settings};
use crate::format::page::PAYLOAD_BYTES;
use crate::format::roster::Roster;
use crate::sizing::SPARE_PAGES;

/// Which segments to look for. The head is always among them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    Head,
    Unflushed,
    All,
}

pub(crate) struct Writer {
    pub(super) log: Arc<Log>,
    pub(super) label: LabelFile,
    pub(super) next_segment: u64,
    /// The most bytes that the head could be given beyond its first value's, when it was created.
    pub(super) slack_bytes: u64,
    /// The [`room`](crate::sizing::room) of the head's first value.
    pub(super) first_room_bytes: u64,
    pub(super) timers: Timers,
    /// How long the backend last took to list the segments.
    pub(super) listing_time: Duration,
    /// The head's number and the end of its values, when its file was last seen to exist.
    pub(super) seen_head: (u64, u64),
    /// Whether a segment has been evicted or lost since the label last listed them.
    pub(super) is_label_stale: bool,
    /// Set once another owner has taken over. Nothing may be written after that.
    pub(super) fenced_by: Option<Error>,
    pub(super) removal: Removal,
    /// How many bytes eviction may still copy forward. Each byte put earns one, so rescues at most
    /// double the writes.
    pub(super) rescue_credit_bytes: u64,
    /// Since when the drives have had no space for a whole segment.
    pub(super) full_since: Option<Instant>,
    /// Whether a failure has been logged since the last successful put. Further ones are then not
    /// logged.
    is_failing: bool,
}

impl Log {
    /// Gives the log its writer, which evicts whatever is over the limit and then writes `label`.
    /// A log on a full or failing drive still starts, and tries that again before its first change.
    pub(crate) fn start(self: &Arc<Self>, label: LabelFile, next_segment: u64) -> Result<()> {
        let head = self.state().index.head().map(|head| (head.file.number, head.data_end));
        let sizing = self.sizing();
        let mut writer = Writer {
            log: self.clone(),
            label,
            next_segment,
            slack_bytes: sizing.default_segment_bytes,
            first_room_bytes: 0,
            timers: Timers::new(),
            listing_time: Duration::ZERO,
            seen_head: head.unwrap_or_default(),
            is_label_stale: false,
            fenced_by: None,
            removal: Removal::new(self.clone()),
            rescue_credit_bytes: sizing.rescue_credit_max(),
            full_since: None,
            is_failing: false,
        };
        writer.evict_excess()?;
        let old = &writer.label.label;
        let label = writer.list_segments(|segment| old.required_pages(segment.file.number));
        writer.label.stage(label);
        let stored = writer.label.ensure_stored(&self.backend);
        writer.report("cannot write the label", stored.as_ref().err());
        writer.measure_disk();
        *self.writer.lock() = Some(writer);
        self.start_upkeep().inspect_err(|_| drop(self.close(false)))
    }
}

impl Writer {
    /// Records the store's drives and settings in the label.
    pub(crate) fn store_roster(&mut self, roster: Roster, settings: Settings) -> Result<()> {
        self.check_ownership()?;
        self.label.stage(Label { roster, settings, ..self.label.label.clone() });
        self.label.ensure_stored(&self.log.backend)
    }

    pub(super) fn allocate(&mut self, put: &mut Put, limit_bytes: u64) -> Result<Allocation> {
        let allocation = self.try_to_allocate(put, limit_bytes);
        self.report("cannot store values", allocation.as_ref().err());
        if allocation.is_err() {
            self.log.wake(&mut self.log.state());
        }
        allocation
    }

    fn try_to_allocate(&mut self, put: &mut Put, limit_bytes: u64) -> Result<Allocation> {
        let (log, mut offsets) = (self.log.clone(), Vec::new());
        self.fenced_by.clone().map_or_else(|| self.check_in_place(), Err)?;
        if put.is_remote {
            self.label.ensure_stored(&log.backend)?;
        }
        loop {
            let mut state = log.state();
            state.check_open()?;
            put.skip_overtaken(&mut state, &mut offsets);
            if put.is_empty() {
                return Ok(Allocation { offsets, reservation: None });
            }
            // A key's tombstone must come before its next value in the journal.
            let has_tombstones = !log.append_tombstones(&mut state);
            let reservation =
                (!has_tombstones).then(|| put.take_space(&mut state, limit_bytes, &mut offsets));
            let sizing = state.sizing.clone();
            drop(state);
            if let Some(reservation) = reservation.flatten() {
                self.is_failing = false;
                let credit = self.rescue_credit_bytes + reservation.value_bytes();
                self.rescue_credit_bytes = credit.min(sizing.rescue_credit_max());
                return Ok(Allocation { offsets, reservation: Some(reservation) });
            }
            self.make_room_for(put, has_tombstones)?;
        }
    }

    /// Makes room for a put's first value and, if there are any, for the pending tombstones. One new
    /// segment takes both if it can, as one that was made for the tombstones alone might be wasted.
    pub(super) fn make_room_for(&mut self, put: &Put, has_tombstones: bool) -> Result<()> {
        let (Some((first, _)), sizing) = (put.items.front(), self.log.sizing()) else {
            return Ok(());
        };
        self.check_files(Scope::Head)?;
        let needed =
            first.entry_bytes() + (put.spare_pages() - SPARE_PAGES) as usize * PAYLOAD_BYTES;
        match has_tombstones {
            _ if !sizing.can_store(first.bytes, needed) => Err(sizing.too_large(first.bytes)),
            false => self.make_room(first.bytes, needed),
            true if sizing.can_store(first.bytes, needed + PAYLOAD_BYTES) => {
                self.make_room(first.bytes, needed + PAYLOAD_BYTES)
            }
            true => self.log_tombstones(),
        }
    }

    /// Has the drive probed after an error, and logs that unless the writer has been failing since the
    /// last one.
    pub(super) fn report(&mut self, action: &str, error: Option<&Error>) {
        let Some(error) = error else { return };
        if error.is_out_of_space() {
            self.measure_disk();
        } else {
            self.log.state().suspects_fault = true;
        }
        if !std::mem::replace(&mut self.is_failing, true) {
            tracing::warn!("{}: {action}: {error}", self.log.backend.drive_name());
        }
    }
}
