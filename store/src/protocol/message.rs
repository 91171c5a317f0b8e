//! The requests and replies. A change to any of them needs a new [`VERSION`].

use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use tutti::{Code, Error};

use crate::Statistics;
use crate::entries::EntrySource;
use crate::format::StoreId;

pub(super) const VERSION: u32 = 1;

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Keys {
    pub(crate) namespace: String,
    pub(crate) keys: Vec<Vec<u8>>,
}

/// Those that say so *hold* something until the session's next request.
#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Request {
    Hello,
    /// Which keys are present. They count as hit, and with `pin` it holds them against eviction.
    Touch {
        keys: Keys,
        pin: bool,
    },
    Contains(Keys),
    /// Where values are. It holds their segments, which stay readable even if they are evicted.
    Locate(Keys),
    /// Has the owner read values that failed a get's checks, and drop those that are damaged.
    Verify(Keys),
    /// Asks for places, in one segment, for the first values. It holds them.
    Reserve {
        keys: Keys,
        part_bytes: Vec<u32>,
        replace: bool,
    },
    /// For each place that was reserved, the checksums of its parts if it was written.
    Commit(Vec<Option<Vec<u32>>>),
    /// Ends a hold, and has no reply.
    Release(Counts),
    Delete(Keys),
    /// Deletes every key of a namespace, and keeps reservations in it from being committed.
    Clear(String),
    Flush,
    Statistics,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Reply {
    Done,
    Welcome(Welcome),
    Present(Vec<bool>),
    Located(Located),
    Reserved(Reserved),
    Statistics(
        #[borsh(serialize_with = "Statistics::encode", deserialize_with = "Statistics::decode")]
        Statistics,
    ),
    Failed {
        code: u32,
        message: String,
    },
}

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub(crate) struct Welcome {
    pub(crate) id: StoreId,
    pub(crate) capacity_bytes: u64,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Located {
    pub(crate) id: StoreId,
    pub(crate) values: Vec<Option<Location>>,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Location {
    pub(crate) segment: u64,
    pub(crate) offset: u64,
    pub(crate) entry: EntrySource,
}

#[derive(Default, BorshSerialize, BorshDeserialize)]
pub(crate) struct Reserved {
    pub(crate) segment: u64,
    /// For each of the first keys. `None` is one that is present, or that another is writing.
    pub(crate) offsets: Vec<Option<u64>>,
}

/// How a reader's keys ended, for the store's statistics.
#[derive(Clone, Copy, Default, BorshSerialize, BorshDeserialize)]
pub(crate) struct Counts {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) failures: u64,
    pub(crate) read_bytes: u64,
}

impl Keys {
    pub(crate) fn new(namespace: &Arc<str>, keys: &[Vec<u8>]) -> Self {
        Self { namespace: namespace.to_string(), keys: keys.to_vec() }
    }
}

impl Reply {
    /// The error for a reply that is not of the kind that its request has.
    pub(crate) fn unexpected(self) -> Error {
        match self {
            Self::Failed { code, message } => {
                Code::from_number(code).unwrap_or(Code::Internal).error(message)
            }
            _ => Code::Internal.error("the store's owner answered another request; restart both"),
        }
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self::Failed { code: error.code() as u32, message: error.message().into() }
    }
}
