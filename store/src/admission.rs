//! The admission gate, which keeps a store that is too small for its workload from churning.
//!
//! In such a store most values are evicted before anyone asks for them again. The gate notices that
//! by remembering the keys that were lately evicted or refused, in a *ghost* list: if puts of those
//! keys outnumber half the hits, it refuses keys that it has not seen before. A key is then stored
//! the second time that it is offered, which gives more hits for a fraction of the writes.

use std::collections::{HashSet, VecDeque};

use crate::format::KeyHash;

/// The ghost has this many full generations, each of half as many keys as a full store. It forgets its
/// oldest keys first and together: a prefix that it remembered with holes would be stored with holes.
const GHOST_GENERATIONS: usize = 8;
/// The counts are halved each time that this many times the store's keys have been hit or offered.
const HALF_LIFE_IN_STORES: u64 = 4;

#[derive(Default)]
pub(crate) struct AdmissionGate {
    /// Set by the first gated put. Until then the gate keeps nothing.
    is_used: bool,
    /// Fingerprints of keys, newest generation first. It is empty until the first eviction.
    ghost: VecDeque<HashSet<u32>>,
    /// How many keys the store had at the last batch, and at its last eviction.
    keys: usize,
    keys_when_full: usize,
    recent_hits: u64,
    /// Puts of keys that the ghost knew.
    recent_returns: u64,
    recent_keys: u64,
    /// The store's count of hits at the last batch.
    hits_seen: u64,
}

impl AdmissionGate {
    /// Remembers the keys of an evicted segment. `keys` is how many its drive had with them.
    pub(crate) fn note_eviction(&mut self, keys: usize, evicted: impl Iterator<Item = KeyHash>) {
        if !self.is_used {
            return;
        }
        self.keys_when_full = self.keys.max(keys);
        evicted.for_each(|hash| self.remember(hash));
    }

    /// Remembers keys whose values were lost or damaged, so that their next put fills the hole.
    pub(crate) fn note_loss(&mut self, lost: impl Iterator<Item = KeyHash>) {
        // Until the first eviction, every put is admitted.
        if !self.ghost.is_empty() {
            lost.for_each(|hash| self.remember(hash));
        }
    }

    /// Decides which of a batch of absent keys to store. `keys` and `hits` are the store's counts.
    pub(crate) fn admit(&mut self, offered: &[KeyHash], keys: usize, hits: u64) -> Vec<bool> {
        (self.is_used, self.keys) = (true, keys);
        let new_hits = hits.saturating_sub(std::mem::replace(&mut self.hits_seen, hits));
        if self.ghost.is_empty() {
            return vec![true; offered.len()];
        }
        let mut admitted: Vec<_> = offered.iter().map(|&hash| self.take(hash)).collect();
        self.recent_returns += admitted.iter().filter(|&&is_known| is_known).count() as u64;
        self.recent_hits = self.recent_hits.saturating_add(new_hits);
        self.recent_keys =
            self.recent_keys.saturating_add(new_hits.saturating_add(offered.len() as u64));
        while self.recent_keys > HALF_LIFE_IN_STORES * self.keys_when_full as u64 {
            for count in [&mut self.recent_hits, &mut self.recent_returns, &mut self.recent_keys] {
                *count /= 2;
            }
        }
        // Deletes and expiry can leave room, and then there is nothing to protect.
        let is_full = keys >= self.keys_when_full / 4 * 3;
        // A few returns are too little evidence.
        let returns_max = (self.recent_hits / 2).max(self.keys_when_full as u64 / 64).max(2);
        if !is_full || self.recent_returns <= returns_max {
            admitted.fill(true);
        }
        let refused = offered.iter().zip(&admitted).filter(|&(_, &is_admitted)| !is_admitted);
        refused.for_each(|(&hash, _)| self.remember(hash));
        admitted
    }

    fn remember(&mut self, KeyHash(hash): KeyHash) {
        let generation_keys = self.keys_when_full.div_ceil(2);
        if self.ghost.front().is_none_or(|newest| newest.len() >= generation_keys) {
            self.ghost.truncate(GHOST_GENERATIONS);
            self.ghost.push_front(HashSet::new());
        }
        self.ghost[0].insert(hash as u32);
    }

    /// Forgets a key, and returns whether it was remembered.
    fn take(&mut self, KeyHash(hash): KeyHash) -> bool {
        self.ghost.iter_mut().any(|generation| generation.remove(&(hash as u32)))
    }
}
