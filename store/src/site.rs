//! Where a store lives: its backend, and the names of its objects.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use tutti::{BackendInfo, Capability, Code, Request, Result, StorageRuntime, Target};
use tutti_os::access::Access;

use crate::space::Space;
use crate::{Options, Span};

const NAME_BYTES_MAX: usize = 128;

#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) runtime: Arc<StorageRuntime>,
    /// The start of its objects' URIs, such as `file://kv`.
    pub(crate) stem: String,
    pub(crate) is_durable: bool,
    /// Whether a kill of the process loses what has not been flushed.
    pub(crate) holds_writes: bool,
    /// Whether several processes can write one object at once, and each read what the others wrote.
    pub(crate) is_shareable: bool,
    pub(crate) is_on_tmpfs: bool,
    /// The drives, if the backend names them and they are directories.
    pub(crate) directories: Vec<PathBuf>,
    pub(crate) space: Space,
}

/// An open segment. Whoever does I/O on one holds it, and it is not evicted until they let go.
pub(crate) struct Object {
    pub(crate) number: u64,
    pub(crate) bytes: u64,
    pub(crate) target: Target,
}

impl Site {
    pub(crate) fn new(runtime: Arc<StorageRuntime>, options: &Options) -> Result<Self> {
        let name = &options.name;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(Code::InvalidArgument.error(format!(
                "a store cannot be named {name:?}; use 1 to {NAME_BYTES_MAX} ASCII letters, digits, \
                 `-` and `_`"
            )));
        }
        let (index, backend) = choose(&runtime, options)?;
        let statistics = runtime.statistics()?.swap_remove(index);
        let paths = statistics.drives.into_iter().map(|drive| PathBuf::from(drive.path));
        let directories: Vec<_> = paths.filter(|path| path.is_dir()).collect();
        Ok(Self {
            stem: format!("{}://{name}", backend.scheme),
            is_durable: backend.supports(Capability::DURABLE),
            holds_writes: backend.supports(Capability::DURABLE)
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
        format!("{}.label", self.stem)
    }

    pub(crate) fn segment_uri(&self, number: u64) -> String {
        format!("{}.{number:010}.segment", self.stem)
    }

    /// The size of each segment that exists, by its number.
    pub(crate) fn segments(&self) -> Result<BTreeMap<u64, u64>> {
        let objects = self.runtime.list(&format!("{}.", self.stem))?;
        let number = |uri: &str| {
            let number = uri.strip_suffix(".segment")?.rsplit('.').next()?.parse().ok()?;
            (uri == self.segment_uri(number)).then_some(number)
        };
        Ok(objects.iter().filter_map(|object| Some((number(&object.uri)?, object.size))).collect())
    }

    /// Takes the world's access from those of the store's files that are plain files in its
    /// directories. Backends that keep objects in folders of their own do that themselves.
    pub(crate) fn tighten_modes(&self, name: &str, segments: &[u64]) {
        let segments = segments.iter().copied().map(|number| self.segment_uri(number));
        let uris = segments.chain([self.label_uri(), format!("{}.lock", self.stem)]);
        let files: Vec<_> = uris.map(|uri| uri.replacen(&self.stem, name, 1)).collect();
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

    /// The next value of a stored counter. One that wrapped would put new changes before old ones.
    pub(crate) fn successor(&self, count: u64, what: &str) -> Result<u64> {
        count.checked_add(1).ok_or_else(|| {
            let label = self.label_uri();
            Code::DataLoss.error(format!(
                "no {what} follows {count}; remove {label} and the segments to start an empty store"
            ))
        })
    }

    pub(crate) fn open_segment(&self, number: u64) -> Result<Object> {
        let target = self.runtime.open(&self.segment_uri(number))?;
        Ok(Object { number, bytes: target.size()?, target })
    }

    /// `None` if the object does not exist, or will never open again.
    pub(crate) fn open_unless_lost(&self, uri: &str) -> Result<Option<Target>> {
        match self.runtime.open(uri) {
            Err(error) if error.code() == Code::NotFound => Ok(None),
            // A passing fault looks the same, so it gets a second try.
            Err(error) if error.code() == Code::DataLoss && self.has_every_drive() => {
                match self.runtime.open(uri) {
                    Err(error) if error.code() == Code::DataLoss => Ok(None),
                    opened => opened.map(Some),
                }
            }
            opened => opened.map(Some),
        }
    }

    /// Whether a segment's name no longer leads to all of it.
    pub(crate) fn is_lost(&self, segment: &Object) -> bool {
        let is_whole = |target: Target| target.size().ok().is_none_or(|size| size == segment.bytes);
        let opened = self.open_unless_lost(&self.segment_uri(segment.number));
        opened.is_ok_and(|target| !target.is_some_and(is_whole))
    }

    /// What a backend with redundancy reports as lost may come back with a drive that is away.
    pub(crate) fn has_every_drive(&self) -> bool {
        let scheme = self.stem.split(':').next().unwrap_or_default();
        match self.runtime.health(scheme) {
            Ok(health) => health.drives.iter().all(|drive| drive.problem.is_none()),
            Err(error) => error.code() == Code::Unsupported,
        }
    }

    /// Makes an object, in place of any that a failure or a cleaner has left in pieces.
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

    fn remove(&self, uri: &str) -> Result<()> {
        match self.runtime.remove(uri) {
            Err(error) if error.code() == Code::NotFound => Ok(()),
            result => result,
        }
    }

    pub(crate) fn write(&self, target: &Target, offset: u64, span: &Span) -> Result<()> {
        let request = Request::write(target, offset, &span.memory, span.range.clone());
        self.runtime.run(&[request])?.status()
    }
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
