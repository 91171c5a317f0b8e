//! CUDA events.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::driver::{check, output};
use super::{Device, Stream};
use crate::Result;
use tutti_os::fork::ProcessLocal;

/// A point in a stream's work.
pub struct Event(ProcessLocal<Inner>);

struct Inner {
    device: Arc<Device>,
    raw: usize,
}

impl Event {
    /// Unless it `sleeps`, a wait for it spins, which ends tens of microseconds sooner.
    pub(crate) fn new(device: &Arc<Device>, sleeps: bool) -> Result<Self> {
        let waiting = if sleeps { CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 | waiting;
        // SAFETY: the call fills its output.
        let raw = device.enter(|| unsafe {
            output("cannot make an event", |out| sys::cuEventCreate(out, flags))
        })?;
        Ok(Self(ProcessLocal::new(Inner { device: device.clone(), raw: raw as usize })))
    }

    pub(crate) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream live as long as these borrows.
        self.call(|event| unsafe { sys::cuEventRecord(event, stream.as_raw().cast()) })
    }

    /// Blocks until the stream has got there.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        self.call(|event| unsafe { sys::cuEventSynchronize(event) })
    }

    fn call(&self, call: impl FnOnce(sys::CUevent) -> CUresult) -> Result<()> {
        let Inner { device, raw } = self.0.get()?;
        device.enter(|| check("the stream failed", call(*raw as _)))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it until its stream has got there.
        self.device.release(|| unsafe { sys::cuEventDestroy_v2(self.raw as _) });
    }
}
