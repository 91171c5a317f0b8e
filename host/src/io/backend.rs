//! One running backend: its capabilities, limits and counters, and the priority of its reads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Acquire, Ordering::Relaxed};

use abi_stable::std_types::RArc;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
use tutti_sdk::Limits;
use tutti_sdk::abi::QueueBox;

use crate::assembly::Components;
use crate::op::Counts;
use crate::plugins::plugin_result;
use crate::shared::{PluginObjects, Shared};
use crate::{Capability, Code, Direction, Error, Result};

/// One backend of a runtime.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BackendInfo {
    /// Its `id` in the spec.
    pub id: String,
    /// The name of its contract.
    pub contract: String,
    /// The scheme of its URIs.
    pub scheme: String,
    /// The names of the capabilities that it declares.
    pub capabilities: Vec<String>,
    /// The most queues that it has at once, the caller's and the I/O threads' together.
    pub queues: u32,
    /// The most batches in flight before `try_submit` refuses more.
    pub batches_in_flight: u64,
    /// The most requests that one `try_submit` accepts for it.
    pub batch_requests: u64,
    /// Writes that start and end on multiples of this read nothing first: a block, or with parity
    /// a stripe.
    pub write_unit_bytes: u64,
}

impl BackendInfo {
    /// Whether it declares `capability`.
    pub fn supports(&self, capability: Capability) -> bool {
        self.capabilities.iter().any(|name| name == capability.name())
    }
}

pub(crate) struct Backend {
    /// Its index in the spec.
    pub(crate) index: usize,
    pub(crate) info: BackendInfo,
    pub(crate) shared: Arc<Shared>,
    pub(crate) totals: Totals,
    pub(crate) is_mapped: bool,
    pub(crate) takes_device_memory: bool,
    /// Whether it supports reads and writes, indexed by direction.
    transfers: [bool; 2],
    pub(super) limits: Limits,
    pub(super) priority: ReadPriority,
    /// The number of [`BatchPermit`]s.
    batches: AtomicU64,
    revoked: RArc<AtomicBool>,
}

#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) requests: AtomicU64,
    pub(crate) failed_requests: AtomicU64,
    pub(crate) read_bytes: AtomicU64,
    pub(crate) written_bytes: AtomicU64,
    pub(crate) stream_batches: AtomicU64,
    pub(crate) unstaged_bytes: AtomicU64,
}

impl Totals {
    /// Counts one request that was in no batch. `bytes` is `None` if it failed.
    pub(crate) fn add_request(&self, direction: Direction, bytes: Option<u64>) {
        self.requests.fetch_add(1, Relaxed);
        match (bytes, direction) {
            (None, _) => self.failed_requests.fetch_add(1, Relaxed),
            (Some(bytes), Direction::Read) => self.read_bytes.fetch_add(bytes, Relaxed),
            (Some(bytes), Direction::Write) => self.written_bytes.fetch_add(bytes, Relaxed),
        };
    }

    pub(crate) fn add(&self, counts: &Counts, is_unstaged: bool) {
        let [read, written] = counts.bytes;
        for (total, amount) in [
            (&self.requests, counts.requests),
            (&self.failed_requests, counts.failed),
            (&self.read_bytes, read),
            (&self.written_bytes, written),
            (&self.unstaged_bytes, if is_unstaged { read + written } else { 0 }),
        ] {
            if amount > 0 {
                total.fetch_add(amount, Relaxed);
            }
        }
    }
}

impl Backend {
    pub(crate) fn new(shared: &Arc<Shared>, index: usize, components: &Components) -> Self {
        let Components { id, contract, scheme, capabilities, limits, revoked, .. } = components;
        let info = BackendInfo {
            id: id.clone(),
            contract: contract.clone(),
            scheme: scheme.clone(),
            capabilities: capabilities.clone(),
            queues: limits.queues,
            batches_in_flight: limits.batches_in_flight,
            batch_requests: limits.batch_requests,
            write_unit_bytes: limits.write_unit_bytes,
        };
        Self {
            index,
            is_mapped: info.supports(Capability::MAPPED),
            takes_device_memory: info.supports(Capability::DEVICE_MEMORY),
            transfers: [Capability::READ, Capability::WRITE].map(|it| info.supports(it)),
            info,
            priority: ReadPriority::new(limits.background_bytes),
            shared: shared.clone(),
            totals: Totals::default(),
            limits: *limits,
            batches: AtomicU64::new(0),
            revoked: revoked.clone(),
        }
    }

    /// The plugin queue in `slot`, which is made first if the slot is empty.
    pub(super) fn ensure_queue<'a>(
        &self,
        slot: &'a mut Option<QueueBox>,
    ) -> Result<&'a mut QueueBox> {
        let create =
            |plugins: &PluginObjects| plugin_result(self.components(plugins).datapath.queue());
        let queue = slot.take().map_or_else(|| self.shared.with_plugins(create), Ok)?;
        Ok(slot.insert(queue))
    }

    pub(crate) fn components<'a>(&self, plugins: &'a PluginObjects) -> &'a Components {
        &plugins.assembly.backends[self.index]
    }

    pub(crate) fn uri(&self, name: &str) -> String {
        format!("{}://{name}", self.info.scheme)
    }

    pub(crate) fn require(&self, capability: Capability) -> Result<()> {
        if self.info.supports(capability) {
            return Ok(());
        }
        Err(Code::Unsupported.error(format!(
            "the backend `{}` lacks the capability `{capability}`; use one that has it",
            self.info.id
        )))
    }

    /// Like [`require`](Self::require), but quick enough to call for every request.
    pub(crate) fn check_direction(&self, direction: Direction) -> Result<()> {
        match direction {
            _ if self.transfers[direction as usize] => Ok(()),
            Direction::Read => self.require(Capability::READ),
            Direction::Write => self.require(Capability::WRITE),
        }
    }

    /// Fails once the backend's resource has been revoked. Until then it costs one load.
    pub(crate) fn check_grant(&self) -> Result<()> {
        if !self.revoked.load(Acquire) {
            return Ok(());
        }
        self.shared.with_plugins(|plugins| plugins.assembly.check_grant(self.index))
    }

    /// Fails if a `try_submit` that has `accepted` requests for this backend may add no more.
    pub(super) fn check_room(&self, accepted: u64) -> Result<()> {
        match self.limits.batch_requests {
            limit if accepted < limit => Ok(()),
            limit => Err(self.full_error(format!("takes {limit} requests at a time"))),
        }
    }

    fn full_error(&self, cause: String) -> Error {
        Code::ResourceExhausted.error(format!(
            "the backend `{}` {cause}; submit this again later, or use `submit`, which queues",
            self.info.id
        ))
    }
}

/// Counts a batch as in flight on a backend.
pub(super) struct BatchPermit(pub(super) Arc<Backend>);

impl BatchPermit {
    /// If `bounded`, this fails while the backend is at its limit of batches in flight.
    pub(super) fn new(backend: &Arc<Backend>, bounded: bool) -> Result<Self> {
        let limit = if bounded { backend.limits.batches_in_flight } else { u64::MAX };
        let increment = |batches| (batches < limit).then(|| batches + 1);
        match backend.batches.fetch_update(Relaxed, Relaxed, increment) {
            Ok(_) => Ok(Self(backend.clone())),
            Err(_) => Err(backend.full_error(format!("has its {limit} batches in flight"))),
        }
    }
}

impl Drop for BatchPermit {
    fn drop(&mut self) {
        self.0.batches.fetch_sub(1, Relaxed);
    }
}

/// Throttles background ops while a backend is serving foreground reads.
///
/// A drive serves commands in order, so the only way to keep a read from waiting is to have given
/// the drive little else. While there are reads, one *window* of background bytes is in flight.
pub(super) struct ReadPriority {
    pub(super) window_bytes: usize,
    /// This changes at most once per tick of the coarse clock, so readers do not contend for it.
    reads_until_ms: AtomicU64,
}

impl ReadPriority {
    /// How long after the last read the throttle stays on.
    const LINGER_MS: u64 = 50;
    /// With no reads, a slice of a background op is this many windows, which keeps drives busy.
    const UNTHROTTLED_WINDOWS: usize = 64;

    fn new(window_bytes: u64) -> Self {
        Self { window_bytes: window_bytes.clamp(4096, 1 << 40) as usize, reads_until_ms: 0.into() }
    }

    pub(super) fn note_read(&self) {
        let until = now_ms() + Self::LINGER_MS;
        if self.reads_until_ms.load(Relaxed) < until {
            self.reads_until_ms.store(until, Relaxed);
        }
    }

    pub(super) fn has_reads(&self) -> bool {
        now_ms() < self.reads_until_ms.load(Relaxed)
    }

    /// How many of a background op's `length` bytes from `offset` to start now.
    pub(super) fn slice_bytes(&self, offset: u64, length: usize) -> usize {
        let most = self.window_bytes * if self.has_reads() { 1 } else { Self::UNTHROTTLED_WINDOWS };
        if length <= most { length } else { most - offset as usize % self.window_bytes }
    }
}

pub(super) fn now_ms() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
