//! [`StorageRuntime`]. This file starts and stops it, and each module adds the methods for one
//! subject. Read `submit` first.

mod allocate;
pub(crate) mod backends;
pub(crate) mod copier;
pub(crate) mod objects;
pub(crate) mod submit;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti_os::fork::ProcessLocal;
use tutti_os::thread::spawn;

use crate::assembly::{Assembly, ResourceInfo};
use crate::cuda::device::Device;
use crate::cuda::pins::PinTable;
use crate::gpu::Gpu;
use crate::io::backend::Backend;
use crate::io::scheduler::Scheduler;
use crate::shared::Shared;
use crate::{Code, EffectiveSpec, Error, Profile, Result, Spec, threads};

/// How long dropping a runtime waits for I/O before leaving the rest to a background thread.
const DROP_TIMEOUT: Duration = Duration::from_secs(10);

/// Running backends: opens [`Target`](crate::Target)s, lends [`Memory`](crate::Memory), and moves
/// batches of [`Request`](crate::Request)s between the two.
///
/// Every method may be called from any thread. In a forked child they fail, and the drop does
/// nothing. Dropping shuts it down; call [`shutdown`](Self::shutdown) to see errors.
pub struct StorageRuntime(ProcessLocal<Arc<Core>>);

/// Where a runtime is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It takes new work.
    Running,
    /// A shutdown has begun, and waits for work under way.
    Draining,
    /// Every component is gone and every resource released.
    Stopped,
}

struct Core {
    spec: EffectiveSpec,
    shared: Arc<Shared>,
    /// One for each backend, in the order of the spec.
    schedulers: Vec<Arc<Scheduler>>,
    gpu: OnceLock<Gpu>,
    /// Makes a second shutdown, or a second `attach_gpu`, wait until the first has finished.
    lifecycle_lock: Mutex<()>,
}

impl StorageRuntime {
    /// Reads a YAML config and starts its backends.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(&Spec::from_file(path)?)
    }

    /// Validates `spec` and starts its backends. On failure, nothing stays acquired.
    pub fn new(spec: &Spec) -> Result<Self> {
        let spec = spec.validate()?;
        spec.placement.check_machine()?;
        let device = open_device(&spec)?;
        let shared = Arc::new(Shared::new(Assembly::build(&spec)?, spec.placement.clone())?);
        let (schedulers, gpu, lifecycle_lock) = Default::default();
        let mut core = Core { spec, shared, schedulers, gpu, lifecycle_lock };
        if let Err(error) = core.start_threads(device) {
            core.stop_or_log(Duration::MAX);
            return Err(error);
        }
        Ok(Self(ProcessLocal::new(Arc::new(core))))
    }

    /// Gives the runtime a GPU, as the CUDA profile does from the start. It is for libraries that
    /// must leave CUDA alone until they meet device memory. A runtime has one GPU for good, and
    /// naming that one again does nothing.
    pub fn attach_gpu(&self, accel_id: i32) -> Result<()> {
        let core = self.core()?;
        let _gate = core.shared.gate.enter()?;
        let _lock = core.lifecycle_lock.lock();
        match core.gpu.get().map(|gpu| gpu.device.ordinal) {
            None => core.start_gpu(Device::open(accel_id)?),
            Some(ordinal) if ordinal == accel_id => Ok(()),
            Some(ordinal) => Err(Code::InvalidArgument.error(format!(
                "this runtime serves GPU {ordinal}, not {accel_id}; use one runtime for each GPU"
            ))),
        }
    }

    /// The spec that it runs, with defaults filled in.
    pub fn spec(&self) -> &EffectiveSpec {
        &self.0.peek().spec
    }

    /// The resources that it holds: none once it has stopped.
    #[doc(hidden)]
    pub fn resources(&self) -> Vec<ResourceInfo> {
        let Ok(core) = self.core() else { return Vec::new() };
        core.shared.with_plugins(|plugins| Ok(plugins.assembly.resources())).unwrap_or_default()
    }

    /// Where it is in its life. To a forked child it is stopped.
    pub fn state(&self) -> State {
        match self.0.get() {
            Ok(core) if core.shared.gate.check_open().is_ok() => State::Running,
            Ok(core) if !core.shared.is_stopped() => State::Draining,
            _ => State::Stopped,
        }
    }

    /// Refuses new work, waits for the rest, closes every target and releases the resources.
    ///
    /// [`Code::Timeout`] means that I/O is still in flight or a [`Queue`](crate::Queue) still
    /// exists: nothing has been freed, and the call can be repeated. After any other answer the
    /// runtime has stopped. Memory stays valid until its own handle is dropped.
    pub fn shutdown(&self, timeout: Duration) -> Result<()> {
        self.0.get()?.stop(timeout)
    }

    fn core(&self) -> Result<&Core> {
        self.0.get().map(|core| &**core)
    }
}

fn open_device(spec: &EffectiveSpec) -> Result<Option<Arc<Device>>> {
    match spec.profile {
        Profile::Host => Ok(None),
        Profile::Cuda => {
            Device::open(spec.accel_id()).map(Some).map_err(|e| e.context("runtime.accel_id"))
        }
        other => Err(Code::Unsupported.error(format!(
            "accelerator.profile: this build cannot drive {other} devices; use HOST or CUDA"
        ))),
    }
}

impl Core {
    fn start_threads(&mut self, device: Option<Arc<Device>>) -> Result<()> {
        self.shared.with_plugins(|plugins| {
            for (index, components) in plugins.assembly.backends.iter().enumerate() {
                let backend = Arc::new(Backend::new(&self.shared, index, components));
                let locate = |error: Error| error.context(format!("storage.backends[{index}]"));
                self.schedulers.push(Scheduler::start(backend).map_err(locate)?);
            }
            Ok(())
        })?;
        device.map_or(Ok(()), |device| self.start_gpu(device))
    }

    fn start_gpu(&self, device: Arc<Device>) -> Result<()> {
        let gpu = Gpu::start(device.clone(), &self.shared, self.schedulers.clone())?;
        self.shared.pins.get_or_init(|| PinTable::new(device));
        self.gpu.get_or_init(|| gpu);
        Ok(())
    }

    fn stop(&self, timeout: Duration) -> Result<()> {
        self.gpu.get().into_iter().for_each(Gpu::close);
        // Drain before taking the lock, so that no caller waits longer than its own timeout.
        if let Err(remaining) = self.shared.gate.drain(timeout)
            && !self.shared.is_stopped()
        {
            return Err(Code::Timeout.error(format!(
                "{remaining} batches, queues or calls are still active; wait for them, drop the \
                 queues, and shut down again"
            )));
        }
        let _lock = self.lifecycle_lock.lock();
        if self.shared.is_stopped() {
            return Ok(());
        }
        self.gpu.get().into_iter().for_each(Gpu::stop);
        self.schedulers.iter().rev().for_each(|scheduler| scheduler.stop());
        self.shared.drop_thread.stop();
        self.shared.stop()
    }

    /// Like `stop`, but logs any error. Returns whether the runtime has stopped.
    fn stop_or_log(&self, timeout: Duration) -> bool {
        if let Err(error) = self.stop(timeout) {
            tracing::warn!("while shutting down: {error}");
        }
        self.shared.is_stopped()
    }
}

impl Drop for StorageRuntime {
    fn drop(&mut self) {
        let Ok(core) = self.0.get() else { return };
        // A waker can drop a runtime on an I/O thread, which must not wait for its own work.
        if !threads::is_io_thread() && core.stop_or_log(DROP_TIMEOUT) {
            return;
        }
        let later = core.clone();
        if spawn("tutti-shutdown", move || _ = later.stop_or_log(Duration::MAX)).is_err() {
            // Leak it, since drives may still use what it owns.
            std::mem::forget(core.clone());
        }
    }
}

impl fmt::Debug for StorageRuntime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StorageRuntime").field("state", &self.state()).finish_non_exhaustive()
    }
}
