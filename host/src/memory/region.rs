//! One allocation or registration, and where it lives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::RawRequest;

use crate::assembly::Components;
use crate::op::{Op, TransferPath};
use crate::plugins::plugin_result;
use crate::shared::Shared;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
    /// Host memory that the GPU can reach too. In a runtime with no GPU it is ordinary.
    Pinned,
    /// The GPU's own memory. Requests on it need a [`Stream`](crate::Stream).
    Device,
    /// CUDA unified memory. Requests on it need a [`Stream`](crate::Stream).
    Managed,
}

impl MemoryKind {
    pub(crate) fn needs_stream(self) -> bool {
        matches!(self, Self::Device | Self::Managed)
    }
}

pub(crate) struct Region {
    pub(crate) id: u64,
    pub(crate) address: usize,
    pub(crate) length: usize,
    pub(crate) kind: MemoryKind,
    /// Its pages are never replaced, so a datapath may keep them pinned between requests.
    pub(crate) may_pin: bool,
    pub(crate) shared: Arc<Shared>,
    /// Keeps the bytes mapped. The mutex is there only so that it need not be `Sync`.
    owner: Mutex<Box<dyn Send>>,
}

impl Region {
    /// A region of the runtime's own memory, which may be pinned.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        address: usize,
        length: usize,
        kind: MemoryKind,
        owner: Box<dyn Send>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let (shared, owner) = (shared.clone(), Mutex::new(owner));
        Self { id, address, length, kind, may_pin: true, shared, owner }
    }

    /// Makes `address`, which is in this region, the memory of `op`.
    pub(crate) fn assign(&self, op: &mut Op, address: usize) {
        (op.raw.address, op.raw.region_id) = (address, self.id);
        (op.raw.region_address, op.raw.region_length) = (self.address, self.length);
        op.set_flag(RawRequest::MAY_PIN, self.may_pin);
        op.path = if self.kind.needs_stream() { TransferPath::Staged } else { TransferPath::Host };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Datapaths register only host memory, and hold none once their runtime has stopped.
        if !self.kind.needs_stream() {
            let _ = self.shared.with_plugins(|plugins| {
                for Components { id, datapath, .. } in &plugins.assembly.backends {
                    if let Err(error) = plugin_result(datapath.forget_region(self.id)) {
                        tracing::error!("backend {id} cannot release memory: {error}");
                    }
                }
                Ok(())
            });
        }
        self.shared.dispose(std::mem::replace(self.owner.get_mut(), Box::new(())));
    }
}
