//! The requests and replies. Once released, a change to any of them needs a new [`VERSION`].
//!
//! A drive is named by its index in the client's own list.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti::{Code, Error, Health, Maintenance, Progress};

use super::listing::{ListReply, ListRequest};
use super::remote::{Provenance, RemoteReport};
use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::entry::Part;
use crate::format::{KeyHash, Prefix, Stamp, StoreId};
use crate::index::{Extent, Shape};
use crate::report::{DriveStatus, ProcessStatus, Status, Verification};
use crate::statistics::Statistics;

pub(super) const VERSION: u32 = 1;

/// Names something that the owner holds for a client, until the client releases it or detaches.
pub(crate) type HoldId = u64;

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Request {
    /// Starts a session, which lasts as long as this connection and its pings.
    Attach(Hello),
    /// Adds this connection to the session with this token. It has no reply.
    Join(u64),
    /// Has a bit for each drive on which the client's own I/O hangs.
    Ping(u64),
    Contains(Vec<KeyHash>),
    Shapes(Vec<KeyHash>),
    /// Asks which keys are present, and counts them as hit. With `pin`, the owner holds their values
    /// for a later `Locate`.
    Touch {
        hashes: Vec<KeyHash>,
        pin: bool,
    },
    /// Asks where values are. The owner holds their segments, which stay readable for a while even if
    /// they are evicted.
    Locate(Vec<KeyHash>),
    /// As `Locate`, but it counts as no hit, and gives each value's expiry too.
    Peek(Vec<KeyHash>),
    /// Has the owner read values that failed a get's checks, and drop those that are damaged.
    Recheck(Vec<KeyHash>),
    /// Makes keys absent, and assigns each to a drive. The owner holds each drive's keys.
    Begin(Begin),
    /// Asks for space, in one segment, for the first of one drive's keys. The owner holds that space.
    Reserve {
        hold: HoldId,
        limit_bytes: u64,
    },
    /// Ends a reservation, with the parts of each value or the failure of its write.
    Commit {
        hold: HoldId,
        written: Vec<Result<Vec<Part>, Failure>>,
    },
    /// Ends a hold, and has no reply.
    Release(Option<HoldId>, Counts),
    /// With `cuts`, older copies in the remote level are hidden too.
    Delete {
        hashes: Vec<KeyHash>,
        cuts: bool,
    },
    /// Asks how new an object must be for each key of a namespace to be taken from it.
    Cutoffs(Prefix, Vec<KeyHash>),
    Report(RemoteReport),
    Flush,
    Statistics,
    Drives,
    Status,
    Health,
    /// Deletes and erases the values of one namespace, or of all.
    Clear(Option<String>),
    /// Deletes the values of a namespace, and flushes.
    Forget(String),
    Resize(u64),
    /// This and the next send `Verifying` or `Maintaining` before their last reply, and stop when the
    /// connection closes.
    Verify,
    Maintain(Json<Maintenance>),
    List(ListRequest),
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Reply {
    Done,
    Failed(Failure),
    Welcome(Welcome),
    /// Has a bit for each drive that the owner cannot use.
    Pong(u64),
    Present(Vec<bool>),
    Shapes(Vec<Option<Shape>>),
    Touched(Vec<bool>, Option<HoldId>),
    Located(Located),
    Peeked(Located, Vec<Expiry>),
    Cutoffs(Vec<Stamp>),
    Begun(Vec<Assigned>),
    Reserved(Reserved),
    Statistics(Json<Statistics>),
    Drives(Json<Vec<DriveStatus>>),
    Status(Json<Status>),
    Health(Json<Health>),
    Verifying(Json<Verification>),
    Verified(Json<Verification>),
    Maintaining(Json<Progress>),
    Maintained(Json<Progress>),
    Listed(ListReply),
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Hello {
    /// `None` for a process that is not to be listed, such as `tutti store`.
    pub(crate) process: Json<Option<ProcessStatus>>,
    /// `None` for a process that moves no bytes.
    pub(crate) drives: Option<ClientDrives>,
    /// The URL of the remote level that it writes to.
    pub(crate) remote: Option<String>,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct ClientDrives {
    /// The contract of their backends.
    pub(crate) contract: String,
    /// The fingerprint of each drive that the client can reach.
    pub(crate) fingerprints: Vec<Option<u64>>,
}

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub(crate) struct Welcome {
    pub(crate) id: StoreId,
    pub(crate) token: u64,
    pub(crate) capacity_bytes: u64,
    /// Has a bit for each of the client's drives that the owner does not list.
    pub(crate) unknown_drives: u64,
    /// Whether the owner uses a drive that the client cannot reach.
    pub(crate) lacks_drives: bool,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct SegmentRef {
    pub(crate) drive: u8,
    /// The drive's member id. A drive that joins again gets another.
    pub(crate) member: u64,
    pub(crate) number: u64,
    /// The drive's oldest segment. A client closes those before it, which have been evicted.
    pub(crate) oldest: u64,
    /// The owner's own handle, which saves a client in its process from opening another.
    #[borsh(skip)]
    pub(crate) file: Option<Arc<SegmentFile>>,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Located {
    /// `None` if no key is present.
    pub(crate) hold: Option<HoldId>,
    pub(crate) segments: Vec<SegmentRef>,
    /// Each value that is present comes with an index into `segments`.
    pub(crate) values: Vec<Option<(u32, Extent)>>,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Begin {
    pub(crate) namespace: String,
    pub(crate) values: Vec<Offer>,
    /// If not set, a key that is present or being written is left alone.
    pub(crate) replaces: bool,
    pub(crate) is_gated: bool,
    pub(crate) is_paged: bool,
    pub(crate) ttl_ms: Option<u64>,
    pub(crate) provenance: Provenance,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Offer {
    pub(crate) key: Vec<u8>,
    pub(crate) bytes: u64,
    pub(crate) parts: u16,
}

/// The keys of a put that go to one drive. A key that goes to none has succeeded.
#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Assigned {
    pub(crate) drive: u8,
    pub(crate) hold: HoldId,
    /// Their indices in the put, in order.
    pub(crate) positions: Vec<u32>,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Reserved {
    /// The offset of each of the first keys. `None` is for one that a later change has overtaken.
    pub(crate) offsets: Vec<Option<u64>>,
    /// The hold, the segment and the extent of those that have an offset.
    pub(crate) space: Option<(HoldId, SegmentRef, Range<u64>)>,
}

/// How a reader's keys ended.
#[derive(Default, BorshSerialize, BorshDeserialize)]
pub(crate) struct Counts {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) failures: u64,
    pub(crate) read_bytes: u64,
    /// The first error of each drive that gave one.
    pub(crate) errors: Vec<(u8, Failure)>,
}

/// An [`Error`] in a message.
#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Failure {
    code: u32,
    message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { code: error.code() as u32, message: error.message().into() }
    }
}

impl From<Failure> for Error {
    fn from(Failure { code, message }: Failure) -> Self {
        Code::from_number(code).unwrap_or(Code::Internal).error(message)
    }
}

/// A public type in a message. It travels as JSON, so that Borsh stays out of the public API.
pub(crate) struct Json<T>(pub(crate) T);

impl<T: Serialize> BorshSerialize for Json<T> {
    fn serialize<W: io::Write>(&self, to: &mut W) -> io::Result<()> {
        BorshSerialize::serialize(&serde_json::to_vec(&self.0)?, to)
    }
}

impl<T: DeserializeOwned> BorshDeserialize for Json<T> {
    fn deserialize_reader<R: io::Read>(from: &mut R) -> io::Result<Self> {
        Ok(Self(serde_json::from_slice(&Vec::<u8>::deserialize_reader(from)?)?))
    }
}

/// The error for a reply that does not match its request.
pub(crate) fn unexpected() -> Error {
    Code::Internal.error("the store's owner answered another request; restart both")
}

/// Takes a reply apart, and fails if it is of another kind.
macro_rules! expect_reply {
    ($reply:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        match $reply {
            $pattern $(if $guard)? => Ok($value),
            _ => Err($crate::protocol::message::unexpected()),
        }
    };
}
pub(crate) use expect_reply;
