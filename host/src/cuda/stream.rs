//! CUDA streams, and events that mark a point in one.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream};
use tutti_os::fork::ProcessLocal;

use super::capture::Capture;
use super::device::Device;
use crate::{Code, Result};

/// A CUDA stream that batches can be ordered on. Any thread may use it.
///
/// Dropping it does not wait: work on it runs to its end.
pub struct Stream(ProcessLocal<Inner>);

struct Inner {
    device: Arc<Device>,
    raw: usize,
    owned: bool,
}

impl Stream {
    fn new(device: &Arc<Device>, raw: CUstream, owned: bool) -> Self {
        Self(ProcessLocal::new(Inner { device: device.clone(), raw: raw as usize, owned }))
    }

    pub(crate) fn create(device: &Arc<Device>) -> Result<Self> {
        Ok(Self::new(device, device.new_stream()?, true))
    }

    /// A stream whose kernels get the next multiprocessor that comes free.
    pub(crate) fn create_high_priority(device: &Arc<Device>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call fills its output, and clamps the priority to the highest that exists.
        let raw = unsafe {
            device.get("cannot make a stream", |out| {
                sys::cuStreamCreateWithPriority(out, flags, -100)
            })
        }?;
        Ok(Self::new(device, raw, true))
    }

    /// # Safety
    ///
    /// `raw` must be null or a stream that outlives the returned value.
    pub(crate) unsafe fn borrow(device: &Arc<Device>, raw: *mut c_void) -> Result<Self> {
        if raw.is_null() {
            return Err(Code::InvalidArgument
                .error("the stream is null; for the default stream pass CU_STREAM_LEGACY (1)"));
        }
        // SAFETY: the caller vouches for the stream, and the call fills its output.
        let context = unsafe {
            device.get("cannot look up the stream", |out| sys::cuStreamGetCtx(raw.cast(), out))
        }?;
        if context != device.context {
            return Err(Code::InvalidArgument.error(format!(
                "the stream is not in the primary context of GPU {}; make one there",
                device.ordinal
            )));
        }
        Ok(Self::new(device, raw.cast(), false))
    }

    /// The `CUstream` or `cudaStream_t`, for launching the application's own kernels.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.peek().raw as _
    }

    /// Blocks until everything on the stream has ended. It says nothing of a batch's success.
    pub fn synchronize(&self) -> Result<()> {
        let Inner { device, raw, .. } = self.0.get()?;
        // SAFETY: the stream lives as long as `self`.
        device.call("the stream failed", || unsafe { sys::cuStreamSynchronize(*raw as _) })
    }

    /// Marks the end of the work that is on the stream now.
    #[doc(hidden)]
    pub fn mark(&self) -> Result<Event> {
        let device = &self.0.get()?.device;
        if self.for_launch(device)?.1.is_some() {
            return Err(Code::Unsupported.error(
                "the stream is capturing a CUDA graph; make this call outside the capture",
            ));
        }
        let event = Event::new(device, true)?;
        event.record(self).map(|()| event)
    }

    /// Checks that the stream is on `device`. Returns it, and the graph that it is capturing.
    pub(crate) fn for_launch(&self, device: &Device) -> Result<(CUstream, Option<Capture>)> {
        let inner = self.0.get()?;
        if inner.device.ordinal != device.ordinal {
            return Err(Code::InvalidArgument
                .error("the stream is on another GPU; use one made or wrapped by this runtime"));
        }
        let raw = inner.raw as CUstream;
        // SAFETY: the stream lives as long as `self`.
        Ok((raw, device.enter(|| unsafe { Capture::of(raw) })?))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours, and the driver keeps it until its work has ended.
            self.device.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw as _) });
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.as_raw()).finish()
    }
}

/// A point in a stream's work.
pub struct Event(ProcessLocal<EventInner>);

struct EventInner {
    device: Arc<Device>,
    raw: usize,
}

impl Event {
    /// Unless the event `is_blocking`, a wait spins, and so ends tens of microseconds sooner.
    pub(crate) fn new(device: &Arc<Device>, is_blocking: bool) -> Result<Self> {
        let waiting = if is_blocking { CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 | waiting;
        // SAFETY: the call fills its output.
        let raw =
            unsafe { device.get("cannot make an event", |out| sys::cuEventCreate(out, flags)) }?;
        Ok(Self(ProcessLocal::new(EventInner { device: device.clone(), raw: raw as usize })))
    }

    pub(crate) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream live as long as these borrows.
        self.call(|event| unsafe { sys::cuEventRecord(event, stream.as_raw().cast()) })
    }

    /// Blocks until the stream has reached this point.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        self.call(|event| unsafe { sys::cuEventSynchronize(event) })
    }

    fn call(&self, call: impl FnOnce(sys::CUevent) -> CUresult) -> Result<()> {
        let EventInner { device, raw } = self.0.get()?;
        device.call("the stream failed", || call(*raw as _))
    }
}

impl Drop for EventInner {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it until its stream has reached it.
        self.device.release(|| unsafe { sys::cuEventDestroy_v2(self.raw as _) });
    }
}
