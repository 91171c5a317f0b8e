//! A GPU's primary context, which the runtime shares with the application.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult, CUstream};

use super::driver::{check, find_device, output};
use crate::Result;

pub(crate) struct Device {
    pub(crate) ordinal: i32,
    device: CUdevice,
    pub(super) context: CUcontext,
    /// For the runtime's own copies, so that they wait for none of the application's work.
    stream: CUstream,
    keeps_context: AtomicBool,
}

// SAFETY: the driver's handles may be used from any thread, and by several at once.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    pub(crate) fn open(ordinal: i32) -> Result<Arc<Self>> {
        let device = find_device(ordinal)?;
        // SAFETY: `device` is valid, and the call fills its output.
        let context = unsafe {
            output("cannot open the GPU", |out| sys::cuDevicePrimaryCtxRetain(out, device))
        }?;
        let mut opened =
            Self { ordinal, device, context, stream: null_mut(), keeps_context: false.into() };
        opened.stream = opened.new_stream()?;
        Ok(Arc::new(opened))
    }

    /// Runs `call` with this context current, then puts the caller's back.
    ///
    /// By default, a call that frees, pins or waits fails while any other thread is capturing a
    /// graph, and invalidates that capture. The runtime's calls never touch a capturing stream, so
    /// this also relaxes the thread's capture mode.
    pub(crate) fn enter<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained while `self` lives.
        check("cannot use the GPU", unsafe { sys::cuCtxPushCurrent_v2(self.context) })?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is valid to read and write.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        let result = call();
        // SAFETY: these restore the caller's mode and context, through valid pointers.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            sys::cuCtxPopCurrent_v2(&mut null_mut());
        }
        result
    }

    /// Makes one driver call in this context. `action` starts its error message.
    pub(crate) fn call(&self, action: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.enter(|| check(action, call()))
    }

    /// As [`call`](Self::call), but returns the value that `call` stores through its pointer.
    ///
    /// # Safety
    ///
    /// `call` must store a valid `T` whenever it reports success.
    pub(crate) unsafe fn get<T>(
        &self,
        action: &str,
        call: impl FnOnce(*mut T) -> CUresult,
    ) -> Result<T> {
        // SAFETY: the caller makes the same promise.
        self.enter(|| unsafe { output(action, call) })
    }

    /// Makes the context last as long as the process.
    pub(super) fn keep_context(&self) {
        self.keeps_context.store(true, Relaxed);
    }

    /// Runs a call that frees a CUDA object. If it fails, the object is gone with its context.
    pub(crate) fn release(&self, call: impl FnOnce() -> CUresult) {
        if let Err(error) = self.call("cannot release a CUDA object", call) {
            tracing::debug!("{error}");
        }
    }

    pub(super) fn new_stream(&self) -> Result<CUstream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call fills its output.
        unsafe { self.get("cannot make a stream", |out| sys::cuStreamCreate(out, flags)) }
    }

    /// Lets `enqueue` put work on the runtime's own stream, and waits for that work.
    pub(crate) fn run(
        &self,
        action: &str,
        enqueue: impl FnOnce(CUstream) -> CUresult,
    ) -> Result<()> {
        self.enter(|| {
            check(action, enqueue(self.stream))?;
            // SAFETY: the stream lives as long as `self`.
            check(action, unsafe { sys::cuStreamSynchronize(self.stream) })
        })
    }

    /// # Safety
    ///
    /// `address` must be device memory for the length of `bytes`, which nothing else is using.
    pub(crate) unsafe fn upload(&self, address: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination, and `run` waits while `bytes` is borrowed.
        self.run("cannot copy to the GPU", |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(address as _, bytes.as_ptr().cast(), bytes.len(), stream)
        })
    }

    /// # Safety
    ///
    /// `address` must be device memory for the length of `bytes`.
    pub(crate) unsafe fn download(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and `run` waits while `bytes` is borrowed.
        self.run("cannot copy from the GPU", |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address as _, bytes.len(), stream)
        })
    }

    /// Fails if a kernel fault has killed the context. Only the runtime's own threads call it.
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.enter(|| {
            // SAFETY: the stream lives as long as `self`.
            match unsafe { sys::cuStreamQuery(self.stream) } {
                CUresult::CUDA_ERROR_NOT_READY
                | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                | CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(()),
                state => check("the GPU's context has failed", state),
            }
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.stream.is_null() {
            // SAFETY: the stream is ours, and idle since every use waits.
            self.release(|| unsafe { sys::cuStreamDestroy_v2(self.stream) });
        }
        if !*self.keeps_context.get_mut() {
            // SAFETY: this undoes the retain in `open`, and all that was made there held `self`.
            unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }
}
