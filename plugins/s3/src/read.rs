//! Ranged reads. The requests of one read all get the same version of the object, or it fails.

use futures_util::future::try_join;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use http::StatusCode;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::sync::oneshot;

use crate::client::Object;
use crate::fault::Fault;

/// The most that one request reads.
pub(crate) const RANGE_BYTES: usize = 8 << 20;
/// How many requests of one `read_object` are in flight, besides its first.
const RANGES_IN_FLIGHT: usize = 8;
/// How often `read_object` starts, if the object keeps being replaced under it.
const ATTEMPTS: usize = 3;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Version {
    pub(crate) size: u64,
    tag: String,
}

impl Version {
    /// Without an ETag there is no telling versions apart, and every S3 server sends one.
    fn of(meta: &ObjectMeta) -> Result<Self, Fault> {
        Ok(Self { size: meta.size, tag: meta.e_tag.clone().ok_or(Fault::BadReply)? })
    }
}

/// A range to read with one request, and how many requests share the network with it.
#[derive(Clone, Copy)]
pub(crate) struct Range {
    pub(crate) offset: u64,
    pub(crate) length: usize,
    pub(crate) sharers: usize,
}

impl Object {
    /// Reads as the hook `read_object` does, and returns the version that was read.
    pub(crate) async fn read(&self, offset: u64, into: &mut [u8]) -> Result<Version, Fault> {
        // Ask for a byte even if none is wanted. The reply to a HEAD has no body, and so would not
        // say whether it is the object or the bucket that is missing.
        let mut spare = [0];
        let is_empty = into.is_empty() || offset > i64::MAX as u64 / 2;
        let (offset, into) = if is_empty { (0, &mut spare[..]) } else { (offset, into) };
        let mut result = Err(Fault::Replaced);
        for _ in 0..ATTEMPTS {
            result = match self.read_ranges(offset, into).await {
                Err(fault) if fault.has_status(StatusCode::RANGE_NOT_SATISFIABLE) => {
                    self.version_ending_by(offset, Fault::Replaced).await
                }
                // Some servers ignore the range if the object is empty.
                Err(Fault::BadReply) => self.version_ending_by(offset, Fault::BadReply).await,
                result => result,
            };
            if !matches!(result, Err(Fault::Replaced)) {
                break;
            }
        }
        result
    }

    /// The object's version if it has no bytes from `offset` on, and otherwise `fault`.
    async fn version_ending_by(&self, offset: u64, fault: Fault) -> Result<Version, Fault> {
        self.head().await?.filter(|version| version.size <= offset).ok_or(fault)
    }

    pub(crate) async fn head(&self) -> Result<Option<Version>, Fault> {
        let head = async { Version::of(&self.bucket.head(&self.key).await?) };
        match self.request(self.client.allowance(0, 1), head).await {
            Err(fault) if fault.has_status(StatusCode::NOT_FOUND) => Ok(None),
            result => result.map(Some),
        }
    }

    /// The first reply's headers give the object's size. The other ranges are then asked for, while
    /// that reply's body arrives.
    async fn read_ranges(&self, offset: u64, into: &mut [u8]) -> Result<Version, Fault> {
        let sharers = into.len().div_ceil(RANGE_BYTES).min(1 + RANGES_IN_FLIGHT);
        let (first, rest) = into.split_at_mut(into.len().min(RANGE_BYTES));
        let (sender, receiver) = oneshot::channel();
        let announce = |version| sender.send(version).map_err(|_| Fault::BadReply);
        let range = Range { offset, length: first.len(), sharers };
        let first = self.get(range, announce, |at, bytes| copy(first, at, bytes));
        let rest = async {
            // The sender is dropped only if the first request fails, and that fault is the one to give.
            let Ok(version) = receiver.await else { return std::future::pending().await };
            let start = offset + RANGE_BYTES as u64;
            let length = version.size.saturating_sub(start).min(rest.len() as u64) as usize;
            let ranges = rest[..length].chunks_mut(RANGE_BYTES).zip((start..).step_by(RANGE_BYTES));
            let reads = stream::iter(ranges).map(|(into, offset)| {
                let range = Range { offset, length: into.len(), sharers };
                self.get_version(&version, range, |at, bytes| copy(into, at, bytes))
            });
            reads.buffer_unordered(RANGES_IN_FLIGHT).try_collect::<()>().await?;
            Ok(version)
        };
        Ok(try_join(first, rest).await?.1)
    }

    /// Reads a range that lies inside `version`.
    pub(crate) async fn get_version(
        &self,
        version: &Version,
        range: Range,
        store: impl FnMut(usize, &[u8]),
    ) -> Result<(), Fault> {
        let is_same = |found| (found == *version).then_some(()).ok_or(Fault::Replaced);
        self.get(range, is_same, store).await.map_err(|fault| {
            let is_gone =
                fault.is_no_such_key() || fault.has_status(StatusCode::RANGE_NOT_SATISFIABLE);
            if is_gone { Fault::Replaced } else { fault }
        })
    }

    /// One GET. If `accept` passes the version, `store` gets every byte of the range that the object
    /// has, in pieces, each with its position in the range.
    async fn get(
        &self,
        Range { offset, length, sharers }: Range,
        accept: impl FnOnce(Version) -> Result<(), Fault>,
        mut store: impl FnMut(usize, &[u8]),
    ) -> Result<(), Fault> {
        let get = async {
            let options = GetOptions::new().with_range(Some(offset..offset + length as u64));
            let reply = self.bucket.get_opts(&self.key, options).await?;
            accept(Version::of(&reply.meta)?)?;
            let expected = reply.meta.size.saturating_sub(offset).min(length as u64) as usize;
            let (mut body, mut at) = (reply.into_stream(), 0);
            while let Some(bytes) = body.try_next().await? {
                if bytes.len() > expected - at {
                    return Err(Fault::BadReply);
                }
                store(at, &bytes);
                at += bytes.len();
            }
            (at == expected).then_some(()).ok_or(Fault::BadReply)
        };
        self.request(self.client.allowance(length, sharers), get).await
    }
}

fn copy(into: &mut [u8], at: usize, bytes: &[u8]) {
    into[at..][..bytes.len()].copy_from_slice(bytes);
}
