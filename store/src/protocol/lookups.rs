//! [`Lookups`]: asking a store's owner which keys are present.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tutti::Result;

use super::client::{Client, ClientSession};
use super::message::{Keys, Reply, Request};
use crate::statistics::Statistics;

/// The index of a [`SharedStore`](crate::SharedStore), for a process that moves no bytes and so
/// needs no runtime.
pub struct Lookups {
    client: Arc<Client>,
    id: String,
}

/// Keeps keys from being evicted, until it is dropped or for a minute.
pub struct Pin {
    _session: ClientSession,
}

impl Lookups {
    /// Connects to the owner. This call fails after `start_timeout`, and each later call after
    /// `timeout`.
    pub fn attach(address: PathBuf, timeout: Duration, start_timeout: Duration) -> Result<Self> {
        let id = Client::remote(address.clone(), start_timeout, false).attach()?.1.id.to_string();
        Ok(Self { client: Client::remote(address, timeout, false).into(), id })
    }

    /// As [`SharedStore::id`](crate::SharedStore::id).
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether each key is present.
    pub fn contains(&self, namespace: String, keys: Vec<Vec<u8>>) -> Result<Vec<bool>> {
        Ok(self.present(Request::Contains(Keys { namespace, keys }))?.0)
    }

    /// As [`contains`](Self::contains), but the keys count as hit, and with `pin` they are pinned.
    pub fn touch(
        &self,
        namespace: String,
        keys: Vec<Vec<u8>>,
        pin: bool,
    ) -> Result<(Vec<bool>, Option<Pin>)> {
        let (present, held) =
            self.present(Request::Touch { keys: Keys { namespace, keys }, pin })?;
        Ok((present, pin.then_some(held)))
    }

    /// The store's state, and its counts since its owner opened it.
    pub fn statistics(&self) -> Result<Statistics> {
        match self.client.start(Request::Statistics)?.1 {
            Reply::Statistics(statistics) => Ok(statistics),
            other => Err(other.unexpected()),
        }
    }

    fn present(&self, request: Request) -> Result<(Vec<bool>, Pin)> {
        match self.client.start(request)? {
            (_session, Reply::Present(present)) => Ok((present, Pin { _session })),
            (_, other) => Err(other.unexpected()),
        }
    }
}
