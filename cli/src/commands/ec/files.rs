//! Opens and validates the files of a stripe.

use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tutti::{Code, Error, Result};

use crate::atomic_file::{AtomicFile, Destination, parent};
use crate::failure::{cannot_read, cannot_write};

pub(super) fn join_paths(paths: &[&Path]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
}

fn not_regular(path: &Path) -> Error {
    Code::InvalidArgument
        .error(format!("{} is not a regular file; keep each block in one", path.display()))
}

fn same_file(first: &Path, second: &Path) -> Error {
    let (first, second) = (first.display(), second.display());
    Code::InvalidArgument
        .error(format!("{first} and {second} are the same file; give each block its own"))
}

/// Returns whether each file exists. Fails if one is not a regular file, or if two are the same.
pub(super) fn find_existing(paths: &[PathBuf]) -> Result<Vec<bool>> {
    let mut inodes = Vec::new();
    for path in paths {
        let inode = match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() => Some((metadata.dev(), metadata.ino())),
            Ok(_) => return Err(not_regular(path)),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(cannot_read(path, error)),
        };
        if let Some(first) = inodes.iter().position(|seen| inode.is_some() && *seen == inode) {
            return Err(same_file(&paths[first], path));
        }
        inodes.push(inode);
    }
    Ok(inodes.iter().map(Option::is_some).collect())
}

pub(super) struct Input<'a> {
    pub(super) index: usize,
    pub(super) path: &'a Path,
    pub(super) file: File,
    initial_metadata: Metadata,
}

impl<'a> Input<'a> {
    pub(super) fn open(index: usize, path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| cannot_read(path, error))?;
        let initial_metadata = file.metadata().map_err(|error| cannot_read(path, error))?;
        Ok(Self { index, path, file, initial_metadata })
    }

    pub(super) fn read(&self, piece: &mut [u8]) -> Result<()> {
        (&self.file).read_exact(piece).or_else(|error| {
            self.check_unchanged()?;
            Err(cannot_read(self.path, error))
        })
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|error| cannot_read(self.path, error))?;
        let state = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        if state(&now) == state(&self.initial_metadata) {
            return Ok(());
        }
        Err(Code::Busy.error(format!(
            "{} changed while it was being read; retry when nothing writes to it",
            self.path.display()
        )))
    }
}

/// The size that all inputs share. Otherwise the error names one that differs from the most common.
pub(super) fn common_length(inputs: &[Input], remedy: &str) -> Result<u64> {
    let length = |input: &Input| input.initial_metadata.len();
    let same_length =
        |one: &&Input| inputs.iter().filter(|other| length(other) == length(one)).count();
    let typical = inputs.iter().max_by_key(same_length).expect("a code has a data block");
    match inputs.iter().find(|input| length(input) != length(typical)) {
        None => Ok(length(typical)),
        Some(outlier) => Err(Code::InvalidArgument.error(format!(
            "{} has {} bytes and {} has {}; {remedy}",
            outlier.path.display(),
            length(outlier),
            typical.path.display(),
            length(typical)
        ))),
    }
}

/// The mode for a new output. It reveals the inputs' data, so it is no more open than any input.
pub(super) fn common_mode(inputs: &[Input]) -> u32 {
    inputs.iter().fold(0o066, |mode, input| mode & input.initial_metadata.mode()) | 0o600
}

/// Creates a temporary file for each of `paths`. Fails if two of them lead to the same place.
pub(super) fn create_outputs<'a>(paths: &[&'a Path], new_mode: u32) -> Result<Vec<AtomicFile<'a>>> {
    let mut outputs: Vec<AtomicFile> = Vec::new();
    for &path in paths {
        let failed = |error| cannot_write(path, error);
        let Destination::File(linked, old) = Destination::resolve(path).map_err(failed)? else {
            return Err(not_regular(path));
        };
        let name = linked.file_name().ok_or_else(|| not_regular(path))?;
        let real_path = parent(&linked).canonicalize().map_err(failed)?.join(name);
        if let Some(first) = outputs.iter().find(|output| output.real_path == real_path) {
            return Err(same_file(first.path, path));
        }
        outputs.push(AtomicFile::create(path, real_path, old, new_mode)?);
    }
    Ok(outputs)
}
