//! Where a paged cache's pages are in memory, and how a block's value is cut into steps.

use std::ops::Range;
use std::sync::Arc;

use tutti::{Code, CopyRange, Memory, Result, StorageRuntime};

use crate::format::BLOCK_BYTES;
use crate::format::entry::PARTS_MAX;
use crate::value::is_on_device;

/// A page is staged whole, so this bounds the pinned memory.
const PAGE_BYTES_MAX: usize = 256 << 20;
/// A get by layer fetches a value in this many steps, so that most of it overlaps with compute.
const STEPS: usize = 8;
/// Drives are slow with scattered reads shorter than this.
const STEP_BYTES_MIN: usize = 128 << 10;

/// One layer of a paged cache: a page for each block, a stride apart.
#[derive(Clone, Debug)]
#[must_use]
pub struct Layer {
    pub(super) memory: Arc<Memory>,
    start: usize,
    blocks: usize,
    page_bytes: usize,
    stride_bytes: usize,
}

impl Layer {
    /// The pages lie end to end from the start of `memory`.
    pub fn new(memory: &Arc<Memory>, blocks: usize, page_bytes: usize) -> Self {
        Self { memory: memory.clone(), start: 0, blocks, page_bytes, stride_bytes: page_bytes }
    }

    /// Puts page `n` at `start + n * stride_bytes` of the memory.
    pub fn strided(self, start: usize, stride_bytes: usize) -> Self {
        Self { start, stride_bytes, ..self }
    }

    /// From the first page's address to the last page's end, if the pages fit the memory.
    fn addresses(&self) -> Option<Range<usize>> {
        let last = self.blocks.checked_sub(1)?.checked_mul(self.stride_bytes)?;
        let end = self.start.checked_add(last)?.checked_add(self.page_bytes)?;
        let base = self.memory.as_ptr() as usize;
        (end <= self.memory.len()).then(|| base + self.start..base + end)
    }

    fn check(&self, runtime: &StorageRuntime, first: &Self) -> Result<Range<usize>> {
        let Self { blocks, page_bytes, stride_bytes, .. } = *self;
        let message = if !runtime.owns(&self.memory) {
            "its memory is registered with another runtime or store; register it with this one"
                .into()
        } else if is_on_device(&self.memory) != is_on_device(&first.memory) {
            "one layer is in host memory and another on a GPU; register them apart".into()
        } else if blocks != first.blocks {
            format!("it has {blocks} blocks and layer 0 has {}; give each as many", first.blocks)
        } else if !(1..=PAGE_BYTES_MAX.min(stride_bytes)).contains(&page_bytes) {
            format!(
                "its pages have {page_bytes} bytes and are {stride_bytes} apart; give them from 1 \
                 byte to 256 MiB, and no overlap"
            )
        } else if let Some(addresses) = self.addresses() {
            return Ok(addresses);
        } else {
            let length = self.memory.len();
            format!(
                "{blocks} pages of {page_bytes} bytes do not fit its {length} bytes; fix the sizes"
            )
        };
        Err(Code::InvalidArgument.error(message))
    }
}

pub(super) struct Layout {
    pub(super) layers: Vec<Layer>,
    /// Where each layer's page starts in a value, and then the value's size.
    offsets: Vec<usize>,
}

impl Layout {
    pub(super) fn new(runtime: &StorageRuntime, layers: Vec<Layer>) -> Result<Self> {
        if !(1..=PARTS_MAX).contains(&layers.len()) {
            return Err(Code::InvalidArgument.error(format!(
                "the cache has {} layers; give it 1 to {PARTS_MAX}",
                layers.len()
            )));
        }
        let mut spans: Vec<Range<usize>> = Vec::with_capacity(layers.len());
        for (number, layer) in layers.iter().enumerate() {
            let span = layer.check(runtime, &layers[0]);
            let span = span.map_err(|error| error.context(format_args!("layer {number}")))?;
            // Layers may be interleaved, if they keep to their own bytes of each stride.
            let collides = |(other, theirs): (&Layer, &Range<usize>)| {
                let stride = layer.stride_bytes;
                let apart = (span.start % stride + stride - theirs.start % stride) % stride;
                let interleaves = stride == other.stride_bytes
                    && (other.page_bytes..=stride - layer.page_bytes).contains(&apart);
                span.start < theirs.end && theirs.start < span.end && !interleaves
            };
            if let Some(other) = layers.iter().zip(&spans).position(collides) {
                return Err(Code::InvalidArgument.error(format!(
                    "layers {other} and {number} overlap; give each layer memory of its own"
                )));
            }
            spans.push(span);
        }
        let mut offsets = vec![0];
        layers.iter().for_each(|layer| offsets.push(offsets[offsets.len() - 1] + layer.page_bytes));
        Ok(Self { layers, offsets })
    }

    pub(super) fn blocks(&self) -> usize {
        self.layers[0].blocks
    }

    pub(super) fn is_on_device(&self) -> bool {
        is_on_device(&self.layers[0].memory)
    }

    pub(super) fn value_bytes(&self) -> usize {
        self.offsets[self.layers.len()]
    }

    pub(super) fn part_bytes(&self) -> impl Iterator<Item = u32> {
        self.layers.iter().map(|layer| layer.page_bytes as u32)
    }

    /// The byte range within a value of some layers' pages.
    pub(super) fn extent(&self, layers: &Range<usize>) -> Range<usize> {
        self.offsets[layers.start]..self.offsets[layers.end]
    }

    /// The smallest staging buffer that holds any one page, read in whole blocks.
    pub(super) fn staging_bytes_min(&self) -> usize {
        let page_bytes = self.layers.iter().map(|layer| layer.page_bytes).max().unwrap_or(0);
        (page_bytes + 2 * BLOCK_BYTES as usize).next_multiple_of(BLOCK_BYTES as usize)
    }

    /// Cuts the layers into steps that each fit a staging buffer. With `by_layer` the steps are also
    /// small enough for loading to overlap with compute.
    pub(super) fn steps(&self, staging_bytes: usize, by_layer: bool) -> Vec<Range<usize>> {
        let most = staging_bytes - 2 * BLOCK_BYTES as usize;
        let even = self.value_bytes() / self.value_bytes().div_ceil(most);
        let enough = if by_layer { STEP_BYTES_MIN.max(self.value_bytes() / STEPS) } else { even };
        let mut steps: Vec<Range<usize>> = Vec::new();
        for layer in 0..self.layers.len() {
            let has_room = |step: &&mut Range<usize>| {
                self.extent(step).len() < enough
                    && self.extent(&(step.start..layer + 1)).len() <= most
            };
            match steps.last_mut().filter(has_room) {
                Some(step) => step.end += 1,
                None => steps.push(layer..layer + 1),
            }
        }
        steps
    }

    /// Refuses a value whose parts are not a block's pages.
    pub(super) fn check_parts(&self, parts: impl Iterator<Item = u32> + Clone) -> Result<()> {
        if parts.clone().eq(self.part_bytes()) {
            return Ok(());
        }
        Err(Code::InvalidArgument.error(format!(
            "the value has {} bytes in {} parts, and a block has {} in {} pages; give each layout a \
             namespace of its own",
            parts.clone().map(u64::from).sum::<u64>(),
            parts.count(),
            self.value_bytes(),
            self.layers.len()
        )))
    }

    /// The copies for some layers of a block, whose pages lie end to end from `staged_at`.
    pub(super) fn copy_ranges(
        &self,
        block: u32,
        layers: Range<usize>,
        staged_at: usize,
    ) -> impl Iterator<Item = CopyRange> {
        let first = self.offsets[layers.start];
        layers.map(move |memory| {
            let Layer { start, page_bytes: bytes, stride_bytes, .. } = self.layers[memory];
            let staged_at = staged_at + self.offsets[memory] - first;
            CopyRange { staged_at, memory, at: start + block as usize * stride_bytes, bytes }
        })
    }
}
