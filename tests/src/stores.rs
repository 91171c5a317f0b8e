//! Specs for the standard backends, which load them from their `.so` files.

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tutti::{Spec, SpecEntry, StorageRuntime};

/// A spec with no backends yet, in which no built-in stands in for a plugin file.
pub fn spec() -> Spec {
    Spec::new().builtin_plugins(false)
}

/// Adds a backend, and a resolver for it, all with the id `id`.
fn backend(
    spec: Spec,
    id: &str,
    [resolver, scheme]: [&str; 2],
    [resource, datapath, backend]: [SpecEntry; 3],
) -> Spec {
    spec.resource(resource)
        .resolver(SpecEntry::new(id, resolver).set("scheme", scheme))
        .datapath(datapath)
        .backend(backend.set("resource", id).set("resolver", id).set("datapath", id))
}

fn directories(id: &str, paths: &[impl AsRef<Path>]) -> SpecEntry {
    let paths: Vec<_> = paths.iter().map(AsRef::as_ref).collect();
    SpecEntry::new(id, "nvme")
        .set("provider.type", "directory")
        .set("provider.paths", paths)
        .set("provider.create", true)
}

/// Adds the backend `memfs`, with the scheme `memfs`, to `spec`.
pub fn memfs(spec: Spec, capacity_bytes: u64) -> Spec {
    let entry = |type_name| SpecEntry::new("memfs", type_name);
    let resource = entry("memory").set("config.capacity_bytes", capacity_bytes);
    backend(spec, "memfs", ["memfs", "memfs"], [resource, entry("memfs"), entry("memfs")])
}

/// Adds the backend `local`, with the scheme `file`, to `spec`. `engine` is its `io_engine`.
pub fn local(spec: Spec, directory: &Path, engine: &str) -> Spec {
    let id = "local";
    let datapath = SpecEntry::new(id, "local-nvme").set("config.io_engine", engine);
    let entries = [directories(id, &[directory]), datapath, SpecEntry::new(id, "ext4-local-nvme")];
    backend(spec, id, ["local-file", "file"], entries)
}

/// Adds the backend `striped`, with the scheme `striped`, to `spec`.
pub fn striped(spec: Spec, drives: &[impl AsRef<Path>], stripe_unit: u64) -> Spec {
    striped_on(spec, drives, stripe_unit, "auto")
}

fn striped_on(spec: Spec, drives: &[impl AsRef<Path>], stripe_unit: u64, engine: &str) -> Spec {
    let id = "striped";
    let entry = || SpecEntry::new(id, "striped-local-nvme");
    let datapath = entry().set("config.io_engine", engine);
    let entries =
        [directories(id, drives), datapath, entry().set("config.stripe_unit", stripe_unit)];
    backend(spec, id, ["striped-file", "striped"], entries)
}

/// Adds the backend `erasure`, with the scheme `ec`, to `spec`. `parity` of the drives are parity.
pub fn erasure(spec: Spec, drives: &[impl AsRef<Path>], parity: usize, stripe_unit: u64) -> Spec {
    let id = "erasure";
    let entry = || SpecEntry::new(id, "erasure-nvme");
    let contract = entry()
        .set("config.data_shards", drives.len() - parity)
        .set("config.parity_shards", parity)
        .set("config.stripe_unit", stripe_unit);
    let resource = directories(id, drives).set("provider.create", false);
    backend(spec, id, ["erasure-file", "ec"], [resource, entry(), contract])
}

/// One backend over temporary directories, which are removed when it is dropped.
pub struct Store {
    /// Its spec.
    pub spec: Spec,
    /// The scheme of its URIs.
    pub scheme: &'static str,
    /// The directory of each drive.
    pub drives: Vec<PathBuf>,
    _root: Option<TempDir>,
}

/// A name for test names, and a way to make the store.
pub type Standard = (&'static str, fn() -> Store);

impl Store {
    /// Every standard backend, on every route that it can take.
    pub const STANDARD: &[Standard] = &[
        ("memfs", Self::memfs),
        ("local_io_uring", || Self::local("io_uring")),
        ("local_threads", || Self::local("threads")),
        ("local_tmpfs", || Self::local_in(Path::new("/dev/shm"), "auto")),
        ("striped_2", || Self::striped(2, 512 << 10)),
        ("striped_3", || Self::striped(3, 4096)),
        ("striped_4", || Self::striped(4, 12 << 12)),
        ("erasure", || Self::erasure(4, 2, 64 << 10)),
        ("erasure_degraded", || Self::erasure(3, 2, 8192).without(&[1, 3])),
    ];

    /// memfs, with room for 64 MiB.
    pub fn memfs() -> Self {
        Self { spec: memfs(spec(), 64 << 20), scheme: "memfs", drives: Vec::new(), _root: None }
    }

    /// local-nvme with this `io_engine`, in the system's temporary directory.
    pub fn local(engine: &str) -> Self {
        Self::local_in(&std::env::temp_dir(), engine)
    }

    /// local-nvme with this `io_engine`, in a new directory under `parent`.
    pub fn local_in(parent: &Path, engine: &str) -> Self {
        Self::over(parent, 1, "file", |drives| local(spec(), &drives[0], engine))
    }

    /// striped-nvme, in the system's temporary directory.
    pub fn striped(drives: usize, stripe_unit: u64) -> Self {
        let parent = std::env::temp_dir();
        Self::over(&parent, drives, "striped", |drives| striped(spec(), drives, stripe_unit))
    }

    /// striped-nvme over three drives, with this `io_engine`.
    pub fn striped_with(engine: &str) -> Self {
        let parent = std::env::temp_dir();
        Self::over(&parent, 3, "striped", |drives| striped_on(spec(), drives, 256 << 10, engine))
    }

    /// The erasure backend, in the system's temporary directory.
    pub fn erasure(data: usize, parity: usize, stripe_unit: u64) -> Self {
        let parent = std::env::temp_dir();
        Self::over(&parent, data + parity, "ec", |all| erasure(spec(), all, parity, stripe_unit))
    }

    /// Uses it once, and then deletes these drives.
    pub fn without(self, drives: &[usize]) -> Self {
        drop(self.start());
        for &drive in drives {
            std::fs::remove_dir_all(&self.drives[drive]).expect("a drive's directory");
        }
        self
    }

    fn over(
        parent: &Path,
        drives: usize,
        scheme: &'static str,
        spec: impl FnOnce(&[PathBuf]) -> Spec,
    ) -> Self {
        let root = TempDir::with_prefix_in("tutti-test-", parent).expect("a temporary directory");
        let drives: Vec<_> = (0..drives).map(|n| root.path().join(format!("d{n}"))).collect();
        drives.iter().for_each(|drive| std::fs::create_dir(drive).expect("a drive's directory"));
        Self { spec: spec(&drives), scheme, drives, _root: Some(root) }
    }

    /// Starts a runtime on it, or panics.
    pub fn start(&self) -> StorageRuntime {
        StorageRuntime::new(&self.spec).expect("the runtime starts")
    }

    /// The short URI of `name`.
    pub fn uri(&self, name: &str) -> String {
        format!("{}://{name}", self.scheme)
    }
}
