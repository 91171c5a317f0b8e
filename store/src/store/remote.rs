//! The calls of a [`Store`] that are about its remote level.

use std::sync::Arc;

use tutti::Result;

use super::Store;
use crate::format::entry::check_keys;
use crate::format::object::VALUES_MAX;
use crate::pending::{self, Pending};
use crate::remote::Remote;
use crate::remote::download::Search;
use crate::remote::sinks::{PartSizes, Presence};
use crate::remote::upload::Mode;

/// An object of a chain holds up to this much, unless it is one value.
const SPAN_BYTES: u64 = 32 << 20;

/// How many keys of a chain share an object. Every node must come to the same number.
fn span(value_bytes: u64) -> usize {
    (SPAN_BYTES / value_bytes.max(1)).clamp(1, VALUES_MAX as u64) as usize
}

pub(super) fn to_owned<'a>(
    keys: impl IntoIterator<Item = &'a (impl AsRef<[u8]> + 'a)>,
) -> Vec<Vec<u8>> {
    keys.into_iter().map(|key| key.as_ref().to_vec()).collect()
}

impl Store {
    /// `None` in a forked child too, where every caller has failed already.
    pub(super) fn remote(&self) -> Option<&Arc<Remote>> {
        self.remote.get().ok()?.as_ref()
    }

    /// The remote level, if puts and gets use it by themselves.
    pub(super) fn remote_unasked(&self) -> Option<&Arc<Remote>> {
        self.remote().filter(|_| self.options.uses_remote_unasked)
    }

    /// Starts copying from the remote level those keys that the drives lack, and never waits for the
    /// bucket. `true` says that the drives then have the key.
    pub fn submit_prefetch(&self, keys: &[impl AsRef<[u8]>]) -> Result<Pending<bool>> {
        self.submit_download(&self.options.namespace, keys, None)
    }

    /// As [`submit_prefetch`](Self::submit_prefetch), in another namespace. With `chain_value_bytes`, the
    /// keys are all those of one request, in order, as [`upload`](Self::upload) was given them.
    #[doc(hidden)]
    pub fn submit_download(
        &self,
        namespace: &str,
        keys: &[impl AsRef<[u8]>],
        chain_value_bytes: Option<u64>,
    ) -> Result<Pending<bool>> {
        self.client()?.traffic.check_open().and(check_keys(keys))?;
        self.options.check_moves_bytes()?;
        let (promise, pending) = pending::pair_with(keys.len(), false);
        match self.remote().filter(|_| !self.options.is_read_only) {
            Some(remote) => {
                let search = chain_value_bytes.map_or(Search::Keys, |it| Search::Chain(span(it)));
                remote.download((namespace.into(), to_owned(keys)), search, Presence(promise));
            }
            None => {
                let present = self.contains_in(namespace, keys)?;
                present.into_iter().enumerate().for_each(|(key, it)| promise.set(key, Ok(it)));
            }
        }
        Ok(pending)
    }

    /// Starts copying to the remote level those keys that the drives have and it lacks. With
    /// `chain_value_bytes`, they are all those of one request, and share objects.
    #[doc(hidden)]
    pub fn upload(
        &self,
        namespace: &str,
        keys: &[impl AsRef<[u8]>],
        chain_value_bytes: Option<u64>,
    ) -> Result<()> {
        self.client()?.traffic.check_open().and(check_keys(keys))?;
        self.options.check_writable()?;
        let mode = Mode::Complete(chain_value_bytes.map_or(1, span));
        drop(self.remote().map(|remote| remote.upload(namespace.into(), keys, mode)));
        Ok(())
    }

    /// For each key that the drives or the remote level have, the size in bytes of each of its parts. A
    /// key that the drives lack costs a request to the bucket.
    pub fn part_sizes(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Vec<u64>>>> {
        let mut all = self.local_part_sizes(keys)?;
        for (key, sizes) in self.ask_bucket(keys, all.iter().map(Option::is_some)) {
            all[key] = Some(sizes);
        }
        Ok(all)
    }

    /// Whether the drives or the remote level have each key. It reads no value, so a get may still find
    /// one damaged. A key that the drives lack costs a request to the bucket.
    pub fn contains(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let mut all = self.contains_locally(keys)?;
        for (key, _) in self.ask_bucket(keys, all.iter().copied()) {
            all[key] = true;
        }
        Ok(all)
    }

    /// The index and the parts' sizes of each key that the drives lack and the bucket has.
    fn ask_bucket(
        &self,
        keys: &[impl AsRef<[u8]>],
        is_local: impl Iterator<Item = bool>,
    ) -> Vec<(usize, Vec<u64>)> {
        let Some(remote) = self.remote_unasked() else { return Vec::new() };
        let missing: Vec<_> = (0..).zip(is_local).filter(|it| !it.1).map(|it| it.0).collect();
        if missing.is_empty() {
            return Vec::new();
        }
        let (promise, pending) = pending::pair_with(missing.len(), None);
        let keys = to_owned(missing.iter().map(|&key| &keys[key]));
        let namespace = self.options.namespace[..].into();
        remote.download((namespace, keys), Search::Misses, PartSizes(promise));
        let found = missing.into_iter().zip(pending.wait());
        found.filter_map(|(key, sizes)| Some((key, sizes.ok()??))).collect()
    }
}
