//! Runs checks, each on a runtime of its own and under a watchdog.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tutti::{BackendInfo, Result, Spec, StorageRuntime};
use tutti_kernels::Kernels;

use crate::case::Case;
use crate::fault::{Checked, Fault};
use crate::fixture::{Fixture, Setup};
use crate::{Check, Report, Verdict};

pub(crate) const NO_GPU: &str = "it needs a GPU; pass --gpu, or use the CUDA profile";
/// A library such as cuFile waits for running kernels when it first needs something.
const ATTEMPTS_WHEN_LATE: usize = 3;

/// The checks for every backend of one spec.
///
/// Each check starts its own runtime, and only one runs at a time. It creates objects whose names
/// start with `tutti-conformance-` and a random number, removes them, and touches no others.
pub struct Suite {
    setup: Setup,
    backends: Vec<BackendInfo>,
    checks: Vec<Check>,
    timeout: Duration,
    /// A backend need not allow two runtimes at once.
    turn: Mutex<()>,
}

impl Suite {
    /// Starts and stops a runtime to learn what the backends declare, and fails as
    /// [`StorageRuntime::new`] does. With the CUDA profile, the GPU checks run too.
    pub fn new(spec: &Spec) -> Result<Self> {
        let timeout = Duration::from_secs(60);
        let runtime = StorageRuntime::new(spec)?;
        let backends: Vec<_> = runtime.backends().cloned().collect();
        let accel_id = runtime.spec().accel_id();
        let kernels = (accel_id >= 0).then(|| Kernels::new(accel_id)).transpose()?;
        let setup = Setup { spec: spec.clone(), seed: 1, kernels };
        runtime.shutdown(timeout)?;
        let checks = backends.iter().flat_map(|backend| {
            Case::all().map(|case| Check {
                backend: backend.id.clone(),
                name: case.name(),
                needs_gpu: case.needs_gpu(),
            })
        });
        Ok(Self { setup, checks: checks.collect(), backends, timeout, turn: Mutex::new(()) })
    }

    /// Sets the seed of every random choice except scratch names. The default is 1.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.setup.seed = seed;
        self
    }

    /// Sets how long a check may take before it fails. The default is 60 seconds.
    ///
    /// A check that hangs cannot be stopped: its thread and its runtime stay until the process ends.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Every check of every backend, those that will be skipped included.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// Runs one of [`checks`](Self::checks).
    pub fn run(&self, check: &Check) -> Report {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let start = Instant::now();
        let mut checked = self.judge(check);
        for _ in 1..ATTEMPTS_WHEN_LATE {
            if matches!(checked, Err(Fault::Late(_))) {
                checked = self.judge(check);
            }
        }
        let verdict = match checked {
            Ok(()) => Verdict::Passed,
            Err(Fault::Failed(reason) | Fault::Late(reason)) => Verdict::Failed(reason),
            Err(Fault::Skipped(reason)) => Verdict::Skipped(reason),
        };
        Report { check: check.clone(), verdict, seconds: start.elapsed().as_secs_f64() }
    }

    /// Runs each check as the iterator reaches it.
    pub fn run_all(&self) -> impl ExactSizeIterator<Item = Report> {
        self.checks.iter().map(|check| self.run(check))
    }

    fn judge(&self, check: &Check) -> Checked {
        let backend = self.backends.iter().find(|backend| backend.id == check.backend);
        let case = Case::all().find(|case| case.name() == check.name);
        let (Some(backend), Some(case)) = (backend, case) else {
            return Err(Fault::Failed("this suite has no such check; pass one of its own".into()));
        };
        if case.needs_gpu() && self.setup.kernels.is_none() {
            return Err(Fault::Skipped(NO_GPU.into()));
        }
        if let Some(capability) = case.lacking(backend) {
            return Err(Fault::Skipped(format!("the backend does not declare `{capability}`")));
        }
        let (setup, backend) = (self.setup.clone(), backend.clone());
        let fixture = self.watch(move || Fixture::start(setup, backend).map(Arc::new));
        let fixture = fixture.map_err(|fault| fault.during("starting a runtime"))?;
        let lent = fixture.clone();
        let checked = self.watch(move || (case.body)(&lent));
        let failed = matches!(checked, Err(Fault::Failed(_)));
        // After a failure, I/O may be stuck for good.
        let patience = if failed { self.timeout / 10 } else { self.timeout / 2 };
        match (checked, self.watch(move || fixture.clean_up(patience))) {
            (Err(Fault::Failed(first) | Fault::Late(first)), Err(Fault::Failed(second))) => {
                Err(Fault::Failed(format!("{first}; then, cleaning up: {second}")))
            }
            (_, Err(fault)) => Err(fault.during("cleaning up")),
            (checked, Ok(())) => checked,
        }
    }

    /// Runs `step` on a thread of its own, so that a hang or a panic is only a failure.
    fn watch<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> Checked<T> + Send + 'static,
    ) -> Checked<T> {
        let (sender, result) = mpsc::channel();
        let thread = thread::Builder::new().name("tutti-check".into());
        let thread = thread.spawn(move || drop(sender.send(step())));
        let thread = thread.map_err(|error| tutti::Error::io("cannot start a thread", &error))?;
        let result = match result.recv_timeout(self.timeout) {
            Ok(result) => result,
            Err(RecvTimeoutError::Disconnected) => Err(Fault::Failed("the check panicked".into())),
            Err(RecvTimeoutError::Timeout) => {
                return Err(Fault::Failed(format!("no answer within {:?}", self.timeout)));
            }
        };
        // A panic has been reported above.
        let _ = thread.join();
        result
    }
}
