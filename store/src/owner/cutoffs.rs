//! Keeps what this node has deleted, replaced or cleared from coming back from the remote level.
//!
//! Such a change never needs the bucket. It sets a *cutoff*, and this node then ignores the objects
//! that were stamped before it. When there are too many cutoffs to keep, the oldest become one for all
//! keys, which costs remote hits and never gives a stale value.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::Result;

use super::Owner;
use crate::format::remote_record::{KEYS_MAX, NAMESPACES_MAX, RemoteRecord};
use crate::format::{KeyHash, Prefix, Stamp};
use crate::protocol::remote::RemoteReport;

/// The labels keep fewer, so a restart can cost more hits than this limit does.
const KEYS_IN_MEMORY_MAX: usize = 1 << 18;
/// The labels are completed once there has been no put for this long.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Cutoffs {
    /// `None` for a store that has never had a remote level, which keeps no cutoffs.
    url: Option<String>,
    all: Stamp,
    namespaces: HashMap<Prefix, Stamp>,
    keys: HashMap<KeyHash, Stamp>,
    /// The cutoffs of keys that were put, and whose new values are not in the bucket yet. It may have
    /// older ones, even if this node has not.
    awaiting_upload: HashMap<KeyHash, Stamp>,
    /// The time of the last put, if the labels may lack its cutoffs. Recording each put's would cost a
    /// sync, so the labels only say that they are incomplete, until a flush or a quiet moment.
    unrecorded_put: Option<Instant>,
    /// Whether the labels are sure to say so.
    is_marked_incomplete: bool,
}

/// Keeps the `count` newest cutoffs, and raises `all` to cover the others.
fn keep_newest<K: Hash + Eq>(cutoffs: &mut HashMap<K, Stamp>, count: usize, all: &mut Stamp) {
    if let Some(last) = cutoffs.len().checked_sub(count + 1) {
        let mut stamps: Vec<_> = cutoffs.values().copied().collect();
        *all = (*all).max(*stamps.select_nth_unstable(last).1);
        cutoffs.retain(|_, stamp| stamp > all);
    }
}

impl Cutoffs {
    pub(super) fn new(record: Option<RemoteRecord>) -> Self {
        let Some(RemoteRecord { url, all, namespaces, keys, is_incomplete }) = record else {
            return Self::default();
        };
        let (namespaces, keys) = (namespaces.into_iter().collect(), keys.into_iter().collect());
        let all = if is_incomplete { all.max(Stamp::now()) } else { all };
        Self { url: Some(url), all, namespaces, keys, ..Self::default() }
    }

    pub(super) fn are_kept(&self) -> bool {
        self.url.is_some()
    }

    pub(super) fn url(&self) -> Option<String> {
        self.url.clone()
    }

    pub(super) fn set_url(&mut self, url: &str) {
        self.url = Some(url.into());
    }

    pub(super) fn of(&self, namespace: &Prefix, hash: KeyHash) -> Stamp {
        let own =
            [self.namespaces.get(namespace), self.keys.get(&hash), self.awaiting_upload.get(&hash)];
        own.into_iter().flatten().copied().fold(self.all, Stamp::max)
    }

    /// Call it, like the next two, once the old values are absent: one that is read for an upload is
    /// stamped before that.
    pub(super) fn cut_keys(&mut self, hashes: impl Iterator<Item = KeyHash>) {
        let now = Stamp::now();
        self.keys.extend(hashes.filter(|_| self.url.is_some()).map(|hash| (hash, now)));
        self.trim();
    }

    /// Cuts off a namespace, or all.
    pub(super) fn cut_namespace(&mut self, namespace: Option<Prefix>) {
        match namespace {
            _ if self.url.is_none() => {}
            Some(namespace) => _ = self.namespaces.insert(namespace, Stamp::now()),
            None => self.all = self.all.max(Stamp::now()),
        }
        keep_newest(&mut self.namespaces, NAMESPACES_MAX, &mut self.all);
    }

    /// Cuts off the keys of a put, until their new values are in the bucket. It returns whether the
    /// labels must be written before the put goes on.
    pub(super) fn cut_put(&mut self, hashes: &[KeyHash]) -> bool {
        if hashes.is_empty() || self.url.is_none() {
            return false;
        }
        let now = Stamp::now();
        for &hash in hashes {
            // An earlier value's upload may still end after this one's, so that cutoff stays.
            if self.awaiting_upload.insert(hash, now).is_some() {
                self.keys.insert(hash, now);
            }
        }
        self.trim();
        self.unrecorded_put = Some(Instant::now());
        !self.is_marked_incomplete
    }

    /// Whether puts have stopped, and so few await their uploads that the labels can list them all.
    pub(super) fn is_quiet(&self) -> bool {
        self.unrecorded_put.is_some_and(|at| at.elapsed() >= QUIET)
            && self.awaiting_upload.len() <= KEYS_MAX / 2
    }

    /// The bucket has the values that these keys had at `stamp`.
    pub(super) fn note_upload(&mut self, hashes: &[KeyHash], stamp: Stamp) {
        for hash in hashes {
            if self.awaiting_upload.get(hash).is_some_and(|&cutoff| cutoff < stamp) {
                self.awaiting_upload.remove(hash);
            }
        }
    }

    fn trim(&mut self) {
        for cutoffs in [&mut self.keys, &mut self.awaiting_upload] {
            if cutoffs.len() > KEYS_IN_MEMORY_MAX {
                keep_newest(cutoffs, KEYS_IN_MEMORY_MAX / 2, &mut self.all);
            }
        }
    }

    pub(super) fn record(&self) -> Option<RemoteRecord> {
        let (url, mut all, mut keys) = (self.url.clone()?, self.all, self.keys.clone());
        // A key that is in both was put after its other cutoff.
        keys.extend(&self.awaiting_upload);
        keep_newest(&mut keys, KEYS_MAX, &mut all);
        let mut keys: Vec<_> = keys.into_iter().filter(|&(_, stamp)| stamp > all).collect();
        let mut namespaces: Vec<_> = self.namespaces.clone().into_iter().collect();
        keys.sort_unstable_by_key(|(hash, _)| hash.0);
        namespaces.sort_unstable();
        Some(RemoteRecord {
            url,
            all,
            namespaces,
            keys,
            is_incomplete: self.unrecorded_put.is_some(),
        })
    }
}

impl Owner {
    pub(super) fn cutoffs_of(&self, namespace: &Prefix, hashes: &[KeyHash]) -> Vec<Stamp> {
        let cutoffs = self.cutoffs.lock();
        hashes.iter().map(|&hash| cutoffs.of(namespace, hash)).collect()
    }

    pub(super) fn note_report(&self, report: RemoteReport) {
        self.cutoffs.lock().note_upload(&report.uploaded.0, report.uploaded.1);
        let counts = &mut *self.common.counts.lock();
        for (total, more) in [
            (&mut counts.remote_hits, report.hits),
            (&mut counts.remote_misses, report.misses),
            (&mut counts.remote_read_bytes, report.read_bytes),
            (&mut counts.remote_uploads, report.uploaded.0.len() as u64),
            (&mut counts.remote_written_bytes, report.written_bytes),
            (&mut counts.remote_dropped_uploads, report.dropped),
            (&mut counts.remote_errors, report.errors),
        ] {
            *total = total.saturating_add(more);
        }
    }

    /// Makes the cutoffs durable, and has the labels say that they have them all.
    pub(super) fn record_cutoffs(self: &Arc<Self>) -> Result<()> {
        self.write_cutoffs(|cutoffs| {
            (cutoffs.unrecorded_put, cutoffs.is_marked_incomplete) = (None, false);
        })
    }

    /// Writes the cutoffs after `prepare`, if the labels do not have them yet.
    pub(super) fn write_cutoffs(
        self: &Arc<Self>,
        prepare: impl FnOnce(&mut Cutoffs),
    ) -> Result<()> {
        if !self.cutoffs.lock().are_kept() || self.common.is_read_only {
            return Ok(());
        }
        let mut membership = self.membership.lock();
        let mut cutoffs = self.cutoffs.lock();
        prepare(&mut cutoffs);
        let record = cutoffs.record();
        let is_incomplete = cutoffs.unrecorded_put.is_some();
        if membership.settings.remote == record {
            return Ok(());
        }
        drop(cutoffs);
        let before = std::mem::replace(&mut membership.settings.remote, record);
        let stored = self.store_roster(&mut membership, &self.logs());
        stored.inspect_err(|_| membership.settings.remote = before)?;
        self.cutoffs.lock().is_marked_incomplete = is_incomplete;
        drop(membership);
        self.record_divergence()
    }
}

#[test]
fn a_cutoff_is_never_lowered_by_overflow_or_a_restart() {
    let (mut random, mut cutoffs) = (fastrand::Rng::with_seed(1), Cutoffs::default());
    cutoffs.set_url("s3://bucket");
    let (namespace, mut least) = ([1; 16], HashMap::new());
    for _ in 0..3000 {
        let (hash, before) = (KeyHash(random.u64(..500)), Stamp::now());
        match random.u8(..20) {
            0 => cutoffs = Cutoffs::new(cutoffs.record()),
            1 => cutoffs.cut_namespace(Some([random.u8(2..); 16])),
            2..8 => cutoffs.note_upload(&[hash], Stamp(0)),
            change => {
                match change {
                    ..14 => cutoffs.cut_keys([hash].into_iter()),
                    _ => _ = cutoffs.cut_put(&[hash]),
                }
                least.insert(hash, before);
            }
        }
    }
    assert!(least.iter().all(|(&hash, &least)| cutoffs.of(&namespace, hash) >= least));
    let record = cutoffs.record().unwrap();
    assert!(record.keys.len() <= KEYS_MAX && record.namespaces.len() <= NAMESPACES_MAX);
}
