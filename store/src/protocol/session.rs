//! The owner's side of the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use tutti::{Code, Result};

use super::message::{Counts, Keys, Located, Location, Reply, Request, Reserved, Welcome};
use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::KeyHash;
use crate::format::entry::Part;
use crate::pending::{self, panicked};
use crate::queue::{Origin, Put, PutItem, WriterJob};
use crate::state::StoreCore;
use crate::value::Value;
use crate::write::WriteGroup;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);

/// The owner's end of one session. Dropping it releases what its last request holds.
pub(crate) struct Session {
    owner: Arc<StoreCore>,
    hold: Option<Held>,
}

enum Held {
    /// The slots of the pinned segments.
    Pins(Vec<usize>),
    Segments(BTreeMap<u64, Arc<SegmentFile>>),
    /// Reserved space, and the size of each part of its values.
    Reserved(WriteGroup, Vec<u32>),
}

impl Session {
    pub(super) fn new(owner: Arc<StoreCore>) -> Self {
        Self { owner, hold: None }
    }

    pub(super) fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    /// A segment that the session holds, which a client in this process need not open again.
    pub(super) fn segment(&self, number: u64) -> Option<Arc<SegmentFile>> {
        match self.hold.as_ref()? {
            Held::Pins(_) => None,
            Held::Segments(segments) => segments.get(&number).cloned(),
            Held::Reserved(group, _) => Some(group.file().clone()),
        }
    }

    pub(super) fn answer(&mut self, request: Request) -> Reply {
        if !matches!(request, Request::Commit(_)) {
            self.release();
        }
        self.try_to_answer(request).unwrap_or_else(Reply::from)
    }

    fn try_to_answer(&mut self, request: Request) -> Result<Reply> {
        let core = self.owner.clone();
        match request {
            Request::Hello => {
                let capacity_bytes = core.open_state()?.counts.capacity_bytes;
                return Ok(Reply::Welcome(Welcome { id: core.id, capacity_bytes }));
            }
            Request::Contains(keys) => {
                return core.contains(&self.hashes(&keys)?).map(Reply::Present);
            }
            Request::Touch { keys, pin } => return self.touch(&keys, pin).map(Reply::Present),
            Request::Locate(keys) => return self.locate(&keys).map(Reply::Located),
            Request::Admit(keys) => {
                let hashes = self.hashes(&keys)?;
                return Ok(Reply::Present(core.writable_state()?.admit(&hashes)));
            }
            Request::Reserve { keys, part_bytes, replace, ttl_ms } => {
                return self.reserve(&keys, part_bytes, replace, ttl_ms).map(Reply::Reserved);
            }
            Request::Statistics => return core.statistics().map(Reply::Statistics),
            Request::Commit(checksums) => self.commit(checksums)?,
            Request::Release(Counts { hits, misses, failures, read_bytes }) => {
                let counts = &mut core.state().counts;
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
                self.hashes(&keys)?.into_iter().for_each(|hash| core.drop_if_damaged(hash));
            }
            Request::Delete(keys) => {
                let hashes = self.hashes(&keys)?;
                core.delete_for_caller(&mut *core.writable_state()?, &hashes);
            }
            Request::Clear(namespace) => {
                let mut state = core.writable_state()?;
                let hashes = state.index.in_namespace(&core.id.prefix(&namespace));
                core.delete_for_caller(&mut state, &hashes);
            }
            Request::Flush => core.flush()?.wait_timeout(FLUSH_TIMEOUT)?.remove(0)?,
        }
        Ok(Reply::Done)
    }

    fn hashes(&self, Keys { namespace, keys }: &Keys) -> Result<Vec<KeyHash>> {
        self.owner.hashes(&self.owner.id.prefix(namespace), keys)
    }

    fn touch(&mut self, keys: &Keys, pin: bool) -> Result<Vec<bool>> {
        let (hashes, mut state) = (self.hashes(keys)?, self.owner.open_state()?);
        let ids: Vec<_> = hashes.into_iter().map(|hash| state.index.find(hash)).collect();
        ids.iter().flatten().for_each(|&id| state.index.note_hit(id));
        if pin {
            let mut pinned: Vec<_> = ids.iter().flatten().map(|at| at.segment as usize).collect();
            pinned.dedup();
            pinned.iter().for_each(|&segment| state.index.segments[segment].pins += 1);
            // Pins count as a read, so that closing keeps the index until they are released.
            state.reads += 1;
            self.hold = Some(Held::Pins(pinned));
        }
        Ok(ids.iter().map(Option::is_some).collect())
    }

    fn locate(&mut self, keys: &Keys) -> Result<Located> {
        let core = &self.owner;
        let (hashes, mut state) = (self.hashes(keys)?, core.open_state()?);
        let mut segments = BTreeMap::new();
        let locate = |hash| {
            let id = state.index.find_promised(hash)?;
            state.index.note_hit(id);
            let (segment, record) = state.index.at(id);
            let (number, entry) = (segment.file.number, segment.entry_source(record));
            segments.entry(number).or_insert_with(|| segment.file.clone());
            Some(Location { segment: number, offset: record.offset, entry })
        };
        let values = hashes.into_iter().map(locate).collect();
        state.reads += 1;
        self.hold = Some(Held::Segments(segments));
        Ok(Located { id: core.id, values })
    }

    fn reserve(
        &mut self,
        keys: &Keys,
        part_bytes: Vec<u32>,
        replace: bool,
        ttl_ms: Option<u64>,
    ) -> Result<Reserved> {
        let (core, hashes) = (&self.owner, self.hashes(keys)?);
        let (prefix, sizes) =
            (core.id.prefix(&keys.namespace), part_bytes.iter().map(|&n| n.into()));
        let longest = keys.keys.iter().map(Vec::len).max().unwrap_or(0);
        let expiry = Expiry::after(ttl_ms);
        core.sizing.check_storable(prefix.len() + longest, expiry, sizes.clone())?;
        let (bytes, parts, mut items) = (sizes.sum(), part_bytes.len(), VecDeque::new());
        let mut state = core.writable_state()?;
        for (index, (key, hash)) in keys.keys.iter().zip(hashes).enumerate() {
            if replace || !state.index.is_present_or_pending(hash) {
                let key = (hash, [&prefix[..], key].concat());
                let item = PutItem::begin(
                    &mut state.index,
                    index,
                    key,
                    Origin::Reservation,
                    expiry,
                    Value::new(),
                );
                items.push_back(PutItem { bytes, parts, ..item });
                state.counts.queued_bytes += PutItem::weight(bytes);
            }
        }
        let mut offsets = vec![None; keys.keys.len()];
        if items.is_empty() {
            return Ok(Reserved { segment: 0, offsets });
        }
        let wanted: Vec<_> = items.iter().map(|item| item.position).collect();
        let (promise, (reply, placed)) = (Arc::new(pending::pair(offsets.len()).0), channel());
        let put = Put { items, stream_caller: None, promise };
        core.enqueue(&mut state, WriterJob::Reserve(put, reply));
        drop(state);
        let group = WriteGroup::new(core, placed.recv().map_err(|_| panicked())??);
        group.offsets().for_each(|(index, offset)| offsets[index] = Some(offset));
        // The reply ends before the first key that wanted space and got none.
        offsets.truncate(wanted.get(group.offsets().count()).copied().unwrap_or(usize::MAX));
        let segment = group.file().number;
        self.hold = Some(Held::Reserved(group, part_bytes));
        Ok(Reserved { segment, offsets })
    }

    fn commit(&mut self, checksums: Vec<Option<Vec<u32>>>) -> Result<()> {
        let reserved = self.hold.take_if(|it| matches!(it, Held::Reserved(..)));
        let Some(Held::Reserved(group, sizes)) = reserved else {
            let message = "the reserved space was held too long; check the drives";
            return Err(Code::Timeout.error(message));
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
            Some(Held::Reserved(group, _)) => return group.commit(std::iter::empty()),
            Some(Held::Segments(_)) => Vec::new(),
            Some(Held::Pins(pinned)) => pinned,
        };
        let mut state = self.owner.state();
        pinned.into_iter().for_each(|segment| state.index.segments[segment].pins -= 1);
        state.reads -= 1;
        drop(state);
        self.owner.progress.notify_all();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.release();
    }
}
