//! `placement`: the CPUs that the runtime's threads run on.

use serde::{Deserialize, Serialize};

use super::{cpus::CpuList, invalid};
use crate::{Result, threads};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(super) io_threads: Option<Vec<CpuList>>,
    pub(crate) gpu_thread: Option<CpuList>,
}

impl Placement {
    /// The CPUs for a backend's I/O thread. Each backend starts at a different entry of the list,
    /// so that backends with one busy thread each do not share a core.
    pub(crate) fn io_thread(&self, backend: usize, thread: usize) -> Option<&CpuList> {
        let entries = self.io_threads.as_ref()?;
        entries.get((backend + thread).checked_rem(entries.len())?)
    }

    /// Each set of CPUs, with its YAML path.
    fn entries(&self) -> impl Iterator<Item = (String, &CpuList)> {
        let io = self.io_threads.iter().flatten().enumerate();
        io.map(|(index, cpus)| (format!("placement.io_threads[{index}]"), cpus))
            .chain(self.gpu_thread.iter().map(|cpus| ("placement.gpu_thread".into(), cpus)))
    }

    pub(super) fn validate(&self) -> Result<()> {
        match self.entries().find(|(_, cpus)| cpus.is_empty()) {
            Some((path, _)) => Err(invalid(path, "it has no CPU; write a list such as \"0-3,8\"")),
            None => Ok(()),
        }
    }

    /// Fails unless this process may run on every CPU that is named. Threads start on demand, so
    /// without this check the error would appear only during I/O.
    pub(crate) fn check_machine(&self) -> Result<()> {
        if self.entries().next().is_none() {
            return Ok(());
        }
        let usable = threads::usable_cpus().map_err(|error| error.context("placement"))?;
        for (path, cpus) in self.entries() {
            if let Some(cpu) = cpus.iter().find(|&cpu| !usable.contains(cpu)) {
                let message = format!(
                    "CPU {cpu} is absent, offline or outside this process's cpuset, which has \
                     {usable}; run `tutti plan` here for a placement that fits"
                );
                return Err(invalid(path, message));
            }
        }
        Ok(())
    }
}
