//! A granted directory, and the names inside it.
//!
//! Every path is resolved beneath an open descriptor of the directory, so that neither `..` nor a
//! symlink leads out of it, even if the tree changes meanwhile.

mod list;
mod lock;
mod place;
mod root;
mod tighten;

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub use lock::NameLock;
pub use place::DrivePath;
use root::Root;
pub use root::create_directories;
use tutti_sdk::{Code, Result};

use crate::{Files, ResolverSlice, SliceKind};

/// One drive's names. A short name starts at its view; a long one is an absolute path inside its
/// view or its backing mount.
pub struct Directory {
    view: Arc<Root>,
    mount: Arc<Root>,
}

impl Directory {
    /// Opens the directories of a granted drive.
    pub fn open(slice: &ResolverSlice) -> Result<Self> {
        Self::open_for(slice, &Files::new())
    }

    /// The same for a drive whose files are opened through `files`, which then closes idle
    /// descriptors when a listing or a sync finds none to spare.
    pub fn open_for(slice: &ResolverSlice, files: &Arc<Files>) -> Result<Self> {
        if slice.kind == SliceKind::Block {
            return Err(Code::Unsupported.error(format!(
                "{} has no filesystem to keep files in; grant a directory",
                slice.view_path.display()
            )));
        }
        let open = |path| Root::open(path, slice.read_only, files);
        let view = open(&slice.view_path)?;
        let is_whole = slice.backing_mount_path == slice.view_path;
        let mount = if is_whole { view.clone() } else { open(&slice.backing_mount_path)? };
        Ok(Self { view, mount })
    }

    /// Where short names start.
    pub fn path(&self) -> &Path {
        &self.view.path
    }

    /// Whether the drive was granted for reading only.
    pub fn is_read_only(&self) -> bool {
        self.view.read_only
    }

    /// Tells the directory where short names start from every other, whatever it holds and wherever
    /// it is mounted. On some filesystems it changes with the device's number.
    pub fn fingerprint(&self) -> Result<String> {
        self.view.fingerprint()
    }

    /// Fails with `NOT_READY` if the drive was unmounted or moved since it was opened.
    pub fn expect_mounted(&self) -> Result<()> {
        self.view.expect_mounted()
    }

    /// If the directory was deleted and has been made again, goes on in the new one and says so.
    pub fn reopen_if_deleted(&self) -> Result<bool> {
        self.view.reopen_if_deleted(false)
    }

    /// The same, but it makes the directory if nobody else has.
    pub fn remake_if_deleted(&self) -> Result<bool> {
        self.view.reopen_if_deleted(true)
    }

    /// The place of the file with a short or long name. It need not exist.
    pub fn place(&self, name: &str) -> Result<DrivePath> {
        let place = self.folder(name)?;
        if place.is_root() || name.ends_with('/') || name.ends_with("/.") {
            return Err(Code::InvalidArgument
                .error("the name is empty or a directory's; end it with a file name"));
        }
        Ok(place)
    }

    /// The place of the directory with a short or long name. The empty name is the drive's own.
    pub fn folder(&self, name: &str) -> Result<DrivePath> {
        if name.contains('\0') {
            return Err(Code::InvalidArgument.error("the name has a NUL character; remove it"));
        }
        let path = Path::new(name);
        let (root, rest) = if path.is_absolute() {
            let mut roots = [&self.view, &self.mount].into_iter();
            roots.find_map(|root| Some((root, root.strip(path)?))).ok_or_else(|| {
                Code::InvalidArgument.error(format!(
                    "{name} is outside the granted directory {}; use a path inside it",
                    self.mount.path.display()
                ))
            })?
        } else {
            (&self.view, path)
        };
        let mut inside = PathBuf::with_capacity(name.len());
        for component in rest.components() {
            match component {
                Component::Normal(step) => inside.push(step),
                Component::CurDir => {}
                _ => {
                    return Err(Code::InvalidArgument.error(format!(
                        "`..` could lead outside the granted directory {}; write the name without it",
                        root.path.display()
                    )));
                }
            }
        }
        Ok(DrivePath { root: root.clone(), path: inside })
    }
}
