//! One object's bytes, shared by its name and its open targets.

use std::sync::Arc;

use rustix_futex_sync::RwLock;
use tutti_sdk::{Code, Destination, Error, ParcelType, Result, Source, Target};

use crate::pages::Pages;
use crate::resource::Budget;

#[derive(Clone)]
pub(crate) struct MemfsObject(Arc<Contents>);

struct Contents {
    /// Reads and writes share the lock; only resizing and discarding exclude them.
    bytes: RwLock<Pages>,
    budget: Arc<Budget>,
}

impl ParcelType for MemfsObject {
    const TYPE_ID: &'static str = "memfs-payload";
    const VERSION: u32 = 1;
}

impl MemfsObject {
    pub(crate) fn new(budget: &Arc<Budget>, size: u64) -> Result<Self> {
        budget.charge(size)?;
        let bytes = Pages::new(size as usize).map_err(|error| {
            budget.refund(size);
            Error::io(format_args!("cannot map {size} bytes"), &error)
        })?;
        Ok(Self(Arc::new(Contents { bytes: RwLock::new(bytes), budget: budget.clone() })))
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        self.budget.refund(self.bytes.get_mut().len() as u64);
    }
}

/// Checks a range again, as another handle may have shrunk the object since the host checked it.
fn check_range(bytes: &Pages, offset: u64, length: usize) -> Result<usize> {
    match (offset as usize).checked_add(length) {
        Some(end) if end <= bytes.len() => Ok(offset as usize),
        _ => Err(Code::OutOfRange.error(format!(
            "{length} bytes at {offset} end past the object, which has shrunk to {} bytes",
            bytes.len()
        ))),
    }
}

impl Target for MemfsObject {
    fn size(&self) -> Result<u64> {
        Ok(self.0.bytes.read().len() as u64)
    }

    fn read(&self, offset: u64, into: Destination<'_>) -> Result<()> {
        let bytes = self.0.bytes.read();
        bytes.read(check_range(&bytes, offset, into.len())?, into);
        Ok(())
    }

    fn write(&self, offset: u64, from: Source<'_>) -> Result<()> {
        let bytes = self.0.bytes.read();
        bytes.write(check_range(&bytes, offset, from.len())?, &from);
        Ok(())
    }

    fn resize(&self, size: u64) -> Result<()> {
        let mut bytes = self.0.bytes.write();
        // Charge for growth first, and afterwards refund whatever the object does not use.
        let held = size.max(bytes.len() as u64);
        self.0.budget.charge(held - bytes.len() as u64)?;
        let resized = bytes.resize(size as usize);
        self.0.budget.refund(held - bytes.len() as u64);
        resized.map_err(|error| match error.kind() {
            std::io::ErrorKind::ResourceBusy => Code::Busy
                .error("the GPU is using the object through another handle; wait for its batches"),
            _ => Error::io(format_args!("cannot map {size} bytes"), &error),
        })
    }

    fn map(&self) -> Result<tutti_sdk::Mapping> {
        // The clone keeps the object's bytes charged to the budget while they are mapped.
        Ok(self.0.bytes.read().share(self.clone()))
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let mut bytes = self.0.bytes.write();
        let offset = check_range(&bytes, offset, length as usize)?;
        bytes.zero(offset, length as usize);
        Ok(())
    }
}
