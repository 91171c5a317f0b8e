//! What the tasks of a pool work with.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Copier, CopyRange, Result, StorageRuntime};

use crate::backend::StoreBackend;
use crate::client::Client;
use crate::options::Options;
use crate::watched;

pub(super) struct Context {
    pub(super) runtime: Arc<StorageRuntime>,
    pub(super) client: Arc<Client>,
    pub(super) options: Options,
    /// The size of each staging buffer.
    pub(super) staging_bytes: usize,
    /// Copies pages from the cache to staging buffers, for puts.
    pub(super) gatherer: Mutex<Copier>,
}

impl Context {
    /// A drive's backend, unless the drive hangs. Another thread would only hang with it.
    pub(super) fn working_backend(&self, drive: usize) -> Result<&StoreBackend> {
        match self.client.hangs(drive) {
            true => Err(watched::stalled(&self.client.drives[drive].name)),
            false => self.client.backend(drive),
        }
    }
}

/// The CRC32C of a page in a staging buffer.
pub(super) fn checksum(staged: &[u8], page: CopyRange) -> u32 {
    crc_fast::crc32_iscsi(&staged[page.staged_at..][..page.bytes])
}
