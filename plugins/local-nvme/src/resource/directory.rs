//! The `directory` provider: each drive is a directory, with no daemon and no privileges.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use tutti_drives::{ResolverSlice, create_directories};
use tutti_sdk::{Code, Error, ResourceContext, Result};

use super::config::Provider;

/// Checks each directory, creating it if the config says so. A failure removes those it created.
pub(super) fn slices(provider: &Provider, context: &ResourceContext) -> Result<Vec<ResolverSlice>> {
    let (paths, mut created, mut seen) = (provider.paths.as_deref(), Vec::new(), HashMap::new());
    let slices = paths.unwrap_or_default().iter().enumerate().map(|(index, path)| {
        let drive = format!("drive {index} ({})", path.display());
        if provider.create == Some(true) {
            create_directories(path, None, &mut created)
                .map_err(|error| Error::io(format!("cannot create {drive}"), &error))?;
        }
        let missing = match fs::metadata(path) {
            Ok(found) if !found.is_dir() => {
                return Err(Code::InvalidArgument
                    .error(format!("{drive} is not a directory; list a directory on the drive")));
            }
            Ok(found) => match seen.insert((found.dev(), found.ino()), index) {
                None => false,
                Some(first) => {
                    return Err(Code::InvalidArgument.error(format!(
                        "{drive} is the same directory as drive {first}; give each drive its own"
                    )));
                }
            },
            Err(_) if context.allow_missing => true,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Code::NotReady.error(format!(
                    "{drive} does not exist; mount the drive, or set `provider.create: true` to \
                     make the directory"
                )));
            }
            Err(error) => return Err(Error::io(format!("cannot reach {drive}"), &error)),
        };
        let mut slice = ResolverSlice::directory(path.clone(), missing);
        slice.read_only = provider.read_only == Some(true);
        Ok(slice)
    });
    let slices = slices.collect::<Result<_>>();
    slices.inspect_err(|_| created.iter().rev().for_each(|path| drop(fs::remove_dir(path))))
}
