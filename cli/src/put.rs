//! `put`: fills a temporary object, flushes it, and renames it over the old one.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tutti::{Batch, Capability, Code, Error, Request, Result, StorageRuntime, Target};

use crate::failure::Outcome;
use crate::objects::{Config, backend_of, transfer_buffer};
use crate::paths;
use crate::temporary::{self, Temporary};
use crate::{interrupt, output};

#[derive(clap::Args)]
pub(crate) struct Put {
    #[command(flatten)]
    config: Config,
    /// The file or pipe to store, or - for standard input
    #[arg(value_parser = paths::file())]
    file: PathBuf,
    /// The object to create or replace, such as file://models/a.bin
    uri: String,
}

impl Put {
    pub(crate) fn run(self) -> Outcome {
        let mut source = Source::open(&self.file)?;
        let runtime = self.config.start()?;
        let scheme = check_destination(&runtime, &self.uri, source.size().is_none())?;
        temporary::sweep_backend(&runtime, scheme);
        interrupt::defer()?;
        let unchanged = |error: Error| error.context(format_args!("cannot store {}", self.uri));
        let label = format!("put{}", placement(&runtime, scheme, &self.uri));
        let (temporary, target) =
            Temporary::create(&runtime, scheme, &label, source.size().unwrap_or(0))
                .map_err(unchanged)?;
        copy(&runtime, &mut source, &target).and_then(|()| target.flush()).map_err(unchanged)?;
        drop(target);
        // The signal may have ended a pipe's writer too, which looks like the end of the input.
        interrupt::check()?;
        runtime.rename(temporary.uri(), &self.uri).map_err(unchanged)?;
        Ok(runtime.open(&self.uri)?.flush()?)
    }
}

/// A URI's `?key=value&...`. It may say how the bytes are laid out, which no rename can change.
fn placement<'a>(runtime: &StorageRuntime, scheme: &str, uri: &'a str) -> &'a str {
    let query = uri.find('?').map_or("", |at| &uri[at..]);
    // A backend that knows no queries takes this for part of a name, and finds no such object.
    let is_a_name = || {
        let probe = runtime.open(&format!("{scheme}://{}?", temporary::name()));
        probe.is_err_and(|error| error.code() == Code::NotFound)
    };
    if query.is_empty() || is_a_name() { "" } else { query }
}

/// Refuses what would only fail after the copy, and gives the scheme.
fn check_destination<'a>(
    runtime: &'a StorageRuntime,
    uri: &str,
    is_a_stream: bool,
) -> Result<&'a str> {
    let backend = backend_of(runtime, uri)?;
    for (capability, consequence) in [
        (Capability::DURABLE, "the object would vanish when this command exits"),
        (Capability::WRITE, "it is read-only"),
        (Capability::CREATE, "it cannot make objects"),
        (Capability::RENAME, "it cannot replace an object safely"),
    ]
    .into_iter()
    .chain(is_a_stream.then_some((Capability::RESIZE, "it cannot store a pipe")))
    {
        if !backend.supports(capability) {
            return Err(Code::Unsupported.error(format!(
                "{uri}: the backend `{}` lacks the capability `{capability}`, so {consequence}; \
                 use a backend of files, such as `ext4-local-nvme`",
                backend.id
            )));
        }
    }
    if temporary::is_temporary(uri) {
        return Err(Code::InvalidArgument
            .error(format!("{uri}: names of this form mark unfinished objects; choose another")));
    }
    // Other errors are about the old object, and storing it again is how a damaged one is mended.
    match runtime.open(uri) {
        Err(error) if matches!(error.code(), Code::InvalidArgument | Code::PermissionDenied) => {
            Err(error)
        }
        _ => Ok(&backend.scheme),
    }
}

/// Reads the next chunk of the source while the last one is being stored.
fn copy(runtime: &StorageRuntime, source: &mut Source, target: &Target) -> Result<()> {
    let size = source.size();
    let (mut filling, mut storing) =
        (transfer_buffer(runtime, size)?, transfer_buffer(runtime, size)?);
    let progress = output::byte_progress(size);
    let (mut offset, mut pending) = (0, None::<Batch>);
    loop {
        let length = source.fill(filling.bytes_mut()?)?;
        pending.take().map_or(Ok(()), |batch| batch.wait().status())?;
        progress.set_position(offset);
        let end = offset + length as u64;
        if length == 0 || size.is_some_and(|size| end > size) {
            return source.check_unchanged(end);
        }
        if size.is_none() {
            target.resize(end)?;
        }
        pending = Some(runtime.submit(&[Request::write(target, offset, &filling, ..length)])?);
        std::mem::swap(&mut filling, &mut storing);
        offset = end;
    }
}

struct Source {
    file: File,
    name: String,
    /// How a regular file was when it was opened. Anything else is read until it ends.
    at_start: Option<Metadata>,
    ended: bool,
}

impl Source {
    fn open(path: &Path) -> Result<Self> {
        let is_stdin = path == "-";
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let failed = |error| Error::io(format_args!("cannot read {name}"), &error);
        let file = match is_stdin {
            true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
            false => File::open(path),
        };
        let file = file.map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        if metadata.is_dir() {
            return Err(Code::InvalidArgument
                .error(format!("{name} is a directory; store its files one by one")));
        }
        // Standard input may be a file that has been partly read.
        let at_start = (metadata.is_file() && !is_stdin).then_some(metadata);
        Ok(Self { file, name, at_start, ended: false })
    }

    fn size(&self) -> Option<u64> {
        self.at_start.as_ref().map(Metadata::len)
    }

    /// Fills all of `buffer` unless the source ends, so that every write but the last is aligned.
    fn fill(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() && !self.ended {
            interrupt::check()?;
            match self.read_soon(&mut buffer[filled..]) {
                Ok(0) => self.ended = true,
                Ok(length) => filled += length,
                Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(self.unreadable(&error)),
            }
        }
        Ok(filled)
    }

    /// A plain read of a silent pipe would sleep through a signal.
    fn read_soon(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let patience = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        match poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&patience))? {
            0 => Err(Errno::AGAIN.into()),
            _ => self.file.read(buffer),
        }
    }

    fn check_unchanged(&self, bytes_read: u64) -> Result<()> {
        let Some(before) = &self.at_start else { return Ok(()) };
        let now = self.file.metadata().map_err(|error| self.unreadable(&error))?;
        let same_size = bytes_read == before.len() && now.len() == before.len();
        if same_size && now.modified().ok() == before.modified().ok() {
            return Ok(());
        }
        Err(Code::Busy.error(format!(
            "{} changed {}while it was being read; retry when nothing writes to it, or pipe it in \
             to store whatever is read",
            self.name,
            if same_size { "" } else { "size " }
        )))
    }

    fn unreadable(&self, error: &io::Error) -> Error {
        Error::io(format_args!("cannot read {}", self.name), error)
    }
}
