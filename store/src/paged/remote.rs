//! Filling blocks from the remote level. All layers of a block arrive together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti::{Result, Staging};

use super::context::Context;
use super::transfer::TransferState;
use crate::format::object::IndexedValue;
use crate::remote::Remote;
use crate::remote::download::{Search, Sink};

/// Gives each of its keys a result, at the latest when it is dropped.
struct Blocks {
    transfer: Arc<TransferState>,
    /// Each key's index in the transfer, and whether it has had its result.
    keys: Vec<(usize, AtomicBool)>,
}

/// Ends the `keys` of a get that the drives lack.
pub(super) fn fill(context: &Context, transfer: &Arc<TransferState>, keys: Vec<usize>) {
    let Some(remote) = context.remote.as_ref().filter(|_| !keys.is_empty()) else {
        return transfer.finish_keys(keys.into_iter().map(|key| (key, Ok(false))));
    };
    let names = keys.iter().map(|&key| transfer.spec.keys[key].clone()).collect();
    let keys = keys.into_iter().map(|key| (key, false.into())).collect();
    let blocks = Blocks { transfer: transfer.clone(), keys };
    remote.download((transfer.spec.namespace.clone(), names), Search::Misses, blocks);
}

impl Blocks {
    fn copy(
        &self,
        remote: &Remote,
        (key, value): (usize, &IndexedValue),
        (buffer, at): (&mut Staging, usize),
    ) -> Result<()> {
        let (transfer, layout) = (&self.transfer, &self.transfer.spec.layout);
        layout.check_parts(value.parts.iter().map(|part| part.bytes))?;
        transfer.wait_for_stream()?;
        let pages = layout.copy_ranges(transfer.spec.blocks[key], 0..layout.layers.len(), at);
        remote.deliver(
            buffer,
            &Vec::from_iter(pages),
            layout.is_on_device(),
            |copier, from, pages| transfer.copy(copier, [(from, pages)].into_iter()),
        )
    }
}

impl Sink for Blocks {
    fn is_cancelled(&self) -> bool {
        self.transfer.is_cancelled()
    }

    fn size_hint(&self, _: usize) -> Option<u64> {
        Some(self.transfer.spec.layout.value_bytes() as u64)
    }

    fn found(
        &self,
        remote: &Remote,
        key: usize,
        value: &IndexedValue,
        bytes: Option<(&mut Staging, usize)>,
    ) {
        let (Some(bytes), (key, has_result)) = (bytes, &self.keys[key]) else { return };
        let result = self.copy(remote, (*key, value), bytes).map(|()| true);
        let moved_bytes = if result.is_ok() { value.bytes() as usize } else { 0 };
        has_result.store(true, Relaxed);
        let steps = 0..self.transfer.spec.steps.len();
        self.transfer.record(steps, moved_bytes, [(*key, result)].into_iter());
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        let missed = self.keys.iter().filter(|(_, has_result)| !has_result.load(Relaxed));
        self.transfer.finish_keys(missed.map(|&(key, _)| (key, Ok(false))));
    }
}
