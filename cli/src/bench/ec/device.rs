//! Stripes in a GPU's memory.

use tutti::{ByteSize, Code, Error, Result};
use tutti_ec::cuda::Gpu;
use tutti_ec::cuda::cudarc::driver::{CudaSlice, DriverError};
use tutti_ec::{Change, ErrorKind};

use super::case::{Case, POISON, Stripes, Task, Workload};
use crate::bench::system::{self, System};
use crate::ec::error;
use crate::failure::{Failure, Outcome};

fn failed(failure: DriverError) -> Error {
    error(failure.into())
}

/// Opens a GPU that has `needed_bytes` free, and notes it in `system`.
pub(super) fn open(id: u16, needed_bytes: u64, system: &mut System) -> Outcome<Gpu> {
    let gpu = Gpu::open(id.into()).map_err(|failure| match failure.kind() {
        ErrorKind::Unsupported => Failure::Skipped(failure.to_string()),
        _ => error(failure).into(),
    })?;
    let context = gpu.stream().context();
    let (free, total) = context.mem_get_info().map_err(failed)?;
    if needed_bytes > free as u64 {
        return Err(Failure::Error(Code::ResourceExhausted.error(format!(
            "the benchmark needs {} on the GPU, and {} is free; lower --size or --block-size",
            ByteSize(needed_bytes),
            ByteSize(free as u64)
        ))));
    }
    let name = context.name().map_err(failed)?;
    system.gpu = Some(system::Gpu { id: id.into(), name, memory_bytes: total as u64 });
    Ok(gpu)
}

pub(super) struct Device<'a> {
    gpu: Gpu,
    workload: &'a Workload,
    /// Each with the K blocks of its output.
    stripes: Vec<(CudaSlice<u8>, Vec<CudaSlice<u8>>)>,
    copy: CudaSlice<u8>,
}

impl<'a> Device<'a> {
    pub(super) fn new(gpu: Gpu, workload: &'a Workload, stripes: usize) -> Result<Self> {
        let stream = gpu.stream();
        let stripe = |_| {
            let output = (0..workload.codec.parity_blocks())
                .map(|_| stream.alloc_zeros(workload.block_bytes));
            Ok((stream.clone_htod(&workload.stripe)?, output.collect::<Result<_, _>>()?))
        };
        let stripes = (0..stripes).map(stripe).collect::<Result<_, _>>().map_err(failed)?;
        let copy = stream.alloc_zeros(workload.stripe.len()).map_err(failed)?;
        Ok(Self { gpu, workload, stripes, copy })
    }
}

impl Stripes for Device<'_> {
    /// Enough that the GPU is seldom idle.
    const CALLS_PER_WAIT: usize = 32;

    fn poison(&mut self, count: usize) -> Result<()> {
        let poison = vec![POISON; self.workload.block_bytes];
        for output in self.stripes[..count].iter_mut().flat_map(|(_, output)| output) {
            self.gpu.stream().memcpy_htod(&poison, output).map_err(failed)?;
        }
        self.gpu.stream().memset_zeros(&mut self.copy).map_err(failed)?;
        self.wait()
    }

    fn call(&mut self, case: &Case, stripe: usize) -> Result<()> {
        let (gpu, Workload { codec, block_bytes, .. }) = (&self.gpu, self.workload);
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
                // One long copy, so that the gaps between short ones do not lower the bound.
                gpu.stream().memcpy_dtod(stripe, &mut self.copy).map_err(Into::into)
            }
            _ => gpu.create(codec, &Vec::from_iter((0..n).map(block)), output),
        }
        .map_err(error)
    }

    fn wait(&mut self) -> Result<()> {
        self.gpu.stream().synchronize().map_err(failed)
    }

    fn holds(&self, task: Task, stripe: usize, expected: &[u8]) -> Result<bool> {
        let output = if task == Task::Copy {
            std::slice::from_ref(&self.copy)
        } else {
            &self.stripes[stripe].1
        };
        for (block, expected) in output.iter().zip(expected.chunks(output[0].len())) {
            let found = self.gpu.stream().clone_dtoh(block).map_err(failed)?;
            self.gpu.stream().synchronize().map_err(failed)?;
            if found != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
