//! Noticing that an operator or a cleaner has removed the store's files, and carrying on without them.
//!
//! An open file works on after it has lost its name, so the writer looks for the names: before each
//! new segment, at each flush, after a suspicious error, and every few seconds.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use tutti::{Code, Result};

use super::Writer;
use super::rescue::Rescued;
use super::sync::select;
use crate::format::KeyHash;
use crate::index::Segment;
use crate::label::LabelState;
use crate::recover;
use crate::shared::lock;

/// Which segments to look for, besides the head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    Head,
    Unflushed,
    All,
}

impl Writer {
    /// Makes sure that the lock and the label are in place, and says whether the label was lost.
    ///
    /// If another writer has got in, this one closes for good, as its index is out of date.
    pub(super) fn check_ownership(&mut self) -> Result<bool> {
        self.displaced.clone().map_or(Ok(()), Err)?;
        // A directory that is gone cannot be locked until the label has made it again.
        let has_rival = || lock(&self.lock).renew().is_err_and(|error| error.code() == Code::Busy);
        let site = &self.shared.site;
        match if has_rival() { LabelState::Foreign } else { self.label.check(site)? } {
            LabelState::Intact => return Ok(false),
            LabelState::Restored if !has_rival() => return Ok(true),
            _ => {}
        }
        let error = Code::NotReady.error(format!(
            "{}: another process has taken the store's place, so it is closed here; open it again",
            site.stem
        ));
        tracing::warn!("{}", error.message());
        self.shared.state().is_closing = true;
        Err(self.displaced.insert(error).clone())
    }

    /// Drops the segments whose files are gone.
    pub(super) fn check_files(&mut self, scope: Scope) -> Result<()> {
        if scope == Scope::All {
            self.listed_at = Instant::now();
        }
        let is_suspicious = std::mem::take(&mut self.shared.state().suspects_loss);
        let is_suspicious = self.check_ownership()? || is_suspicious;
        let site = &self.shared.site;
        let sizes: Option<HashMap<_, _>> =
            (scope == Scope::All).then(|| site.segments().map(HashMap::from_iter)).transpose()?;
        let mut state = self.shared.state();
        let head = state.index.head().map(|head| (head.object.number, head.data_end));
        let is_in_doubt = |segment: &Segment| {
            let (number, bytes) = (segment.object.number, segment.object.bytes);
            is_suspicious
                || head.is_some_and(|head| head.0 == number)
                || scope == Scope::Unflushed && segment.needs_flush
                || sizes.as_ref().is_some_and(|sizes| sizes.get(&number) != Some(&bytes))
        };
        let doubted = select(&state, is_in_doubt).into_iter();
        let objects: Vec<_> =
            doubted.map(|key| (key, state.index.segments[key].object.clone())).collect();
        drop(state);
        let lost = objects.into_iter().filter(|(_, object)| site.is_lost(object));
        let lost: Vec<_> = lost.map(|(key, _)| key).collect();
        if lost.is_empty() {
            self.seen_head = head.unwrap_or_default();
            return Ok(());
        }
        self.drop_segments(lost)
    }

    /// `lost` are keys into the index's segments, oldest first.
    fn drop_segments(&mut self, mut lost: Vec<usize>) -> Result<()> {
        self.wait_for_writes();
        let _ = self.write_journals();
        let order = Vec::from(self.shared.state().index.order.clone());
        let first_uri = self.uri(lost[0]);
        // A lost segment's entries may be all that cancels values in the older ones that are left.
        let (mut cancelled, mut has_survivor) = (HashSet::new(), false);
        for (position, &key) in order.iter().enumerate() {
            if !lost.contains(&key) {
                has_survivor = true;
            } else if has_survivor && self.shared.state().index.segments[key].cancelling_pages > 0 {
                match self.changed_keys(key) {
                    Some(hashes) => cancelled.extend(hashes),
                    None => {
                        lost.retain(|key| !order[..position].contains(key));
                        lost.splice(..0, order[..position].iter().copied());
                        has_survivor = false;
                    }
                }
            }
        }
        let (count, mut keys) = (lost.len(), 0);
        let removed = lost.into_iter().try_for_each(|key| {
            if Some(&key) == order.last() {
                self.rescue_recent_values(key);
            }
            keys += self.remove_segment(key)?;
            Ok(())
        });
        let mut state = self.shared.state();
        state.counts.damaged += keys;
        self.owed.extend(cancelled.into_iter().filter(|&hash| state.index.find(hash).is_none()));
        drop(state);
        self.has_lost_segments = true;
        tracing::warn!(
            "{first_uri} was removed or cut short under the open store, which dropped {keys} values \
             in {count} segments and goes on; keep cleaners away from its files"
        );
        removed.and_then(|()| self.persist())
    }

    fn uri(&self, key: usize) -> String {
        self.shared.site.segment_uri(self.shared.state().index.segments[key].object.number)
    }

    /// The keys of all of a segment's entries, if its journal can still be read through its handle.
    fn changed_keys(&self, key: usize) -> Option<Vec<KeyHash>> {
        let state = self.shared.state();
        let Segment { object, journal, .. } = &state.index.segments[key];
        let (object, pages) = (Arc::clone(object), journal.pages_with(0));
        drop(state);
        recover::changed_keys(&self.shared.site, self.shared.id, &object, pages)
    }

    /// Keeps the values that were put after the head was last seen, as they may be newer than its loss.
    fn rescue_recent_values(&mut self, head: usize) {
        let state = self.shared.state();
        let (segment, (number, seen_end)) = (&state.index.segments[head], self.seen_head);
        let start = if segment.object.number == number { seen_end } else { 0 };
        let recent = segment.live().filter(|record| record.offset >= start);
        let recent = recent.map(|record| Rescued::new(segment, record)).collect();
        drop(state);
        self.rescue(head, recent, self.budget.usual_bytes, self.budget.usual_bytes);
    }
}
