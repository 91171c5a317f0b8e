//! A granted directory: turns object names into [`DrivePath`]s inside it, and lists its files.

use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tutti_sdk::{Code, Entry, Result};

use crate::drive_path::DrivePath;
use crate::drive_path::root::Root;
use crate::file::table::FileTable;
use crate::view::{ResolverSlice, SliceKind};

/// One drive's names. A short name is relative to the drive's view directory. A long name is an
/// absolute path inside the view or the backing mount.
pub struct Directory {
    /// Where short names start.
    pub view: Arc<Root>,
    mount: Arc<Root>,
}

impl Directory {
    /// Opens the directories of a granted drive, whose files are opened through `files`. If a
    /// listing or a sync runs out of descriptors, idle ones of those files are closed.
    pub fn open(slice: &ResolverSlice, files: &FileTable) -> Result<Self> {
        if slice.kind == SliceKind::Block {
            return Err(Code::Unsupported.error(format!(
                "{} has no filesystem to keep files in; grant a directory",
                slice.view_path.display()
            )));
        }
        let open = |path| Root::open(path, slice.read_only, &files.cache);
        let view = open(&slice.view_path)?;
        let is_whole = slice.backing_mount_path == slice.view_path;
        let mount = if is_whole { view.clone() } else { open(&slice.backing_mount_path)? };
        Ok(Self { view, mount })
    }

    /// The path of the file with a short or long name. The file need not exist.
    pub fn resolve(&self, name: &str) -> Result<DrivePath> {
        let path = self.folder(name)?;
        if path.is_root() || name.ends_with('/') || name.ends_with("/.") {
            return Err(Code::InvalidArgument
                .error("the name is empty or a directory's; end it with a file name"));
        }
        Ok(path)
    }

    /// The path of the directory with a short or long name. The empty name is the view directory.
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
        Ok(DrivePath { root: root.clone(), relative: inside })
    }

    /// The regular files, at any depth, whose short or long names start with `prefix`.
    ///
    /// Links to directories are not followed, so each file is visited once. Files whose names are
    /// not UTF-8 are left out, as no URI can name them.
    pub fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let (mut folder_name, mut name_prefix) =
            prefix.split_at(prefix.rfind('/').map_or(0, |at| at + 1));
        // If `prefix` is the granted directory itself, its parent is out of bounds: list inside it.
        let whole = format!("{prefix}/");
        if self.folder(folder_name).is_err() && self.folder(prefix).is_ok() {
            (folder_name, name_prefix) = (&whole, "");
        }
        let mut entries = Vec::new();
        let mut folders = vec![(self.folder(folder_name)?, folder_name.to_owned())];
        let mut is_first = true;
        while let Some((folder, folder_name)) = folders.pop() {
            let name_prefix = std::mem::take(&mut name_prefix);
            match scan(&folder, &folder_name, name_prefix, &mut folders, &mut entries) {
                // Skip a subfolder that this user may not enter, such as `lost+found`.
                Err(error) if error.raw_os_error() == Some(libc::EACCES) && !is_first => {}
                Err(error) if !is_absent(&error) => return Err(folder.error("list", &error)),
                _ => is_first = false,
            }
        }
        Ok(entries)
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn scan(
    folder: &DrivePath,
    folder_name: &str,
    name_prefix: &str,
    folders: &mut Vec<(DrivePath, String)>,
    entries: &mut Vec<Entry>,
) -> io::Result<()> {
    let root = folder.root.current();
    let dir = &root.dir;
    let open = || if folder.is_root() { dir.entries() } else { dir.read_dir(&folder.relative) };
    for child in folder.with_fd_retry(open)? {
        let child = child?;
        let name = child.file_name();
        let Some(name) = name.to_str().filter(|name| name.starts_with(name_prefix)) else {
            continue;
        };
        let child_path =
            || DrivePath { root: folder.root.clone(), relative: folder.relative.join(name) };
        let found = match child.metadata() {
            Ok(found) if found.is_dir() => {
                folders.push((child_path(), format!("{folder_name}{name}/")));
                continue;
            }
            Ok(found) if found.is_symlink() => {
                folder.with_fd_retry(|| dir.metadata(child_path().relative)).ok()
            }
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        if let Some(file) = found.filter(|found| found.is_file()) {
            entries.push(Entry::new(format!("{folder_name}{name}"), file.len()));
        }
    }
    Ok(())
}
