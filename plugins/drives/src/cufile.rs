//! The `cufile` engine: transfers between files and device memory, on a CUDA stream.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use tutti_sdk::{Code, DeviceBatch, DeviceRequest, Direction, Enqueued, Result};

use crate::file::File;
use crate::file::handle::Handle;
use crate::layout::Layout;
use crate::sys::cufile::{Arguments, Library};

/// The part of a request that is in one file.
struct Transfer {
    arguments: Box<Arguments>,
    file: Arc<File>,
    _handle: Arc<Handle>,
}

/// One request's transfers. `result` is an error if not all of them were started.
struct Started {
    transfers: Vec<Transfer>,
    result: Result<()>,
}

struct Batch(Vec<Started>);

/// Fails, with the remedy, if NVIDIA's library cannot be loaded.
pub fn probe_cufile() -> Result<()> {
    Library::get().map(drop)
}

/// Puts each request of `batch` on its stream.
pub(crate) fn enqueue<L: Layout>(batch: &DeviceBatch<'_, L>) -> Result<Box<dyn Enqueued>> {
    let library = Library::get()?;
    let mut last: Option<(&L, Direction, Result<u64>)> = None;
    let started = batch.requests().map(|request| {
        // Another handle may have shrunk the object, and a write must not lengthen it again.
        let (target, direction) = (request.target, request.direction);
        last.take_if(|last| !std::ptr::eq(last.0, target) || last.1 != direction);
        let current_size = || target.revalidate(direction).and_then(|()| target.size());
        let size = last.get_or_insert_with(|| (target, direction, current_size())).2.clone();
        let mut transfers = Vec::new();
        let result =
            size.and_then(|size| start(library, &request, size, batch.stream(), &mut transfers));
        Started { transfers, result }
    });
    Ok(Box::new(Batch(started.collect())))
}

fn start<L: Layout>(
    library: &'static Library,
    request: &DeviceRequest<'_, L>,
    size: u64,
    stream: *mut c_void,
    transfers: &mut Vec<Transfer>,
) -> Result<()> {
    let DeviceRequest { direction, target, offset, address, length, .. } = *request;
    if offset + length as u64 > size {
        return Err(Code::OutOfRange.error(format!(
            "{length} bytes at {offset} end past the object, which has shrunk to {size} bytes"
        )));
    }
    let mut done = 0;
    while done < length {
        let extent = target.locate(offset + done as u64);
        let (file, part) =
            (&target.files()[extent.drive], (length - done).min(extent.length as usize));
        let handle = file.handle()?;
        let registered =
            handle.cufile_handle(library).map_err(|error| error.context(file.path()))?;
        // SAFETY: the SDK promises that the context is current and lasts.
        let arguments = unsafe { Arguments::new(extent.offset, part) }?;
        // SAFETY: the SDK keeps the stream and the memory valid. It drops the batch, which owns the
        // handle and the arguments, only once the stream has passed it.
        let started = unsafe { registered.start(direction, address + done, &arguments, stream) };
        // Keep the transfer even if it failed to start, as part of it may be on the stream.
        transfers.push(Transfer { arguments, file: file.clone(), _handle: handle });
        started?;
        done += part;
    }
    Ok(())
}

impl Enqueued for Batch {
    fn result(&self, index: usize) -> Result<()> {
        let Started { transfers, result } = &self.0[index];
        result.clone()?;
        transfers.iter().try_for_each(|Transfer { arguments, file, .. }| {
            match arguments.moved().map_err(|error| error.context(file.path()))? {
                moved if moved == arguments.length => Ok(()),
                moved => Err(Code::DataLoss.error(format!(
                    "{}: cuFile moved {moved} of {} bytes; check whether the file was cut short",
                    file.path(),
                    arguments.length
                ))),
            }
        })
    }
}
