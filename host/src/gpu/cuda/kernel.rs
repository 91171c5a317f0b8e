//! Loading and launching the ring's kernel.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};

use super::Device;
use super::driver::{check, output};
use crate::Result;
use crate::gpu::ring::Launch;

const PTX: &str = concat!(include_str!("../ring/kernel.ptx"), "\0");

/// Fixed by the kernel.
const THREADS: u32 = 512;

pub(crate) struct Kernel {
    device: Arc<Device>,
    module: usize,
    function: usize,
}

impl Kernel {
    /// Loads it now, since loading at the first launch could wait for the application's kernels.
    pub(crate) fn load(device: &Arc<Device>) -> Result<Self> {
        let action = "cannot load the runtime's kernel";
        // SAFETY: the text ends with a NUL, and the call fills its output.
        let module = device.enter(|| unsafe {
            output(action, |out| sys::cuModuleLoadData(out, PTX.as_ptr().cast()))
        })?;
        let mut kernel = Self { device: device.clone(), module: module as usize, function: 0 };
        // SAFETY: the module was just loaded, and the call fills its output.
        kernel.function = device.enter(|| unsafe {
            output(action, |out| sys::cuModuleGetFunction(out, module, c"tutti_ring".as_ptr()))
        })? as usize;
        Ok(kernel)
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of this context. Everything that `launch` points to must stay
    /// valid until the kernel has marked its run ended, or has failed. `blocks` is the board's.
    pub(crate) unsafe fn launch(
        &self,
        stream: CUstream,
        blocks: u32,
        mut launch: Launch,
    ) -> Result<()> {
        let mut arguments = [(&raw mut launch).cast()];
        let (function, arguments) = (self.function as _, arguments.as_mut_ptr());
        self.device.enter(|| {
            // SAFETY: the kernel's one parameter is a `Launch`, which the driver copies here.
            let launched = unsafe {
                sys::cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    null_mut(),
                )
            };
            check("cannot launch the batch", launched)
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and every launch has finished its board.
        self.device.release(|| unsafe { sys::cuModuleUnload(self.module as _) });
    }
}
