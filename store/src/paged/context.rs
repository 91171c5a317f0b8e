//! What the tasks of a pool work with.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Copier, CopyRange, StorageRuntime};

use crate::client::Client;
use crate::options::Options;
use crate::remote::Remote;

pub(super) struct Context {
    pub(super) runtime: Arc<StorageRuntime>,
    pub(super) client: Arc<Client>,
    /// `None` if the store has no remote level, or uses it only when asked.
    pub(super) remote: Option<Arc<Remote>>,
    pub(super) options: Options,
    /// The size of each staging buffer.
    pub(super) staging_bytes: usize,
    /// Copies pages from the cache to staging buffers, for puts.
    pub(super) gatherer: Mutex<Copier>,
}

/// The CRC32C of a page in a staging buffer.
pub(super) fn checksum(staged: &[u8], page: CopyRange) -> u32 {
    crc_fast::crc32_iscsi(&staged[page.staged_at..][..page.bytes])
}
