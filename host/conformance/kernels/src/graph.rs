//! CUDA graphs.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};
use tutti::{Result, Stream};

use crate::failure;

/// Captured work, ready to be replayed.
pub struct Graph {
    context: Arc<CudaContext>,
    instance: usize,
}

impl Graph {
    pub(crate) fn capture(
        context: &Arc<CudaContext>,
        stream: &Stream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        context.bind_to_thread().map_err(failure)?;
        let (stream, mut instance) = (stream.as_raw().cast(), null_mut());
        // SAFETY: the borrow keeps the stream alive, and the graph is ours until it is destroyed.
        unsafe {
            // As in PyTorch, a careless call on any thread spoils the capture.
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            result::stream::begin_capture(stream, mode).map_err(failure)?;
            let (worked, graph) = (work(), result::stream::end_capture(stream).map_err(failure)?);
            let made = worked.and_then(|()| {
                sys::cuGraphInstantiateWithFlags(&mut instance, graph, 0).result().map_err(failure)
            });
            sys::cuGraphDestroy(graph);
            made?;
        }
        Ok(Self { context: context.clone(), instance: instance as usize })
    }

    /// Puts the work on `stream`.
    ///
    /// # Safety
    ///
    /// As for each kernel that was captured.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        self.context.bind_to_thread().map_err(failure)?;
        // SAFETY: the borrows keep both alive, and the caller vouches for the work.
        unsafe { result::graph::launch(self.instance as _, stream.as_raw().cast()) }
            .map_err(failure)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: the instance is ours, and the driver keeps it until its launches have ended.
            unsafe { sys::cuGraphExecDestroy(self.instance as _) };
        }
    }
}
