//! Changes that span a store's logs: beginning puts, deleting and flushing.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tutti::{Code, Result};

use super::cutoffs::Cutoffs;
use super::placement::Candidate;
use super::{Logs, Owner};
use crate::expiry::Expiry;
use crate::format::entry::{self, PARTS_MAX, check_keys};
use crate::format::{KeyHash, Prefix};
use crate::log::{Item, Log, Origin, Put, Writer, read_only};
use crate::protocol::message::{Begin, Offer};
use crate::protocol::remote::Provenance;
use crate::stepping::{Bug, is_planted};

/// The keys of a put that go to one drive.
pub(super) struct DrivePut {
    pub(super) drive: usize,
    pub(super) put: Put,
    pub(super) positions: Vec<u32>,
    /// What must be settled before any of its values is written.
    pub(super) tombstones: Tombstones,
}

/// For each log that has tombstones which a kill would lose, its drive and how many it has had.
#[derive(Clone)]
pub(super) struct Tombstones(Vec<(usize, Arc<Log>, u64)>);

impl Tombstones {
    /// The logs on which they are not settled yet.
    pub(super) fn unsettled(&self) -> Logs {
        let unsettled =
            self.0.iter().filter(|(_, log, count)| log.state().settled_tombstones < *count);
        unsettled.map(|(drive, log, _)| (*drive, log.clone())).collect()
    }
}

impl Owner {
    /// Every change starts here, as a drive that is absent will miss it.
    pub(super) fn prepare_change(self: &Arc<Self>) -> Result<()> {
        if self.common.is_read_only {
            return Err(read_only());
        }
        self.has_diverged.store(true, SeqCst);
        self.record_absences()
    }

    /// Makes a put's keys absent, and assigns each to one of the `usable` logs.
    pub(super) fn begin(
        self: &Arc<Self>,
        begin: Begin,
        usable: impl Fn() -> Result<Logs>,
        is_remote: bool,
    ) -> Result<Vec<DrivePut>> {
        let (replaces, is_gated, provenance) = (begin.replaces, begin.is_gated, begin.provenance);
        let namespace = self.common.id.prefix(&begin.namespace);
        let origin = if begin.is_paged { Origin::Paged } else { Origin::Put };
        let items = self.items(begin)?;
        self.prepare_change()?;
        let mut placement = self.placement.lock();
        let (logs, usable) = (self.logs(), usable()?);
        self.check_sizes(&logs, &items)?;
        if self.is_set() {
            placement.rebalance(&logs);
        }
        let mut items: Vec<_> = (0..).zip(items).collect();
        if !replaces {
            for (_, log) in &usable {
                let index = &log.state().index;
                items.retain(|(_, item)| !index.is_present_or_pending(item.hash));
            }
        }
        if let Provenance::Downloaded(stamp) = provenance {
            let cutoffs = self.cutoffs.lock();
            items.retain(|(_, item)| stamp > cutoffs.of(&namespace, item.hash));
        }
        let may_differ = replaces && provenance != Provenance::ContentAddressed;
        let is_cut = may_differ && self.cutoffs.lock().are_kept();
        let changed: Vec<_> = items.iter().filter(|_| is_cut).map(|(_, item)| item.hash).collect();
        if is_gated {
            self.admit(&logs, &mut items);
        }
        for (_, log) in &logs {
            let mut state = log.state();
            for (_, item) in &items {
                match is_planted(Bug::NoTombstoneForReplace) {
                    true => _ = state.index.remove_key(item.hash),
                    false => _ = log.delete(&mut state, item.hash),
                }
            }
        }
        let must_mark = self.cutoffs.lock().cut_put(&changed);

        let mut candidates: Vec<_> =
            usable.iter().map(|(drive, log)| Candidate::new(*drive, log)).collect();
        let mut assigned: Vec<Vec<_>> = usable.iter().map(|_| Vec::new()).collect();
        // Of a key that is in the batch twice, the last value wins. The earlier ones get no drive.
        let mut seen = HashSet::with_capacity(items.len());
        let is_last: Vec<_> = items.iter().rev().map(|(_, item)| seen.insert(item.hash)).collect();
        self.common.counts.lock().puts += (items.len() - seen.len()) as u64;
        let items = items.into_iter().zip(is_last.into_iter().rev());
        for (position, item) in items.filter_map(|(item, is_last)| is_last.then_some(item)) {
            let Some(chosen) = placement.choose(&mut candidates, item.bytes, item.entry_bytes())
            else {
                self.common.counts.lock().failed_puts += seen.len() as u64;
                return Err(self.no_drive());
            };
            assigned[chosen].push((position, item));
        }
        let tombstones = self.tombstones();
        let puts = usable.iter().zip(assigned).filter(|(_, items)| !items.is_empty());
        let puts = puts.map(|((drive, log), items)| {
            let (mut put, mut positions) = (Put::new(log, origin, is_remote), Vec::new());
            let mut state = log.state();
            for (position, item) in items {
                put.begin(&mut state, item);
                positions.push(position);
            }
            DrivePut { drive: *drive, put, positions, tombstones: tombstones.clone() }
        });
        let puts = puts.collect();
        drop(placement);
        if must_mark {
            self.write_cutoffs(|_| {})?;
        }
        // A drive that was expelled meanwhile may have an older value, and has had no tombstone.
        self.record_absences().map(|()| puts)
    }

    fn items(&self, begin: Begin) -> Result<Vec<Item>> {
        let (id, expiry) = (self.common.id, Expiry::after(begin.ttl_ms));
        let prefix = id.prefix(&begin.namespace);
        let namespace = Some(&begin.namespace).filter(|name| !name.is_empty());
        let namespace: Option<Arc<[u8]>> =
            namespace.map(|name| entry::namespace_record(&prefix, name).into());
        let item = |Offer { key, bytes, parts }| {
            check_keys(&[&key])?;
            let parts = usize::from(parts);
            if !(1..=PARTS_MAX).contains(&parts) || bytes > parts as u64 * u64::from(u32::MAX) {
                return Err(
                    Code::InvalidArgument.error("a value has impossible parts; restart the client")
                );
            }
            let (hash, key) = (id.hash(&prefix, &key), [&prefix[..], &key].concat());
            Ok(Item { key, hash, namespace: namespace.clone(), expiry, bytes, parts })
        };
        begin.values.into_iter().map(item).collect()
    }

    /// Refuses a batch that has a value which no drive could hold.
    fn check_sizes(&self, logs: &Logs, items: &[Item]) -> Result<()> {
        let sizings = logs.iter().map(|(_, log)| log.state().sizing.clone());
        let largest = sizings.max_by_key(|sizing| sizing.segment_bytes_max);
        let largest = largest.ok_or_else(|| self.no_drive())?;
        match items.iter().position(|item| !largest.can_store(item.bytes, item.entry_bytes())) {
            None => Ok(()),
            Some(at) => Err(largest.too_large(items[at].bytes).context(format_args!("key {at}"))),
        }
    }

    fn no_drive(&self) -> tutti::Error {
        let trouble = (0..self.drives.len()).find_map(|drive| self.trouble(drive));
        let cause = trouble.as_ref().map_or("check the list of drives", |error| error.message());
        Code::DeviceError.error(format!("no drive can take the values: {cause}"))
    }

    /// Leaves out the items that the admission gate refuses. It is asked only about new keys, as one
    /// that has a value must lose it.
    fn admit(&self, logs: &Logs, items: &mut Vec<(u32, Item)>) {
        let (mut new, mut keys) = (Vec::from_iter(items.iter().map(|(_, item)| item.hash)), 0);
        for (_, log) in logs {
            let index = &log.state().index;
            new.retain(|&hash| !index.would_replace(hash));
            keys += index.len();
        }
        let hits = self.common.counts.lock().hits;
        let decisions = self.common.gate.lock().admit(&new, keys, hits);
        // A key that is in the batch twice gets one decision, so that its last value wins.
        let with = |is_admitted| -> HashSet<_> {
            new.iter().zip(&decisions).filter(|it| *it.1 == is_admitted).map(|it| *it.0).collect()
        };
        let (refused, offered) = (&with(false) - &with(true), items.len());
        items.retain(|(_, item)| !refused.contains(&item.hash));
        self.common.counts.lock().refused_puts += (offered - items.len()) as u64;
    }

    /// Makes keys absent, and returns whether each was present. With `cuts`, the remote level's copies
    /// are hidden too.
    pub(super) fn delete(self: &Arc<Self>, hashes: &[KeyHash], cuts: bool) -> Result<Vec<bool>> {
        let mut present = vec![false; hashes.len()];
        let cut = |cutoffs: &mut Cutoffs| cutoffs.cut_keys(hashes.iter().copied().filter(|_| cuts));
        self.delete_from_each(cut, |log| {
            let mut state = log.state();
            let keys = present.iter_mut().zip(hashes);
            keys.for_each(|(was_present, &hash)| *was_present |= log.delete(&mut state, hash));
        })?;
        self.common.counts.lock().deletes += present.iter().filter(|&&it| it).count() as u64;
        self.record_cutoffs()?;
        self.settle(&self.tombstones().unsettled()).map(|()| present)
    }

    /// Deletes every key of one namespace or of all, those that are being written too, and flushes.
    pub(super) fn delete_all(self: &Arc<Self>, namespace: Option<Prefix>) -> Result<()> {
        let cut = |cutoffs: &mut Cutoffs| cutoffs.cut_namespace(namespace);
        self.delete_from_each(cut, |log| {
            let mut state = log.state();
            let hashes = state.index.in_namespace(namespace.as_ref());
            let deleted = hashes.into_iter().filter(|&hash| log.delete(&mut state, hash)).count();
            self.common.counts.lock().deletes += deleted as u64;
        })?;
        self.flush()
    }

    fn delete_from_each(
        self: &Arc<Self>,
        cut: impl FnOnce(&mut Cutoffs),
        mut delete: impl FnMut(&Log),
    ) -> Result<()> {
        self.prepare_change()?;
        let _one_step = self.placement.lock();
        self.usable_logs()?;
        self.logs().iter().for_each(|(_, log)| delete(log));
        cut(&mut self.cutoffs.lock());
        Ok(())
    }

    /// The tombstones so far, if other processes would outlive a kill of this one. Those must never see
    /// a value again that has been deleted or replaced.
    pub(super) fn tombstones(&self) -> Tombstones {
        let is_needed =
            self.common.is_shared.load(Relaxed) && !is_planted(Bug::NoWaitForTombstones);
        let unsettled = |(drive, log): (usize, Arc<Log>)| {
            let count = Some(log.state()).filter(|it| it.has_unsettled_tombstones())?.tombstones;
            Some((drive, log, count))
        };
        Tombstones(if is_needed {
            self.logs().into_iter().filter_map(unsettled).collect()
        } else {
            Vec::new()
        })
    }

    /// Makes the tombstones of `logs` survive a kill. The caller must hold no reservation, as a writer
    /// may be waiting for that.
    pub(super) fn settle(self: &Arc<Self>, logs: &Logs) -> Result<()> {
        self.run_or_expel(logs, |log| log.as_writer(Writer::settle_tombstones))
    }

    /// A client's flush also covers its changes under earlier owners. An absent drive may have those
    /// only in its cache, so it is expelled.
    pub(super) fn flush_or_expel(self: &Arc<Self>) -> Result<()> {
        if self.common.is_read_only {
            return Ok(());
        }
        self.prepare_change().and_then(|()| self.flush())
    }

    /// Makes every delete and every committed put durable, on the drives that are in use.
    pub(super) fn flush(self: &Arc<Self>) -> Result<()> {
        if self.common.is_read_only {
            return Ok(());
        }
        self.record_cutoffs()?;
        self.run_or_expel(&self.logs(), |log| log.as_writer(Writer::flush))
    }
}
