//! The owner's side of the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use tutti::{Code, Result};

use super::{Counts, Keys, Located, Location, Reply, Request, Reserved, Welcome};
use crate::format::entry::Part;
use crate::format::{KeyHash, Prefix};
use crate::shared::Shared;
use crate::site::Object;
use crate::store::check_keys;
use crate::write::{Budget, Group, Item, Job, Origin, Put};
use crate::{Value, pending};

const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

/// An open store, as its sessions need it.
#[derive(Clone)]
pub(crate) struct Owner {
    pub(crate) shared: Arc<Shared>,
    pub(crate) budget: Budget,
}

/// One caller's requests. Dropping it lets go of what they hold.
pub(crate) struct Session {
    owner: Owner,
    hold: Option<Hold>,
}

enum Hold {
    /// Keys into the index's segments.
    Pins(Vec<usize>),
    Segments(BTreeMap<u64, Arc<Object>>),
    /// With the size of each part.
    Places(Group, Vec<u32>),
}

impl Session {
    pub(super) fn new(owner: Owner) -> Self {
        Self { owner, hold: None }
    }

    pub(super) fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    /// A segment that it holds, which spares a caller in this process from opening it.
    pub(super) fn segment(&self, number: u64) -> Option<Arc<Object>> {
        match self.hold.as_ref()? {
            Hold::Pins(_) => None,
            Hold::Segments(segments) => segments.get(&number).cloned(),
            Hold::Places(group, _) => Some(group.object().clone()),
        }
    }

    pub(super) fn answer(&mut self, request: Request) -> Reply {
        if !matches!(request, Request::Commit(_)) {
            self.release();
        }
        self.try_to_answer(request).unwrap_or_else(Reply::from)
    }

    fn try_to_answer(&mut self, request: Request) -> Result<Reply> {
        let shared = self.owner.shared.clone();
        match request {
            Request::Hello => {
                let capacity_bytes = shared.open_state()?.counts.capacity_bytes;
                return Ok(Reply::Welcome(Welcome { id: shared.id, capacity_bytes }));
            }
            Request::Contains(keys) => {
                let (hashes, state) = (self.hashes(&keys)?.1, shared.open_state()?);
                let present = hashes.into_iter().map(|hash| state.index.find(hash).is_some());
                return Ok(Reply::Present(present.collect()));
            }
            Request::Touch { keys, pin } => return self.touch(&keys, pin).map(Reply::Present),
            Request::Locate(keys) => return self.locate(&keys).map(Reply::Located),
            Request::Reserve { keys, part_bytes, replace } => {
                return self.reserve(&keys, part_bytes, replace).map(Reply::Reserved);
            }
            Request::Statistics => return shared.statistics().map(Reply::Statistics),
            Request::Commit(checksums) => self.commit(checksums)?,
            Request::Release(Counts { hits, misses, failures, read_bytes }) => {
                let counts = &mut shared.state().counts;
                for (total, more) in [
                    (&mut counts.hits, hits),
                    (&mut counts.misses, misses),
                    (&mut counts.failed_gets, failures),
                    (&mut counts.read_bytes, read_bytes),
                ] {
                    *total = total.saturating_add(more);
                }
            }
            Request::Verify(keys) => {
                self.hashes(&keys)?.1.into_iter().for_each(|hash| shared.drop_if_damaged(hash));
            }
            Request::Delete(keys) => {
                let hashes = self.hashes(&keys)?.1;
                shared.delete_for_caller(&mut *shared.writable_state()?, &hashes);
            }
            Request::Clear(namespace) => {
                let mut state = shared.writable_state()?;
                let hashes = state.index.in_namespace(&shared.id.prefix(&namespace));
                shared.delete_for_caller(&mut state, &hashes);
            }
            Request::Flush => shared.flush()?.wait_timeout(FLUSH_PATIENCE)?.remove(0)?,
        }
        Ok(Reply::Done)
    }

    fn hashes(&self, Keys { namespace, keys }: &Keys) -> Result<(Prefix, Vec<KeyHash>)> {
        check_keys(keys)?;
        let id = self.owner.shared.id;
        let prefix = id.prefix(namespace);
        Ok((prefix, keys.iter().map(|key| id.hash(&prefix, key)).collect()))
    }

    fn touch(&mut self, keys: &Keys, pin: bool) -> Result<Vec<bool>> {
        let (hashes, mut state) = (self.hashes(keys)?.1, self.owner.shared.open_state()?);
        let places: Vec<_> = hashes.into_iter().map(|hash| state.index.find(hash)).collect();
        places.iter().flatten().for_each(|&place| state.index.note_hit(place));
        if pin {
            let mut pinned: Vec<_> =
                places.iter().flatten().map(|at| at.segment as usize).collect();
            pinned.dedup();
            pinned.iter().for_each(|&segment| state.index.segments[segment].pins += 1);
            // Closing waits for reads, and so keeps the index until the pins have gone.
            state.reads += 1;
            self.hold = Some(Hold::Pins(pinned));
        }
        Ok(places.iter().map(Option::is_some).collect())
    }

    fn locate(&mut self, keys: &Keys) -> Result<Located> {
        let shared = &self.owner.shared;
        let (hashes, mut state) = (self.hashes(keys)?.1, shared.open_state()?);
        let mut segments = BTreeMap::new();
        let locate = |hash| {
            let place = state.index.find(hash)?;
            state.index.note_hit(place);
            let (segment, record) = state.index.at(place);
            let (number, entry) = (segment.object.number, segment.entry_source(record));
            segments.entry(number).or_insert_with(|| segment.object.clone());
            Some(Location { segment: number, offset: record.offset, entry })
        };
        let values = hashes.into_iter().map(locate).collect();
        state.reads += 1;
        self.hold = Some(Hold::Segments(segments));
        Ok(Located { id: shared.id, values })
    }

    fn reserve(&mut self, keys: &Keys, part_bytes: Vec<u32>, replace: bool) -> Result<Reserved> {
        let Owner { shared, budget } = &self.owner;
        let ((prefix, hashes), sizes) = (self.hashes(keys)?, part_bytes.iter().map(|&n| n.into()));
        let longest = keys.keys.iter().map(Vec::len).max().unwrap_or(0);
        budget.check_storable(prefix.len() + longest, sizes.clone())?;
        let (bytes, parts, mut items) = (sizes.sum(), part_bytes.len(), VecDeque::new());
        let mut state = shared.writable_state()?;
        for (index, (key, hash)) in keys.keys.iter().zip(hashes).enumerate() {
            if replace || !state.index.is_taken(hash) {
                let key = [&prefix[..], key].concat();
                let (replaces, ticket) = (state.index.forget(hash), state.index.claim(hash, &key));
                let (origin, value) = (Origin::Reservation, Value::new());
                items.push_back(Item {
                    index,
                    key,
                    hash,
                    ticket,
                    replaces,
                    origin,
                    value,
                    bytes,
                    parts,
                });
                state.counts.queued_bytes += Item::weight(bytes);
            }
        }
        let mut offsets = vec![None; keys.keys.len()];
        if items.is_empty() {
            return Ok(Reserved { segment: 0, offsets });
        }
        let wanted: Vec<_> = items.iter().map(|item| item.index).collect();
        let (promise, (reply, placed)) = (Arc::new(pending::pair(offsets.len()).0), channel());
        shared.enqueue(&mut state, Job::Reserve(Put { items, launcher: None, promise }, reply));
        drop(state);
        let stopped = |_| Code::Internal.error("a thread of the store panicked; open it again");
        let group = placed.recv().map_err(stopped)??;
        group.offsets().for_each(|(index, offset)| offsets[index] = Some(offset));
        offsets.truncate(wanted.get(group.offsets().count()).copied().unwrap_or(usize::MAX));
        let segment = group.object().number;
        self.hold = Some(Hold::Places(group, part_bytes));
        Ok(Reserved { segment, offsets })
    }

    fn commit(&mut self, checksums: Vec<Option<Vec<u32>>>) -> Result<()> {
        let Some(Hold::Places(group, sizes)) =
            self.hold.take_if(|it| matches!(it, Hold::Places(..)))
        else {
            return Err(
                Code::Timeout.error("the values' places were held too long; check the drives")
            );
        };
        let parts = |checksums: Option<Vec<u32>>| {
            let checksums = checksums.filter(|all| all.len() == sizes.len())?;
            Some(sizes.iter().zip(checksums).map(|(&bytes, crc)| Part { bytes, crc }).collect())
        };
        group.commit(checksums.into_iter().map(parts));
        Ok(())
    }

    pub(super) fn release(&mut self) {
        let pinned = match self.hold.take() {
            None => return,
            Some(Hold::Places(group, _)) => return group.commit(std::iter::empty()),
            Some(Hold::Segments(_)) => Vec::new(),
            Some(Hold::Pins(pinned)) => pinned,
        };
        let mut state = self.owner.shared.state();
        pinned.into_iter().for_each(|segment| state.index.segments[segment].pins -= 1);
        state.reads -= 1;
        drop(state);
        self.owner.shared.progress.notify_all();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.release();
    }
}
