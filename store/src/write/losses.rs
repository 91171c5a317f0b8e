//! Noticing that an operator or a cleaner has removed the store's files, and carrying on without them.
//!
//! An open file works on after it has lost its name, so the writer looks for the names: before each
//! new segment, at each flush, after a suspicious error, and every few seconds.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::{Code, Result};

use super::Writer;
use super::rescue::Rescued;
use super::sync::select;
use crate::format::KeyHash;
use crate::index::Segment;
use crate::label::LabelState;
use crate::recover;
use crate::shared::lock;

const QUICK_LISTING: Duration = Duration::from_millis(2);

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
        let has_rival =
            |this: &Self| lock(&this.lock).renew().is_err_and(|error| error.code() == Code::Busy);
        match if has_rival(self) { LabelState::Foreign } else { self.check_label()? } {
            LabelState::Intact => return Ok(false),
            LabelState::Restored if !has_rival(self) => return Ok(true),
            _ => {}
        }
        let error = Code::NotReady.error(format!(
            "{}: another process has taken the store's place, so it is closed here; open it again",
            self.shared.site.stem
        ));
        tracing::warn!("{}", error.message());
        self.shared.state().is_closing = true;
        Err(self.displaced.insert(error).clone())
    }

    /// Every value is lost without the label, so on a full disk the oldest make way for a new one.
    fn check_label(&mut self) -> Result<LabelState> {
        loop {
            match self.label.check(&self.shared.site) {
                Err(error) if error.is_out_of_space() && self.evict()? => self.removal.finish()?,
                checked => return checked,
            }
        }
    }

    /// A flush looks for every file, unless that would take much of a caller's time.
    pub(super) fn scope_of_flush(&self) -> Scope {
        let is_cheap = self.listing_time < QUICK_LISTING.max(self.listed_at.elapsed() / 10);
        if is_cheap || self.shared.state().is_closing { Scope::All } else { Scope::Unflushed }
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
        if scope == Scope::All {
            self.listing_time = self.listed_at.elapsed();
        }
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
        let state = self.shared.state();
        let (order, segments) = (Vec::from(state.index.order.clone()), &state.index.segments);
        let first_uri = self.shared.site.segment_uri(segments[lost[0]].object.number);
        let cancels = |key: &usize| lost.contains(key) && segments[*key].cancelling_pages > 0;
        let older = &order[..order.iter().rposition(cancels).unwrap_or(0)];
        drop(state);
        // A lost segment's entries may be all that cancelled some values in the older ones. So every
        // dead value there is cancelled again, and a segment whose values cannot be listed goes too.
        let mut dead = HashSet::new();
        for &key in older {
            if !lost.contains(&key) && self.list_dead_values(key, &mut dead).is_none() {
                lost.push(key);
            }
        }
        let mut keys = 0;
        let removed = order.iter().filter(|key| lost.contains(key)).try_for_each(|key| {
            if Some(key) == order.last() {
                self.rescue_recent_values(*key);
            }
            keys += self.remove_segment(*key)?;
            Ok(())
        });
        let mut state = self.shared.state();
        state.counts.damaged += keys;
        self.owed.extend(dead.into_iter().filter(|&hash| !state.index.mark_as_replacement(hash)));
        drop(state);
        self.has_lost_segments = true;
        tracing::warn!(
            "{first_uri} was removed or cut short under the open store, which dropped {keys} values \
             in {} segments and goes on; keep cleaners away from its files",
            lost.len()
        );
        removed.and_then(|()| self.persist())
    }

    /// Adds the keys that have a value in a segment's journal, and no longer lead to that segment.
    fn list_dead_values(&self, key: usize, dead: &mut HashSet<KeyHash>) -> Option<()> {
        let state = self.shared.state();
        let Segment { object, journal, .. } = &state.index.segments[key];
        let (object, pages) = (Arc::clone(object), journal.pages_with(0));
        drop(state);
        let stored = recover::stored_keys(&self.shared.site, self.shared.id, &object, pages)?;
        let index = &self.shared.state().index;
        let is_dead =
            |&hash: &KeyHash| index.find(hash).is_none_or(|at| at.segment as usize != key);
        dead.extend(stored.into_iter().filter(is_dead));
        Some(())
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
