//! Removing evicted segments. A filesystem can take as long to remove a segment as to write one, so
//! the removal runs on a thread beside the writes to the head.
//!
//! A removal is not synced, as that would flush the drive's cache. So a power cut may bring an
//! evicted segment back, and each flush records in the label that it is no longer part of the store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use tutti::{Capability, Result};
use tutti_os::thread::spawn;

use super::state::Log;
use crate::backend::SegmentFile;
use crate::stepping;

/// How long puts wait for the readers of an evicted segment. It is then freed under them, and they miss.
const READER_WAIT: Duration = Duration::from_secs(5);

/// The segments that have left the index, and may still be on the drives.
pub(super) struct Removal {
    log: Arc<Log>,
    /// The number and the footprint of the segment that is being removed.
    current: Option<(u64, u64)>,
    /// Its file, until its removal has started.
    waiting: Option<Arc<SegmentFile>>,
    thread: Option<JoinHandle<Result<()>>>,
    /// Segments that were still being read when they were evicted. The label disowns them, so newer
    /// segments can be removed first.
    deferred: Vec<Arc<SegmentFile>>,
}

impl Removal {
    pub(super) fn new(log: Arc<Log>) -> Self {
        Self { log, current: None, waiting: None, thread: None, deferred: Vec::new() }
    }

    /// The capacity that [`finish`](Self::finish) will free.
    pub(super) fn footprint(&self) -> u64 {
        self.current.map_or(0, |(_, footprint)| footprint)
    }

    /// Returns whether nothing reads a segment, after waiting up to `timeout` for that.
    pub(super) fn wait_for_readers(&self, file: &Arc<SegmentFile>, timeout: Duration) -> bool {
        let timeout = if stepping::is_stepped() { Duration::ZERO } else { timeout };
        let mut state = self.log.state();
        state.awaits_readers = true;
        state = self.log.progress.wait_timeout_while(state, timeout, |_| !is_unused(file)).0;
        state.awaits_readers = false;
        is_unused(file)
    }

    /// Waits for a segment's readers, and makes it the one to remove next. The previous removal
    /// must have finished.
    pub(super) fn schedule(&mut self, file: Arc<SegmentFile>) {
        let can_free = self.log.backend.info.supports(Capability::DISCARD);
        self.wait_for_readers(&file, if can_free { READER_WAIT } else { Duration::MAX });
        self.current = Some((file.number, self.log.backend.space.footprint(file.bytes)));
        self.waiting = Some(file);
    }

    /// Starts removing the current segment in the background.
    pub(super) fn start(&mut self) {
        let Some(file) = self.waiting.take_if(|_| !stepping::is_stepped()) else { return };
        let log = self.log.clone();
        // If no thread can start, `finish` removes it.
        self.thread = spawn("tutti-store-rm", move || remove(&log, file)).ok();
    }

    /// Returns once the current segment is gone. After a failure, the next call tries again.
    pub(super) fn finish(&mut self) -> Result<()> {
        let Some((number, footprint)) = self.current else { return Ok(()) };
        let ended = self.thread.take().and_then(|thread| thread.join().ok());
        let ended = ended.or_else(|| self.waiting.take().map(|file| remove(&self.log, file)));
        ended.unwrap_or_else(|| self.log.backend.remove_evicted(number, footprint))?;
        let mut state = self.log.state();
        (state.used_bytes, self.current) = (state.used_bytes.saturating_sub(footprint), None);
        state.index.evicted.clear();
        Ok(())
    }

    /// As [`finish`](Self::finish), unless that would have to wait.
    pub(super) fn finish_if_ended(&mut self) -> Result<()> {
        if self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            self.finish()
        } else {
            Ok(())
        }
    }

    /// Whether `file` may be deferred. Deferred segments take capacity from live values, so together
    /// they get at most a quarter of it.
    pub(super) fn can_defer(&self, file: &SegmentFile) -> bool {
        let bytes = self.deferred.iter().map(|other| other.bytes).sum::<u64>() + file.bytes;
        bytes <= self.log.sizing().segment_bytes_max / 4
    }

    pub(super) fn defer(&mut self, file: Arc<SegmentFile>) {
        self.deferred.push(file);
    }

    /// Removes the deferred segments that are no longer read, and waits for others while it `must_wait`.
    pub(super) fn remove_deferred(&mut self, must_wait: impl Fn() -> bool) -> Result<()> {
        loop {
            let unused = self.deferred.iter().position(is_unused);
            let oldest = || (!self.deferred.is_empty() && must_wait()).then_some(0);
            let Some(index) = unused.or_else(oldest) else { return Ok(()) };
            self.finish()?;
            let file = self.deferred.remove(index);
            self.schedule(file);
            self.finish()?;
        }
    }
}

fn remove(log: &Log, file: Arc<SegmentFile>) -> Result<()> {
    log.backend.remove_evicted(file.number, file.bytes)?;
    log.state().index.evicted.clear();
    // An object that is open keeps its space, and attached processes keep segments open.
    if !is_unused(&file) || log.common.is_shared.load(Relaxed) {
        let _watch = log.backend.monitor.watch(file.bytes);
        let _ = file.target.discard(0, file.bytes);
    }
    Ok(())
}

/// Whether this is the only handle on a segment that has left the index, so that no I/O can use it.
fn is_unused(file: &Arc<SegmentFile>) -> bool {
    Arc::strong_count(file) == 1
}

impl Drop for Removal {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
