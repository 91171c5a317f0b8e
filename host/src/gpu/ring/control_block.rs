//! The pinned memory that the host and one batch's kernel talk through.
//!
//! It is an array of 64-bit words, each written by one side only, and then the 32-bit statuses.
//! `kernel.cu` has the same layout. No counter is reset between runs.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::pool::{PinnedBuffer, PinnedPool};
use crate::sync::{AtomicU32, AtomicU64};
use crate::{Code, Error, Result};

// The words that the kernel writes. Its private counters are in the next 128-byte line, so that its
// atomics never write back a word that the host reads.
/// How many runs have started, and how many have made their last access to any memory.
pub(super) const STARTED: usize = 0;
pub(super) const ENDED: usize = 1;
/// How many thread blocks of counted launches have exited. Written before `ENDED`.
pub(super) const RELEASED: usize = 2;
/// 1 more than the last run that began while another ran. Written before `STARTED`.
pub(super) const OVERLAPPED: usize = 3;
/// Set when the kernel has stopped waiting, because `HEARTBEAT` stood still for a minute.
pub(super) const GAVE_UP: usize = 4;
// The words that the host writes. `CLOSED` is 0, or the status that every later run gets.
pub(super) const HEARTBEAT: usize = 32;
pub(super) const CLOSED: usize = 33;

/// Command `n` is at `n % RING_ENTRIES`. It holds `n + 1`, a slot, and how many of the slot's
/// segments to copy. A command with no segments stops the thread block that takes it.
pub(super) const COMMANDS: usize = 48;
pub(super) const RING_ENTRIES: u64 = 128;
pub(super) const COMMAND_NUMBER_SHIFT: u32 = 16;
pub(super) const COMMAND_SLOT_SHIFT: u32 = 9;
/// The kernel writes `n + 1` at `n % RING_ENTRIES` when it has carried out command `n`.
pub(super) const DONE: usize = COMMANDS + RING_ENTRIES as usize;
const WORDS: usize = DONE + RING_ENTRIES as usize;

/// Enough loads in flight to fill a PCIe 5 link, on few enough multiprocessors to leave the GPU to
/// the application.
pub(crate) const THREAD_BLOCKS_MAX: u32 = 16;
const NO_MORE_LAUNCHES: u64 = 1 << 63;

/// The kernel's parameter. The first three fields are device addresses.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub(super) control: usize,
    pub(super) tables: usize,
    pub(super) statuses: usize,
    pub(super) status_count: u64,
    /// 1 for a launch that the host has counted, and 0 for one in a graph.
    pub(super) counted: u64,
}

pub(crate) struct ControlBlock {
    buffer: PinnedBuffer,
    tables: usize,
    requests: usize,
    pub(crate) thread_blocks: u32,
    /// The number of counted launches, and the `NO_MORE_LAUNCHES` bit.
    launches: AtomicU64,
    /// The number of commands so far. Only the poller uses it.
    published: AtomicU64,
}

impl ControlBlock {
    pub(crate) fn new(
        pool: &Arc<PinnedPool>,
        tables: &PinnedBuffer,
        requests: usize,
        thread_blocks: u32,
    ) -> Result<Self> {
        let buffer = pool.take(WORDS * 8 + (1 + requests) * 4)?;
        buffer.words(0..WORDS).iter().for_each(|word| word.store(0, Relaxed));
        let (tables, (launches, published)) = (tables.device_address(), Default::default());
        Ok(Self { buffer, tables, requests, thread_blocks, launches, published })
    }

    /// Counts a launch on a stream. The batch cannot close until that launch has ended.
    pub(crate) fn counted_launch(&self) -> Result<Launch> {
        let count = |launches| (launches & NO_MORE_LAUNCHES == 0).then_some(launches + 1);
        self.launches.fetch_update(AcqRel, Acquire, count).map_err(|_| closed_error())?;
        Ok(Launch { counted: 1, ..self.launch() })
    }

    /// Takes back a counted launch that never reached its stream.
    pub(crate) fn uncount_launch(&self) {
        self.launches.fetch_sub(1, AcqRel);
    }

    /// A launch for a graph. Replays cannot be counted, so the graph must keep this block alive.
    pub(crate) fn captured_launch(&self) -> Result<Launch> {
        let is_open = self.launches.load(Acquire) & NO_MORE_LAUNCHES == 0;
        is_open.then(|| self.launch()).ok_or_else(closed_error)
    }

    fn launch(&self) -> Launch {
        Launch {
            control: self.buffer.device_address(),
            tables: self.tables,
            statuses: self.device_status(),
            status_count: 1 + self.requests as u64,
            counted: 0,
        }
    }

    pub(crate) fn device_status(&self) -> usize {
        self.buffer.device_address() + WORDS * 8
    }

    /// Refuses further launches and returns true, if every counted launch has ended. `runs` is how
    /// many runs the host has seen.
    pub(super) fn try_refuse_launches(&self, runs: u64) -> bool {
        let ended = self.read(RELEASED) / u64::from(self.thread_blocks);
        // A kernel that gave up can start and end unseen, and that run must still be reported.
        !(self.has_given_up() && self.has_started(runs))
            && self.launches.compare_exchange(ended, NO_MORE_LAUNCHES, AcqRel, Acquire).is_ok()
    }

    /// Makes every later run end at once, with `code` as its statuses. No run may be in flight.
    pub(super) fn close(&self, code: Code) {
        self.launches.fetch_or(NO_MORE_LAUNCHES, AcqRel);
        self.word(CLOSED).store(code as u64, Release);
    }

    pub(super) fn has_started(&self, run: u64) -> bool {
        self.read(STARTED) > run
    }

    pub(super) fn has_ended(&self, run: u64) -> bool {
        self.read(ENDED) > run
    }

    pub(super) fn has_overlapped(&self, run: u64) -> bool {
        self.read(OVERLAPPED) > run
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.read(GAVE_UP) != 0
    }

    /// Tells the kernel that the host is alive.
    pub(super) fn heartbeat(&self) {
        self.word(HEARTBEAT).fetch_add(1, Relaxed);
    }

    pub(super) fn next_command(&self) -> u64 {
        self.published.load(Relaxed)
    }

    /// Publishes the next command. The kernel must have taken the one `RING_ENTRIES` before it.
    pub(super) fn publish(&self, slot: usize, segments: usize) {
        let command = self.published.fetch_add(1, Relaxed);
        let fields =
            (command + 1) << COMMAND_NUMBER_SHIFT | (slot << COMMAND_SLOT_SHIFT | segments) as u64;
        self.word(COMMANDS + (command % RING_ENTRIES) as usize).store(fields, Release);
    }

    pub(super) fn is_done(&self, command: u64) -> bool {
        self.read(DONE + (command % RING_ENTRIES) as usize) == command + 1
    }

    /// Writes the run's statuses. `failures` must be sorted, with no request twice.
    pub(super) fn set_statuses(&self, failures: &[(usize, Error)]) {
        let (batch, requests) = self.statuses().split_first().expect("the batch has a status");
        let mut left = failures.iter().peekable();
        let code = |failure: Option<&(usize, Error)>| failure.map_or(0, |(_, e)| e.code() as u32);
        for (request, status) in requests.iter().enumerate() {
            status.store(code(left.next_if(|failure| failure.0 == request)), Relaxed);
        }
        batch.store(code(failures.first()), Relaxed);
    }

    fn statuses(&self) -> &[AtomicU32] {
        self.buffer.half_words(2 * WORDS..2 * WORDS + 1 + self.requests)
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        &self.buffer.words(0..WORDS)[at]
    }

    fn read(&self, at: usize) -> u64 {
        self.word(at).load(Acquire)
    }
}

pub(super) fn closed_error() -> Error {
    Code::NotReady
        .error("the prepared batch was dropped, or its runtime has stopped; prepare another")
}
