//! Operations on objects by URI: open, create, read, write, remove, rename and list.

use std::sync::Arc;
use std::{num::NonZero, thread, time::SystemTime};

use serde::Serialize;
use tutti_sdk::abi::{ResolverBox, with_raw_source};
use tutti_sdk::{Entry, config::suggest};

use super::{Core, StorageRuntime};
use crate::io::backend::Backend;
use crate::io::scheduler::Scheduler;
use crate::io::target::Target;
use crate::plugins::{plugin_message, plugin_result};
use crate::{Capability, Code, Direction, Result};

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
    /// When it was last written, by the storage's clock, if the backend knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modified: Option<SystemTime>,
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

    /// Reads an object without opening it, from `offset` until `into` is full or the object ends.
    /// Returns the object's whole size. The size and the bytes are those of one version of it.
    ///
    /// This blocks, and needs [`Capability::WHOLE_OBJECTS`].
    pub fn read_object(&self, uri: &str, offset: u64, into: &mut [u8]) -> Result<u64> {
        self.core()?.with_resolver(
            uri,
            Some(Capability::WHOLE_OBJECTS),
            |resolver, backend, name| {
                let length = into.len() as u64;
                let size = plugin_result(resolver.read_object(name.into(), offset, into.into()));
                let moved = size.as_ref().ok().map(|size| size.saturating_sub(offset).min(length));
                backend.totals.add_request(Direction::Read, moved);
                size
            },
        )
    }

    /// Durably stores `bytes` as an object, atomically replacing any object at `uri`.
    ///
    /// This blocks, and needs [`Capability::WHOLE_OBJECTS`].
    pub fn write_object(&self, uri: &str, bytes: &[u8]) -> Result<()> {
        self.core()?.with_resolver(
            uri,
            Some(Capability::WHOLE_OBJECTS),
            |resolver, backend, name| {
                let result = plugin_result(resolver.write_object(name.into(), bytes.into()));
                let moved = result.is_ok().then_some(bytes.len() as u64);
                backend.totals.add_request(Direction::Write, moved);
                result
            },
        )
    }

    /// Like [`write_object`](Self::write_object), for an object that need not fit in memory.
    ///
    /// Each call of `source` fills the start of a buffer and returns how many bytes that was, or 0
    /// at the end. If it fails, nothing is stored. `size` is how many bytes to expect, if known.
    pub fn write_object_from(
        &self,
        uri: &str,
        size: Option<u64>,
        mut source: impl FnMut(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        self.core()?.with_resolver(
            uri,
            Some(Capability::WHOLE_OBJECTS),
            |resolver, backend, name| {
                let mut moved = 0;
                let mut counted = |into: &mut [u8]| {
                    let length = source(into)?;
                    if length > into.len() {
                        let cause =
                            "the source claims more bytes than its buffer holds; correct it";
                        return Err(Code::InvalidArgument.error(cause));
                    }
                    moved += length as u64;
                    Ok(length)
                };
                let result = with_raw_source(&mut counted, |source| {
                    plugin_result(resolver.write_object_from(name.into(), size.into(), source))
                });
                backend.totals.add_request(Direction::Write, result.is_ok().then_some(moved));
                result
            },
        )
    }

    /// Removes an object's name. Targets that are open on it keep working.
    ///
    /// On a backend that has only [whole objects](Capability::WHOLE_OBJECTS), such as a bucket,
    /// those targets may fail, and removing an absent object may succeed.
    pub fn remove(&self, uri: &str) -> Result<()> {
        self.core()?.with_resolver(uri, None, |resolver, backend, name| {
            require_removal(backend)?;
            plugin_result(resolver.remove(name.into()))
        })
    }

    /// Like [`remove`](Self::remove), but a power cut may bring the object back, whole or empty.
    ///
    /// This lets a backend skip the sync, which flushes the drive's cache and slows other writes. A
    /// backend that cannot skip it does a plain `remove`.
    pub fn remove_unsynced(&self, uri: &str) -> Result<()> {
        self.core()?.with_resolver(uri, None, |resolver, backend, name| {
            require_removal(backend)?;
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
            let info = |Entry { name, size, modified, .. }| ObjectInfo {
                uri: backend.uri(&name),
                size,
                modified,
            };
            Ok(entries.into_iter().map(info).collect())
        })
    }
}

/// A backend that can make objects, in either way, can also remove them.
fn require_removal(backend: &Backend) -> Result<()> {
    if backend.info.supports(Capability::WHOLE_OBJECTS) {
        return Ok(());
    }
    backend.require(Capability::CREATE)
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
