//! A graph that a stream is capturing.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUgraph, CUstream, CUstreamCaptureStatus as Status};
use tutti_os::thread::spawn;

use super::driver::{check, output};
use crate::{Code, Result};

type Kept = Box<dyn Send>;

pub(crate) struct Capture(CUgraph);

impl Capture {
    /// # Safety
    ///
    /// `stream` must be live, and its context current. The result is good until the capture ends.
    pub(super) unsafe fn of(stream: CUstream) -> Result<Option<Self>> {
        let (mut graph, id, nodes, count) = (null_mut(), null_mut(), null_mut(), null_mut());
        // SAFETY: the caller vouches for the stream. The call fills its output, and skips nulls.
        let status = unsafe {
            let get =
                |out| sys::cuStreamGetCaptureInfo_v2(stream, out, id, &mut graph, nodes, count);
            output("cannot use the stream", get)
        }?;
        match status {
            Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some(Self(graph))),
            _ => Err(Code::InvalidArgument.error("the stream's capture has failed; end it")),
        }
    }

    /// Keeps `value` until the graph, every copy and instance of it, and their launches are gone.
    /// The context must be current.
    pub(crate) fn keep(&self, value: Kept) -> Result<()> {
        let action = "cannot tie the batch to the graph";
        let value = Box::into_raw(Box::new(value)).cast();
        let no_wait = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the driver passes `value` to `drop_kept` once, and the graph is being captured. After
        // a failure the value leaks.
        unsafe {
            let create = |out| sys::cuUserObjectCreate(out, value, Some(drop_kept), 1, no_wait);
            check(action, sys::cuGraphRetainUserObject(self.0, output(action, create)?, 1, moved))
        }
    }
}

/// The driver's callback thread must make no CUDA call, so this drops the value on another thread.
unsafe extern "C" fn drop_kept(value: *mut c_void) {
    let address = value as usize;
    // SAFETY: this is the box that `keep` made. If no thread starts, it leaks.
    let work = move || drop(unsafe { Box::from_raw(address as *mut Kept) });
    let _ = spawn("tutti-graph", work);
}
