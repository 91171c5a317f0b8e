//! Removing an evicted segment. A filesystem can take as long to remove a segment as to write one, so
//! the removal runs on a thread beside the writes to the head.

use std::sync::Arc;
use std::thread::JoinHandle;

use tutti::Result;
use tutti_os::thread::spawn;

use crate::backend::SegmentFile;
use crate::state::StoreCore;

/// Removes one segment at a time, so that they leave the drives oldest first.
pub(super) struct Removal {
    core: Arc<StoreCore>,
    /// The number and the footprint of a segment that has left the index, and may still be on the
    /// drives.
    evicted: Option<(u64, u64)>,
    /// That segment's file, until its removal has started.
    waiting: Option<Arc<SegmentFile>>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Removal {
    pub(super) fn new(core: Arc<StoreCore>) -> Self {
        Self { core, evicted: None, waiting: None, thread: None }
    }

    /// The capacity that [`finish`](Self::finish) will free.
    pub(super) fn footprint(&self) -> u64 {
        self.evicted.map_or(0, |(_, footprint)| footprint)
    }

    /// Sets the segment to remove next. The previous removal must have finished.
    pub(super) fn schedule(&mut self, file: Arc<SegmentFile>) {
        self.evicted = Some((file.number, self.core.backend.space.footprint(file.bytes)));
        self.waiting = Some(file);
    }

    /// Starts removing the segment in the background. The thread first waits until nothing reads it.
    pub(super) fn start(&mut self) {
        let Some(file) = self.waiting.take() else { return };
        let core = self.core.clone();
        let remove = move || {
            drop(core.wait_until(|_| Arc::strong_count(&file) == 1));
            let number = file.number;
            // An object that is open keeps its space.
            drop(file);
            core.backend.remove_segment(number)
        };
        // If no thread can start, `finish` removes it at once. That is safe for readers, as an open
        // object outlives its name.
        self.thread = spawn("tutti-store-rm", remove).ok();
    }

    /// Returns once the segment is gone. After a failure, the next call tries again.
    pub(super) fn finish(&mut self) -> Result<()> {
        let Some((number, footprint)) = self.evicted else { return Ok(()) };
        self.start();
        let ended = self.thread.take().and_then(|thread| thread.join().ok());
        ended.unwrap_or_else(|| self.core.backend.remove_segment(number))?;
        let counts = &mut self.core.state().counts;
        (counts.used_bytes, self.evicted) = (counts.used_bytes.saturating_sub(footprint), None);
        Ok(())
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
