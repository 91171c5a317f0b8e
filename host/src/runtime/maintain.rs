//! Health, scrubbing and rebuilding, for backends that declare them.

use std::ops::ControlFlow;

use tutti_sdk::abi::message::{decode, encode};

use super::StorageRuntime;
use super::shared::answer;
use crate::{Capability, Health, Maintenance, Progress, Result};

impl StorageRuntime {
    /// Examines the drives and objects of the backend with this scheme. It changes nothing.
    pub fn health(&self, scheme: &str) -> Result<Health> {
        self.core()?.at(&format!("{scheme}://"), Some(Capability::HEALTH), |live, backend, _| {
            decode(&answer(backend.parts(live).resolver.health())?)
        })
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
        let needs =
            if *task == Maintenance::Scrub { Capability::SCRUB } else { Capability::REBUILD };
        let (uri, task, mut progress) =
            (format!("{scheme}://"), encode(task)?, Progress::default());
        loop {
            progress = self.core()?.at(&uri, Some(needs), |live, backend, _| {
                let resolver = &backend.parts(live).resolver;
                decode(&answer(resolver.maintain(task.as_rstr(), encode(&progress)?.as_rstr()))?)
            })?;
            if on_step(&progress).is_break() || progress.finished {
                return Ok(progress);
            }
        }
    }
}
