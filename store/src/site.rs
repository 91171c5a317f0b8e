//! Where a store lives: its backend, and the names of its objects.

use std::path::PathBuf;
use std::sync::Arc;

use tutti::{BackendInfo, Capability, Code, Request, Result, StorageRuntime, Target};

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
        let (index, backend) = choose(&runtime, options.scheme.as_deref())?;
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

    /// The numbers of the segments that exist, in order.
    pub(crate) fn segments(&self) -> Result<Vec<u64>> {
        let objects = self.runtime.list(&format!("{}.", self.stem))?;
        let number = |uri: &str| {
            let number = uri.strip_suffix(".segment")?.rsplit('.').next()?.parse().ok()?;
            (uri == self.segment_uri(number)).then_some(number)
        };
        let mut numbers: Vec<_> = objects.iter().filter_map(|object| number(&object.uri)).collect();
        numbers.sort_unstable();
        Ok(numbers)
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

    /// Makes a segment, in place of any that an earlier failure to do so left.
    pub(crate) fn create_segment(&self, number: u64, bytes: u64) -> Result<Target> {
        let create = || self.runtime.create(&self.segment_uri(number), bytes);
        match create() {
            Err(error) if error.code() == Code::AlreadyExists => {
                self.remove_segment(number).and_then(|()| create())
            }
            created => created,
        }
    }

    pub(crate) fn remove_segment(&self, number: u64) -> Result<()> {
        match self.runtime.remove(&self.segment_uri(number)) {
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

fn choose<'a>(
    runtime: &'a StorageRuntime,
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
    let needs = [Capability::READ, Capability::WRITE, Capability::CREATE, Capability::LIST];
    match needs.into_iter().find(|&capability| !backend.supports(capability)) {
        None => Ok((index, backend)),
        Some(capability) => Err(Code::Unsupported.error(format!(
            "a store needs `{capability}`, which the backend `{}` lacks; use another backend",
            backend.id
        ))),
    }
}
