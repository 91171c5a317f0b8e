//! Reading an object's index, and following a span of keys from one object to the next.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti::{Code, Error, Result, Staging};

use super::bucket::ObjectId;
use super::budget::Permit;
use super::{Lane, Remote};
use crate::format::Stamp;
use crate::format::object::{self, IndexedValue, ObjectIndex};

/// The first read of an object asks for this much, and for its values too if their size can be guessed.
const INDEX_GUESS_BYTES: u64 = 64 << 10;
/// Other nodes clear and expire objects, so what is known of the bucket is forgotten this often.
const KNOWLEDGE_LIFE: Duration = Duration::from_secs(600);
const KNOWLEDGE_MAX: usize = 1 << 18;
/// Reads rest after this many have failed in a row, or after failures that took this long together.
const FAILURES_MAX: u32 = 8;
const FAILED_TIME_MAX: Duration = Duration::from_secs(1);

/// How all the reads of this process have gone.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) answers: u64,
    pub(super) bytes: u64,
    /// The failures since the last answer, and the time that they took.
    failures: (u32, Duration),
}

/// What this process has lately learned of the bucket.
#[derive(Default)]
pub(super) struct Knowledge {
    since: Option<Instant>,
    /// The last keys of spans that the bucket has whole, each with the oldest stamp of their objects.
    complete: HashMap<ObjectId, Stamp>,
    /// Objects with an intact index and a damaged value, which an upload must replace.
    damaged: HashSet<ObjectId>,
}

/// The start of an object.
pub(super) struct Head {
    pub(super) index: ObjectIndex,
    /// Where its first value starts.
    pub(super) values_at: u64,
    pub(super) object_bytes: u64,
    /// Has the object's first `read_bytes`.
    pub(super) buffer: Staging,
    pub(super) read_bytes: u64,
    pub(super) permit: Permit,
}

/// Keys of one namespace, with their cutoffs.
pub(super) struct Chain {
    pub(super) namespace: Arc<str>,
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) cutoffs: Vec<Stamp>,
}

impl Knowledge {
    pub(super) fn forget(&mut self) {
        *self = Self::default();
    }

    fn current(&mut self) -> &mut Self {
        let is_old = self.since.get_or_insert_with(Instant::now).elapsed() > KNOWLEDGE_LIFE;
        if is_old || self.complete.len() + self.damaged.len() > KNOWLEDGE_MAX {
            self.forget();
        }
        self
    }

    pub(super) fn is_complete(&mut self, last: ObjectId, cutoff: Stamp) -> bool {
        self.current().complete.get(&last).is_some_and(|&stamp| stamp > cutoff)
    }

    pub(super) fn note_complete(&mut self, last: ObjectId, stamp: Stamp) {
        self.current().complete.insert(last, stamp);
    }

    /// The bucket lacks these keys, whatever it once had.
    pub(super) fn note_absent(&mut self, keys: impl Iterator<Item = ObjectId>) {
        if !self.complete.is_empty() {
            keys.for_each(|key| _ = self.complete.remove(&key));
        }
    }

    pub(super) fn note_damage(&mut self, object: ObjectId) {
        self.current().complete.clear();
        self.damaged.insert(object);
    }

    pub(super) fn take_damage(&mut self, object: ObjectId) -> bool {
        self.damaged.remove(&object)
    }
}

impl Chain {
    pub(super) fn name(&self, at: usize) -> (&str, &[u8]) {
        (&self.namespace, &self.keys[at])
    }

    pub(super) fn id(&self, at: usize) -> ObjectId {
        ObjectId::of(&self.namespace, &self.keys[at])
    }

    /// How many of `keys`, from the first, this node may take from the object that is named after that.
    pub(super) fn matches(&self, keys: Range<usize>, index: &ObjectIndex) -> usize {
        let is_usable = |&(at, value): &(usize, &IndexedValue)| {
            value.key == self.keys[at]
                && index.stamp > self.cutoffs[at]
                && !value.expiry.has_passed()
        };
        let values = index.values.iter().filter(|_| *index.namespace == *self.namespace);
        keys.zip(values).take_while(is_usable).count()
    }
}

/// Cuts `count` keys into spans.
pub(super) fn span_of(number: usize, span: usize, count: usize) -> Range<usize> {
    number * span..count.min((number + 1) * span)
}

impl Remote {
    /// Reads part of an object into a new buffer, and returns the object's size too. `None` if there is
    /// no such object. It fails at once while the bucket is resting.
    pub(super) fn read(
        self: &Arc<Self>,
        name: (&str, &[u8]),
        range: Range<u64>,
    ) -> Result<Option<(Staging, Permit, u64)>> {
        let (bytes, resting) = (range.end - range.start, || Code::NotReady.error("it is failing"));
        let permit = self.download_budget.take(bytes);
        if self.reads.outage().is_some() || self.is_closing() {
            return Err(resting());
        }
        let mut buffer = self.runtime.staging(1, bytes.max(1) as usize, false)?.remove(0);
        let (start, answers) = (Instant::now(), self.progress.lock().answers);
        let read = self.bucket.read(name, range.start, buffer.bytes_mut()?);
        let mut progress = self.progress.lock();
        let error = match read {
            Ok(size) => {
                progress.bytes += size.unwrap_or(0).saturating_sub(range.start).min(bytes);
                (progress.answers, progress.failures) = (progress.answers + 1, Default::default());
                return Ok(size.map(|size| (buffer, permit, size)));
            }
            Err(error) => error,
        };
        // If others were answered meanwhile, the fault is this request's or this object's alone.
        if progress.answers == answers {
            progress.failures = (progress.failures.0 + 1, progress.failures.1 + start.elapsed());
        }
        let is_down = progress.failures.0 >= FAILURES_MAX || progress.failures.1 >= FAILED_TIME_MAX;
        drop(progress);
        self.note_error("gets miss the bucket until it answers", &error);
        if is_down && self.reads.note_failure(start) {
            self.run(Lane::Download, |remote| remote.probe());
        }
        Err(resting())
    }

    /// Tries the bucket until it answers, so that no caller has to wait for it.
    fn probe(&self) {
        while self.reads.wait_for_turn() {
            match self.bucket.read(("", &[]), 0, &mut [0]) {
                Ok(_) => {
                    tracing::info!("{} answers again", self.bucket.url());
                    self.progress.lock().failures = Default::default();
                    return self.reads.note_success();
                }
                Err(error) => self.note_error("gets miss the bucket until it answers", &error),
            }
        }
    }

    /// Reads the index of the object that is named after a key, and about `more_bytes` beyond it. `None`
    /// if there is no such object, or its index is damaged.
    pub(super) fn read_head(
        self: &Arc<Self>,
        name: (&str, &[u8]),
        more_bytes: u64,
    ) -> Result<Option<Head>> {
        let head = self.try_to_read_head(name, INDEX_GUESS_BYTES + more_bytes);
        if let Err(error) = &head
            && error.code() != Code::NotReady
        {
            self.note_unusable(error);
            return if error.code() == Code::DataLoss { Ok(None) } else { head };
        }
        head
    }

    pub(super) fn note_unusable(&self, error: &Error) {
        self.note_error("an object cannot be used, so its keys miss", error);
    }

    fn try_to_read_head(self: &Arc<Self>, name: (&str, &[u8]), bytes: u64) -> Result<Option<Head>> {
        let Some((mut buffer, permit, object_bytes)) = self.read(name, 0..bytes)? else {
            return Ok(None);
        };
        let read_bytes = bytes.min(object_bytes);
        let read = &buffer.bytes_mut()?[..read_bytes as usize];
        let values_at = object::head_bytes(read)? as u64;
        if (bytes + 1..=object_bytes).contains(&values_at) {
            drop((buffer, permit));
            return self.try_to_read_head(name, values_at);
        }
        let index = ObjectIndex::decode(read, object_bytes)?;
        Ok(Some(Head { index, values_at, object_bytes, buffer, read_bytes, permit }))
    }
}
