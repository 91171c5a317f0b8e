//! Copies between a pinned buffer and scattered device memory, beside the application's kernels.
//!
//! The ring's kernel stays on the GPU while a drive works, and slows matrix products by 5% or more.
//! This path avoids that. Long segments go by the copy engines, which take no multiprocessor. With
//! 8 KiB segments those reach only a quarter of the link's rate, so many short segments go by a
//! kernel that lasts only for the copy.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys;

use super::Gpu;
use super::kernel::Kernel;
use super::ring::pool::PinnedBuffer;
use super::ring::slots::{SEGMENT_WORDS, SEGMENTS_MAX};
use crate::Result;
use crate::cuda::device::Device;
use crate::cuda::stream::{Event, Stream};
use crate::op::VECTOR_BYTES;

/// The mean segment length from which the copy engines fill the link.
const ENGINE_SEGMENT_BYTES_MIN: usize = 48 << 10;
/// A kernel may have to wait for the application's, so fewer segments than this are not worth one.
const KERNEL_SEGMENTS_MIN: usize = 256;
const KERNEL_BLOCKS: usize = 8;
const KERNEL_SEGMENTS_MAX: usize = KERNEL_BLOCKS * SEGMENTS_MAX;

pub(crate) struct DeviceCopier {
    device: Arc<Device>,
    kernel: Arc<Kernel>,
    stream: Stream,
    copied: Event,
    table: PinnedBuffer,
}

impl DeviceCopier {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            device: gpu.device.clone(),
            kernel: gpu.kernel.clone(),
            stream: Stream::create_high_priority(&gpu.device)?,
            // A blocking wait would spare a core, but makes the store's gets 10 to 25% slower.
            copied: Event::new(&gpu.device, false)?,
            table: gpu.pool.take(KERNEL_SEGMENTS_MAX * SEGMENT_WORDS * 8)?,
        })
    }

    /// Copies each segment, which is a source, a destination and a length, and waits. Even after a
    /// failure, the GPU has finished with them.
    ///
    /// # Safety
    ///
    /// Every range must be mapped for the GPU, at that address, until this returns.
    pub(crate) unsafe fn copy(&mut self, all: &[[usize; 3]]) -> Result<()> {
        all.chunks(KERNEL_SEGMENTS_MAX).try_for_each(|segments| {
            let bytes: usize = segments.iter().map(|[.., length]| length).sum();
            let suits_kernel = segments.len() >= KERNEL_SEGMENTS_MIN
                && bytes / segments.len() < ENGINE_SEGMENT_BYTES_MIN
                && segments.iter().all(|[from, to, _]| from % VECTOR_BYTES == to % VECTOR_BYTES);
            // SAFETY: the caller vouches for the ranges, and the copy is waited for below.
            let started = unsafe {
                if suits_kernel {
                    self.start_kernel(segments)
                } else {
                    self.start_engines(segments)
                }
            };
            let ended = self.copied.record(&self.stream).and_then(|()| self.copied.wait());
            started.and(ended.or_else(|error| self.stream.synchronize().and(Err(error))))
        })
    }

    unsafe fn start_kernel(&self, segments: &[[usize; 3]]) -> Result<()> {
        let words = self.table.words(0..segments.len() * SEGMENT_WORDS).iter();
        words.zip(segments.as_flattened()).for_each(|(word, &to)| word.store(to as u64, Relaxed));
        let (table, count) = (self.table.device_address(), segments.len() as u32);
        // SAFETY: the caller checked the alignment, passes few enough segments, and waits before it
        // writes the table again.
        unsafe { self.kernel.copy(self.stream.as_raw().cast(), table, count, KERNEL_BLOCKS as u32) }
    }

    unsafe fn start_engines(&self, segments: &[[usize; 3]]) -> Result<()> {
        let column = |at: usize| segments.iter().map(move |segment| segment[at]);
        let [mut from, mut to] = [0, 1].map(|at| column(at).map(|n| n as u64).collect::<Vec<_>>());
        let mut lengths: Vec<_> = column(2).collect();
        let anywhere = sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID,
            id: 0,
        };
        let mut hints = sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: anywhere,
            dstLocHint: anywhere,
            flags: sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
        };
        let (to, from, lengths) = (to.as_mut_ptr(), from.as_mut_ptr(), lengths.as_mut_ptr());
        let (count, stream) = (segments.len(), self.stream.as_raw().cast());
        // SAFETY: the three lists have `count` entries, one attribute covers them from index 0, and
        // the caller vouches for the ranges.
        self.device.call("cannot copy to or from the GPU", || unsafe {
            sys::cuMemcpyBatchAsync(to, from, lengths, count, &mut hints, &mut 0, 1, &mut 0, stream)
        })
    }
}
