//! The backend of one of a store's drives, and the names of the store's objects there. A stripe or an
//! erasure set is one drive to the store.

pub(crate) mod aligned;
pub(crate) mod directory;
pub(crate) mod label_file;
pub(crate) mod lock;
pub(crate) mod monitor;
pub(crate) mod space;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use aligned::AlignedBuffer;
use monitor::Monitor;
use space::Space;
use tutti::{
    BackendInfo, Capability, Code, Error, Outcome, Request, Result, StorageRuntime, Target,
};
use tutti_os::access::Access;

use crate::options::Options;
use crate::value::Span;

/// A flush gets as long as it would take to write this much.
const FLUSH_BYTES: u64 = 2 << 30;

#[derive(Clone)]
pub(crate) struct StoreBackend {
    pub(crate) runtime: Arc<StorageRuntime>,
    /// The start of its objects' URIs, such as `file://kv`.
    pub(crate) uri_prefix: String,
    /// The store's name.
    pub(crate) name: String,
    pub(crate) info: BackendInfo,
    /// Whether the store has other drives, which can do without this one.
    pub(crate) is_in_set: bool,
    /// The [`fingerprint`](directory::fingerprint) of its directory, when this process started on it.
    pub(crate) fingerprint: u64,
    pub(crate) monitor: Arc<Monitor>,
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
    pub(crate) fn new(
        runtime: Arc<StorageRuntime>,
        options: &Options,
        scheme: Option<&str>,
        is_in_set: bool,
    ) -> Result<Self> {
        let name = &options.name;
        let (index, backend) = choose(&runtime, options, scheme)?;
        let statistics = runtime.statistics()?.swap_remove(index);
        // The process may change its working directory later.
        let paths = statistics.drives.iter().filter_map(|it| std::path::absolute(&it.path).ok());
        let directories: Vec<_> = paths.filter(|path| path.is_dir()).collect();
        let fingerprint = directories.first().and_then(|path| directory::fingerprint(path).ok());
        Ok(Self {
            uri_prefix: format!("{}://{name}", backend.scheme),
            name: name.clone(),
            info: backend.clone(),
            is_in_set,
            fingerprint: fingerprint.unwrap_or(directory::stable_hash(backend.scheme.as_bytes())),
            monitor: Monitor::new(),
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

    /// What an operator knows the drive by.
    pub(crate) fn drive_name(&self) -> String {
        match &self.directories[..] {
            [path] => path.display().to_string(),
            _ => self.uri_prefix.clone(),
        }
    }

    /// Fails if the path of a drive in a set no longer leads to the directory that it did at the start.
    pub(crate) fn check_in_place(&self) -> Result<()> {
        let ([path], true) = (&self.directories[..], self.is_in_set) else { return Ok(()) };
        let _watch = self.monitor.watch(0);
        match directory::fingerprint(path) {
            Ok(found) if found == self.fingerprint => Ok(()),
            _ => Err(Code::NotReady.error(format!(
                "{} was unmounted, moved or deleted while in use; put it back, and start again if \
                 it then is a new mount",
                path.display()
            ))),
        }
    }

    /// Whether it has a label, or may have one that cannot be opened now.
    pub(crate) fn has_label(&self) -> bool {
        !matches!(self.open_unless_lost(&self.label_uri()), Ok(None))
    }

    pub(crate) fn label_uri(&self) -> String {
        format!("{}.label", self.uri_prefix)
    }

    pub(crate) fn segment_uri(&self, number: u64) -> String {
        format!("{}.{number:010}.segment", self.uri_prefix)
    }

    /// Lists the backend, and returns the size of each segment by its number.
    pub(crate) fn segments(&self) -> Result<BTreeMap<u64, u64>> {
        let _watch = self.monitor.watch(0);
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
    pub(crate) fn tighten_modes(&self, segments: &[u64]) {
        let (name, _watch) = (&self.name, self.monitor.watch(0));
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
        let _watch = self.monitor.watch(0);
        let target = self.runtime.open(&self.segment_uri(number))?;
        Ok(SegmentFile { number, bytes: target.size()?, target })
    }

    /// Opens an object. Returns `None` if it does not exist, or is damaged beyond repair.
    pub(crate) fn open_unless_lost(&self, uri: &str) -> Result<Option<Target>> {
        let _watch = self.monitor.watch(0);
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
        let _watch = self.monitor.watch(bytes);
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
    pub(crate) fn remove_evicted(&self, number: u64, bytes: u64) -> Result<()> {
        let _watch = self.monitor.watch(bytes);
        ignore_absence(self.runtime.remove_unsynced(&self.segment_uri(number)))
    }

    fn remove(&self, uri: &str) -> Result<()> {
        let _watch = self.monitor.watch(FLUSH_BYTES);
        ignore_absence(self.runtime.remove(uri))
    }

    /// Runs requests that move `bytes` in all.
    pub(crate) fn run(&self, requests: &[Request<'_>], bytes: usize) -> Result<Outcome> {
        let _watch = self.monitor.watch(bytes as u64);
        self.runtime.run(requests)
    }

    pub(crate) fn write(&self, target: &Target, offset: u64, span: &Span) -> Result<()> {
        let request = Request::write(target, offset, &span.memory, span.range.clone());
        self.run(&[request], span.len())?.status()
    }

    pub(crate) fn flush(&self, target: &Target) -> Result<()> {
        let _watch = self.monitor.watch(FLUSH_BYTES);
        target.flush()
    }

    /// Overwrites a range of a segment with zeros, or frees it if the backend can.
    pub(crate) fn erase(&self, file: &SegmentFile, range: Range<u64>) -> Result<()> {
        const ZEROS_BYTES: u64 = 4 << 20;
        let bytes = range.end - range.start;
        if self.info.supports(Capability::DISCARD) {
            let _watch = self.monitor.watch(bytes);
            return file.target.discard(range.start, bytes);
        }
        let zeros = AlignedBuffer::zeroed(&self.runtime, bytes.min(ZEROS_BYTES) as usize)?;
        range.clone().step_by(ZEROS_BYTES as usize).try_for_each(|offset| {
            let part = zeros.cut(0, (range.end - offset).min(ZEROS_BYTES) as usize);
            self.write(&file.target, offset, &Span::new(&zeros.memory, part))
        })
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

fn choose<'a>(
    runtime: &'a StorageRuntime,
    options: &Options,
    scheme: Option<&str>,
) -> Result<(usize, &'a BackendInfo)> {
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
