//! Stripes in a GPU's memory.

use tutti::{ByteSize, Code, Error, Result};
use tutti_ec::cuda::Gpu;
use tutti_ec::cuda::cudarc::driver::{CudaSlice, DriverError};
use tutti_ec::{Change, ErrorKind};

use super::case::{Case, POISON, Reference, Stripes, Task};
use crate::commands::bench::system::{self, SystemInfo};
use crate::commands::ec::codec::codec_error;
use crate::failure::{CommandResult, Failure};

fn driver_error(error: DriverError) -> Error {
    codec_error(error.into())
}

/// Opens a GPU, checks that it has `needed_bytes` free, and records it in `system`.
pub(super) fn open(id: u16, needed_bytes: u64, system: &mut SystemInfo) -> CommandResult<Gpu> {
    let gpu = Gpu::open(id.into()).map_err(|error| match error.kind() {
        ErrorKind::Unsupported => Failure::Skipped(error.to_string()),
        _ => codec_error(error).into(),
    })?;
    let context = gpu.stream().context();
    let (free, total) = context.mem_get_info().map_err(driver_error)?;
    if needed_bytes > free as u64 {
        return Err(Failure::Error(Code::ResourceExhausted.error(format!(
            "the benchmark needs {} on the GPU, and {} is free; lower --size or --block-size",
            ByteSize(needed_bytes),
            ByteSize(free as u64)
        ))));
    }
    let name = context.name().map_err(driver_error)?;
    system.gpu = Some(system::Gpu { id: id.into(), name, memory_bytes: total as u64 });
    Ok(gpu)
}

pub(super) struct DeviceStripes<'a> {
    gpu: Gpu,
    reference: &'a Reference,
    /// Each stripe, with its K output blocks.
    stripes: Vec<(CudaSlice<u8>, Vec<CudaSlice<u8>>)>,
    copy: CudaSlice<u8>,
}

impl<'a> DeviceStripes<'a> {
    pub(super) fn new(gpu: Gpu, reference: &'a Reference, stripes: usize) -> Result<Self> {
        let stream = gpu.stream();
        let stripe = |_| {
            let output = (0..reference.codec.parity_blocks())
                .map(|_| stream.alloc_zeros(reference.block_bytes));
            Ok((stream.clone_htod(&reference.stripe)?, output.collect::<Result<_, _>>()?))
        };
        let stripes = (0..stripes).map(stripe).collect::<Result<_, _>>().map_err(driver_error)?;
        let copy = stream.alloc_zeros(reference.stripe.len()).map_err(driver_error)?;
        Ok(Self { gpu, reference, stripes, copy })
    }
}

impl Stripes for DeviceStripes<'_> {
    /// Enough queued calls that the GPU is seldom idle.
    const CALLS_PER_WAIT: usize = 32;

    fn poison(&mut self, count: usize) -> Result<()> {
        let poison = vec![POISON; self.reference.block_bytes];
        for output in self.stripes[..count].iter_mut().flat_map(|(_, output)| output) {
            self.gpu.stream().memcpy_htod(&poison, output).map_err(driver_error)?;
        }
        self.gpu.stream().memset_zeros(&mut self.copy).map_err(driver_error)?;
        self.wait()
    }

    fn call(&mut self, case: &Case, stripe: usize) -> Result<()> {
        let (gpu, Reference { codec, block_bytes, .. }) = (&self.gpu, self.reference);
        let (n, k, (stripe, output)) =
            (codec.data_blocks(), codec.parity_blocks(), &mut self.stripes[stripe]);
        let block = |index: usize| stripe.slice(index * block_bytes..(index + 1) * block_bytes);
        match case.task {
            Task::Update => {
                gpu.update(codec, &[Change { index: 0, old: block(0), new: block(1) }], output)
            }
            Task::Recover => gpu.recover(
                codec,
                &Vec::from_iter((k..n + k).map(|index| (index, block(index)))),
                &mut Vec::from_iter(output.iter_mut().map(CudaSlice::as_view_mut).enumerate()),
            ),
            Task::Copy => {
                // Use one large copy, since gaps between small ones would understate the bandwidth.
                gpu.stream().memcpy_dtod(stripe, &mut self.copy).map_err(Into::into)
            }
            _ => gpu.create(codec, &Vec::from_iter((0..n).map(block)), output),
        }
        .map_err(codec_error)
    }

    fn wait(&mut self) -> Result<()> {
        self.gpu.stream().synchronize().map_err(driver_error)
    }

    fn output_matches(&self, task: Task, stripe: usize, expected: &[u8]) -> Result<bool> {
        let output = match task {
            Task::Copy => std::slice::from_ref(&self.copy),
            _ => &self.stripes[stripe].1,
        };
        for (block, expected) in output.iter().zip(expected.chunks(output[0].len())) {
            let found = self.gpu.stream().clone_dtoh(block).map_err(driver_error)?;
            self.gpu.stream().synchronize().map_err(driver_error)?;
            if found != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
