//! Loading and launching the runtime's kernels.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use cudarc::driver::result::launch_kernel;
use cudarc::driver::sys::{self, CUstream};

use super::ring::control_block::Launch;
use crate::Result;
use crate::cuda::device::Device;
use crate::cuda::driver::check;

const PTX: &str = concat!(include_str!("ring/kernel.ptx"), "\0");

/// The threads in a thread block, as fixed by `kernel.cu`.
const THREADS: u32 = 512;

pub(crate) struct Kernel {
    device: Arc<Device>,
    module: usize,
    ring: usize,
    copy: usize,
}

impl Kernel {
    /// Loads the kernels now, since loading at the first launch could wait for the application's.
    pub(crate) fn load(device: &Arc<Device>) -> Result<Self> {
        let action = "cannot load the runtime's kernel";
        // SAFETY: the text ends with a NUL, and the call fills its output.
        let module =
            unsafe { device.get(action, |out| sys::cuModuleLoadData(out, PTX.as_ptr().cast())) }?;
        let mut kernel = Self { device: device.clone(), module: module as usize, ring: 0, copy: 0 };
        let function = |name: &CStr| {
            // SAFETY: the module was just loaded, and the call fills its output.
            unsafe {
                device.get(action, |out| sys::cuModuleGetFunction(out, module, name.as_ptr()))
            }
        };
        kernel.ring = function(c"tutti_ring")? as usize;
        kernel.copy = function(c"tutti_copy")? as usize;
        Ok(kernel)
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of this context. Everything that `launch` points to must stay
    /// valid until the kernel has marked its run ended, or has failed. `blocks` must be the
    /// control block's `thread_blocks`.
    pub(crate) unsafe fn launch(
        &self,
        stream: CUstream,
        blocks: u32,
        mut launch: Launch,
    ) -> Result<()> {
        // SAFETY: the kernel's one parameter is a `Launch`, and the caller vouches for the rest.
        unsafe { self.start(self.ring, stream, blocks, &mut [(&raw mut launch).cast()]) }
    }

    /// Copies the `segments` that the table at the device address `table` lists, in `blocks` blocks
    /// at most. Each segment is a source, a destination and a length.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this context. The table and its ranges must stay valid
    /// until the kernel has ended, and each pair of addresses must be equal modulo 16. No block may
    /// get more segments than a slot of the ring has.
    pub(crate) unsafe fn copy(
        &self,
        stream: CUstream,
        mut table: usize,
        segments: u32,
        blocks: u32,
    ) -> Result<()> {
        let per_block = segments.div_ceil(blocks);
        let (mut words, mut words_per_block) = (3 * segments, 3 * per_block);
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut table).cast(), (&raw mut words).cast(), (&raw mut words_per_block).cast()];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the rest.
        unsafe { self.start(self.copy, stream, segments.div_ceil(per_block), &mut arguments) }
    }

    unsafe fn start(
        &self,
        function: usize,
        stream: CUstream,
        blocks: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (grid, block) = ((blocks, 1, 1), (THREADS, 1, 1));
        self.device.enter(|| {
            // SAFETY: the caller passes the function's parameters, which the driver copies here.
            let launched =
                unsafe { launch_kernel(function as _, grid, block, 0, stream, arguments) };
            launched.or_else(|error| check("cannot launch the batch", error.0))
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and every launch has finished with its control block.
        self.device.release(|| unsafe { sys::cuModuleUnload(self.module as _) });
    }
}
