//! The scripted backend's objects.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use tutti_sdk::{Buffer, Code, ParcelType, Result, Target};

use super::{Hook, Request, Script, lock};

pub(super) type Bytes = Arc<Mutex<Vec<u8>>>;

/// An open object.
pub struct Object {
    pub(super) script: &'static Script,
    pub(super) bytes: Bytes,
}

pub(super) struct Payload(pub(super) Bytes);

impl ParcelType for Payload {
    const TYPE_ID: &'static str = "scripted-payload";
    const VERSION: u32 = 1;
}

fn locate(bytes: &[u8], offset: u64, length: usize) -> Result<Range<usize>> {
    let range = offset as usize..offset as usize + length;
    if range.end > bytes.len() {
        return Err(Code::OutOfRange.error("the object has shrunk"));
    }
    Ok(range)
}

/// Moves a request's bytes and completes it, as a correct backend does.
pub fn serve(request: Request) {
    let mut bytes = lock(&request.target().bytes);
    let range = locate(&bytes, request.offset(), request.len());
    let result = range.map(|range| match request.buffer() {
        Buffer::Read(mut into) => into.copy_from(0, &bytes[range]),
        Buffer::Write(from) => from.copy_to(0, &mut bytes[range]),
    });
    drop(bytes);
    request.complete(result);
}

impl Object {
    /// Gives `call` the object's bytes, for a test that serves requests wrongly on purpose.
    pub fn with_bytes<T>(&self, call: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        call(&mut lock(&self.bytes))
    }
}

impl Target for Object {
    fn size(&self) -> Result<u64> {
        self.script.enter(Hook::Size).map(|()| lock(&self.bytes).len() as u64)
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.script.enter(Hook::Resize)?;
        self.with_bytes(|bytes| {
            bytes.truncate(size as usize);
            bytes.extend_from_slice(&vec![0; size as usize - bytes.len()]);
        });
        Ok(())
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        self.script.enter(Hook::Discard)?;
        self.with_bytes(|bytes| locate(bytes, offset, length as usize).map(|at| bytes[at].fill(0)))
    }

    fn flush(&self) -> Result<()> {
        self.script.enter(Hook::Flush)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.script.enter_infallible(Hook::DropTarget);
    }
}
