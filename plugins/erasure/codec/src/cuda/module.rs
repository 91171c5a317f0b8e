//! The kernels, loaded into a context.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::launch::{KERNELS, Product, THREADS};
use crate::{ErrorKind, Result};

const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");

/// CUDA handles are stored as integers so that this is `Send` and `Sync`. Any thread may use them.
pub(super) struct Module {
    context: Arc<CudaContext>,
    raw: usize,
    /// Looked up at load, since a lazy lookup could block until running kernels finish.
    kernels: [usize; KERNELS.len()],
}

/// Opens a GPU's primary context. It checks for a driver first, as cudarc panics without one.
pub(super) fn context(ordinal: usize) -> Result<Arc<CudaContext>> {
    // SAFETY: loading NVIDIA's driver library has no conditions.
    let present = unsafe { sys::is_culib_present() };
    let count = if present { CudaContext::device_count().unwrap_or(0) } else { 0 };
    if ordinal >= count as usize {
        return Err(ErrorKind::Unsupported.error(format!(
            "there is no GPU {ordinal}: {count} were found; see `nvidia-smi`, or use host memory"
        )));
    }
    Ok(CudaContext::new(ordinal)?)
}

impl Module {
    pub(super) fn load(context: &Arc<CudaContext>) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the context is current, and the text ends with a NUL.
        let raw = unsafe { result::module::load_data(PTX.as_ptr().cast()) }?;
        let mut module = Self { context: context.clone(), raw: raw as usize, kernels: [0; _] };
        for (kernel, name) in module.kernels.iter_mut().zip(KERNELS) {
            // SAFETY: the module was just loaded.
            *kernel = unsafe { result::module::get_function(raw, name.into()) }? as usize;
        }
        Ok(module)
    }

    /// # Safety
    ///
    /// `stream` must be of this context. Until it has passed this point, the GPU must be free to
    /// read the product's sources and write its targets, which overlap nothing.
    pub(super) unsafe fn run(&self, stream: &CudaStream, product: &Product) -> Result<()> {
        self.context.bind_to_thread()?;
        product.launches(|kernel, grid, arguments| {
            // SAFETY: each kernel takes one `Arguments`, which the driver copies, and touches only
            // the blocks that they name.
            Ok(unsafe {
                result::launch_kernel(
                    self.kernels[kernel] as _,
                    (grid, 1, 1),
                    (THREADS, 1, 1),
                    0,
                    stream.cu_stream(),
                    &mut [std::ptr::from_mut(arguments).cast()],
                )
            }?)
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // Kernels may still be running. A context that has failed has nothing left to unload.
        if self.context.synchronize().is_ok() {
            // SAFETY: the module is ours, and none of its kernels runs.
            let _ = unsafe { result::module::unload(self.raw as _) };
        }
    }
}
