//! Operations on URIs.

use std::sync::Arc;
use std::{num::NonZero, thread};

use serde::Serialize;
use tutti_sdk::abi::message::decode;
use tutti_sdk::{Entry, config::suggest};

use super::shared::{Live, answer};
use super::{Core, StorageRuntime};
use crate::io::Backend;
use crate::{Capability, Code, Result, Target};

const URI_BYTES_MAX: usize = 1 << 20;
/// With fewer opens than this to do, starting a thread costs more than it saves.
const OPENS_PER_THREAD: usize = 32;
const OPEN_THREADS_MAX: usize = 16;

/// One object in a listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ObjectInfo {
    /// A URI that opens it.
    pub uri: String,
    /// Its size in bytes.
    pub size: u64,
}

impl StorageRuntime {
    /// Opens an existing object.
    pub fn open(&self, uri: &str) -> Result<Target> {
        self.core()?.at(uri, None, |live, backend, name| {
            let resolved = answer(backend.parts(live).resolver.resolve(name.into()))?;
            Target::open(live, backend, uri, resolved)
        })
    }

    /// Opens many objects in parallel. The results are independent, and in the order of `uris`.
    pub fn open_batch<S: AsRef<str> + Sync>(&self, uris: &[S]) -> Vec<Result<Target>> {
        let open = |index: usize| self.open(uris[index].as_ref());
        tutti_os::parallel::map(uris.len(), open_threads(uris.len()), open)
    }

    /// Creates and opens an object of `size` zero bytes. [`Target::flush`] makes it durable.
    ///
    /// A URI that is taken gives [`Code::AlreadyExists`]. To replace an object, create another and
    /// [`rename`](Self::rename) it.
    pub fn create(&self, uri: &str, size: u64) -> Result<Target> {
        self.core()?.at(uri, Some(Capability::CREATE), |live, backend, name| {
            let resolver = &backend.parts(live).resolver;
            let resolved = answer(resolver.create(name.into(), size))?;
            Target::open(live, backend, uri, resolved).inspect_err(|_| {
                if let Err(error) = answer(resolver.remove(name.into())) {
                    tracing::warn!("cannot remove the unusable new object {uri}: {error}");
                }
            })
        })
    }

    /// Removes an object's name. Targets that are open on it keep working.
    pub fn remove(&self, uri: &str) -> Result<()> {
        self.core()?.at(uri, Some(Capability::CREATE), |live, backend, name| {
            answer(backend.parts(live).resolver.remove(name.into()))
        })
    }

    /// Renames an object within its backend, atomically replacing any object at `to`.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let core = self.core()?;
        let (destination, new_name) = core.route(to)?;
        core.at(from, Some(Capability::RENAME), |live, backend, name| {
            if !Arc::ptr_eq(backend, destination) {
                return Err(Code::InvalidArgument
                    .error(format!("cannot rename to {to}, in another backend; copy it instead")));
            }
            let renamed = backend.parts(live).resolver.rename(name.into(), new_name.into());
            answer(renamed).map_err(|error| error.context(format_args!("renaming to {to}")))
        })
    }

    /// The objects whose URIs start with `prefix`, sorted. `file://` lists that whole backend.
    pub fn list(&self, prefix: &str) -> Result<Vec<ObjectInfo>> {
        self.core()?.at(prefix, Some(Capability::LIST), |live, backend, name| {
            let listing = answer(backend.parts(live).resolver.list(name.into()))?;
            let mut entries: Vec<Entry> = decode(&listing)?;
            entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            let info =
                |entry: Entry| ObjectInfo { uri: backend.uri(&entry.name), size: entry.size };
            Ok(entries.into_iter().map(info).collect())
        })
    }
}

fn open_threads(opens: usize) -> usize {
    match opens / OPENS_PER_THREAD {
        0 | 1 => 1,
        useful => {
            let cores = thread::available_parallelism().map_or(1, NonZero::get);
            useful.min(cores).min(OPEN_THREADS_MAX)
        }
    }
}

impl Core {
    /// Runs `call` on the backend and name that `uri` gives, with the URI in any error.
    pub(super) fn at<T>(
        &self,
        uri: &str,
        needs: Option<Capability>,
        call: impl FnOnce(&Live, &Arc<Backend>, &str) -> Result<T>,
    ) -> Result<T> {
        let _pass = self.shared.gate.enter()?;
        let (backend, name) = self.route(uri)?;
        let result = needs.map_or(Ok(()), |capability| backend.require(capability));
        result
            .and_then(|()| self.shared.with_live(|live| call(live, backend, name)))
            .map_err(|error| error.context(uri))
    }

    fn route<'a>(&self, uri: &'a str) -> Result<(&Arc<Backend>, &'a str)> {
        if uri.len() > URI_BYTES_MAX {
            let length = uri.len();
            return Err(Code::InvalidArgument.error(format!(
                "a URI of {length} bytes is too long; use at most {URI_BYTES_MAX}"
            )));
        }
        let Some((scheme, name)) = uri.split_once("://").filter(|(scheme, _)| !scheme.is_empty())
        else {
            let example = self.backends[0].uri(uri.trim_start_matches("://"));
            return Err(Code::InvalidArgument
                .error(format!("`{uri}` has no scheme; write a URI such as `{example}`")));
        };
        Ok((self.backend(scheme).map_err(|error| error.context(uri))?, name))
    }

    pub(super) fn backend(&self, scheme: &str) -> Result<&Arc<Backend>> {
        let mut backends = self.backends.iter();
        backends.find(|backend| backend.info.scheme.eq_ignore_ascii_case(scheme)).ok_or_else(|| {
            let known = self.backends.iter().map(|backend| backend.info.scheme.as_str());
            Code::NotFound
                .error(format!("no backend has the scheme `{scheme}`; {}", suggest(scheme, known)))
        })
    }
}
