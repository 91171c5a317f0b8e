//! Operations on whole backends: statistics, health, scrubbing and rebuilding.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use tutti_sdk::Diagnostics;
use tutti_sdk::abi::message::encode;

use super::StorageRuntime;
use crate::io::backend::BackendInfo;
use crate::plugins::{plugin_message, plugin_result};
use crate::{Capability, DriveCounts, Health, Maintenance, Progress, Result};

/// One backend's counts since its runtime started. A request counts once for each of its blocks,
/// and on device memory for each of the ring's chunks that it is in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The backend's `id`.
    pub backend: String,
    /// How it moves bytes, such as `io_uring`.
    pub engine: String,
    /// Each slower route that it had to take, with cause and remedy.
    pub fallbacks: Vec<String>,
    /// Requests that have ended, well or not.
    pub requests: u64,
    /// Requests that failed.
    pub failed_requests: u64,
    /// Bytes of the reads that succeeded.
    pub read_bytes: u64,
    /// Bytes of the writes that succeeded.
    pub written_bytes: u64,
    /// Batches ordered on a GPU stream that used it. Each was one kernel launch.
    pub stream_batches: u64,
    /// Bytes that went to or from device memory without staging: in place, or by the plugin.
    pub unstaged_bytes: u64,
    /// The plugin's own counts.
    pub counters: BTreeMap<String, u64>,
    /// The plugin's counts for each of its drives.
    pub drives: Vec<DriveCounts>,
}

impl StorageRuntime {
    /// The backends, in the order of the spec.
    pub fn backends(&self) -> impl ExactSizeIterator<Item = &BackendInfo> {
        self.0.peek().schedulers.iter().map(|scheduler| &scheduler.backend.info)
    }

    /// The most that an object of `size` bytes takes of a backend's drives, with its copies,
    /// parity and records, however it is written.
    pub fn footprint(&self, scheme: &str, size: u64) -> Result<u64> {
        let core = self.core()?;
        let backend = &core.scheduler(scheme)?.backend;
        core.shared.with_plugins(|plugins| {
            plugin_result(backend.components(plugins).resolver.footprint(size))
        })
    }

    /// Counts for each backend, in the order of the spec. A batch is included once it has ended.
    pub fn statistics(&self) -> Result<Vec<Statistics>> {
        let core = self.core()?;
        core.shared.with_plugins(|plugins| {
            let backends = core.schedulers.iter().map(|scheduler| {
                let (backend, totals) = (&scheduler.backend, &scheduler.backend.totals);
                let plugin: Diagnostics =
                    plugin_message(backend.components(plugins).datapath.diagnostics())?;
                Ok(Statistics {
                    backend: backend.info.id.clone(),
                    engine: plugin.engine,
                    fallbacks: plugin.fallbacks,
                    requests: totals.requests.load(Relaxed),
                    failed_requests: totals.failed_requests.load(Relaxed),
                    read_bytes: totals.read_bytes.load(Relaxed),
                    written_bytes: totals.written_bytes.load(Relaxed),
                    stream_batches: totals.stream_batches.load(Relaxed),
                    unstaged_bytes: totals.unstaged_bytes.load(Relaxed),
                    counters: plugin.counters,
                    drives: plugin.drives,
                })
            });
            backends.collect()
        })
    }

    /// Examines the drives and objects of the backend with this scheme. It changes nothing.
    pub fn health(&self, scheme: &str) -> Result<Health> {
        let (uri, needs) = (format!("{scheme}://"), Some(Capability::HEALTH));
        self.core()?.with_resolver(&uri, needs, |resolver, _, _| plugin_message(resolver.health()))
    }

    /// Runs `task` on the backend with this scheme, on the calling thread, while its I/O goes on.
    ///
    /// `on_step` is called every second or so, and may stop the work. Work that was stopped or
    /// killed goes on from about where it was, the next time. Check the result's `failed_objects`.
    pub fn maintain(
        &self,
        scheme: &str,
        task: &Maintenance,
        mut on_step: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        let needs = task.capability();
        let (uri, task, mut progress) =
            (format!("{scheme}://"), encode(task)?, Progress::default());
        loop {
            progress = self.core()?.with_resolver(&uri, Some(needs), |resolver, _, _| {
                plugin_message(resolver.maintain(task.as_rstr(), encode(&progress)?.as_rstr()))
            })?;
            if on_step(&progress).is_break() || progress.finished {
                return Ok(progress);
            }
        }
    }
}
