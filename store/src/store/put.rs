//! The puts of a [`Store`]. They check their arguments and pass them to the client.

use std::sync::Arc;

use tutti::{Result, Stream};

use super::Store;
use crate::format::entry::check_keys;
use crate::options::PutPolicy;
use crate::pending::Pending;
use crate::protocol::remote::Provenance;
use crate::remote::upload::Mode;
use crate::value::{Span, Value, check_values};

impl Store {
    /// Stores values from host memory and waits, first for room in the write queue if need be.
    ///
    /// A key that is present is replaced: it is absent from now until its put ends, and stays
    /// absent if that fails. A value has 1 to 4096 parts, each below 4 GiB.
    pub fn put(&self, keys: &[impl AsRef<[u8]>], values: Vec<Value>) -> Result<Vec<Result<()>>> {
        Ok(self.start_put(keys, values, None, true)?.wait())
    }

    /// Starts a [`put`](Self::put), and waits for no I/O: a full write queue gives
    /// [`Code::Busy`](tutti::Code::Busy).
    pub fn submit_put(&self, keys: &[impl AsRef<[u8]>], values: Vec<Value>) -> Result<Pending<()>> {
        self.start_put(keys, values, None, false)
    }

    /// Starts a [`put`](Self::put) from any kind of memory, ordered on a GPU stream: it stores what
    /// earlier work there produces, and later work waits for it.
    ///
    /// It blocks until the values have a place on the drives, which may take an eviction, but does
    /// not wait for the stream to reach them.
    pub fn submit_put_on(
        &self,
        stream: &Stream,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
    ) -> Result<Pending<()>> {
        self.start_put(keys, values, Some(stream), true)
    }

    /// Stores a key whose presence is all that it says, unless the drives have it. It passes the admission
    /// gate, has no time to live and is not uploaded, but is evicted like any other.
    #[doc(hidden)]
    pub fn put_marker(&self, namespace: &str, key: &str) -> Result<()> {
        self.options.check_writable().and(self.options.check_moves_bytes())?;
        if self.has_marker(namespace, key)? {
            return Ok(());
        }
        let mut options = self.options.clone().namespace(namespace);
        options.put_policy =
            PutPolicy { ttl_ms: None, is_gated: false, provenance: Provenance::ContentAddressed };
        let memory = Arc::new(self.runtime.staging(1, 1, false)?.remove(0).into_memory());
        let value = Span::new(&memory, 0..1).into();
        self.client()?.put(&options, &[key], vec![value], None, true)?.wait().remove(0)
    }

    /// Whether the drives have a key that [`put_marker`](Self::put_marker) stored.
    #[doc(hidden)]
    pub fn has_marker(&self, namespace: &str, key: &str) -> Result<bool> {
        Ok(self.contains_in(namespace, &[key])?[0])
    }

    fn start_put(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        stream: Option<&Stream>,
        waits: bool,
    ) -> Result<Pending<()>> {
        let (client, ()) = (self.client()?, check_keys(keys)?);
        self.options.check_writable().and(self.options.check_moves_bytes())?;
        let check_parts = |index: usize| values[index].check_parts();
        check_values(&self.runtime, keys.len(), &values, stream.is_some(), check_parts)?;
        let pending = client.put(&self.options, keys, values, stream, waits)?;
        if let Some(remote) = self.remote_unasked() {
            let namespace = self.options.namespace[..].into();
            pending.keep_until_ended(remote.upload(namespace, keys, Mode::Replace));
        }
        Ok(pending)
    }
}
