//! The requests and replies. A change to any of them needs a new [`VERSION`].

use borsh::{BorshDeserialize, BorshSerialize};
use tutti::{Code, Error};

use crate::format::StoreId;
use crate::journal::EntrySource;
use crate::statistics::Statistics;

pub(super) const VERSION: u32 = 1;

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Keys {
    pub(crate) namespace: String,
    pub(crate) keys: Vec<Vec<u8>>,
}

/// Some requests make the owner *hold* something, which it does until the session's next request.
#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Request {
    Hello,
    /// Asks which keys are present, and counts them as hit. With `pin`, the owner holds them against
    /// eviction.
    Touch {
        keys: Keys,
        pin: bool,
    },
    Contains(Keys),
    /// Asks where values are. The owner holds their segments, which stay readable even if they are
    /// evicted.
    Locate(Keys),
    /// Has the owner read values that failed a get's checks, and drop those that are damaged.
    Verify(Keys),
    /// Asks the admission gate which keys are to be stored.
    Admit(Keys),
    /// Asks for space, in one segment, for the first values. The owner holds that space.
    Reserve {
        keys: Keys,
        part_bytes: Vec<u32>,
        replace: bool,
        ttl_ms: Option<u64>,
    },
    /// Ends a reservation. Each value that was written comes with the checksums of its parts.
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
    /// The offset for each of the first keys. `None` is for a key that is present, or that another
    /// client is writing.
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
    pub(crate) fn new(namespace: &str, keys: &[Vec<u8>]) -> Self {
        Self { namespace: namespace.to_string(), keys: keys.to_vec() }
    }
}

impl Reply {
    /// The error in a `Failed` reply, or one that says that the reply does not match its request.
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
