//! CUDA streams.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};

use super::driver::{check, output};
use super::{Capture, Device, Event};
use crate::{Code, Result};
use tutti_os::fork::ProcessLocal;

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
    pub(crate) fn create(device: &Arc<Device>) -> Result<Self> {
        let raw = device.new_stream()? as usize;
        Ok(Self(ProcessLocal::new(Inner { device: device.clone(), raw, owned: true })))
    }

    /// A stream whose kernels get the next multiprocessor that comes free.
    pub(crate) fn create_urgent(device: &Arc<Device>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call fills its output, and raises a priority that is too low a number.
        let raw = device.enter(|| unsafe {
            output("cannot make a stream", |out| sys::cuStreamCreateWithPriority(out, flags, -100))
        })? as usize;
        Ok(Self(ProcessLocal::new(Inner { device: device.clone(), raw, owned: true })))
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
        let context = device.enter(|| unsafe {
            output("cannot look up the stream", |out| sys::cuStreamGetCtx(raw.cast(), out))
        })?;
        if context != device.context {
            return Err(Code::InvalidArgument.error(format!(
                "the stream is not in the primary context of GPU {}; make one there",
                device.ordinal()
            )));
        }
        Ok(Self(ProcessLocal::new(Inner {
            device: device.clone(),
            raw: raw as usize,
            owned: false,
        })))
    }

    /// The `CUstream` or `cudaStream_t`, for launching the application's own kernels.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.peek().raw as _
    }

    /// Blocks until everything on the stream has ended. It says nothing of a batch's success.
    pub fn synchronize(&self) -> Result<()> {
        let Inner { device, raw, .. } = self.0.get()?;
        // SAFETY: the stream lives as long as `self`.
        device.enter(|| check("the stream failed", unsafe { sys::cuStreamSynchronize(*raw as _) }))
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

    /// The stream, if it is for `device`, and the graph that it is capturing.
    pub(crate) fn for_launch(&self, device: &Device) -> Result<(CUstream, Option<Capture>)> {
        let inner = self.0.get()?;
        if inner.device.ordinal() != device.ordinal() {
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
