//! Copying values to the bucket in the background.
//!
//! The queue holds only keys, and their values are read back from the drives. So a put never waits for
//! the bucket, and a value that is evicted or deleted before its turn is not uploaded.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex, RwLock};
use tutti::{Code, Result};

use super::bucket::{ObjectId, SWEEP_OBJECTS};
use super::budget::Budget;
use super::names::NameLocks;
use super::pack::Pack;
use super::walk::{Chain, span_of};
use super::{Lane, Remote};
use crate::client::Patience;
use crate::client::link::Link;
use crate::format::Stamp;
use crate::format::object::ObjectIndex;
use crate::protocol::remote::RemoteReport;

/// The keys that wait take at most this much memory, counting `KEY_OVERHEAD_BYTES` for each.
const QUEUE_BYTES_MAX: usize = 64 << 20;
const KEY_OVERHEAD_BYTES: usize = 64;
/// Keys that have waited this long are dropped, which bounds a flush.
const AGE_MAX: Duration = Duration::from_secs(300);
/// The memory of objects that wait for their turn, and again of those that are packed in their turn.
const PACKED_BYTES_MAX: u64 = 512 << 20;
/// An object that fails this often is dropped, as the fault may be its own.
const TRIES_MAX: usize = 8;
/// A flush ends at a failure, once every request has failed for this long.
const FAILING_WAIT: Duration = Duration::from_secs(2);
/// The default age at which objects are removed.
const REMOTE_TTL: Duration = Duration::from_hours(24);
/// Each upload pays for looking at four objects or more, so expired ones settle below a quarter of all.
const UPLOADS_PER_SWEEP: u64 = SWEEP_OBJECTS as u64 / 4;
const SWEEP_WAIT_MAX: Duration = Duration::from_secs(3600);

/// What an upload does about values that the bucket has already.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// It replaces them, and gives each value an object.
    Replace,
    /// It leaves them alone. The keys are a chain with spans of this length.
    Complete(usize),
}

pub(super) struct Uploads {
    state: Mutex<State>,
    changed: Condvar,
    /// Each write holds it to read, from its last look at the cutoffs until it has ended.
    writing: RwLock<()>,
    /// Two writes of one object could otherwise end in the wrong order.
    names: NameLocks,
    /// By a span's first key. Two uploads of one span would otherwise both find it missing.
    spans: NameLocks,
    waiting_budget: Budget,
    packing_budget: Budget,
}

#[derive(Default)]
struct State {
    /// The numbers of the batches that have not ended.
    open: BTreeSet<u64>,
    last_batch: u64,
    queued_bytes: usize,
    uploads_before_sweep: u64,
    /// No sweep is worth making before this, by the last one's sample.
    sweep_after: Option<Instant>,
}

/// Keys whose upload starts when this is dropped. A flush waits for it from now on.
pub(crate) struct Upload(Option<(Batch, Mode)>);

/// Its upload has ended when it is dropped.
struct Batch {
    remote: Arc<Remote>,
    chain: Chain,
    number: u64,
    queued_bytes: usize,
    queued_at: Instant,
}

impl Default for Uploads {
    fn default() -> Self {
        let (state, changed, writing, names, spans) = Default::default();
        let [waiting_budget, packing_budget] = [PACKED_BYTES_MAX; 2].map(Budget::new);
        Self { state, changed, writing, names, spans, waiting_budget, packing_budget }
    }
}

impl Uploads {
    /// Waits for the writes that may have missed a cutoff which is set by now.
    pub(super) fn wait_for_writes(&self) {
        drop(self.writing.write());
    }
}

impl Remote {
    pub(crate) fn upload(
        self: &Arc<Self>,
        namespace: Arc<str>,
        keys: &[impl AsRef<[u8]>],
        mode: Mode,
    ) -> Upload {
        let queued_bytes = keys.iter().map(|key| key.as_ref().len() + KEY_OVERHEAD_BYTES).sum();
        let mut state = self.uploads.state.lock();
        if state.queued_bytes > 0 && state.queued_bytes + queued_bytes > QUEUE_BYTES_MAX {
            drop(state);
            self.note_dropped(keys.len());
            return Upload(None);
        }
        (state.last_batch, state.queued_bytes) =
            (state.last_batch + 1, state.queued_bytes + queued_bytes);
        let number = state.last_batch;
        state.open.insert(number);
        drop(state);
        let keys = keys.iter().map(|key| key.as_ref().to_vec()).collect();
        let (remote, chain) = (self.clone(), Chain { namespace, keys, cutoffs: Vec::new() });
        Upload(Some((
            Batch { remote, chain, number, queued_bytes, queued_at: Instant::now() },
            mode,
        )))
    }

    /// Waits for the uploads so far, unless the bucket is failing or `limit` has passed. It returns
    /// whether there were any.
    pub(crate) fn flush(&self, limit: Option<Duration>) -> bool {
        let (start, mut state) = (Instant::now(), self.uploads.state.lock());
        let (last, has_any) = (state.last_batch, !state.open.is_empty());
        [&self.reads, &self.writes].into_iter().for_each(|backoff| backoff.hurry());
        while state.open.first().is_some_and(|&number| number <= last) {
            let is_lasting =
                |it: Range<Instant>| it.end > start && it.end - it.start >= FAILING_WAIT;
            if self.writes.outage().is_some_and(is_lasting)
                || limit.is_some_and(|it| start.elapsed() > it)
            {
                break;
            }
            state = self.uploads.changed.wait_timeout(state, FAILING_WAIT / 20).0;
        }
        has_any
    }

    fn ttl(&self) -> Duration {
        self.options.remote_ttl.unwrap_or(REMOTE_TTL)
    }

    fn note_dropped(&self, keys: usize) {
        self.report(RemoteReport { dropped: keys as u64, ..RemoteReport::default() });
        if self.warning.is_due() {
            tracing::warn!(
                "{}: the bucket does not keep up, so some values stay on this node only",
                self.bucket.url()
            );
        }
    }

    /// Returns whether the bucket has the object.
    fn write(self: &Arc<Self>, pack: &Pack) -> bool {
        let id = ObjectId::of(&pack.index.namespace, &pack.index.values[0].key);
        let alone = self.uploads.names.lock(id);
        let mut written = None;
        for _ in (0..TRIES_MAX).take_while(|_| self.writes.wait_for_turn()) {
            let start = Instant::now();
            match self.try_to_write(pack) {
                Ok(is_written) => {
                    written = Some(is_written);
                    break;
                }
                Err(error) => {
                    self.writes.note_failure(start);
                    self.note_error("values stay on this node until the bucket takes them", &error);
                }
            }
        }
        drop(alone);
        match written {
            Some(true) => self.note_written(pack),
            Some(false) => {}
            None => self.note_dropped(pack.hashes.len()),
        }
        written == Some(true)
    }

    /// Returns `false` if one of the values has been deleted or replaced since it was read.
    fn try_to_write(&self, pack: &Pack) -> Result<bool> {
        let (index, _writing) = (&pack.index, self.uploads.writing.read());
        let keys: Vec<_> = index.values.iter().map(|value| &value.key).collect();
        let name = (&index.namespace[..], &keys[0][..]);
        let is_current = || {
            let cutoffs = self.cutoffs(&index.namespace, &keys);
            cutoffs.map(|cutoffs| cutoffs.iter().all(|&cutoff| cutoff < index.stamp))
        };
        if is_current() != Ok(true) {
            return Ok(false);
        }
        pack.with_bytes(|bytes| self.bucket.write(name, bytes))?;
        self.writes.note_success();
        // The write may have landed after another process's newer one, or after its clear.
        if is_current() == Ok(false) {
            return self.bucket.remove_object(name).map(|()| false);
        }
        Ok(true)
    }

    fn note_written(self: &Arc<Self>, pack: &Pack) {
        let (uploaded, written_bytes) =
            ((pack.hashes.clone(), pack.index.stamp), pack.value_bytes());
        self.report(RemoteReport { uploaded, written_bytes, ..RemoteReport::default() });
        let mut state = self.uploads.state.lock();
        state.uploads_before_sweep = state.uploads_before_sweep.saturating_sub(1);
        if state.uploads_before_sweep > 0 || state.sweep_after.is_some_and(|at| at > Instant::now())
        {
            return;
        }
        state.uploads_before_sweep = UPLOADS_PER_SWEEP;
        drop(state);
        match self.bucket.sweep(self.ttl()) {
            Ok(wait) => {
                self.uploads.state.lock().sweep_after =
                    Some(Instant::now() + wait.min(SWEEP_WAIT_MAX))
            }
            Err(error) => {
                self.note_error("cannot remove old objects, so the bucket may grow", &error)
            }
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let Some((mut batch, mode)) = self.0.take() else { return };
        batch.queued_at = Instant::now();
        batch.remote.clone().run(Lane::ReadBack, move |_| match mode {
            Mode::Replace => Arc::new(batch).replace(),
            Mode::Complete(span) => drop(batch.complete(span)),
        });
    }
}

impl Batch {
    fn is_given_up(&self) -> bool {
        self.remote.is_closing() || self.queued_at.elapsed() > AGE_MAX
    }

    /// Reads each value at once, while there is memory for it, so that a small store evicts none first.
    fn replace(self: Arc<Self>) {
        let (remote, Chain { namespace, keys, .. }) = (&self.remote, &self.chain);
        for at in 0..keys.len() {
            if self.is_given_up() {
                return remote.note_dropped(keys.len() - at);
            }
            let packed = remote.pack(namespace, &keys[at..=at], &remote.uploads.waiting_budget);
            let (Ok(Some(pack)), own) = (packed, self.clone()) else { continue };
            remote.run(Lane::Upload, move |remote| match own.is_given_up() {
                true => remote.note_dropped(1),
                false => _ = remote.write(&pack),
            });
        }
    }

    fn complete(mut self, span: usize) -> Result<()> {
        let (remote, Chain { namespace, keys, .. }) = (self.remote.clone(), &self.chain);
        let contains = |link: &Arc<Link>| link.contains(namespace, keys);
        let (present, count) = (remote.client.with_link(Patience::Handover, contains)?, keys.len());
        self.chain.cutoffs = remote.cutoffs(namespace, keys)?;
        // Objects from before this may have been swept away.
        let swept = Stamp(
            Stamp::now().0.saturating_sub(remote.ttl().as_nanos().try_into().unwrap_or(u64::MAX)),
        );
        let own = Arc::new(self);
        for keys in (0..count.div_ceil(span)).map(|number| span_of(number, span, count)) {
            let Some(last) = keys.clone().rfind(|&key| present[key]) else { continue };
            let (id, cutoff) = (own.chain.id(last), own.chain.cutoffs[last].max(swept));
            if !remote.knowledge.lock().is_complete(id, cutoff) {
                let own = own.clone();
                remote.run(Lane::Upload, move |remote| {
                    let _alone = remote.uploads.spans.lock(own.chain.id(keys.start));
                    if remote.knowledge.lock().is_complete(id, cutoff) {
                        return;
                    }
                    if let Some(stamp) = own.complete_span(keys.start..last + 1) {
                        remote.knowledge.lock().note_complete(id, stamp);
                    }
                });
            }
        }
        Ok(())
    }

    /// Uploads the keys of a span that the bucket lacks. If it then has them all, this returns the
    /// oldest stamp of their objects.
    fn complete_span(&self, mut keys: Range<usize>) -> Option<Stamp> {
        let (remote, chain, mut oldest) = (&self.remote, &self.chain, Stamp(u64::MAX));
        while !keys.is_empty() {
            let Some(index) = self.read_index(keys.start) else {
                remote.note_dropped(keys.len());
                return None;
            };
            let is_damaged = remote.knowledge.lock().take_damage(chain.id(keys.start));
            let index = index.filter(|_| !is_damaged);
            let (count, stamp) = match index.map(|it| (chain.matches(keys.clone(), &it), it.stamp))
            {
                Some(found @ (1.., _)) => found,
                _ => {
                    let (keys, budget) =
                        (&chain.keys[keys.clone()], &remote.uploads.packing_budget);
                    let pack = remote.pack(&chain.namespace, keys, budget).ok()??;
                    remote.write(&pack).then_some((pack.hashes.len(), pack.index.stamp))?
                }
            };
            (keys.start, oldest) = (keys.start + count, oldest.min(stamp));
        }
        Some(oldest)
    }

    /// The index of the object that is named after a key, if it has one. It waits out a failing bucket
    /// as a write does, and returns `None` if it gives up.
    fn read_index(&self, key: usize) -> Option<Option<ObjectIndex>> {
        let (remote, mut has_failed) = (&self.remote, false);
        for _ in 0..TRIES_MAX {
            if self.is_given_up() || has_failed && !remote.writes.wait_for_turn() {
                break;
            }
            let start = Instant::now();
            match remote.read_head(self.chain.name(key), 0) {
                Ok(head) => {
                    has_failed.then(|| remote.writes.note_success());
                    return Some(head.map(|head| head.index));
                }
                Err(error) if error.code() == Code::NotReady => remote.writes.note_failure(start),
                Err(_) => break,
            };
            has_failed = true;
        }
        None
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let mut state = self.remote.uploads.state.lock();
        state.open.remove(&self.number);
        state.queued_bytes -= self.queued_bytes;
        self.remote.uploads.changed.notify_all();
    }
}
