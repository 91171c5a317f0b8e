//! What a runtime's handles and threads share. It may outlive the runtime's components.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::{Mutex, RwLock};
use slab::Slab;
use tutti_os::thread::BackgroundThread;
use tutti_sdk::abi::TargetBox;

use crate::assembly::Assembly;
use crate::cuda::pins::PinTable;
use crate::gate::Gate;
use crate::op::SpareLists;
use crate::spec::Placement;
use crate::{Code, Result, threads};

pub(crate) struct Shared {
    pub(crate) gate: Arc<Gate>,
    pub(crate) drop_thread: BackgroundThread,
    pub(crate) placement: Placement,
    pub(crate) spare_lists: SpareLists,
    /// Set once the runtime has a GPU.
    pub(crate) pins: OnceLock<PinTable>,
    /// Set once a plugin has abandoned a request, and so may use its target for ever.
    has_abandoned_requests: AtomicBool,
    /// `None` once stopped. Read locks nest, so they use `try_read` and never wait behind `stop`.
    plugins: RwLock<Option<PluginObjects>>,
}

/// Every plugin object that a handle can reach. Handles hold keys to them and not the objects, so
/// shutdown drops them in order however many handles remain.
pub(crate) struct PluginObjects {
    pub(crate) targets: Mutex<Slab<Arc<TargetBox>>>,
    pub(crate) assembly: Assembly,
}

impl Shared {
    pub(crate) fn new(assembly: Assembly, placement: Placement) -> Result<Self> {
        Ok(Self {
            gate: Arc::default(),
            drop_thread: BackgroundThread::start("tutti-janitor")?,
            placement,
            spare_lists: SpareLists::default(),
            pins: OnceLock::new(),
            has_abandoned_requests: AtomicBool::new(false),
            plugins: RwLock::new(Some(PluginObjects { targets: Mutex::default(), assembly })),
        })
    }

    pub(crate) fn with_plugins<T>(
        &self,
        call: impl FnOnce(&PluginObjects) -> Result<T>,
    ) -> Result<T> {
        match self.plugins.try_read().as_deref() {
            Some(Some(plugins)) => call(plugins),
            _ => Err(Code::NotFound.error("this handle's runtime has stopped; create a new one")),
        }
    }

    /// Fails if `other`, which a target or a memory refers to, is of another runtime.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        let message = "the target or the memory is another runtime's; get both from this one";
        std::ptr::eq(self, other).then_some(()).ok_or_else(|| Code::InvalidArgument.error(message))
    }

    /// Drops `value`: at once, or on the drop thread if this is an I/O thread.
    ///
    /// An I/O thread must never wait for the application. Freeing CUDA memory waits for kernels,
    /// which may be waiting for I/O, and a memory's owner may need a lock such as Python's.
    pub(crate) fn dispose(&self, value: impl Send + 'static) {
        if threads::is_io_thread() {
            self.drop_thread.run(move || drop(value));
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.plugins.try_read().is_none_or(|plugins| plugins.is_none())
    }

    pub(crate) fn note_abandoned_request(&self) {
        self.has_abandoned_requests.store(true, Ordering::Release);
    }

    pub(crate) fn has_abandoned_requests(&self) -> bool {
        self.has_abandoned_requests.load(Ordering::Acquire)
    }

    /// Closes the targets and shuts the components down. The gate must have been drained.
    pub(crate) fn stop(&self) -> Result<()> {
        let Some(PluginObjects { targets, mut assembly }) = self.plugins.write().take() else {
            return Ok(());
        };
        self.pins.get().into_iter().for_each(PinTable::unpin_all);
        if self.has_abandoned_requests() {
            std::mem::forget(targets);
        } else {
            drop(targets);
        }
        assembly.shutdown()
    }
}
