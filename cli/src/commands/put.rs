//! `tutti put`: writes a temporary object, flushes it, and renames it over the old one. A backend of
//! whole objects replaces them atomically by itself.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tutti::{Batch, Capability, Code, Error, Request, Result, StorageRuntime, Target};

use crate::args::{self, ObjectConfigArgs};
use crate::failure::{CommandResult, cannot_read};
use crate::runtime::{backend_of, transfer_buffer};
use crate::temporary::{self, TemporaryObject};
use crate::{interrupt, output};

#[derive(clap::Args)]
pub(crate) struct Put {
    #[command(flatten)]
    config: ObjectConfigArgs,
    /// The file or pipe to store, or - for standard input
    #[arg(value_parser = args::file())]
    file: PathBuf,
    /// The object to create or replace, such as file://models/a.bin
    uri: String,
}

impl Put {
    pub(crate) fn run(self) -> CommandResult {
        let mut source = Source::open(&self.file)?;
        let runtime = self.config.start(&self.uri)?;
        let failed = |error: Error| error.context(format_args!("cannot store {}", self.uri));
        let backend = backend_of(&runtime, &self.uri)?;
        if backend.supports(Capability::WHOLE_OBJECTS) && backend.supports(Capability::DURABLE) {
            check_name(&self.uri)?;
            interrupt::defer()?;
            return Ok(upload(&runtime, &mut source, &self.uri)?);
        }
        let scheme = check_destination(&runtime, &self.uri, source.size().is_none())?;
        temporary::remove_stale_objects(&runtime, scheme);
        interrupt::defer()?;
        let label = format!("put{}", layout_query(&runtime, scheme, &self.uri));
        let (temporary, target) =
            TemporaryObject::create(&runtime, scheme, &label, source.size().unwrap_or(0))
                .map_err(failed)?;
        copy(&runtime, &mut source, &target).and_then(|()| target.flush()).map_err(failed)?;
        drop(target);
        // A signal may also have killed the pipe's writer, in which case the input is truncated.
        interrupt::check()?;
        runtime.rename(temporary.uri(), &self.uri).map_err(failed)?;
        Ok(runtime.open(&self.uri)?.flush()?)
    }
}

/// The `?key=value&...` part of `uri`, if the backend interprets it. It may choose the layout,
/// which a rename cannot change, so the temporary object must be created with it.
fn layout_query<'a>(runtime: &StorageRuntime, scheme: &str, uri: &'a str) -> &'a str {
    let query = uri.find('?').map_or("", |at| &uri[at..]);
    // A backend without queries treats `?` as part of the name, and so reports `NotFound`.
    let query_is_part_of_name = || {
        let probe = runtime.open(&format!("{scheme}://{}?", temporary::unique_name()));
        probe.is_err_and(|error| error.code() == Code::NotFound)
    };
    if query.is_empty() || query_is_part_of_name() { "" } else { query }
}

/// Rejects a destination that would otherwise fail only after the copy. Returns its scheme.
fn check_destination<'a>(
    runtime: &'a StorageRuntime,
    uri: &str,
    is_stream: bool,
) -> Result<&'a str> {
    let backend = backend_of(runtime, uri)?;
    let required = [
        (Capability::DURABLE, "the object would vanish when this command exits"),
        (Capability::WRITE, "it is read-only"),
        (Capability::CREATE, "it cannot make objects"),
        (Capability::RENAME, "it cannot replace an object safely"),
    ];
    let for_streams = is_stream.then_some((Capability::RESIZE, "it cannot store a pipe"));
    for (capability, consequence) in required.into_iter().chain(for_streams) {
        if !backend.supports(capability) {
            return Err(Code::Unsupported.error(format!(
                "{uri}: the backend `{}` lacks the capability `{capability}`, so {consequence}; \
                 use a backend of files, such as `ext4-local-nvme`",
                backend.id
            )));
        }
    }
    check_name(uri)?;
    // Other errors concern the old object. Ignore them, so that `put` can replace a damaged one.
    match runtime.open(uri) {
        Err(error) if matches!(error.code(), Code::InvalidArgument | Code::PermissionDenied) => {
            Err(error)
        }
        _ => Ok(&backend.scheme),
    }
}

fn check_name(uri: &str) -> Result<()> {
    if temporary::is_temporary(uri) {
        return Err(Code::InvalidArgument
            .error(format!("{uri}: names of this form mark unfinished objects; choose another")));
    }
    Ok(())
}

/// Stores nothing if the source changes, or if a signal arrives before its end has been read.
fn upload(runtime: &StorageRuntime, source: &mut Source, uri: &str) -> Result<()> {
    let (size, mut offset) = (source.size(), 0);
    let progress = output::byte_progress(size);
    runtime.write_object_from(uri, size, |buffer| {
        let length = source.fill(buffer)?;
        offset += length as u64;
        progress.set_position(offset);
        if length == 0 || size.is_some_and(|size| offset > size) {
            source.check_unchanged(offset)?;
        }
        // A signal may also have killed the pipe's writer, in which case the input is truncated.
        interrupt::check().map(|()| length)
    })
}

/// Copies with two buffers, reading the next chunk while the previous one is being stored.
fn copy(runtime: &StorageRuntime, source: &mut Source, target: &Target) -> Result<()> {
    let size = source.size();
    let buffer = || transfer_buffer(runtime, target, size);
    let (mut filling, mut storing) = (buffer()?, buffer()?);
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
    /// The path, or `standard input`, for messages.
    name: PathBuf,
    /// Set only for a regular file. Any other source has no known size, and is read until it ends.
    initial_metadata: Option<Metadata>,
    ended: bool,
}

impl Source {
    fn open(path: &Path) -> Result<Self> {
        let is_stdin = path == "-";
        let stdin = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
        let (name, file) = match is_stdin {
            true => ("standard input".into(), stdin()),
            false => (path.to_owned(), File::open(path)),
        };
        let failed = |error| cannot_read(&name, error);
        let file = file.map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        if metadata.is_dir() {
            let cause = format!("{} is a directory; store its files one by one", name.display());
            return Err(Code::InvalidArgument.error(cause));
        }
        // Treat standard input as a stream even if it is a file, since it may be partly read.
        let initial_metadata = (metadata.is_file() && !is_stdin).then_some(metadata);
        Ok(Self { file, name, initial_metadata, ended: false })
    }

    fn size(&self) -> Option<u64> {
        self.initial_metadata.as_ref().map(Metadata::len)
    }

    /// Fills all of `buffer` unless the source ends, so that every write but the last is aligned.
    fn fill(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() && !self.ended {
            interrupt::check()?;
            match self.read_with_timeout(&mut buffer[filled..]) {
                Ok(0) => self.ended = true,
                Ok(length) => filled += length,
                Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(cannot_read(&self.name, error)),
            }
        }
        Ok(filled)
    }

    /// Waits at most 100 ms, because a blocking read of an idle pipe would not notice a signal.
    fn read_with_timeout(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let timeout = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        match poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&timeout))? {
            0 => Err(Errno::AGAIN.into()),
            _ => self.file.read(buffer),
        }
    }

    fn check_unchanged(&self, bytes_read: u64) -> Result<()> {
        let Some(before) = &self.initial_metadata else { return Ok(()) };
        let now = self.file.metadata().map_err(|error| cannot_read(&self.name, error))?;
        let same_size = bytes_read == before.len() && now.len() == before.len();
        if same_size && now.modified().ok() == before.modified().ok() {
            return Ok(());
        }
        Err(Code::Busy.error(format!(
            "{} changed {}while it was being read; retry when nothing writes to it, or pipe it in \
             to store whatever is read",
            self.name.display(),
            if same_size { "" } else { "size " }
        )))
    }
}
