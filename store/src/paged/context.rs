//! What the tasks of a pool work with.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Copier, CopyRange};

use crate::backend::StoreBackend;
use crate::options::PutPolicy;
use crate::protocol::client::Client;

pub(super) struct Context {
    pub(super) backend: StoreBackend,
    pub(super) client: Arc<Client>,
    pub(super) policy: PutPolicy,
    /// The size of each staging buffer.
    pub(super) staging_bytes: usize,
    /// Copies pages from the cache to staging buffers, for puts.
    pub(super) gatherer: Mutex<Copier>,
}

/// The CRC32C of a page in a staging buffer.
pub(super) fn checksum(staged: &[u8], page: CopyRange) -> u32 {
    crc_fast::crc32_iscsi(&staged[page.staged_at..][..page.bytes])
}
