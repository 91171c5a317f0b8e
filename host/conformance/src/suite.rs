//! Runs checks, each on a runtime of its own and under a watchdog.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use tutti::{BackendInfo, Code, Spec, StorageRuntime};
use tutti_kernels::Kernels;
use tutti_os::thread::spawn;

use crate::assert::{Result, Stop};
use crate::case::Case;
use crate::fixture::{Fixture, NO_GPU, Setup};
use crate::{gpu, host};

/// A library such as cuFile waits for running kernels on first use, so a late check is retried.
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
    /// Held while a check runs, as a backend need not allow two runtimes at once.
    run_lock: Mutex<()>,
}

impl Suite {
    /// Starts and stops a runtime to learn what the backends declare, and fails as
    /// [`StorageRuntime::new`] does. With the CUDA profile, the GPU checks run too.
    pub fn new(spec: &Spec) -> tutti::Result<Self> {
        let timeout = Duration::from_secs(60);
        let runtime = StorageRuntime::new(spec)?;
        let backends: Vec<_> = runtime.backends().cloned().collect();
        let accel_id = runtime.spec().accel_id();
        let kernels = (accel_id >= 0).then(|| Kernels::new(accel_id)).transpose()?;
        let setup = Setup { spec: spec.clone(), seed: 1, folder: String::new(), kernels };
        runtime.shutdown(timeout)?;
        let checks = backends.iter().flat_map(|backend| {
            all_cases().map(|case| Check {
                backend: backend.id.clone(),
                name: case.name(),
                needs_gpu: case.needs_gpu(),
            })
        });
        Ok(Self { setup, checks: checks.collect(), backends, timeout, run_lock: Mutex::new(()) })
    }

    /// Sets the seed of every random choice except scratch names. The default is 1.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.setup.seed = seed;
        self
    }

    /// Checks only the backend of `uri`, and keeps the scratch objects in that folder, such as
    /// `s3://bucket/scratch`. A backend whose names must start with a bucket needs this.
    pub fn within(mut self, uri: &str) -> tutti::Result<Self> {
        let (scheme, folder) = uri.split_once("://").unwrap_or_default();
        let backend = self.backends.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        let backend = backend.ok_or_else(|| {
            Code::NotFound.error(format!("{uri}: no backend has this scheme; check the config"))
        })?;
        self.checks.retain(|check| check.backend == backend.id);
        let slash = if folder.is_empty() || folder.ends_with('/') { "" } else { "/" };
        self.setup.folder = format!("{folder}{slash}");
        Ok(self)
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
        let _guard = self.run_lock.lock().unwrap_or_else(PoisonError::into_inner);
        let start = Instant::now();
        let mut result = self.run_once(check);
        for _ in 1..ATTEMPTS_WHEN_LATE {
            if matches!(result, Err(Stop::Late(_))) {
                result = self.run_once(check);
            }
        }
        let verdict = match result {
            Ok(()) => Verdict::Passed,
            Err(Stop::Failed(reason) | Stop::Late(reason)) => Verdict::Failed(reason),
            Err(Stop::Skipped(reason)) => Verdict::Skipped(reason),
        };
        Report { check: check.clone(), verdict, seconds: start.elapsed().as_secs_f64() }
    }

    /// Runs each check as the iterator reaches it.
    pub fn run_all(&self) -> impl ExactSizeIterator<Item = Report> {
        self.checks.iter().map(|check| self.run(check))
    }

    fn run_once(&self, check: &Check) -> Result {
        let backend = self.backends.iter().find(|backend| backend.id == check.backend);
        let case = all_cases().find(|case| case.name() == check.name);
        let (Some(backend), Some(case)) = (backend, case) else {
            return Err(Stop::Failed("this suite has no such check; pass one of its own".into()));
        };
        if case.needs_gpu() && self.setup.kernels.is_none() {
            return Err(Stop::Skipped(NO_GPU.into()));
        }
        if let Some(capability) = case.missing_capability(backend) {
            return Err(Stop::Skipped(format!("the backend does not declare `{capability}`")));
        }
        let (setup, backend) = (self.setup.clone(), backend.clone());
        let fixture = self.with_watchdog(move || Fixture::start(setup, backend).map(Arc::new));
        let fixture = fixture.map_err(|stop| stop.during("starting a runtime"))?;
        let shared = fixture.clone();
        let result = self.with_watchdog(move || (case.body)(&shared));
        let failed = matches!(result, Err(Stop::Failed(_)));
        // After a failure I/O may be stuck, so wait less for the shutdown.
        let timeout = if failed { self.timeout / 10 } else { self.timeout / 2 };
        match (result, self.with_watchdog(move || fixture.clean_up(timeout))) {
            (Err(Stop::Failed(first) | Stop::Late(first)), Err(Stop::Failed(second))) => {
                Err(Stop::Failed(format!("{first}; then, cleaning up: {second}")))
            }
            (_, Err(stop)) => Err(stop.during("cleaning up")),
            (result, Ok(())) => result,
        }
    }

    /// Runs `step` on a thread of its own, so that a hang or a panic is only a failure.
    fn with_watchdog<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = mpsc::channel();
        let thread = spawn("tutti-check", move || drop(sender.send(step())))?;
        let result = match result.recv_timeout(self.timeout) {
            Ok(result) => result,
            Err(RecvTimeoutError::Disconnected) => Err(Stop::Failed("the check panicked".into())),
            Err(RecvTimeoutError::Timeout) => {
                return Err(Stop::Failed(format!("no answer within {:?}", self.timeout)));
            }
        };
        // If the thread panicked, `result` already says so.
        let _ = thread.join();
        result
    }
}

fn all_cases() -> impl Iterator<Item = &'static Case> {
    host::GROUPS.iter().chain(gpu::GROUPS).copied().flatten()
}

/// One behaviour of one backend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The backend's `id` in the spec.
    pub backend: String,
    /// A group and a behaviour, such as `names::rename_replaces_the_destination`.
    pub name: String,
    /// Whether it runs only with the CUDA profile.
    pub needs_gpu: bool,
}

/// How a check ended. It serializes as a `verdict` in lower case and, unless it passed, a `reason`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "verdict", content = "reason", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// The backend behaved correctly.
    Passed,
    /// The backend misbehaved, for this reason.
    Failed(String),
    /// The check cannot run on this backend or machine, for this reason.
    Skipped(String),
}

/// A check that was run. It serializes as one flat map.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Report {
    /// What was run.
    #[serde(flatten)]
    pub check: Check,
    /// How it ended.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// How long it took, with the start and the shutdown of its runtime.
    pub seconds: f64,
}
