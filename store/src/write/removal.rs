//! Removing an evicted segment. A filesystem can take as long over that as over writing one, so it
//! goes on beside the writes to the newest.

use std::sync::Arc;
use std::thread::JoinHandle;

use tutti::Result;

use crate::shared::{Shared, spawn};
use crate::site::Object;

/// One at a time, so that segments leave the drives oldest first.
pub(super) struct Removal {
    shared: Arc<Shared>,
    /// The number and the cost of a segment that has left the index, and may be on the drives.
    doomed: Option<(u64, u64)>,
    /// The doomed segment, until its removal has started.
    waiting: Option<Arc<Object>>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Removal {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, doomed: None, waiting: None, thread: None }
    }

    /// What [`finish`](Self::finish) will give back.
    pub(super) fn cost(&self) -> u64 {
        self.doomed.map_or(0, |(_, cost)| cost)
    }

    /// Takes the segment that goes next. The last removal must have finished.
    pub(super) fn doom(&mut self, object: Arc<Object>) {
        self.doomed = Some((object.number, self.shared.site.space.cost(object.bytes)));
        self.waiting = Some(object);
    }

    /// Removes the doomed segment in the background, once nothing reads it.
    pub(super) fn start(&mut self) {
        let Some(object) = self.waiting.take() else { return };
        let shared = self.shared.clone();
        let remove = move || {
            drop(shared.wait_until(|_| Arc::strong_count(&object) == 1));
            let number = object.number;
            // An object that is open keeps its space.
            drop(object);
            shared.site.remove_segment(number)
        };
        // Without a thread, `finish` does it. Readers are safe, as open objects outlive their names.
        self.thread = spawn("tutti-store-rm", remove).ok();
    }

    /// Returns once the segment is gone. After a failure, the next call tries again.
    pub(super) fn finish(&mut self) -> Result<()> {
        let Some((number, cost)) = self.doomed else { return Ok(()) };
        self.start();
        let ended = self.thread.take().and_then(|thread| thread.join().ok());
        ended.unwrap_or_else(|| self.shared.site.remove_segment(number))?;
        let counts = &mut self.shared.state().counts;
        (counts.used_bytes, self.doomed) = (counts.used_bytes.saturating_sub(cost), None);
        Ok(())
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
