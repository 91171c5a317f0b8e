//! The `config` of every NVMe datapath, and the limits that no config changes.

use std::num::NonZero;

use serde::{Deserialize, Serialize, Serializer};
use tutti_sdk::config::{ByteSize, Check};
use tutti_sdk::{Code, Limits, Result};

use crate::view::DataPathView;

/// The most commands that one queue runs at once.
pub(crate) const QUEUE_DEPTH: usize = 512;
/// Larger commands are no faster, and hold up the ones behind them.
pub(crate) const COMMAND_BYTES_MAX: usize = 2 << 20;
/// The largest block that a file may require and still be used with direct I/O.
pub(crate) const BLOCK_BYTES_MAX: u32 = 64 << 10;
/// Ends an error message about something that only the chosen engine needs.
pub(crate) const OR_AUTO: &str = "or set `io_engine` to `auto`";

const THREADS_PER_BLOCK_DEFAULT: u32 = 16;
const THREADS_PER_BLOCK_MAX: u32 = 1024;
/// Each queue may get its own thread, so a grant of more queues than this is not used in full.
const QUEUES_MAX: u32 = 1024;

/// The settings of an NVMe datapath. The fields are in the order of the effective spec.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DataPathConfig {
    pub(crate) handle_cache_capacity: u32,
    prp_cache_capacity: u32,
    handle_cache_l2_capacity: u32,
    #[serde(serialize_with = "threads_or_default")]
    threads_per_block: Option<u32>,
    max_in_flight_operations: u64,
    max_batch_entries: u64,
    io_granularity: ByteSize,
    pub(crate) io_engine: EngineChoice,
    #[serde(skip_serializing_if = "Option::is_none")]
    poll: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EngineChoice {
    #[default]
    Auto,
    IoUring,
    Threads,
    Passthrough,
    Cufile,
}

fn threads_or_default<S: Serializer>(threads: &Option<u32>, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_u32(threads.unwrap_or(THREADS_PER_BLOCK_DEFAULT))
}

impl DataPathConfig {
    /// Validates the settings, for [`DataPathFactory::check`](tutti_sdk::DataPathFactory::check).
    pub fn check(&self, check: &mut Check) -> Result<()> {
        if let Some(threads) = self.threads_per_block
            && !(1..=THREADS_PER_BLOCK_MAX).contains(&threads)
        {
            let fault = format!("is {threads}; write a number from 1 to {THREADS_PER_BLOCK_MAX}");
            return Err(check.invalid("threads_per_block", fault));
        }
        for (key, value) in [
            ("prp_cache_capacity", self.prp_cache_capacity.into()),
            ("handle_cache_l2_capacity", self.handle_cache_l2_capacity.into()),
            ("io_granularity", self.io_granularity.0),
        ] {
            if value != 0 {
                check.note(key, "has no effect; it can be removed");
            }
        }
        Ok(())
    }

    /// Whether cuFile moves bytes between the drives and device memory.
    pub fn uses_cufile(&self) -> bool {
        self.io_engine == EngineChoice::Cufile
    }

    /// Whether I/O goes to the drives as NVMe commands, bypassing their filesystems.
    pub fn uses_passthrough(&self) -> bool {
        self.io_engine == EngineChoice::Passthrough
    }

    /// Whether small commands are polled for, on drives that allow it.
    pub(crate) fn polls(&self) -> bool {
        self.poll.unwrap_or(true)
    }

    /// The settings of a datapath that has only threads.
    pub(crate) fn on_threads() -> Self {
        Self { io_engine: EngineChoice::Threads, ..Self::default() }
    }

    pub(crate) fn limits(&self, view: &DataPathView) -> Result<Limits> {
        let present = view.slices.iter().filter(|slice| !slice.missing);
        let granted = present.map(|slice| slice.granted_queues).min().unwrap_or(1);
        let mut limits = Limits::default();
        limits.queues = granted.min(QUEUES_MAX);
        limits.background_bytes *= view.slices.len() as u64;
        limits.queues_per_batch = match self.threads_per_block {
            Some(threads) if threads > granted => {
                return Err(Code::InvalidArgument.error(format!(
                    "`threads_per_block` is {threads}, but a drive grants only {granted} queues; \
                     lower it, or raise the resource's `allocation.queues_per_controller`"
                )));
            }
            Some(threads) => threads,
            None => {
                // Queues are asynchronous, so more threads than cores gain nothing.
                let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
                THREADS_PER_BLOCK_DEFAULT.min(granted).min(cores as u32)
            }
        };
        if self.max_in_flight_operations != 0 {
            limits.batches_in_flight = self.max_in_flight_operations;
        }
        if self.max_batch_entries != 0 {
            limits.batch_requests = self.max_batch_entries;
        }
        Ok(limits)
    }
}
