//! The engine for blocks in an NVIDIA GPU's memory, with the `cuda` feature.
//!
//! The driver is loaded at run time, so building needs no CUDA toolkit. Blocks are [`cudarc`]'s
//! slices or views. They may have any length and address, and are fastest at multiples of 16.
//! This module follows cudarc's version, and is outside the promise of compatibility.
//!
//! ```no_run
//! use tutti_ec::{Codec, Matrix, cuda::Gpu};
//!
//! let (codec, gpu) = (Codec::new(2, 1, Matrix::Cauchy)?, Gpu::open(0)?);
//! let stream = gpu.stream();
//! let data = [stream.clone_htod(b"left")?, stream.clone_htod(b"over")?];
//! let mut parity = [stream.alloc_zeros::<u8>(4)?];
//! gpu.create(&codec, &data, &mut parity)?;
//! let bytes = stream.clone_dtoh(&parity[0])?;
//! # Ok::<(), tutti_ec::Error>(())
//! ```

mod launch;
mod module;

use std::fmt;
use std::sync::Arc;

pub use cudarc;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError};

use crate::blocks::common_length;
use crate::{Capabilities, Change, Codec, Error, ErrorKind, Multiplier, Result, Task};
use launch::{BLOCK_BYTES_MAX, Product};
use module::Module;

/// Runs the tasks of any [`Codec`] or [`Multiplier`] on a stream, with the same results as the host.
///
/// A call returns once its work is queued. It allocates no device memory and waits for nothing.
#[derive(Clone)]
pub struct Gpu {
    module: Arc<Module>,
    stream: Arc<CudaStream>,
}

impl Gpu {
    /// Uses the default stream of a GPU. With no such GPU or no driver, gives
    /// [`ErrorKind::Unsupported`].
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::on_stream(module::context(ordinal)?.default_stream())
    }

    /// Loads the kernels into the context of `stream`, and queues all work there.
    pub fn on_stream(stream: Arc<CudaStream>) -> Result<Self> {
        Ok(Self { module: Arc::new(Module::load(stream.context())?), stream })
    }

    /// The stream that the work is queued on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// What the engine can do, which is everything except checksums.
    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            tasks: &[Task::Create, Task::Update, Task::Recover, Task::GaloisMul],
            block_bytes_max: BLOCK_BYTES_MAX.try_into().unwrap_or(usize::MAX),
            ..Capabilities::HOST
        }
    }

    /// As [`Codec::create`].
    pub fn create(
        &self,
        codec: &Codec,
        data: &[impl DevicePtr<u8>],
        parity: &mut [impl DevicePtrMut<u8>],
    ) -> Result<()> {
        codec.check_stripe(data.len(), parity.len())?;
        self.galois_mul(&codec.parity, data, parity)
    }

    /// As [`Codec::update`].
    pub fn update(
        &self,
        codec: &Codec,
        changes: &[Change<impl DevicePtr<u8>>],
        parity: &mut [impl DevicePtrMut<u8>],
    ) -> Result<()> {
        codec.check_update(changes, parity.len())?;
        let sources =
            changes.iter().flat_map(|Change { index, old, new }| [(*index, old), (*index, new)]);
        self.run(&codec.parity, sources.collect(), parity.iter_mut().collect(), true)
    }

    /// As [`Codec::recover`].
    pub fn recover(
        &self,
        codec: &Codec,
        present: &[(usize, impl DevicePtr<u8>)],
        wanted: &mut [(usize, impl DevicePtrMut<u8>)],
    ) -> Result<()> {
        let (pattern, matrix) = codec.plan_recovery(present, wanted)?;
        let read = present.iter().filter(|(index, _)| pattern.read.contains(*index));
        let sources = read.map(|(index, block)| (pattern.read.rank(*index), block));
        let mut wanted: Vec<_> = wanted.iter_mut().collect();
        wanted.sort_unstable_by_key(|(index, _)| *index);
        let targets = wanted.into_iter().map(|(_, block)| block);
        self.run(&matrix, sources.collect(), targets.collect(), false)
    }

    /// As [`Multiplier::galois_mul`].
    pub fn galois_mul(
        &self,
        matrix: &Multiplier,
        sources: &[impl DevicePtr<u8>],
        products: &mut [impl DevicePtrMut<u8>],
    ) -> Result<()> {
        matrix.check_lists(sources.len(), products.len())?;
        self.run(matrix, sources.iter().enumerate().collect(), products.iter_mut().collect(), false)
    }

    #[allow(unsafe_code)]
    fn run(
        &self,
        matrix: &Multiplier,
        sources: Vec<(usize, &impl DevicePtr<u8>)>,
        targets: Vec<&mut impl DevicePtrMut<u8>>,
        accumulate: bool,
    ) -> Result<()> {
        let read = sources.iter().map(|&(_, block)| block as &dyn DeviceSlice<u8>);
        let length = self.checked_length(read.chain(targets.iter().map(|block| &**block as _)))?;
        // Dropping these guards makes other streams that use the blocks wait for our launches.
        let mut uses = Vec::with_capacity(sources.len() + targets.len());
        let mut address = |(address, in_use)| {
            uses.push(in_use);
            address
        };
        let stream = &*self.stream;
        let sources =
            sources.into_iter().map(|(at, block)| (at, address(block.device_ptr(stream))));
        let sources = &sources.collect::<Vec<_>>();
        let targets = targets.into_iter().map(|block| address(block.device_ptr_mut(stream)));
        let targets = &targets.collect::<Vec<_>>();
        // SAFETY: the blocks are `length` long and in the module's context, the targets are borrowed
        // mutably, and cudarc orders each block's later uses, and its release, after `uses`.
        unsafe {
            self.module.run(stream, &Product { matrix, sources, targets, length, accumulate })
        }
    }

    /// Checks that the blocks are in our context and have one length, and returns that length.
    fn checked_length<'a>(
        &self,
        blocks: impl Iterator<Item = &'a dyn DeviceSlice<u8>> + Clone,
    ) -> Result<u64> {
        let own = self.stream.context();
        if blocks.clone().any(|block| block.stream().context().cu_ctx() != own.cu_ctx()) {
            return Err(ErrorKind::Device.error(format!(
                "a block belongs to another GPU or context; copy it to that of GPU {}",
                own.ordinal()
            )));
        }
        match common_length(blocks.map(DeviceSlice::len))? as u64 {
            length @ ..=BLOCK_BYTES_MAX => Ok(length),
            length => Err(ErrorKind::BlockLength.error(format!(
                "the blocks have {length} bytes; code at most {BLOCK_BYTES_MAX} at a time"
            ))),
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.stream.context().ordinal())
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        ErrorKind::Device.error(format!("a CUDA call failed: {:?}; check `nvidia-smi`", error.0))
    }
}
