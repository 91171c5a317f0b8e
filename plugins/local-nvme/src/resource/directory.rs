//! The `directory` provider: each drive is a directory, with no daemon and no privileges.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tutti_drives::{ResolverSlice, create_directories};
use tutti_sdk::{Code, Error, ResourceContext, Result};

use super::{Config, Nvme};

pub(super) fn grant(config: &Config, context: &ResourceContext) -> Result<Nvme> {
    let mut made = Vec::new();
    grant_making(config, context, &mut made).inspect_err(|_| {
        made.iter().rev().for_each(|directory| drop(fs::remove_dir(directory)));
    })
}

fn grant_making<'a>(
    config: &'a Config,
    context: &ResourceContext,
    made: &mut Vec<&'a Path>,
) -> Result<Nvme> {
    let (mut names, mut seen) = (Vec::new(), HashMap::new());
    for (index, path) in config.provider.paths.iter().flatten().enumerate() {
        let drive = format!("drive {index} ({})", path.display());
        if config.provider.create == Some(true) {
            create_directories(path, None, made)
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
        let slice = names.push_mut(ResolverSlice::directory(path.clone(), missing));
        slice.read_only = config.provider.read_only == Some(true);
    }
    Ok(Nvme::unleased(names, config.queues() as u32))
}
