//! CUDA work that stands in for an application in Tutti's checks and benchmarks: slow kernels,
//! producers, consumers, matrix products and events, on the streams that batches are ordered on.
//!
//! Its Rust API is internal to Tutti, and may change in any release.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaEvent, DriverError, result, sys};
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
    /// Indexed by [`Function`]. All are loaded early: a lazy load could wait for running kernels.
    functions: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Function {
    Spin,
    Fill,
    Copy,
    Gemm,
}

fn cuda_error(error: DriverError) -> Error {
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
            let message = format!("there is no GPU {accel_id}; see `nvidia-smi`");
            return Err(Code::NotFound.error(message));
        }
        let context = CudaContext::new(accel_id as usize).map_err(cuda_error)?;
        // SAFETY: the context is current, and the text ends with a NUL.
        let raw = unsafe { result::module::load_data(PTX.as_ptr().cast()) }.map_err(cuda_error)?;
        let mut module = Module { context, raw: raw as usize, functions: Vec::new() };
        for name in [c"spin", c"fill", c"copy", c"gemm"] {
            // SAFETY: the module was just loaded.
            let function = unsafe { result::module::get_function(raw, name.into()) };
            module.functions.push(function.map_err(cuda_error)? as usize);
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
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
        self.0.context.new_event(Some(flags)).map(Event).map_err(cuda_error)
    }

    /// Records what `work` puts on `stream` as a CUDA graph, and runs none of it.
    pub fn capture(&self, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.0.context.bind_to_thread().map_err(cuda_error)?;
        let (stream, mut instance) = (stream.as_raw().cast(), std::ptr::null_mut());
        // SAFETY: the borrow keeps the stream alive, and the graph is ours until it is destroyed.
        unsafe {
            // In this mode, which PyTorch uses, an unsafe call on any thread fails the capture.
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            result::stream::begin_capture(stream, mode).map_err(cuda_error)?;
            let recorded = work();
            let graph = result::stream::end_capture(stream).map_err(cuda_error)?;
            let instantiated = recorded.and_then(|()| {
                let status = sys::cuGraphInstantiateWithFlags(&mut instance, graph, 0);
                status.result().map_err(cuda_error)
            });
            sys::cuGraphDestroy(graph);
            instantiated?;
        }
        Ok(Graph { context: self.0.context.clone(), instance: instance as usize })
    }

    /// Waits for every stream of the context, as `cudaDeviceSynchronize` does.
    pub fn synchronize(&self) -> Result<()> {
        self.0.context.synchronize().map_err(cuda_error)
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
        self.0.context.bind_to_thread().map_err(cuda_error)?;
        let (function, stream) = (self.0.functions[function as usize] as _, stream.as_raw().cast());
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        let (grid, block) = ((blocks, 1, 1), (threads, 1, 1));
        // SAFETY: the caller vouches for the arguments, each of which is 64 bits wide.
        unsafe { result::launch_kernel(function, grid, block, 0, stream, &mut pointers) }
            .map_err(cuda_error)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // Wait for running kernels first. If the context has failed, nothing is left to unload.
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
    /// Multiplies on `sms` multiprocessors, at least once, and repeats until `at_least` has passed.
    pub fn run(&self, stream: &Stream, sms: u32, at_least: Duration) -> Result<()> {
        let arguments = [self.matrices.as_ptr() as u64, self.n as u64, at_least.as_nanos() as u64];
        // SAFETY: the memory holds three matrices and has no other use. Freeing it waits for kernels.
        unsafe { self.kernels.launch(Function::Gemm, stream, (sms.max(1), THREADS), arguments) }
    }
}

/// Marks a point in one stream, for other streams or the host to wait for.
pub struct Event(CudaEvent);

impl Event {
    /// Records the event after the work that is on `stream` now.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        self.0.context().bind_to_thread().map_err(cuda_error)?;
        // SAFETY: the borrows keep the event and the stream alive.
        unsafe { result::event::record(self.0.cu_event(), stream.as_raw().cast()) }
            .map_err(cuda_error)
    }

    /// Makes later work on `stream` wait for the event, as last recorded.
    pub fn make_stream_wait(&self, stream: &Stream) -> Result<()> {
        self.0.context().bind_to_thread().map_err(cuda_error)?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the borrows keep the event and the stream alive.
        unsafe { result::stream::wait_event(stream.as_raw().cast(), self.0.cu_event(), flags) }
            .map_err(cuda_error)
    }

    /// Blocks until the stream has reached the event, as last recorded.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize().map_err(cuda_error)
    }

    /// Waits for both events, and returns the time from `earlier` to this one.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let milliseconds = earlier.0.elapsed_ms(&self.0).map_err(cuda_error)?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0))
    }
}

/// A CUDA graph: work that [`Kernels::capture`] recorded, ready to be replayed.
pub struct Graph {
    context: Arc<CudaContext>,
    instance: usize,
}

impl Graph {
    /// Puts the work on `stream`.
    ///
    /// # Safety
    ///
    /// The safety conditions of every captured kernel must hold again.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        self.context.bind_to_thread().map_err(cuda_error)?;
        // SAFETY: the borrows keep both alive, and the caller vouches for the work.
        unsafe { result::graph::launch(self.instance as _, stream.as_raw().cast()) }
            .map_err(cuda_error)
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
