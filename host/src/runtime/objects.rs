//! Operations on objects by URI: open, create, remove, rename and list.

use std::sync::Arc;
use std::{num::NonZero, thread};

use serde::Serialize;
use tutti_sdk::abi::ResolverBox;
use tutti_sdk::{Entry, config::suggest};

use super::{Core, StorageRuntime};
use crate::io::backend::Backend;
use crate::io::scheduler::Scheduler;
use crate::io::target::Target;
use crate::plugins::{plugin_message, plugin_result};
use crate::{Capability, Code, Result};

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
        self.core()?.with_resolver(uri, None, |resolver, backend, name| {
            Target::open(backend, uri, plugin_result(resolver.resolve(name.into()))?)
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
        self.core()?.with_resolver(uri, Some(Capability::CREATE), |resolver, backend, name| {
            let resolved = plugin_result(resolver.create(name.into(), size))?;
            Target::open(backend, uri, resolved).inspect_err(|_| {
                if let Err(error) = plugin_result(resolver.remove(name.into())) {
                    tracing::warn!("cannot remove the unusable new object {uri}: {error}");
                }
            })
        })
    }

    /// Removes an object's name. Targets that are open on it keep working.
    pub fn remove(&self, uri: &str) -> Result<()> {
        self.core()?.with_resolver(uri, Some(Capability::CREATE), |resolver, _, name| {
            plugin_result(resolver.remove(name.into()))
        })
    }

    /// Like [`remove`](Self::remove), but a power cut may bring the object back, whole or empty.
    ///
    /// This lets a backend skip the sync, which flushes the drive's cache and slows other writes. A
    /// backend that cannot skip it does a plain `remove`.
    pub fn remove_unsynced(&self, uri: &str) -> Result<()> {
        self.core()?.with_resolver(uri, Some(Capability::CREATE), |resolver, _, name| {
            plugin_result(resolver.remove_unsynced(name.into()))
        })
    }

    /// Renames an object within its backend, atomically replacing any object at `to`.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let core = self.core()?;
        let (destination, new_name) = core.parse_uri(to)?;
        core.with_resolver(from, Some(Capability::RENAME), |resolver, backend, name| {
            if !Arc::ptr_eq(backend, destination) {
                return Err(Code::InvalidArgument
                    .error(format!("cannot rename to {to}, in another backend; copy it instead")));
            }
            let renamed = resolver.rename(name.into(), new_name.into());
            plugin_result(renamed).map_err(|error| error.context(format_args!("renaming to {to}")))
        })
    }

    /// The objects whose URIs start with `prefix`, sorted. `file://` lists that whole backend.
    pub fn list(&self, prefix: &str) -> Result<Vec<ObjectInfo>> {
        self.core()?.with_resolver(prefix, Some(Capability::LIST), |resolver, backend, name| {
            let mut entries: Vec<Entry> = plugin_message(resolver.list(name.into()))?;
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
    /// Runs `call` with the resolver, backend and name of `uri`, and adds the URI to any error.
    pub(super) fn with_resolver<T>(
        &self,
        uri: &str,
        needs: Option<Capability>,
        call: impl FnOnce(&ResolverBox, &Arc<Backend>, &str) -> Result<T>,
    ) -> Result<T> {
        let _gate = self.shared.gate.enter()?;
        let (backend, name) = self.parse_uri(uri)?;
        let result = self.shared.with_plugins(|plugins| {
            needs.map_or(Ok(()), |capability| backend.require(capability))?;
            call(&backend.components(plugins).resolver, backend, name)
        });
        result.map_err(|error| error.context(uri))
    }

    fn parse_uri<'a>(&self, uri: &'a str) -> Result<(&Arc<Backend>, &'a str)> {
        if uri.len() > URI_BYTES_MAX {
            let length = uri.len();
            return Err(Code::InvalidArgument.error(format!(
                "a URI of {length} bytes is too long; use at most {URI_BYTES_MAX}"
            )));
        }
        let Some((scheme, name)) = uri.split_once("://").filter(|(scheme, _)| !scheme.is_empty())
        else {
            let example = self.schedulers[0].backend.uri(uri.trim_start_matches("://"));
            return Err(Code::InvalidArgument
                .error(format!("`{uri}` has no scheme; write a URI such as `{example}`")));
        };
        Ok((&self.scheduler(scheme).map_err(|error| error.context(uri))?.backend, name))
    }

    pub(super) fn scheduler(&self, scheme: &str) -> Result<&Arc<Scheduler>> {
        let has_scheme = |it: &&Arc<Scheduler>| it.backend.info.scheme.eq_ignore_ascii_case(scheme);
        self.schedulers.iter().find(has_scheme).ok_or_else(|| {
            let known = self.schedulers.iter().map(|it| it.backend.info.scheme.as_str());
            Code::NotFound
                .error(format!("no backend has the scheme `{scheme}`; {}", suggest(scheme, known)))
        })
    }
}
