//! One allocation or registration.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix_futex_sync::Mutex;

use crate::MemoryKind;
use crate::runtime::shared::{Shared, answer};

pub(crate) struct Region {
    pub(crate) id: u64,
    pub(crate) address: usize,
    pub(crate) length: usize,
    pub(crate) kind: MemoryKind,
    /// Its pages are never replaced, so a datapath may keep them pinned between requests.
    pub(crate) may_pin: bool,
    pub(crate) shared: Arc<Shared>,
    /// Keeps the bytes mapped. The mutex only spares it from having to be `Sync`.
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
}

impl Drop for Region {
    fn drop(&mut self) {
        // Datapaths see only host memory, and those of a stopped runtime hold nothing.
        if !self.kind.needs_stream() {
            let _ = self.shared.with_live(|live| {
                for parts in &live.assembly.backends {
                    if let Err(error) = answer(parts.datapath.forget_region(self.id)) {
                        tracing::error!("backend {} cannot release memory: {error}", parts.id);
                    }
                }
                Ok(())
            });
        }
        self.shared.janitor.dispose(std::mem::replace(self.owner.get_mut(), Box::new(())));
    }
}
