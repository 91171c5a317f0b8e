//! Points in a stream.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaEvent, result, sys};
use tutti::{Result, Stream};

use crate::failure;

/// Marks a point in one stream, for other streams or the host to wait for.
pub struct Event(CudaEvent);

impl Event {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        context
            .new_event(Some(sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC))
            .map(Self)
            .map_err(failure)
    }

    /// Marks the end of what is on `stream` now.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        self.0.context().bind_to_thread().map_err(failure)?;
        // SAFETY: the borrows keep the event and the stream alive.
        unsafe { result::event::record(self.0.cu_event(), stream.as_raw().cast()) }.map_err(failure)
    }

    /// Makes later work on `stream` wait for the last mark.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        self.0.context().bind_to_thread().map_err(failure)?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the borrows keep the event and the stream alive.
        unsafe { result::stream::wait_event(stream.as_raw().cast(), self.0.cu_event(), flags) }
            .map_err(failure)
    }

    /// Blocks until the last mark has been reached.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize().map_err(failure)
    }

    /// Waits for both marks, and gives the time from `earlier` to this one.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let milliseconds = earlier.0.elapsed_ms(&self.0).map_err(failure)?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0))
    }
}
