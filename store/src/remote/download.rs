//! One call's search of the bucket. Its spans are read side by side, and each value that is found is
//! verified, handed to a [`Sink`], and stored on the drives.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tutti::{Result, Staging};

use super::walk::{Chain, Head, Progress, span_of};
use super::{Lane, Remote};
use crate::client::Patience;
use crate::client::link::Link;
use crate::format::Stamp;
use crate::format::object::{self, IndexedValue};
use crate::options::PutPolicy;
use crate::protocol::remote::{Provenance, RemoteReport};
use crate::value::{Span, Value};

/// The most requests that one call has in flight, for single values and for spans.
const KEY_REQUESTS_MAX: usize = 128;
const SPAN_REQUESTS_MAX: usize = 32;
/// A call starts no more requests after this long, plus some time for each answer and each byte that any
/// call has had since. So a bucket that is very slow costs hits and not time, and a backlog costs neither.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_PER_ANSWER: Duration = Duration::from_millis(5);
const BYTES_PER_SECOND_MIN: u64 = 1 << 20;
const GUESS_BYTES_MAX: u64 = 8 << 20;

/// Takes what a download finds. It is dropped when the download has ended.
pub(crate) trait Sink: Send + Sync + 'static {
    /// Whether it needs the values' bytes, and not only their sizes.
    fn needs_bytes(&self) -> bool {
        true
    }

    /// Whether its caller has given up, so that no more requests should start.
    fn is_cancelled(&self) -> bool {
        false
    }

    /// The likely size of a key's value.
    fn size_hint(&self, _key: usize) -> Option<u64> {
        None
    }

    /// Takes a key's value. Its verified bytes, if they are needed, are in a buffer from some offset.
    fn found(&self, _: &Remote, _key: usize, _: &IndexedValue, _: Option<(&mut Staging, usize)>) {}

    /// Learns that the drives have a key.
    fn stored(&self, _key: usize) {}
}

/// How the keys of a download relate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    /// The drives lack them, and each has an object of its own.
    Misses,
    /// As that, but the drives may have some.
    Keys,
    /// They are a chain with spans of this length. Only those before the first gap are of use.
    Chain(usize),
}

struct Download {
    chain: Chain,
    /// Whether the drives lack each key.
    is_wanted: Vec<AtomicBool>,
    search: Search,
    /// The spans that have wanted keys.
    spans: Vec<Range<usize>>,
    next_span: AtomicUsize,
    /// The first key of a chain that the bucket is known to lack.
    gap: AtomicUsize,
    started: (Instant, Progress),
    hits: AtomicU64,
    read_bytes: AtomicU64,
    remote: Arc<Remote>,
    sink: Box<dyn Sink>,
}

impl Remote {
    /// Starts a download, and waits for nothing.
    pub(crate) fn download(
        self: &Arc<Self>,
        (namespace, keys): (Arc<str>, Vec<Vec<u8>>),
        search: Search,
        sink: impl Sink,
    ) {
        if search == Search::Misses && self.reads.outage().is_some() {
            return;
        }
        let (started, sink) = ((Instant::now(), *self.progress.lock()), Box::new(sink));
        self.run(Lane::Download, move |remote| {
            let chain = Chain { namespace, keys, cutoffs: Vec::new() };
            if let Ok(download) = Download::plan(remote, chain, search, (sink, started)) {
                Arc::new(download).start();
            }
        });
    }
}

impl Download {
    fn plan(
        remote: &Arc<Remote>,
        mut chain: Chain,
        search: Search,
        (sink, started): (Box<dyn Sink>, (Instant, Progress)),
    ) -> Result<Self> {
        chain.cutoffs = remote.cutoffs(&chain.namespace, &chain.keys)?;
        let count = chain.keys.len();
        let mut download = Self {
            spans: Vec::new(),
            chain,
            is_wanted: (0..count).map(|_| true.into()).collect(),
            search,
            next_span: 0.into(),
            gap: usize::MAX.into(),
            started,
            hits: 0.into(),
            read_bytes: 0.into(),
            remote: remote.clone(),
            sink,
        };
        download.skip_stored(0..count)?;
        let span = if let Search::Chain(span) = search { span } else { 1 };
        let spans = (0..count.div_ceil(span)).map(|number| span_of(number, span, count));
        download.spans =
            spans.filter(|keys| download.first_wanted(keys.clone()).is_some()).collect();
        Ok(download)
    }

    fn is_chain(&self) -> bool {
        matches!(self.search, Search::Chain(_))
    }

    fn first_wanted(&self, mut keys: Range<usize>) -> Option<usize> {
        keys.find(|&key| self.is_wanted[key].load(Relaxed))
    }

    /// Stops wanting those of `keys` that the drives have, unless the sink needs them delivered.
    fn skip_stored(&self, keys: Range<usize>) -> Result<()> {
        if self.search != Search::Misses {
            let present = self.are_stored(&self.chain.keys[keys.clone()])?;
            for (key, _) in keys.zip(present).filter(|&(_, is_present)| is_present) {
                self.is_wanted[key].store(false, Relaxed);
                self.sink.stored(key);
            }
        }
        Ok(())
    }

    fn are_stored(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let contains = |link: &Arc<Link>| link.contains(&self.chain.namespace, keys);
        Ok(self.remote.client.with_link(Patience::Handover, contains)?)
    }

    /// A chain's other spans wait until its first has an object, so a cold request costs one read.
    fn start(self: Arc<Self>) {
        let mut add_readers = Some(|| {
            let most = if self.is_chain() { SPAN_REQUESTS_MAX } else { KEY_REQUESTS_MAX };
            for _ in 1..self.spans.len().min(most) {
                let own = self.clone();
                self.remote.run(Lane::Download, move |_| own.read_spans(&mut || {}));
            }
        });
        let mut once = || add_readers.take().into_iter().for_each(|add| add());
        if !self.is_chain() {
            once();
        }
        self.read_spans(&mut once);
    }

    fn read_spans(&self, on_object: &mut dyn FnMut()) {
        while let Some(keys) = self.spans.get(self.next_span.fetch_add(1, Relaxed)) {
            let mut at = keys.start;
            while let Some(wanted) = self.first_wanted(at..keys.end) {
                if at > self.gap.load(Relaxed) || self.is_overdue() || self.sink.is_cancelled() {
                    return;
                }
                if let Ok(count @ 1..) = self.read_object(at..keys.end, on_object) {
                    at += count;
                    continue;
                }
                let end = if self.is_chain() { self.is_wanted.len() } else { keys.end };
                self.remote.knowledge.lock().note_absent((at..end).map(|key| self.chain.id(key)));
                self.is_chain().then(|| self.gap.fetch_min(wanted, Relaxed));
                break;
            }
        }
    }

    fn is_overdue(&self) -> bool {
        let ((started, before), now) = (self.started, *self.remote.progress.lock());
        let earned = PATIENCE_PER_ANSWER.mul_f64((now.answers - before.answers) as f64)
            + Duration::from_secs((now.bytes - before.bytes) / BYTES_PER_SECOND_MIN);
        started.elapsed() > PATIENCE + earned
    }

    /// Takes what the object that is named after the first of `keys` has of them, and returns how many
    /// that is.
    fn read_object(&self, keys: Range<usize>, on_object: &mut dyn FnMut()) -> Result<usize> {
        let (remote, name) = (&self.remote, self.chain.name(keys.start));
        let is_single = keys.len() == 1 && self.sink.needs_bytes();
        let guess = || remote.last_object_bytes.load(Relaxed).min(GUESS_BYTES_MAX);
        let more_bytes = is_single.then(|| self.sink.size_hint(keys.start).unwrap_or_else(guess));
        let Some(head) = remote.read_head(name, more_bytes.unwrap_or(0))? else { return Ok(0) };
        let count = self.chain.matches(keys.clone(), &head.index);
        if count > 0 {
            on_object();
        }
        if head.index.values.len() == 1 {
            remote.last_object_bytes.store(head.object_bytes, Relaxed);
        }
        let Head { index, values_at, read_bytes, buffer, permit, .. } = head;
        let keys = keys.start..keys.start + count;
        // The wanted values, each with its key and its offset, and the bytes that hold them all.
        let list_wanted = || {
            let (mut wanted, mut offset, mut extent) = (Vec::new(), values_at, None::<Range<u64>>);
            for (key, value) in keys.clone().zip(&index.values) {
                if self.is_wanted[key].load(Relaxed) {
                    wanted.push((key, value, offset));
                    extent.get_or_insert(offset..offset).end = offset + value.bytes();
                }
                offset += value.bytes();
            }
            Some((wanted, extent?))
        };
        let Some((mut wanted, mut extent)) = list_wanted() else { return Ok(count) };
        if !self.sink.needs_bytes() {
            wanted.iter().for_each(|&(key, value, _)| self.sink.found(remote, key, value, None));
            return Ok(count);
        }
        let _alone;
        let (mut buffer, _permit, base) = if extent.end <= read_bytes {
            (buffer, permit, 0)
        } else {
            drop((buffer, permit));
            _alone = (self.search != Search::Misses)
                .then(|| remote.fetching.lock(self.chain.id(wanted[0].0)));
            self.skip_stored(keys.clone())?;
            let Some(left) = list_wanted() else { return Ok(count) };
            (wanted, extent) = left;
            let Some((buffer, permit, _)) = remote.read(name, extent.clone())? else {
                return Ok(0);
            };
            (buffer, permit, extent.start)
        };
        let mut intact = Vec::new();
        for (key, value, offset) in wanted {
            let at = (offset - base) as usize;
            if !value.is_intact(&buffer.bytes_mut()?[at..]) {
                remote.knowledge.lock().note_damage(self.chain.id(keys.start));
                remote.note_unusable(&object::damaged());
                continue;
            }
            self.sink.found(remote, key, value, Some((&mut buffer, at)));
            self.is_wanted[key].store(false, Relaxed);
            self.hits.fetch_add(1, Relaxed);
            self.read_bytes.fetch_add(value.bytes(), Relaxed);
            intact.push((key, value, at));
        }
        if !remote.options.is_read_only && !intact.is_empty() {
            // A value that the drives cannot take has still been delivered.
            let _ = self.store(intact, buffer, index.stamp);
            self.skip_stored(keys)?;
        }
        Ok(count)
    }

    /// Puts values on the drives, where they expire no later than in the bucket.
    fn store(
        &self,
        mut values: Vec<(usize, &IndexedValue, usize)>,
        buffer: Staging,
        stamp: Stamp,
    ) -> Result<()> {
        // A put hides its keys until it ends, so it must not follow another download's, whose caller
        // is about to look them up.
        let _alone;
        if self.search != Search::Misses {
            _alone = self.remote.storing.lock(self.chain.id(values[0].0));
            let keys: Vec<_> = values.iter().map(|it| &self.chain.keys[it.0]).collect();
            let mut present = self.are_stored(&keys)?.into_iter();
            values.retain(|_| present.next() != Some(true));
            if values.is_empty() {
                return Ok(());
            }
        }
        let (memory, mut options) = (Arc::new(buffer.into_memory()), self.remote.options.clone());
        let left_ms = values.iter().filter_map(|(_, value, _)| value.expiry.left_ms());
        let ttl_ms = left_ms.chain(options.put_policy.ttl_ms).min();
        options.namespace = self.chain.namespace.to_string();
        options.put_policy =
            PutPolicy { ttl_ms, is_gated: false, provenance: Provenance::Downloaded(stamp) };
        let in_memory = |&(_, value, mut at): &(usize, &IndexedValue, usize)| {
            value.parts.iter().fold(Value::new(), |value, part| {
                at += part.bytes as usize;
                value.part([Span::new(&memory, at - part.bytes as usize..at)])
            })
        };
        let keys: Vec<_> = values.iter().map(|(_, value, _)| &value.key).collect();
        let spans = values.iter().map(in_memory).collect();
        self.remote.client.put(&options, &keys, spans, None, true).map(|put| drop(put.wait()))
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if self.sink.needs_bytes() {
            let (hits, read_bytes) = (*self.hits.get_mut(), *self.read_bytes.get_mut());
            let misses = self.is_wanted.iter().filter(|it| it.load(Relaxed)).count() as u64;
            self.remote.report(RemoteReport { hits, misses, read_bytes, ..Default::default() });
        }
    }
}
