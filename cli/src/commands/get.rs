//! `tutti get`: copies an object to a file, which is replaced atomically, or to a pipe or device.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tutti::{Code, Error, Memory, Request, Result, StorageRuntime, Target};

use crate::args::{self, ObjectConfigArgs};
use crate::atomic_file::{self, AtomicFile, Destination};
use crate::failure::CommandResult;
use crate::runtime::transfer_buffer;
use crate::{interrupt, output};

/// Other users cannot read objects, so they get no access to a copy either.
const NEW_FILE_MODE: u32 = 0o660;

#[derive(clap::Args)]
pub(crate) struct Get {
    #[command(flatten)]
    config: ObjectConfigArgs,
    /// The object, such as file://models/a.bin
    uri: String,
    /// The file to create or replace, a pipe or device, or - for standard output
    #[arg(value_parser = args::file())]
    file: PathBuf,
}

impl Get {
    pub(crate) fn run(self) -> CommandResult {
        let runtime = self.config.start(&self.uri)?;
        let target = runtime.open(&self.uri)?;
        match Destination::resolve(&self.file).map_err(|error| self.write_error(error))? {
            Destination::Stream(file) => Ok(self.copy(&runtime, &target, &file)?),
            Destination::File(real_path, old) => {
                interrupt::defer()?;
                let file = AtomicFile::create(&self.file, real_path, old, NEW_FILE_MODE)?;
                self.copy(&runtime, &target, file.partial.as_file())?;
                Ok(atomic_file::commit(vec![file])?)
            }
        }
    }

    /// Copies with two buffers, fetching the next chunk while the previous one is being written.
    fn copy(&self, runtime: &StorageRuntime, target: &Target, mut file: &File) -> Result<()> {
        let size = target.size()?;
        let buffer = || transfer_buffer(runtime, target, Some(size));
        let (mut writing, mut fetching) = (buffer()?, buffer()?);
        let fetch = |offset: u64, buffer: &Memory| {
            let length = (size - offset).min(buffer.len() as u64) as usize;
            let request = Request::read(target, offset, buffer, ..length);
            (length > 0).then(|| Ok((runtime.submit(&[request])?, length))).transpose()
        };
        let failed = |error: Error| error.context(format_args!("cannot fetch {}", self.uri));
        let progress = output::byte_progress(Some(size));
        let (mut offset, mut pending) = (0, fetch(0, &fetching).map_err(failed)?);
        while let Some((batch, length)) = pending {
            batch.wait().status().map_err(failed)?;
            interrupt::check()?;
            std::mem::swap(&mut writing, &mut fetching);
            offset += length as u64;
            pending = fetch(offset, &fetching).map_err(failed)?;
            file.write_all(&writing.bytes()?[..length]).map_err(|e| self.write_error(e))?;
            progress.set_position(offset);
        }
        Ok(())
    }

    fn write_error(&self, error: io::Error) -> Error {
        let name = if self.file == *"-" { Path::new("standard output") } else { &self.file };
        let action = format!("cannot write {}", name.display());
        match error.kind() {
            ErrorKind::BrokenPipe => Code::NotReady
                .error(format!("{action}: its reader has gone; keep it open to get every byte")),
            _ => Error::io(action, &error),
        }
    }
}
