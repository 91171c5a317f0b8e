//! Request lists that one of the application's kernels writes, for a prepared batch to run.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Gpu;
use super::ring::pool::PinnedBuffer;
use super::ring::run::RunInput;
use crate::cuda::pins::PinGuard;
use crate::io::admission::Admission;
use crate::io::target::Target;
use crate::memory::Memory;
use crate::op::Op;
use crate::{Code, Direction, Result};

/// The most requests in a list.
const CAPACITY_MAX: usize = 1 << 24;
const ENTRY_WORDS: usize = size_of::<ListEntry>() / 8;

/// One request of a list, as a kernel writes it. See
/// [`StorageRuntime::prepare_list`](crate::StorageRuntime::prepare_list).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ListEntry {
    /// Where the transfer starts in the object.
    pub offset: u64,
    /// Where it starts in the memory.
    pub at: u64,
    /// Its length in bytes. An entry of 0 bytes is skipped.
    pub length: u64,
    /// The index of its target.
    pub target: u32,
    /// The index of its memory.
    pub memory: u16,
    /// 0 for a read, and 1 for a write.
    pub write: u16,
}

/// A target that entries can refer to.
struct ListTarget {
    /// Only its target and backend are set.
    op: Op,
    size: u64,
    pin: Option<PinGuard>,
}

/// A count, and then the entries, in pinned memory.
pub(super) struct List {
    pub(super) buffer: Arc<PinnedBuffer>,
    capacity: usize,
    objects: Vec<ListTarget>,
    /// An op for all of each memory.
    memories: Vec<Op>,
}

impl List {
    /// Adds guards for the targets and memories to `admission`.
    pub(super) fn new(
        Gpu { pool, shared, .. }: &Gpu,
        admission: &mut Admission,
        targets: &[&Target],
        memories: &[&Memory],
        capacity: usize,
    ) -> Result<Self> {
        if !(1..=CAPACITY_MAX).contains(&capacity) || memories.len() > 1 << 16 {
            return Err(Code::InvalidArgument.error(format!(
                "a list has room for 1 to {CAPACITY_MAX} requests, on at most 65536 memories"
            )));
        }
        let object = |target: &&Target| {
            let (op, size) = (admission.guard_target(shared, target)?, target.size()?);
            Ok(ListTarget { op, size, pin: target.object()?.pin() })
        };
        let objects = targets.iter().map(object).collect::<Result<_>>()?;
        let memories = memories.iter().map(|memory| admission.guard_memory(shared, memory));
        let memories = memories.collect::<Result<_>>()?;
        let buffer = Arc::new(pool.take(8 * (1 + capacity * ENTRY_WORDS))?);
        buffer.words(0..1 + capacity * ENTRY_WORDS).iter().for_each(|word| word.store(0, Relaxed));
        Ok(Self { buffer, capacity, objects, memories })
    }

    /// Returns how many requests the list has now, and their ops. Each word is read only once, so a
    /// kernel that changes the list meanwhile cannot slip a request past the checks.
    pub(super) fn read(&self, check: impl Fn(&Op) -> Result<()>) -> (usize, RunInput) {
        let words = self.buffer.words(0..1 + self.capacity * ENTRY_WORDS);
        let count = words[0].load(Relaxed) as usize;
        if count > self.capacity {
            let message = format!("the list's count is {count}; it has room for {}", self.capacity);
            let error = Code::OutOfRange.error(message);
            let failures = (0..self.capacity).map(|index| (index, error.clone())).collect();
            return (self.capacity, RunInput { failures, ..RunInput::default() });
        }
        let (mut ops, mut failures) = (Vec::with_capacity(count), Vec::new());
        for (index, entry) in words[1..].as_chunks::<ENTRY_WORDS>().0[..count].iter().enumerate() {
            let [offset, at, length, rest] = entry.each_ref().map(|word| word.load(Relaxed));
            let (target, memory, write) = (rest as u32, (rest >> 32) as u16, (rest >> 48) as u16);
            let entry = ListEntry { offset, at, length, target, memory, write };
            let to_op = || self.op(index, &entry).and_then(|op| check(&op).map(|()| op));
            match (length > 0).then(to_op) {
                Some(Ok(op)) => ops.push(op),
                Some(Err(error)) => failures.push((index, error)),
                None => {}
            }
        }
        ops.sort_by_key(Op::chunk_key);
        (count, RunInput { ops: Arc::new(ops), failures })
    }

    fn op(&self, index: usize, entry: &ListEntry) -> Result<Op> {
        let object = self.objects.get(entry.target as usize);
        let (Some(object), Some(&(mut op)), 0..=1) =
            (object, self.memories.get(entry.memory as usize), entry.write)
        else {
            return Err(Code::InvalidArgument.error(format!(
                "{entry:?} must name one of {} targets and one of {} memories, and have a `write` of 0 or 1",
                self.objects.len(),
                self.memories.len()
            )));
        };
        let fits =
            |start: u64, size| start.checked_add(entry.length).is_some_and(|end| end <= size);
        if !fits(entry.offset, object.size) || !fits(entry.at, op.raw.length as u64) {
            return Err(Code::OutOfRange.error(format!(
                "{entry:?} ends past its object of {} bytes or its memory of {}; fix the range",
                object.size, op.raw.length
            )));
        }
        op.set_direction(if entry.write == 0 { Direction::Read } else { Direction::Write });
        (op.backend, op.raw.target, op.raw.tag) =
            (object.op.backend, object.op.raw.target, index as u64);
        (op.raw.offset, op.raw.length) = (entry.offset, entry.length as usize);
        op.raw.address += entry.at as usize;
        Ok(object.pin.as_ref().map_or(op, |pin| pin.try_in_place(op)))
    }
}
