//! Runs `kernel.cu`, which describes the form of its numbers and the order of its constants.
#![allow(unsafe_code)]

use std::sync::Arc;

use blstrs::Scalar;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg, sys,
};
use neptune::Arity;
use neptune::poseidon::PoseidonConstants;
use tutti_sdk::{Code, Error, Result};

use super::Preimages;
use crate::{NODE_BYTES, Node};

// These match `kernel.cu`.
const THREADS: u32 = 64;
const LIMBS: usize = 9;
const LIMB_BITS: usize = 29;
const PADDED_LIMBS: usize = 12;

/// The first driver that takes the version of `kernel.ptx`.
const DRIVER_VERSION_MIN: i32 = 12_080;

fn failed(error: DriverError) -> Error {
    Code::DeviceError.error(format!("the GPU failed: {error}; see `nvidia-smi`, or pass --no-gpu"))
}

/// One arity's constants, as the kernel reads them.
pub(super) struct Constants {
    arity: usize,
    partial_rounds: u32,
    limbs: Vec<u32>,
}

impl Constants {
    pub(super) fn new<A: Arity<Scalar>>(constants: &PoseidonConstants<Scalar, A>) -> Self {
        let width = constants.width();
        let radix = (0..LIMBS * LIMB_BITS).fold(Scalar::from(1), |power, _| power + power);
        let mut keys = constants.compressed_round_constants.iter().copied();
        let zeros = std::iter::repeat(Scalar::from(0));
        let mut keys = (&mut keys).chain(zeros);
        let mut all = vec![radix, constants.domain_tag + keys.next().unwrap_or_default()];
        all.extend(keys.by_ref().take(width - 1));
        let first_partial = constants.half_full_rounds;
        for round in 0..constants.full_rounds + constants.partial_rounds {
            let partial = round.checked_sub(first_partial);
            if let Some(sparse) = partial.and_then(|at| constants.sparse_matrixes.get(at)) {
                all.extend(keys.next().iter().chain(&sparse.w_hat).chain(&sparse.v_rest));
                continue;
            }
            all.extend(keys.by_ref().take(width));
            // neptune multiplies by this one from the right. The MDS matrix is symmetric.
            let is_before_partial = round + 1 == first_partial;
            let matrix = match is_before_partial {
                true => &constants.pre_sparse_matrix,
                false => &constants.mds_matrices.m,
            };
            all.extend((0..width).flat_map(|output| matrix.iter().map(move |row| row[output])));
        }
        let limbs = all.into_iter().flat_map(|value| limbs(value * radix)).collect();
        Self { arity: width - 1, partial_rounds: constants.partial_rounds as u32, limbs }
    }
}

fn limbs(value: Scalar) -> [u32; PADDED_LIMBS] {
    let (bytes, mut limbs) = (value.to_bytes_le(), [0; PADDED_LIMBS]);
    for bit in 0..8 * NODE_BYTES {
        limbs[bit / LIMB_BITS] |= u32::from(bytes[bit / 8] >> (bit % 8) & 1) << (bit % LIMB_BITS);
    }
    limbs
}

/// The kernel and its constants, loaded on one GPU.
pub(super) struct Gpu {
    context: Arc<CudaContext>,
    name: String,
    kernel: CudaFunction,
    constants: Vec<(Constants, CudaSlice<u32>)>,
}

impl Gpu {
    pub(super) fn open(ordinal: usize, constants: impl FnOnce() -> [Constants; 2]) -> Result<Self> {
        // SAFETY: loading NVIDIA's driver library has no conditions. cudarc panics without it.
        let has_driver = unsafe { sys::is_culib_present() };
        let count = match has_driver.then(CudaContext::device_count) {
            None | Some(Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE))) => 0,
            Some(count) => count.map_err(failed)?,
        };
        if ordinal >= count as usize {
            return Err(Code::NotFound.error(format!(
                "there is no GPU {ordinal}: {count} were found; see `nvidia-smi`, or pass --no-gpu"
            )));
        }
        let mut version = 0;
        // SAFETY: the driver is loaded, and the call fills its output.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(failed)?;
        if version < DRIVER_VERSION_MIN {
            return Err(Code::Unsupported.error(
                "the NVIDIA driver is too old; install one for CUDA 12.8 or later, or pass --no-gpu",
            ));
        }
        let load = || {
            let context = CudaContext::new(ordinal)?;
            // Threads that spun while they waited would take the cores that are labelling.
            context.set_blocking_synchronize()?;
            let module = context.load_module(include_str!("kernel.ptx").into())?;
            let stream = context.default_stream();
            let upload = |it: Constants| stream.clone_htod(&it.limbs).map(|limbs| (it, limbs));
            let constants = constants().map(upload).into_iter().collect::<Result<_, _>>()?;
            stream.synchronize()?;
            let (name, kernel) = (context.name()?, module.load_function("poseidon")?);
            Ok(Self { context, name, kernel, constants })
        };
        load().map_err(failed)
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }
}

/// One thread's stream, and its device memory, which grows to fit the largest call.
pub(super) struct Stream {
    gpu: Arc<Gpu>,
    stream: Arc<CudaStream>,
    input: CudaSlice<u8>,
    output: CudaSlice<u8>,
}

impl Stream {
    pub(super) fn new(gpu: Arc<Gpu>) -> Result<Self> {
        let stream = gpu.context.new_stream().map_err(failed)?;
        let buffer = || stream.alloc_zeros(NODE_BYTES).map_err(failed);
        Ok(Self { input: buffer()?, output: buffer()?, gpu, stream })
    }

    pub(super) fn hash(&mut self, preimages: Preimages<'_>, hashes: &mut [Node]) -> Result<()> {
        self.run(preimages, hashes.as_flattened_mut()).map_err(failed)
    }

    fn run(&mut self, preimages: Preimages<'_>, hashes: &mut [u8]) -> Result<(), DriverError> {
        let Self { gpu, stream, input, output } = self;
        let nodes = preimages.nodes.as_flattened();
        for (buffer, bytes) in [(&mut *input, nodes.len()), (&mut *output, hashes.len())] {
            if buffer.len() < bytes {
                *buffer = stream.alloc_zeros(bytes)?;
            }
        }
        let found = gpu.constants.iter().find(|(host, _)| host.arity == preimages.arity);
        let (Constants { partial_rounds, .. }, limbs) = found.expect("its arity was loaded");
        let Preimages { arity, hash_stride, node_stride, .. } = preimages;
        let [count, arity, hash_stride, node_stride] =
            [hashes.len() / NODE_BYTES, arity, hash_stride, node_stride]
                .map(|number| u32::try_from(number).expect("a call has under 2^32 nodes"));
        stream.memcpy_htod(nodes, &mut input.slice_mut(..nodes.len()))?;
        let mut launch = stream.launch_builder(&gpu.kernel);
        launch.arg(&*input).arg(&mut *output).arg(limbs).arg(&count).arg(&arity);
        launch.arg(partial_rounds).arg(&hash_stride).arg(&node_stride);
        let (grid_dim, block_dim) = ((count.div_ceil(THREADS), 1, 1), (THREADS, 1, 1));
        // SAFETY: these are the kernel's parameters, in order. It reads the nodes of `count`
        // preimages, which `input` now holds, and the constants of their arity. It writes `count`
        // nodes, which `output` has room for.
        unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        stream.synchronize()?;
        stream.memcpy_dtoh(&output.slice(..hashes.len()), hashes)?;
        stream.synchronize()
    }
}
