//! Listing files by prefix.

use std::io::{self, ErrorKind};

use tutti_sdk::{Entry, Result};

use super::{Directory, DrivePath};

impl Directory {
    /// The regular files, at any depth, whose short or long names start with `prefix`.
    ///
    /// Links to directories are not followed, so each file is visited once. Files whose names are
    /// not UTF-8 are left out, as no URI can name them.
    pub fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let (mut spelt, mut start) = prefix.split_at(prefix.rfind('/').map_or(0, |at| at + 1));
        // The long name of the drive's own directory is the one prefix that starts above it.
        let whole = format!("{prefix}/");
        if self.folder(spelt).is_err() && self.folder(prefix).is_ok() {
            (spelt, start) = (&whole, "");
        }
        let mut entries = Vec::new();
        let mut folders = vec![(self.folder(spelt)?, spelt.to_owned())];
        let mut is_first = true;
        while let Some((folder, spelt)) = folders.pop() {
            match scan(&folder, &spelt, std::mem::take(&mut start), &mut folders, &mut entries) {
                // A folder that this user may not enter, such as `lost+found`, hides no other.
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
    spelt: &str,
    start: &str,
    folders: &mut Vec<(DrivePath, String)>,
    entries: &mut Vec<Entry>,
) -> io::Result<()> {
    let root = folder.root.current();
    let dir = &root.dir;
    let open = || if folder.is_root() { dir.entries() } else { dir.read_dir(&folder.path) };
    for child in folder.patiently(open)? {
        let child = child?;
        let name = child.file_name();
        let Some(name) = name.to_str().filter(|name| name.starts_with(start)) else { continue };
        let place = || DrivePath { root: folder.root.clone(), path: folder.path.join(name) };
        let found = match child.metadata() {
            Ok(found) if found.is_dir() => {
                folders.push((place(), format!("{spelt}{name}/")));
                continue;
            }
            Ok(found) if found.is_symlink() => folder.patiently(|| dir.metadata(place().path)).ok(),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        if let Some(file) = found.filter(|found| found.is_file()) {
            entries.push(Entry::new(format!("{spelt}{name}"), file.len()));
        }
    }
    Ok(())
}
