//! What a check works with: a runtime, one of its backends, and scratch objects.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tutti::{
    BackendInfo, Capability, Code, MemoryKind, Queue, Request, Spec, State, Statistics,
    StorageRuntime, Target,
};
use tutti_kernels::Kernels;

use crate::assert::{Result, Stop, equal, same_bytes, skip};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// The unit that direct I/O usually needs.
pub(crate) const BLOCK: usize = 4 * KIB;
/// A timeout longer than any check may take, so that the suite's watchdog reports a hang.
pub(crate) const FOREVER: Duration = Duration::from_secs(24 * 3600);
pub(crate) const NO_GPU: &str = "it needs a GPU; pass --gpu, or use the CUDA profile";

/// What all the checks of a suite have in common.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) spec: Spec,
    pub(crate) seed: u64,
    /// What every scratch name starts with.
    pub(crate) folder: String,
    /// Present with the CUDA profile. It keeps the GPU's context alive between runtimes.
    pub(crate) kernels: Option<Kernels>,
}

pub(crate) struct Fixture {
    pub(crate) runtime: StorageRuntime,
    pub(crate) backend: BackendInfo,
    pub(crate) setup: Setup,
    prefix: String,
    /// Every scratch URI that was handed out.
    uris: Arc<Mutex<Vec<String>>>,
    /// How many random generators [`Self::rng`] has made.
    generators: AtomicU64,
}

impl Fixture {
    pub(crate) fn start(setup: Setup, backend: BackendInfo) -> Result<Self> {
        let (pid, random, folder) = (std::process::id(), fastrand::u64(..), &setup.folder);
        Ok(Self {
            runtime: StorageRuntime::new(&setup.spec)?,
            prefix: format!("{}://{folder}tutti-conformance-{random:016x}-{pid}-", backend.scheme),
            backend,
            setup,
            uris: Arc::default(),
            generators: AtomicU64::new(0),
        })
    }

    /// Shuts this runtime down and starts another, which has the same scratch names.
    pub(crate) fn restart(&self) -> Result<Self> {
        self.runtime.shutdown(FOREVER)?;
        let next = Self::start(self.setup.clone(), self.backend.clone())?;
        Ok(Self { prefix: self.prefix.clone(), uris: self.uris.clone(), ..next })
    }

    /// Removes every scratch object, and stops the runtime.
    pub(crate) fn clean_up(&self, timeout: Duration) -> Result {
        if self.runtime.state() != State::Running {
            self.runtime.shutdown(timeout)?;
            return self.restart()?.clean_up(timeout);
        }
        let uris = std::mem::take(&mut *self.uris.lock().unwrap_or_else(PoisonError::into_inner));
        let mut removed = Ok(());
        let can_remove =
            self.supports(Capability::CREATE) || self.supports(Capability::WHOLE_OBJECTS);
        for uri in uris.iter().filter(|_| can_remove) {
            // Some of these names were never created, and a backend may reject others as invalid.
            if let Err(error) = self.runtime.remove(uri)
                && !matches!(error.code(), Code::NotFound | Code::InvalidArgument)
            {
                removed = removed.and(Err(error));
            }
        }
        Ok(removed.and(self.runtime.shutdown(timeout))?)
    }

    pub(crate) fn supports(&self, capability: Capability) -> bool {
        self.backend.supports(capability)
    }

    /// The scratch URI that ends with `name`. Whatever is there is removed after the check.
    pub(crate) fn uri(&self, name: &str) -> String {
        let uri = format!("{}{name}", self.prefix);
        let mut uris = self.uris.lock().unwrap_or_else(PoisonError::into_inner);
        if !name.is_empty() && !uris.contains(&uri) {
            uris.push(uri.clone());
        }
        uri
    }

    /// A new generator. The sequence of generators depends only on the seed.
    pub(crate) fn rng(&self) -> Rng {
        let number = self.generators.fetch_add(1, Relaxed);
        Rng::with_seed(Rng::with_seed(self.setup.seed).u64(..) ^ Rng::with_seed(!number).u64(..))
    }

    /// New random bytes. For speed they repeat, with a prime period that matches no block size.
    pub(crate) fn random_bytes(&self, length: usize) -> Vec<u8> {
        const PERIOD: usize = 20_011;
        let mut period = vec![0; length.min(PERIOD)];
        self.rng().fill(&mut period);
        let mut bytes = period.repeat(length.div_ceil(PERIOD));
        bytes.truncate(length);
        bytes
    }

    pub(crate) fn create(&self, name: &str, size: usize) -> Result<Target> {
        Ok(self.runtime.create(&self.uri(name), size as u64)?)
    }

    pub(crate) fn object_with(&self, name: &str, bytes: &[u8]) -> Result<Target> {
        let target = self.create(name, bytes.len())?;
        self.write(&target, 0, bytes)?;
        Ok(target)
    }

    pub(crate) fn write(&self, target: &Target, offset: usize, bytes: &[u8]) -> Result {
        if !bytes.is_empty() {
            let mut memory = self.runtime.allocate(bytes.len(), MemoryKind::Host)?;
            memory.copy_from(0, bytes)?;
            self.runtime.run(&[Request::write(target, offset as u64, &memory, ..)])?.status()?;
        }
        Ok(())
    }

    /// Requires that `target` has exactly these bytes.
    #[track_caller]
    pub(crate) fn verify(&self, target: &Target, bytes: &[u8]) -> Result {
        equal(&format!("the size of {}", target.uri()), target.size()?, bytes.len() as u64)?;
        if bytes.is_empty() {
            return Ok(());
        }
        let mut memory = self.runtime.allocate(bytes.len(), MemoryKind::Host)?;
        // Start from nonzero bytes, to catch a read that skips a hole without zeroing it.
        memory.copy_from(0, &vec![0xa5; bytes.len()])?;
        self.runtime.run(&[Request::read(target, 0, &memory, ..)])?.status()?;
        same_bytes(target.uri(), &memory.bytes()?, bytes)
    }

    pub(crate) fn queue(&self) -> Result<Queue<'_>> {
        if self.backend.queues < 2 {
            return skip("the backend has one queue, which the runtime keeps");
        }
        loop {
            // An I/O thread releases its queue shortly after its batch has ended, so retry.
            match self.runtime.queue(&self.backend.scheme) {
                Err(error) if error.code() == Code::Busy => thread::sleep(Duration::from_millis(1)),
                queue => return Ok(queue?),
            }
        }
    }

    pub(crate) fn statistics(&self) -> Result<Statistics> {
        let mut all = self.runtime.statistics()?.into_iter();
        all.find(|statistics| statistics.backend == self.backend.id)
            .ok_or_else(|| Stop::failed("the statistics lack this backend"))
    }
}

/// Runs `body` on `count` threads at once, and gives their results in order.
pub(crate) fn in_parallel<T: Send>(
    count: usize,
    body: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let start = std::sync::Barrier::new(count);
    let results = tutti_os::parallel::map(count, count, |index| {
        start.wait();
        body(index).map_err(|stop| stop.during(format_args!("thread {index}")))
    });
    results.into_iter().collect()
}

/// Waits for a thread, and passes on its panic.
pub(crate) fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
