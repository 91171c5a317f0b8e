//! `get`: fills a temporary file and renames it over the old one, or feeds a pipe or device.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, PROC_SUPER_MAGIC, access, statfs, syncfs};
use tutti::{Code, Error, Memory, Request, Result, StorageRuntime, Target};

use crate::failure::Outcome;
use crate::objects::{Config, transfer_buffer};
use crate::paths;
use crate::{interrupt, output, temporary};

/// Objects are closed to other users, and so are their copies.
const NEW_FILE_MODE: u32 = 0o660;

#[derive(clap::Args)]
pub(crate) struct Get {
    #[command(flatten)]
    config: Config,
    /// The object, such as file://models/a.bin
    uri: String,
    /// The file to create or replace, a pipe or device, or - for standard output
    #[arg(value_parser = paths::file())]
    file: PathBuf,
}

pub(crate) enum Destination {
    /// Written as it is, and never replaced.
    Stream(File),
    /// The path after following links, and the file that is there now.
    File(PathBuf, Option<Metadata>),
}

impl Get {
    pub(crate) fn run(self) -> Outcome {
        let runtime = self.config.start()?;
        let target = runtime.open(&self.uri)?;
        let (path, old) = match Destination::find(&self.file).map_err(|e| self.unwritable(e))? {
            Destination::Stream(file) => return Ok(self.copy(&runtime, &target, &file)?),
            Destination::File(path, old) => (path, old),
        };
        interrupt::defer()?;
        let partial =
            partial_file(&path, old.as_ref(), NEW_FILE_MODE).map_err(|e| self.unwritable(e))?;
        self.copy(&runtime, &target, partial.as_file())?;
        // Otherwise a power cut could leave the name on a file with no contents.
        partial.as_file().sync_all().map_err(|e| self.unwritable(e))?;
        interrupt::check()?;
        let file = partial.persist(&path).map_err(|failure| self.unwritable(failure.error))?;
        Ok(sync_name(&file, &path).map_err(|e| self.unwritable(e))?)
    }

    /// Fetches the next chunk while the last one is being written out.
    fn copy(&self, runtime: &StorageRuntime, target: &Target, mut file: &File) -> Result<()> {
        let size = target.size()?;
        let (mut writing, mut fetching) =
            (transfer_buffer(runtime, Some(size))?, transfer_buffer(runtime, Some(size))?);
        let fetch = |offset: u64, buffer: &Memory| {
            let length = (size - offset).min(buffer.len() as u64) as usize;
            let request = Request::read(target, offset, buffer, ..length);
            (length > 0).then(|| Ok((runtime.submit(&[request])?, length))).transpose()
        };
        let unreadable = |error: Error| error.context(format_args!("cannot fetch {}", self.uri));
        let progress = output::byte_progress(Some(size));
        let (mut offset, mut pending) = (0, fetch(0, &fetching).map_err(unreadable)?);
        while let Some((batch, length)) = pending {
            batch.wait().status().map_err(unreadable)?;
            interrupt::check()?;
            std::mem::swap(&mut writing, &mut fetching);
            offset += length as u64;
            pending = fetch(offset, &fetching).map_err(unreadable)?;
            file.write_all(&writing.bytes()?[..length]).map_err(|e| self.unwritable(e))?;
            progress.set_position(offset);
        }
        Ok(())
    }

    fn unwritable(&self, error: io::Error) -> Error {
        let name =
            if self.file == Path::new("-") { Path::new("standard output") } else { &self.file };
        let action = format!("cannot write {}", name.display());
        match error.kind() {
            ErrorKind::BrokenPipe => Code::NotReady
                .error(format!("{action}: its reader has gone; keep it open to get every byte")),
            _ => Error::io(action, &error),
        }
    }
}

impl Destination {
    pub(crate) fn find(path: &Path) -> io::Result<Self> {
        if path == "-" {
            return Ok(Self::Stream(io::stdout().as_fd().try_clone_to_owned()?.into()));
        }
        // This also refuses a loop of links, so the walk below ends.
        let old = match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() => Some(metadata),
            Ok(_) => return OpenOptions::new().write(true).open(path).map(Self::Stream),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let mut path = std::path::absolute(path)?;
        while let Ok(link) = fs::read_link(&path) {
            // Such as /dev/stdout: a file that the shell has opened, and emptied if it wanted to.
            if statfs(parent(&path))?.f_type == PROC_SUPER_MAGIC {
                return OpenOptions::new().append(true).open(path).map(Self::Stream);
            }
            path = parent(&path).join(link);
        }
        if old.is_some() {
            // A rename would ignore that the file is read-only.
            access(&path, Access::WRITE_OK)?;
        }
        Ok(Self::File(path, old))
    }
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file beside `path` that removes itself, with the owner and mode of the one that it replaces.
/// If it replaces none, it has `new_mode` less the umask.
pub(crate) fn partial_file(
    path: &Path,
    old: Option<&Metadata>,
    new_mode: u32,
) -> io::Result<tempfile::NamedTempFile> {
    temporary::sweep_directory(parent(path));
    let mode = old.map_or(new_mode, |old| old.mode() & 0o777);
    let create =
        |path: &Path| OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
    let partial = tempfile::Builder::new()
        .prefix(&format!("{}.", temporary::name()))
        .make_in(parent(path), create)?;
    if let Some(old) = old {
        // Only root may give a file away, and some filesystems have neither owners nor modes.
        let _ = fchown(partial.as_file(), Some(old.uid()), Some(old.gid()));
        let _ = partial.as_file().set_permissions(Permissions::from_mode(mode));
    }
    Ok(partial)
}

/// Makes the rename of `file` to `path` survive a power cut.
pub(crate) fn sync_name(file: &File, path: &Path) -> io::Result<()> {
    match File::open(parent(path)).and_then(|directory| directory.sync_all()) {
        // The directory may not be listed, or its filesystem cannot sync one.
        Err(e) if matches!(e.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput) => {
            Ok(syncfs(file)?)
        }
        synced => synced,
    }
}
