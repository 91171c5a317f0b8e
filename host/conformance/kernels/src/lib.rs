//! CUDA work that stands in for an application in Tutti's checks and benchmarks: slow kernels,
//! producers, consumers, matrix products and events, on the streams that batches are ordered on.
//!
//! Its Rust API is internal to Tutti, and may change in any release.
#![allow(unsafe_code)]

mod event;
mod graph;

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, DriverError, result, sys};
pub use event::Event;
pub use graph::Graph;
use tutti::{Code, Error, Memory, MemoryKind, Result, StorageRuntime, Stream};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const THREADS: u32 = 1024;
const BLOCKS: u32 = 64;

/// The kernels, loaded into a GPU's primary context. Clones share them.
///
/// Calls make that context the calling thread's current one.
#[derive(Clone)]
pub struct Kernels(Arc<Module>);

struct Module {
    context: Arc<CudaContext>,
    raw: usize,
    /// Looked up at once, since a lazy load could wait for running kernels.
    functions: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Function {
    Spin,
    Fill,
    Copy,
    Gemm,
}

fn failure(error: DriverError) -> Error {
    Code::DeviceError.error(format!("a CUDA call failed: {:?}; check `nvidia-smi`", error.0))
}

/// The `length` bytes that [`Kernels::fill`] writes for `seed`.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let byte = |at: u64| {
        let counter = seed.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(at + 1);
        let mixed = counter.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 56) as u8
    };
    (0..length as u64).map(byte).collect()
}

impl Kernels {
    /// Loads the kernels on GPU `accel_id`. With no such GPU, gives [`Code::NotFound`].
    pub fn new(accel_id: i32) -> Result<Self> {
        if !tutti::accelerators()?.iter().any(|gpu| gpu.id == accel_id) {
            return Err(
                Code::NotFound.error(format!("there is no GPU {accel_id}; see `nvidia-smi`"))
            );
        }
        let context = CudaContext::new(accel_id as usize).map_err(failure)?;
        // SAFETY: the context is current, and the text ends with a NUL.
        let raw = unsafe { result::module::load_data(PTX.as_ptr().cast()) }.map_err(failure)?;
        let mut module = Module { context, raw: raw as usize, functions: Vec::new() };
        for name in [c"spin", c"fill", c"copy", c"gemm"] {
            // SAFETY: the module was just loaded.
            let function = unsafe { result::module::get_function(raw, name.into()) };
            module.functions.push(function.map_err(failure)? as usize);
        }
        Ok(Self(Arc::new(module)))
    }

    /// Keeps `stream` busy for `time`.
    pub fn spin(&self, stream: &Stream, time: Duration) -> Result<()> {
        // SAFETY: this kernel touches no memory.
        unsafe { self.launch(Function::Spin, stream, (1, 1), [time.as_nanos() as u64]) }
    }

    /// Writes [`pattern`] to `to`, in stream order.
    ///
    /// # Safety
    ///
    /// The GPU must be free to write that range until the stream has passed this point.
    pub unsafe fn fill(
        &self,
        stream: &Stream,
        to: *mut u8,
        length: usize,
        seed: u64,
    ) -> Result<()> {
        let arguments = [to as u64, length as u64, seed];
        // SAFETY: the caller vouches for the range.
        unsafe { self.launch(Function::Fill, stream, (BLOCKS, THREADS), arguments) }
    }

    /// Copies bytes with a kernel, in stream order.
    ///
    /// # Safety
    ///
    /// The GPU must be free to read `from` and write `to` until the stream has passed this point.
    pub unsafe fn copy(
        &self,
        stream: &Stream,
        from: *const u8,
        to: *mut u8,
        length: usize,
    ) -> Result<()> {
        let arguments = [from as u64, to as u64, length as u64];
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.launch(Function::Copy, stream, (BLOCKS, THREADS), arguments) }
    }

    /// Makes two `n` x `n` matrices to multiply, in the device memory of `runtime`.
    pub fn gemm(&self, runtime: &StorageRuntime, n: usize) -> Result<Gemm> {
        let bytes = n.saturating_mul(n).saturating_mul(3 * size_of::<f32>());
        let mut matrices = runtime.allocate(bytes, MemoryKind::Device)?;
        let inputs = pattern(1, 2 * n * n).into_iter().map(|byte| f32::from(byte) / 256.0);
        matrices.copy_from(0, &inputs.flat_map(f32::to_ne_bytes).collect::<Vec<_>>())?;
        Ok(Gemm { kernels: self.clone(), matrices, n })
    }

    /// Makes an event.
    pub fn event(&self) -> Result<Event> {
        Event::new(&self.0.context)
    }

    /// Records what `work` puts on `stream`, and runs none of it.
    pub fn capture(&self, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        Graph::capture(&self.0.context, stream, work)
    }

    /// Waits for every stream of the context, as `cudaDeviceSynchronize` does.
    pub fn synchronize(&self) -> Result<()> {
        self.0.context.synchronize().map_err(failure)
    }

    /// # Safety
    ///
    /// `arguments` must be the function's, and any memory that they name must be the kernel's to use.
    unsafe fn launch<const N: usize>(
        &self,
        function: Function,
        stream: &Stream,
        (blocks, threads): (u32, u32),
        mut arguments: [u64; N],
    ) -> Result<()> {
        self.0.context.bind_to_thread().map_err(failure)?;
        let (function, stream) = (self.0.functions[function as usize] as _, stream.as_raw().cast());
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        // SAFETY: the caller vouches for the arguments, each of which is 64 bits wide.
        unsafe {
            result::launch_kernel(
                function,
                (blocks, 1, 1),
                (threads, 1, 1),
                0,
                stream,
                &mut pointers,
            )
        }
        .map_err(failure)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // Kernels may still be running. A context that has failed has nothing left to unload.
        if self.context.synchronize().is_ok() {
            // SAFETY: the module is ours, and none of its kernels runs.
            unsafe { sys::cuModuleUnload(self.raw as _) };
        }
    }
}

/// A matrix product that stands in for one layer of a model.
pub struct Gemm {
    kernels: Kernels,
    matrices: Memory,
    n: usize,
}

impl Gemm {
    /// Multiplies on `sms` multiprocessors: once, and again until `at_least` has passed.
    pub fn run(&self, stream: &Stream, sms: u32, at_least: Duration) -> Result<()> {
        let arguments = [self.matrices.as_ptr() as u64, self.n as u64, at_least.as_nanos() as u64];
        // SAFETY: the memory holds three matrices and has no other use. Freeing it waits for kernels.
        unsafe { self.kernels.launch(Function::Gemm, stream, (sms.max(1), THREADS), arguments) }
    }
}
