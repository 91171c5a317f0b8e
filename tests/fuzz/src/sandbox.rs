//! A runtime on granted directories, beside one that no name may reach.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tutti::{Spec, StorageRuntime};

/// How far the drives are below the temporary directory, and so how many `..` an input may have.
const DEPTH: usize = 6;
const DRIVES: [&str; 3] = ["d0", "d1", "local"];
const SECRETS: [&str; 3] = ["a", "a.shard0", "a.shard1"];
/// No target makes an object of this size, so such an object must be a file in `outside`.
const SECRET_BYTES: u64 = 5 * 4096;
const CONFIG: &str = "
storage:
  resources:
    - {id: one, type: nvme, provider: {type: directory, paths: ['@/local']}}
    - {id: two, type: nvme, provider: {type: directory, paths: ['@/d0', '@/d1']}}
    - {id: ram, type: memory, config: {capacity_bytes: 16MiB}}
  resolvers:
    - {id: f, type: local-file, scheme: file}
    - {id: s, type: striped-file, scheme: striped}
    - {id: m, type: memfs, scheme: memfs}
  datapaths:
    - {id: fio, type: local-nvme}
    - {id: sio, type: striped-local-nvme}
    - {id: mio, type: memfs}
  backends:
    - {id: local, contract: ext4-local-nvme, resource: one, resolver: f, datapath: fio}
    - {id: striped, contract: striped-local-nvme, resource: two, resolver: s, datapath: sio,
       config: {stripe_unit: 4096}}
    - {id: memfs, contract: memfs, resource: ram, resolver: m, datapath: mio}
";

/// Serves `file://` from `local`, `striped://` from `d0` and `d1`, and `memfs://`. Each drive has
/// links to the directory `outside`.
pub struct Sandbox {
    pub runtime: std::sync::Arc<StorageRuntime>,
    /// The parent of the drives.
    pub base: PathBuf,
    top: PathBuf,
}

impl Default for Sandbox {
    /// The files are kept after the process ends, so that a finding can be examined.
    fn default() -> Self {
        let top = tempfile::tempdir().unwrap().keep();
        let base = top.join("n/".repeat(DEPTH - 1) + "n");
        for folder in DRIVES.into_iter().chain(["outside"]) {
            fs::create_dir_all(base.join(folder)).unwrap();
        }
        for secret in SECRETS {
            fs::write(base.join("outside").join(secret), [1; SECRET_BYTES as usize]).unwrap();
        }
        let spec = Spec::from_yaml(&CONFIG.replace('@', base.to_str().unwrap())).unwrap();
        Self { runtime: StorageRuntime::new(&spec).unwrap().into(), base, top }
    }
}

impl Sandbox {
    /// `input` with `@` for [`base`](Self::base). It is `None` if a path in it could leave the
    /// temporary directory, so that a fault in the runtime cannot harm the machine.
    pub fn expand(&self, input: &[u8]) -> Option<String> {
        let text = str::from_utf8(input).ok()?;
        let is_absolute =
            [":///", "=/", ",/", "\"/", "\\"].iter().any(|start| text.contains(start));
        let is_safe = !is_absolute && text.matches("..").count() <= DEPTH;
        is_safe.then(|| text.replace('@', self.base.to_str().unwrap()))
    }

    /// Empties the drives, and recreates their links to `outside`.
    pub fn reset(&self) {
        for drive in DRIVES.map(|drive| self.base.join(drive)) {
            for path in children(&drive) {
                fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
            }
            fs::create_dir(drive.join("striped")).unwrap();
            symlink("../outside", drive.join("up")).unwrap();
            symlink(self.base.join("outside/a"), drive.join("link")).unwrap();
            symlink("../../outside", drive.join("striped/up")).unwrap();
        }
        self.reset_memfs();
    }

    /// Removes what is in `memfs://`.
    pub fn reset_memfs(&self) {
        for object in self.runtime.list("memfs://").unwrap() {
            self.runtime.remove(&object.uri).unwrap();
        }
    }

    /// Panics if a file's size shows that it is outside the drives, alone or as two shards.
    pub fn expect_no_secret(&self, size: u64) {
        assert!(size != SECRET_BYTES && size != 2 * SECRET_BYTES, "a name reaches outside");
    }

    /// Panics if anything was made, removed or resized outside the drives.
    pub fn expect_confined(&self) {
        for folder in self.base.ancestors().skip(1).take_while(|path| path.starts_with(&self.top)) {
            assert_eq!(children(folder).len(), 1, "{folder:?} has changed");
        }
        assert_eq!(children(&self.base).len(), DRIVES.len() + 1, "a file is beside the drives");
        let outside = self.base.join("outside");
        assert_eq!(children(&outside).len(), SECRETS.len(), "`outside` has changed");
        for secret in SECRETS {
            assert_eq!(fs::metadata(outside.join(secret)).unwrap().len(), SECRET_BYTES);
        }
    }
}

fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|child| child.unwrap().path()).collect()
}
