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

use crate::fault::{Checked, Fault, equal, same_bytes, skip};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// The unit that direct I/O usually needs.
pub(crate) const BLOCK: usize = 4 * KIB;
/// Longer than any check may take, so that a hang is the watchdog's to report.
pub(crate) const FOREVER: Duration = Duration::from_secs(24 * 3600);

/// What all the checks of a suite have in common.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) spec: Spec,
    pub(crate) seed: u64,
    /// With the CUDA profile. It also keeps the GPU's context alive from one runtime to the next.
    pub(crate) kernels: Option<Kernels>,
}

pub(crate) struct Fixture {
    pub(crate) runtime: StorageRuntime,
    pub(crate) backend: BackendInfo,
    pub(crate) setup: Setup,
    prefix: String,
    /// Every scratch URI that was handed out.
    uris: Arc<Mutex<Vec<String>>>,
    generators: AtomicU64,
}

impl Fixture {
    pub(crate) fn start(setup: Setup, backend: BackendInfo) -> Checked<Self> {
        let (pid, random) = (std::process::id(), fastrand::u64(..));
        Ok(Self {
            runtime: StorageRuntime::new(&setup.spec)?,
            prefix: format!("{}://tutti-conformance-{random:016x}-{pid}-", backend.scheme),
            backend,
            setup,
            uris: Arc::default(),
            generators: AtomicU64::new(0),
        })
    }

    /// Shuts this runtime down and starts another, which has the same scratch names.
    pub(crate) fn restart(&self) -> Checked<Self> {
        self.runtime.shutdown(FOREVER)?;
        let next = Self::start(self.setup.clone(), self.backend.clone())?;
        Ok(Self { prefix: self.prefix.clone(), uris: self.uris.clone(), ..next })
    }

    /// Removes every scratch object, and stops the runtime.
    pub(crate) fn clean_up(&self, patience: Duration) -> Checked {
        if self.runtime.state() != State::Running {
            self.runtime.shutdown(patience)?;
            return self.restart()?.clean_up(patience);
        }
        let uris = std::mem::take(&mut *self.uris.lock().unwrap_or_else(PoisonError::into_inner));
        let mut removed = Ok(());
        for uri in uris.iter().filter(|_| self.supports(Capability::CREATE)) {
            // Some names were never created, and a backend may refuse to have some at all.
            if let Err(error) = self.runtime.remove(uri)
                && !matches!(error.code(), Code::NotFound | Code::InvalidArgument)
            {
                removed = removed.and(Err(error));
            }
        }
        Ok(removed.and(self.runtime.shutdown(patience))?)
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

    /// New random bytes. They repeat, which is fast, with a prime period that no layout shares.
    pub(crate) fn noise(&self, length: usize) -> Vec<u8> {
        const PERIOD: usize = 20_011;
        let mut period = vec![0; length.min(PERIOD)];
        self.rng().fill(&mut period);
        let mut bytes = period.repeat(length.div_ceil(PERIOD));
        bytes.truncate(length);
        bytes
    }

    pub(crate) fn create(&self, name: &str, size: usize) -> Checked<Target> {
        Ok(self.runtime.create(&self.uri(name), size as u64)?)
    }

    pub(crate) fn object_with(&self, name: &str, bytes: &[u8]) -> Checked<Target> {
        let target = self.create(name, bytes.len())?;
        self.write(&target, 0, bytes)?;
        Ok(target)
    }

    pub(crate) fn write(&self, target: &Target, offset: usize, bytes: &[u8]) -> Checked {
        if !bytes.is_empty() {
            let mut memory = self.runtime.allocate(bytes.len(), MemoryKind::Host)?;
            memory.copy_from(0, bytes)?;
            self.runtime.run(&[Request::write(target, offset as u64, &memory, ..)])?.status()?;
        }
        Ok(())
    }

    /// Requires that `target` has exactly these bytes.
    #[track_caller]
    pub(crate) fn expect(&self, target: &Target, bytes: &[u8]) -> Checked {
        equal(&format!("the size of {}", target.uri()), target.size()?, bytes.len() as u64)?;
        if bytes.is_empty() {
            return Ok(());
        }
        let mut memory = self.runtime.allocate(bytes.len(), MemoryKind::Host)?;
        // Not zeros, so that a read that skips a hole is seen.
        memory.copy_from(0, &vec![0xa5; bytes.len()])?;
        self.runtime.run(&[Request::read(target, 0, &memory, ..)])?.status()?;
        same_bytes(target.uri(), &memory.bytes()?, bytes)
    }

    pub(crate) fn queue(&self) -> Checked<Queue<'_>> {
        if self.backend.queues < 2 {
            return skip("the backend has one queue, which the runtime keeps");
        }
        loop {
            // A worker gives its queue back a moment after its batch has ended.
            match self.runtime.queue(&self.backend.scheme) {
                Err(error) if error.code() == Code::Busy => thread::sleep(Duration::from_millis(1)),
                queue => return Ok(queue?),
            }
        }
    }

    pub(crate) fn statistics(&self) -> Checked<Statistics> {
        let mut all = self.runtime.statistics()?.into_iter();
        all.find(|statistics| statistics.backend == self.backend.id)
            .ok_or_else(|| Fault::failed("the statistics lack this backend"))
    }
}

/// Runs `body` on `count` threads at once, and gives their results in order.
pub(crate) fn in_parallel<T: Send>(
    count: usize,
    body: impl Fn(usize) -> Checked<T> + Sync,
) -> Checked<Vec<T>> {
    let start = std::sync::Barrier::new(count);
    thread::scope(|scope| {
        let (start, body) = (&start, &body);
        let spawn = |index| {
            scope.spawn(move || {
                start.wait();
                body(index).map_err(|fault| fault.during(format_args!("thread {index}")))
            })
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
