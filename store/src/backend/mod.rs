//! The backend that a store lives on, and the names of the store's objects there.

pub(crate) mod aligned;
pub(crate) mod label_file;
pub(crate) mod lock;
pub(crate) mod space;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use space::Space;
use tutti::{BackendInfo, Capability, Code, Error, Request, Result, StorageRuntime, Target};
use tutti_os::access::Access;

use crate::options::Options;
use crate::value::Span;

const NAME_BYTES_MAX: usize = 128;

#[derive(Clone)]
pub(crate) struct StoreBackend {
    pub(crate) runtime: Arc<StorageRuntime>,
    /// The start of its objects' URIs, such as `file://kv`.
    pub(crate) uri_prefix: String,
    pub(crate) is_durable: bool,
    /// Whether the backend keeps writes in this process until a flush, so that a kill loses them.
    pub(crate) buffers_writes: bool,
    /// Whether several processes can write one object at once, and each read what the others wrote.
    pub(crate) is_shareable: bool,
    pub(crate) is_on_tmpfs: bool,
    /// The drives, if the backend names them and they are directories.
    pub(crate) directories: Vec<PathBuf>,
    pub(crate) space: Space,
}

/// An open segment. Whoever does I/O on one holds an `Arc` of it, and an evicted segment is not
/// removed until all of those are dropped.
pub(crate) struct SegmentFile {
    pub(crate) number: u64,
    pub(crate) bytes: u64,
    pub(crate) target: Target,
}

impl StoreBackend {
    pub(crate) fn new(runtime: Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        let name = &options.name;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(Code::InvalidArgument.error(format!(
                "a store cannot be named {name:?}; use 1 to {NAME_BYTES_MAX} ASCII letters, digits, \
                 `-` and `_`"
            )));
        }
        if options.put_policy.ttl_ms == Some(0) {
            return Err(Code::InvalidArgument
                .error("a `ttl` of zero would keep nothing; give a longer one, or leave it out"));
        }
        let (index, backend) = choose(&runtime, options)?;
        let statistics = runtime.statistics()?.swap_remove(index);
        let paths = statistics.drives.into_iter().map(|drive| PathBuf::from(drive.path));
        let directories: Vec<_> = paths.filter(|path| path.is_dir()).collect();
        Ok(Self {
            uri_prefix: format!("{}://{name}", backend.scheme),
            is_durable: backend.supports(Capability::DURABLE),
            buffers_writes: backend.supports(Capability::DURABLE)
                && !backend.supports(Capability::WRITE_THROUGH),
            // Under passthrough on XFS, two runtimes lock each other out of a file.
            is_shareable: backend.supports(Capability::WRITE_THROUGH)
                && !directories.is_empty()
                && statistics.engine != "passthrough",
            is_on_tmpfs: !directories.is_empty() && directories.iter().all(is_on_tmpfs),
            directories,
            space: Space::new(&runtime, backend),
            runtime,
        })
    }

    pub(crate) fn label_uri(&self) -> String {
        format!("{}.label", self.uri_prefix)
    }

    pub(crate) fn segment_uri(&self, number: u64) -> String {
        format!("{}.{number:010}.segment", self.uri_prefix)
    }

    /// Lists the backend, and returns the size of each segment by its number.
    pub(crate) fn segments(&self) -> Result<BTreeMap<u64, u64>> {
        let objects = self.runtime.list(&format!("{}.", self.uri_prefix))?;
        let number = |uri: &str| {
            let number = uri.strip_suffix(".segment")?.rsplit('.').next()?.parse().ok()?;
            (uri == self.segment_uri(number)).then_some(number)
        };
        Ok(objects.iter().filter_map(|object| Some((number(&object.uri)?, object.size))).collect())
    }

    /// Removes world access from the store's files, which the last release created with it. This
    /// covers plain files in the backend's directories. Backends that keep objects in folders of their
    /// own do it themselves.
    pub(crate) fn tighten_modes(&self, name: &str, segments: &[u64]) {
        let segments = segments.iter().copied().map(|number| self.segment_uri(number));
        let uris = segments.chain([self.label_uri(), format!("{}.lock", self.uri_prefix)]);
        let files: Vec<_> = uris.map(|uri| uri.replacen(&self.uri_prefix, name, 1)).collect();
        for directory in &self.directories {
            let Ok(access) = Access::of_directory(directory) else { continue };
            let paths = files.iter().map(|file| directory.join(file));
            let failures = paths.filter_map(|path| Some((access.tighten_at(&path).err()?, path)));
            let failures = failures.filter(|(error, _)| error.kind() != ErrorKind::NotFound);
            if let [(error, path), ..] = &failures.collect::<Vec<_>>()[..] {
                tracing::warn!(
                    "every user can read {}, and its mode cannot be changed: {error}; open the \
                     store once as its owner",
                    path.display()
                );
            }
        }
    }

    /// The next value of a stored counter. It fails at the limit, as a counter that wrapped would put
    /// new changes before old ones.
    pub(crate) fn successor(&self, count: u64, what: &str) -> Result<u64> {
        count.checked_add(1).ok_or_else(|| {
            let label = self.label_uri();
            Code::DataLoss.error(format!(
                "no {what} follows {count}; remove {label} and the segments to start an empty store"
            ))
        })
    }

    pub(crate) fn open_segment(&self, number: u64) -> Result<SegmentFile> {
        let target = self.runtime.open(&self.segment_uri(number))?;
        Ok(SegmentFile { number, bytes: target.size()?, target })
    }

    /// Opens an object. Returns `None` if it does not exist, or is damaged beyond repair.
    pub(crate) fn open_unless_lost(&self, uri: &str) -> Result<Option<Target>> {
        match self.runtime.open(uri) {
            Err(error) if error.code() == Code::NotFound => Ok(None),
            // A transient fault gives the same error as a lost object, so try once more.
            Err(error) if error.code() == Code::DataLoss && self.has_every_drive() => {
                match self.runtime.open(uri) {
                    Err(error) if error.code() == Code::DataLoss => Ok(None),
                    opened => opened.map(Some),
                }
            }
            opened => opened.map(Some),
        }
    }

    /// Whether an open segment has since been removed or truncated.
    pub(crate) fn is_lost(&self, segment: &SegmentFile) -> bool {
        let is_whole = |target: Target| target.size().ok().is_none_or(|size| size == segment.bytes);
        let opened = self.open_unless_lost(&self.segment_uri(segment.number));
        opened.is_ok_and(|target| !target.is_some_and(is_whole))
    }

    /// Whether no drive is missing. If one is, data that a redundant backend reports as lost may still
    /// come back.
    pub(crate) fn has_every_drive(&self) -> bool {
        match self.runtime.health(&self.space.scheme) {
            Ok(health) => health.drives.iter().all(|drive| drive.problem.is_none()),
            Err(error) => error.code() == Code::Unsupported,
        }
    }

    /// Creates an object, replacing any remains of one that a crash or a cleaner has left under that
    /// name.
    pub(crate) fn create(&self, uri: &str, bytes: u64) -> Result<Target> {
        let create = || self.runtime.create(uri, bytes);
        match create() {
            Err(error) if error.code() == Code::AlreadyExists => {
                self.remove(uri).and_then(|()| create())
            }
            created => created,
        }
    }

    pub(crate) fn remove_segment(&self, number: u64) -> Result<()> {
        self.remove(&self.segment_uri(number))
    }

    /// Removes a segment without a sync, so a power cut may bring it back.
    pub(crate) fn remove_evicted(&self, number: u64) -> Result<()> {
        ignore_absence(self.runtime.remove_unsynced(&self.segment_uri(number)))
    }

    fn remove(&self, uri: &str) -> Result<()> {
        ignore_absence(self.runtime.remove(uri))
    }

    pub(crate) fn write(&self, target: &Target, offset: u64, span: &Span) -> Result<()> {
        let request = Request::write(target, offset, &span.memory, span.range.clone());
        self.runtime.run(&[request])?.status()
    }
}

/// Whether an error from an open object may mean that its files have been removed.
pub(crate) fn may_be_loss(error: &Error) -> bool {
    matches!(error.code(), Code::DataLoss | Code::NotFound | Code::OutOfRange)
}

fn ignore_absence(removed: Result<()>) -> Result<()> {
    removed.or_else(|error| if error.code() == Code::NotFound { Ok(()) } else { Err(error) })
}

fn is_on_tmpfs(directory: &PathBuf) -> bool {
    rustix::fs::statfs(directory).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC)
}

fn choose<'a>(runtime: &'a StorageRuntime, options: &Options) -> Result<(usize, &'a BackendInfo)> {
    let scheme = options.scheme.as_deref();
    let named =
        |backend: &BackendInfo| scheme.is_none_or(|s| s.eq_ignore_ascii_case(&backend.scheme));
    let found: Vec<_> =
        runtime.backends().enumerate().filter(|(_, backend)| named(backend)).collect();
    let [(index, backend)] = found[..] else {
        let schemes: Vec<_> = runtime.backends().map(|backend| backend.scheme.as_str()).collect();
        return Err(Code::InvalidArgument.error(format!(
            "a store lives on one backend; set its `scheme` to one of: {}",
            schemes.join(", ")
        )));
    };
    let needs = [Capability::READ, Capability::LIST, Capability::WRITE, Capability::CREATE];
    let needs = &needs[..if options.is_read_only { 2 } else { 4 }];
    match needs.iter().find(|&&capability| !backend.supports(capability)) {
        None => Ok((index, backend)),
        Some(capability) => Err(Code::Unsupported.error(format!(
            "a store needs `{capability}`, which the backend `{}` lacks; use another backend",
            backend.id
        ))),
    }
}
