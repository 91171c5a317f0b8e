//! The block files: inputs that must not change, and outputs that appear only once all are whole.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use tutti::{Code, Error, Result};

use crate::get::{Destination, parent, partial_file, sync_name};
use crate::interrupt;

pub(super) fn names(paths: impl Iterator<Item = impl AsRef<Path>>) -> String {
    paths.map(|path| path.as_ref().display().to_string()).collect::<Vec<_>>().join(", ")
}

pub(super) fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("cannot read {}", path.display()), &error)
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), &error)
}

fn not_regular(path: &Path) -> Error {
    Code::InvalidArgument
        .error(format!("{} is not a regular file; keep each block in one", path.display()))
}

fn given_twice(first: &Path, second: &Path) -> Error {
    let (first, second) = (first.display(), second.display());
    Code::InvalidArgument
        .error(format!("{first} and {second} are the same file; give each block its own"))
}

/// Tells which files exist, and refuses those that are not regular or not distinct.
pub(super) fn survey(paths: &[PathBuf]) -> Result<Vec<bool>> {
    let mut inodes = Vec::new();
    for path in paths {
        let inode = match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() => Some((metadata.dev(), metadata.ino())),
            Ok(_) => return Err(not_regular(path)),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(unreadable(path, error)),
        };
        if let Some(first) = inodes.iter().position(|seen| inode.is_some() && *seen == inode) {
            return Err(given_twice(&paths[first], path));
        }
        inodes.push(inode);
    }
    Ok(inodes.iter().map(Option::is_some).collect())
}

pub(super) struct Input<'a> {
    pub(super) index: usize,
    pub(super) path: &'a Path,
    pub(super) file: File,
    at_start: Metadata,
}

impl<'a> Input<'a> {
    pub(super) fn open(index: usize, path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| unreadable(path, error))?;
        let at_start = file.metadata().map_err(|error| unreadable(path, error))?;
        Ok(Self { index, path, file, at_start })
    }

    pub(super) fn read(&self, piece: &mut [u8]) -> Result<()> {
        (&self.file).read_exact(piece).or_else(|error| {
            self.check_unchanged()?;
            Err(unreadable(self.path, error))
        })
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|error| unreadable(self.path, error))?;
        let state = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        if state(&now) == state(&self.at_start) {
            return Ok(());
        }
        Err(Code::Busy.error(format!(
            "{} changed while it was being read; retry when nothing writes to it",
            self.path.display()
        )))
    }
}

/// The size that every input has. One that differs is set against the commonest.
pub(super) fn common_length(inputs: &[Input], remedy: &str) -> Result<u64> {
    let length = |input: &Input| input.at_start.len();
    let sharers = |one: &&Input| inputs.iter().filter(|other| length(other) == length(one)).count();
    let usual = inputs.iter().max_by_key(sharers).expect("a code has a data block");
    match inputs.iter().find(|input| length(input) != length(usual)) {
        None => Ok(length(usual)),
        Some(odd) => Err(Code::InvalidArgument.error(format!(
            "{} has {} bytes and {} has {}; {remedy}",
            odd.path.display(),
            length(odd),
            usual.path.display(),
            length(usual)
        ))),
    }
}

/// The mode of a new output. It reveals the inputs, so others get only what every input gives them.
pub(super) fn common_mode(inputs: &[Input]) -> u32 {
    inputs.iter().fold(0o066, |mode, input| mode & input.at_start.mode()) | 0o600
}

pub(super) struct Output<'a> {
    pub(super) index: usize,
    pub(super) path: &'a Path,
    /// With every link followed.
    real_path: PathBuf,
    partial: NamedTempFile,
}

impl<'a> Output<'a> {
    /// Adds one to `outputs`, unless it is among them under any name.
    pub(super) fn add(
        outputs: &mut Vec<Self>,
        index: usize,
        path: &'a Path,
        new_mode: u32,
    ) -> Result<()> {
        let failed = |error| unwritable(path, error);
        let Destination::File(linked, old) = Destination::find(path).map_err(failed)? else {
            return Err(not_regular(path));
        };
        let name = linked.file_name().ok_or_else(|| not_regular(path))?;
        let real_path = parent(&linked).canonicalize().map_err(failed)?.join(name);
        if let Some(first) = outputs.iter().find(|output| output.real_path == real_path) {
            return Err(given_twice(first.path, path));
        }
        let partial = partial_file(&real_path, old.as_ref(), new_mode).map_err(failed)?;
        outputs.push(Self { index, path, real_path, partial });
        Ok(())
    }

    pub(super) fn file(&self) -> &File {
        self.partial.as_file()
    }

    pub(super) fn write(&self, piece: &[u8]) -> Result<()> {
        self.file().write_all(piece).map_err(|error| unwritable(self.path, error))
    }
}

/// Makes every output durable, and only then gives each its name.
pub(super) fn commit(outputs: Vec<Output>) -> Result<()> {
    for output in &outputs {
        output.file().sync_all().map_err(|error| unwritable(output.path, error))?;
    }
    interrupt::check()?;
    let mut named = Vec::new();
    for Output { path, real_path, partial, .. } in outputs {
        let file =
            partial.persist(&real_path).map_err(|failure| unwritable(path, failure.error))?;
        named.push((path, real_path, file));
    }
    for (path, real_path, file) in named {
        sync_name(&file, &real_path).map_err(|error| unwritable(path, error))?;
    }
    Ok(())
}
