//! The names of the files in a drive's `striped` folder.

use tutti_drives::{Directory, DrivePath};
use tutti_sdk::Result;

pub(crate) const FOLDER: &str = "striped";
pub(crate) const LOCK_FILE: &str = "striped/.lock";
/// Followed by `I-of-N`, for drive I of N.
pub(crate) const LABEL_PREFIX: &str = "striped/.drive-";
pub(crate) const DESCRIPTOR_SUFFIX: &str = ".stripe";
pub(crate) const INTENT_SUFFIX: &str = ".intent";
/// Followed by the shard's number.
pub(crate) const SHARD_SUFFIX: &str = ".shard";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileKind {
    Shard(usize),
    Descriptor,
    Intent,
}

/// Lists the files in `dev` of the objects whose names start with `prefix`, as each file's object
/// name and kind.
pub(crate) fn list_files(
    directory: &Directory,
    dev: &DrivePath,
    prefix: &str,
) -> Result<Vec<(String, FileKind)>> {
    let folder = format!("{dev}/{FOLDER}/");
    let parse = |path: &str| {
        let (name, suffix) = path.split_at(path.rfind('.')?);
        let kind = match suffix {
            DESCRIPTOR_SUFFIX => FileKind::Descriptor,
            INTENT_SUFFIX => FileKind::Intent,
            _ => FileKind::Shard(suffix.strip_prefix(SHARD_SUFFIX)?.parse().ok()?),
        };
        name.starts_with(prefix).then(|| (name.into(), kind))
    };
    let files = directory.list(&format!("{folder}{prefix}"))?;
    Ok(files.iter().filter_map(|file| parse(&file.name[folder.len()..])).collect())
}

/// Whether a folder of this name could collide with an object's file or the lock file.
pub(crate) fn is_reserved(name: &str) -> bool {
    let is_shard = name.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with(SHARD_SUFFIX);
    let is_record = name.ends_with(DESCRIPTOR_SUFFIX) || name.ends_with(INTENT_SUFFIX);
    is_shard || is_record || name == ".lock"
}
