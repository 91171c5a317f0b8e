//! Starting a runtime on a list of independent drives, of which any may be dead, hung or unmounted.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, slice};

use tutti::{Code, Error, Result, Spec, StorageRuntime};
use tutti_os::access::Access as Permissions;

use super::{Access, LOCAL, add_backend, check_can_create, check_has_data};
use crate::backend::StoreBackend;
use crate::backend::directory::fingerprint;
use crate::drives::{self, ListedDrive};
use crate::format::label::{LABEL_BYTES, Label};
use crate::format::roster::Roster;
use crate::options::Options;
use crate::owner::may_join;
use crate::watched::{self, Job};

/// What is at each path of a list.
pub(super) struct Survey(Vec<(PathBuf, Result<Sight>)>);

enum Sight {
    Missing,
    Directory {
        fingerprint: u64,
        roster: Option<Roster>,
    },
    /// It is part of a store that an earlier release striped over the list.
    Striped,
}

impl Survey {
    /// Returns `None` if the store is striped over the directories.
    pub(super) fn of(paths: &[PathBuf], name: &str) -> Result<Option<Self>> {
        drives::check_count(paths.len())?;
        let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
        let paths: Vec<_> = paths.iter().map(absolute).collect();
        let job = |path: &PathBuf| {
            let (own, name) = (path.clone(), name.to_string());
            Job::brief(path.display().to_string(), move || look(&own, &name))
        };
        let sights = watched::run_all(paths.iter().map(job).collect(), || {});
        let is_striped = sights.iter().any(|sight| matches!(sight, Ok(Sight::Striped)));
        Ok((!is_striped).then(|| Self(paths.into_iter().zip(sights).collect())))
    }

    /// Starts a backend on each directory that works. Those that it makes are added to `created`.
    pub(super) fn start(
        self,
        access: Access,
        options: &Options,
        created: &mut Vec<PathBuf>,
    ) -> Result<(Arc<StorageRuntime>, Vec<ListedDrive>)> {
        let rosters = self.0.iter().filter_map(|(_, sight)| match sight {
            Ok(Sight::Directory { roster, .. }) => roster.as_ref(),
            _ => None,
        });
        let (has_store, roster) = (rosters.clone().next().is_some(), Roster::merge(rosters));
        if !has_store && (access == Access::Read || options.capacity_bytes.is_none()) {
            let answering = self.0.iter().filter(|(_, sight)| sight.is_ok());
            check_has_data(&Vec::from_iter(answering.map(|(path, _)| path.clone())), false)?;
        }
        let (mut spec, mut seen, mut schemes) = (Spec::new(), Vec::new(), Vec::new());
        for (index, (path, sight)) in self.0.iter().enumerate() {
            let scheme = match sight {
                Err(error) => Err(error.clone()),
                Ok(Sight::Missing) => may_join(&roster, path, None)
                    .and_then(|()| check_can_create(path, access))
                    .and_then(|()| create(path))
                    .inspect(|()| created.push(path.clone())),
                Ok(Sight::Directory { fingerprint, .. }) => match seen
                    .iter()
                    .find(|(other, _)| other == fingerprint)
                {
                    Some((_, first)) => return Err(drives::listed_twice(&path.display(), first)),
                    None => {
                        seen.push((*fingerprint, path.display()));
                        Ok(())
                    }
                },
                Ok(Sight::Striped) => unreachable!("a striped store has no survey"),
            };
            let scheme = scheme.map(|()| format!("file+drive{index}"));
            if let Ok(scheme) = &scheme {
                let access = if access == Access::Create { Access::Write } else { access };
                spec = add_backend(spec, LOCAL, scheme, slice::from_ref(path), access);
            }
            schemes.push(scheme);
        }
        if schemes.iter().all(Result::is_err) {
            return Err(schemes.swap_remove(0).unwrap_err());
        }
        let runtime = Arc::new(StorageRuntime::new(&spec)?);
        let listed = |((path, _), scheme): (&(PathBuf, _), Result<String>)| {
            let backend =
                scheme.and_then(|it| StoreBackend::new(runtime.clone(), options, Some(&it), true));
            backend.map_or_else(|error| ListedDrive::unusable(path, error), ListedDrive::new)
        };
        let drives: Vec<_> = self.0.iter().zip(schemes).map(listed).collect();
        drives::check(&drives).map(|()| (runtime, drives))
    }
}

fn look(path: &Path, name: &str) -> Result<Sight> {
    let failed = |error| Error::io(format!("cannot use {}", path.display()), &error);
    match fs::read_dir(path).and_then(|mut files| files.next().transpose()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Sight::Missing),
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            let message =
                format!("{} is not a directory; list a directory on the drive", path.display());
            return Err(Code::InvalidArgument.error(message));
        }
        listed => drop(listed.map_err(failed)?),
    }
    let label = format!("{name}.label");
    let mut striped = fs::read_dir(path.join("striped")).into_iter().flatten().flatten();
    if striped.any(|file| file.file_name().as_encoded_bytes().starts_with(label.as_bytes())) {
        return Ok(Sight::Striped);
    }
    // The owner judges a label that cannot be read. Here it only says which missing paths are drives.
    let mut bytes = Vec::new();
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path.join(label));
    let _ = file.and_then(|file| file.take(LABEL_BYTES).read_to_end(&mut bytes));
    let roster = Label::decode(&bytes).ok().flatten().map(|label| label.roster);
    Ok(Sight::Directory { fingerprint: fingerprint(path).map_err(failed)?, roster })
}

/// Makes a directory durably, with the access that its parent passes on.
fn create(path: &Path) -> Result<()> {
    let (own, parent) = (path.to_owned(), path.parent().unwrap_or(path).to_owned());
    let make = move || match Permissions::of_directory(&parent)?.create_directory(&own) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => fs::File::open(&parent)?.sync_all(),
    };
    let action = format!("cannot create {}", path.display());
    Job::brief(path.display().to_string(), move || {
        make().map_err(|error| Error::io(action, &error))
    })
    .run()
}
