//! Starts the sealer's threads on the CPUs that the plan gives them.

use std::num::NonZero;
use std::panic::resume_unwind;
use std::thread::{self, Scope, ScopedJoinHandle};

use rustix::thread::{CpuSet, sched_setaffinity};
use tutti::{Code, CpuList, Error, Result};
use tutti_cli_common::batch_plan::{SealerThreads, stored_sectors};
use tutti_cli_common::sysroot::SysRoot;
use tutti_cli_common::topology::Topology;

/// How many CPUs' worth of time this process may use.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// How PC1's threads are chosen.
pub(crate) enum ThreadPolicy {
    /// As `tutti plan --batch` prints, from this many sectors for each worker.
    Planned(Topology, usize),
    /// At most this many workers, on any CPU.
    Unbound(usize),
}

impl ThreadPolicy {
    /// Binding helps only a process that has its CPUs to itself. Under a cgroup's quota it has not.
    pub(crate) fn new(workers: Option<usize>, sectors_per_worker: usize) -> Self {
        let has_every_cpu = |it: &Topology| it.cores().flat_map(CpuList::iter).count() <= cpus();
        match (workers, Topology::read(&SysRoot::default())) {
            (None, Ok(machine)) if has_every_cpu(&machine) => {
                Self::Planned(machine, sectors_per_worker)
            }
            _ => Self::Unbound(workers.unwrap_or_else(cpus)),
        }
    }

    pub(crate) fn plan(&self, sectors: usize) -> SealerThreads {
        match self {
            Self::Planned(machine, share) => SealerThreads::plan(machine, sectors, *share),
            Self::Unbound(workers) => {
                SealerThreads::unbound(sectors, stored_sectors(sectors.div_ceil(*workers)))
            }
        }
    }

    /// The CPUs that the teams of batches of these sizes leave free, if any of them has teams.
    pub(crate) fn spare_cpus(&self, sizes: impl Iterator<Item = usize>) -> Option<CpuList> {
        let Self::Planned(machine, _) = self else { return None };
        let teams: Vec<_> = sizes.flat_map(|sectors| self.plan(sectors).teams).collect();
        let is_spare = |core: &&CpuList| !teams.iter().any(|it| it.cores().any(|it| it == *core));
        let spare: CpuList = machine.cores().filter(is_spare).flat_map(CpuList::iter).collect();
        (!teams.is_empty() && !spare.is_empty()).then_some(spare)
    }
}

/// Each worker's core. A team's workers fill every core once before they use its other threads.
pub(crate) fn worker_cores(plan: &SealerThreads) -> Vec<Option<&CpuList>> {
    let mut cores = Vec::new();
    for team in &plan.teams {
        let round = |thread| team.workers.iter().filter(move |it| it.iter().nth(thread).is_some());
        cores.extend((0..team.threads).flat_map(round).take(team.threads).map(Some));
    }
    cores.resize(plan.threads, None);
    cores
}

pub(crate) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    core: Option<&'scope CpuList>,
    body: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let started = thread::Builder::new().name(name.into()).spawn_scoped(scope, move || {
        if let Some(core) = core {
            let mut set = CpuSet::new();
            let cpus = core.iter().map(|cpu| cpu as usize);
            cpus.filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
            // If the CPU has gone since the plan was made, the thread runs elsewhere.
            let _ = sched_setaffinity(None, &set);
        }
        body()
    });
    started.map_err(|error| Error::io("cannot start a thread", &error))
}

pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Why a thread stopped before its work was done.
pub(crate) enum Stop {
    Failed(Error),
    /// Another thread has stopped, and will give the reason.
    Abandoned,
}

impl Stop {
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            Self::Abandoned => Code::Internal.error("a thread stopped with no cause; report this"),
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Every thread's result, or else the first real failure.
pub(crate) fn outcome<T>(results: Vec<Result<T, Stop>>) -> Result<Vec<T>, Stop> {
    let (mut values, mut is_abandoned) = (Vec::new(), false);
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(Stop::Abandoned) => is_abandoned = true,
            Err(failed) => return Err(failed),
        }
    }
    if is_abandoned { Err(Stop::Abandoned) } else { Ok(values) }
}
