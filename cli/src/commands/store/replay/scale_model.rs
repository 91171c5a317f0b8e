//! Replays a trace on the real store, in memory, with a small stand-in value for each block.
//!
//! Eviction depends on how many blocks a store has and on a segment's share of them, and not on the
//! blocks' size. So the model keeps those two.

use std::sync::Arc;

use tutti::{Memory, MemoryKind, Result, Spec, SpecEntry, StorageRuntime};
use tutti_store::{Options, Span, Store, Value};

use super::Counts;
use super::trace::Trace;
use crate::machine::memory;

/// With fewer blocks, the model would be near the smallest capacity that a store allows.
pub(super) const BLOCKS_MIN: u64 = 16;
const SEGMENTS: u64 = 64;
/// Values are enlarged until they total this much. In a smaller store, segments would be more than
/// 1/64 of it, or lose much of their space to their journals.
const VALUES_BYTES_MIN: u64 = 32 << 20;
/// Values are whole multiples of this, so that the store pads none.
const VALUE_BYTES_MIN: u64 = 4 << 10;
/// A value of this size fills the smallest segment, so a larger one would only be slower.
const VALUE_BYTES_MAX: u64 = 128 << 10;
/// The journal's space for each value and each segment. Beside real blocks it is negligible, so the
/// model gets it on top of its capacity.
const JOURNAL_BYTES_PER_VALUE: u64 = 128;
const JOURNAL_BYTES_PER_SEGMENT: u64 = 16 << 10;
/// Memory for the index and the admission gate.
const INDEX_BYTES_PER_VALUE: u64 = 256;
const GET_BUFFER_BYTES: usize = 8 << 20;

type Key = [u8; size_of::<usize>()];

pub(super) struct ScaleModel {
    value_bytes: usize,
    capacity_bytes: u64,
}

impl ScaleModel {
    /// A model of a store whose capacity is `blocks` times the size of a block.
    pub(super) fn new(trace: &Trace, blocks: u64) -> Result<Self> {
        // A store of twice the trace never fills, so a larger one would give the same results.
        let blocks = blocks.min(2 * trace.unique_blocks).max(BLOCKS_MIN);
        let value_bytes = VALUES_BYTES_MIN.div_ceil(blocks).next_multiple_of(VALUE_BYTES_MIN);
        let value_bytes = value_bytes.min(VALUE_BYTES_MAX);
        let capacity_bytes = blocks * (value_bytes + JOURNAL_BYTES_PER_VALUE)
            + blocks.min(SEGMENTS) * JOURNAL_BYTES_PER_SEGMENT;
        let bytes = capacity_bytes + blocks * INDEX_BYTES_PER_VALUE + GET_BUFFER_BYTES as u64;
        let user = format!("a replay with room for {blocks} blocks");
        memory::check_available(bytes, &user, "give a smaller --capacity")?;
        Ok(Self { value_bytes: value_bytes as usize, capacity_bytes })
    }

    /// Also returns the mean number of blocks in the store once it was full, if it ever was.
    pub(super) fn replay(&self, trace: &Trace, has_gate: bool) -> Result<(Counts, Option<u64>)> {
        let runtime = Arc::new(StorageRuntime::new(&self.spec())?);
        let buffer = Arc::new(runtime.allocate(GET_BUFFER_BYTES, MemoryKind::Host)?);
        let options = Options::new(self.capacity_bytes).admission_gate(has_gate);
        let store = Store::open(runtime, &options)?;
        let (mut counts, mut full_samples, mut full_keys) = (Counts::default(), 0, 0);
        for blocks in &trace.requests {
            let keys: Vec<Key> = blocks.iter().map(|block| block.to_le_bytes()).collect();
            let is_present = store.contains(&keys)?;
            let prefix = is_present.iter().take_while(|&&is_present| is_present).count();
            counts.hits += self.get(&store, &keys[..prefix], &buffer)?;
            let absent = keys.iter().zip(is_present).filter(|(_, is_present)| !is_present);
            let absent: Vec<Key> = absent.map(|(key, _)| *key).collect();
            counts.offered += absent.len() as u64;
            for result in store.put(&absent, vec![self.value(&buffer, 0); absent.len()])? {
                result?;
            }
            let statistics = store.statistics()?;
            counts.written = statistics.puts + statistics.rescues;
            if statistics.evictions > 0 {
                full_samples += 1;
                full_keys += statistics.keys;
            }
        }
        store.close()?;
        Ok((counts, full_keys.checked_div(full_samples)))
    }

    /// Gets keys in order, and returns how many hit before the first miss.
    fn get(&self, store: &Store, keys: &[Key], buffer: &Arc<Memory>) -> Result<u64> {
        let mut hits = 0;
        for keys in keys.chunks(buffer.len() / self.value_bytes) {
            let values = (0..keys.len()).map(|slot| self.value(buffer, slot)).collect();
            for result in store.get(keys, values, ..)? {
                if !result? {
                    return Ok(hits);
                }
                hits += 1;
            }
        }
        Ok(hits)
    }

    fn value(&self, buffer: &Arc<Memory>, slot: usize) -> Value {
        Span::new(buffer, slot * self.value_bytes..(slot + 1) * self.value_bytes).into()
    }

    fn spec(&self) -> Spec {
        // The backend has room to spare, so that only the store's own capacity causes evictions.
        let ram =
            SpecEntry::new("ram", "memory").set("config.capacity_bytes", 2 * self.capacity_bytes);
        let backend = SpecEntry::new("model", "memfs")
            .set("resource", "ram")
            .set("resolver", "names")
            .set("datapath", "copy");
        Spec::new()
            .resource(ram)
            .resolver(SpecEntry::new("names", "memfs").set("scheme", "memfs"))
            .datapath(SpecEntry::new("copy", "memfs"))
            .backend(backend)
    }
}
