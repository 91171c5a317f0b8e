//! Puts of paged blocks: reserving space with the owner, gathering pages and writing them there, and
//! committing their checksums.

use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Direction, Error, Request, Result, Staging};

use super::context::{Context, checksum};
use super::transfer::{TransferState, cancelled};
use crate::backend::SegmentFile;
use crate::format::BLOCK_BYTES;
use crate::protocol::client::ClientSession;
use crate::protocol::message::{self, Keys, Reply, Reserved};

/// The values of a reservation appear together, once the last of them has been written.
const RESERVATION_BYTES_MAX: usize = 256 << 20;
const RESERVATION_KEYS_MAX: usize = 4096;

/// Writes one step of as many values as fit a buffer.
pub(super) struct Task {
    reservation: Arc<Reservation>,
    values: Range<usize>,
    step: usize,
}

/// Space reserved in one segment. Dropping it commits the values that have been written whole.
struct Reservation {
    transfer: Arc<TransferState>,
    uri_prefix: String,
    /// `None` only while being dropped.
    file: Option<Arc<SegmentFile>>,
    /// The key and the offset of each value.
    values: Vec<(usize, u64)>,
    written: Mutex<Vec<Written>>,
    session: ClientSession,
}

#[derive(Clone)]
struct Written {
    checksums: Vec<u32>,
    steps_left: usize,
    failure: Option<Error>,
}

/// Reserves space for all of a transfer's keys, and passes the writes of each reservation to `queue`.
pub(super) fn reserve_all(
    context: &Context,
    transfer: &Arc<TransferState>,
    replace: bool,
    queue: &dyn Fn(Vec<Task>),
) {
    let mut keys = Vec::from_iter(0..transfer.spec.keys.len());
    let mut reserved =
        transfer.wait_for_stream().and_then(|()| admit(context, transfer, &mut keys));
    let mut left = &keys[..];
    while reserved.is_ok() && !left.is_empty() && !transfer.is_cancelled() {
        reserved =
            reserve(context, transfer, left, replace, queue).map(|taken| left = &left[taken..]);
    }
    if let Err(error) = reserved {
        transfer.finish_keys(left.iter().map(|&key| (key, Err(error.clone()))));
    }
}

/// Asks the admission gate once for the whole transfer. The keys that it refuses succeed, and leave
/// `keys`.
fn admit(context: &Context, transfer: &TransferState, keys: &mut Vec<usize>) -> Result<()> {
    if !context.policy.is_gated {
        return Ok(());
    }
    let offered = Keys::new(&transfer.spec.namespace, &transfer.spec.keys);
    match context.client.start(message::Request::Admit(offered))?.1 {
        Reply::Present(admitted) if admitted.len() == keys.len() => {
            let refused = keys.extract_if(.., |key| !admitted[*key]);
            transfer.finish_keys(refused.map(|key| (key, Ok(true))));
            Ok(())
        }
        other => Err(other.unexpected()),
    }
}

/// Makes one reservation, for the first of the keys that are `left`. Returns how many it covers.
fn reserve(
    context: &Context,
    transfer: &Arc<TransferState>,
    left: &[usize],
    replace: bool,
    queue: &dyn Fn(Vec<Task>),
) -> Result<usize> {
    let spec = &transfer.spec;
    let most = (RESERVATION_BYTES_MAX / spec.layout.value_bytes()).clamp(1, RESERVATION_KEYS_MAX);
    let wanted = &left[..left.len().min(most)];
    let keys = wanted.iter().map(|&key| spec.keys[key].clone()).collect();
    let keys = Keys { namespace: spec.namespace.to_string(), keys };
    let (part_bytes, ttl_ms) = (spec.layout.part_bytes().collect(), context.policy.ttl_ms);
    let request = message::Request::Reserve { keys, part_bytes, replace, ttl_ms };
    let (session, reply) = context.client.start(request)?;
    let Reserved { segment, offsets } = match reply {
        Reply::Reserved(reserved) if (1..=wanted.len()).contains(&reserved.offsets.len()) => {
            reserved
        }
        other => return Err(other.unexpected()),
    };
    let keys = wanted.iter().copied().zip(offsets.iter().copied());
    let values: Vec<_> = keys.clone().filter_map(|(key, offset)| Some((key, offset?))).collect();
    let file = values.first().map(|_| session.segment(&context.backend, segment)).transpose()?;
    let present = keys.filter(|(_, offset)| offset.is_none());
    transfer.finish_keys(present.map(|(key, _)| (key, Ok(true))));
    if file.is_some() {
        let (checksums, steps_left) = (vec![0; spec.layout.layers.len()], spec.steps.len());
        let written = vec![Written { checksums, steps_left, failure: None }; values.len()].into();
        let (transfer, uri_prefix) = (transfer.clone(), context.backend.uri_prefix.clone());
        queue(Reservation { transfer, uri_prefix, file, values, written, session }.tasks(context));
    }
    Ok(offsets.len())
}

impl Reservation {
    fn tasks(self, context: &Context) -> Vec<Task> {
        let (count, steps) = (self.values.len(), self.transfer.spec.steps.len());
        let padded = self.transfer.spec.layout.value_bytes().next_multiple_of(BLOCK_BYTES as usize);
        let values_per_task = if steps == 1 { context.staging_bytes / padded } else { 1 };
        let (reservation, mut tasks) = (Arc::new(self), Vec::new());
        for start in (0..count).step_by(values_per_task) {
            let values = start..count.min(start + values_per_task);
            let task =
                |step| Task { reservation: reservation.clone(), values: values.clone(), step };
            tasks.extend((0..steps).map(task));
        }
        tasks
    }

    fn file(&self) -> &SegmentFile {
        self.file.as_ref().expect("only `drop` takes the file")
    }
}

impl Task {
    pub(super) fn transfer(&self) -> &Arc<TransferState> {
        &self.reservation.transfer
    }

    pub(super) fn segment(&self) -> u64 {
        self.reservation.file().number
    }

    pub(super) fn bytes(&self) -> usize {
        let spec = &self.transfer().spec;
        self.values.len() * spec.layout.extent(&spec.steps[self.step]).len()
    }

    pub(super) fn run(self, context: &Context, staging: &mut Staging) {
        let layers = self.transfer().spec.steps[self.step].clone();
        let results = self.write(context, staging);
        let results = results.unwrap_or_else(|error| vec![Err(error); self.values.len()]);
        let all = &mut self.reservation.written.lock()[self.values.clone()];
        for (written, result) in all.iter_mut().zip(results) {
            match result {
                Ok(checksums) => {
                    written.checksums[layers.clone()].copy_from_slice(&checksums);
                    written.steps_left -= 1;
                }
                Err(error) => written.failure = Some(error),
            }
        }
    }

    /// Gathers and writes the pages, and returns the checksums of each value's pages.
    fn write(&self, context: &Context, staging: &mut Staging) -> Result<Vec<Result<Vec<u32>>>> {
        let (transfer, block) = (self.transfer(), BLOCK_BYTES as usize);
        let (spec, values) = (&transfer.spec, &self.reservation.values[self.values.clone()]);
        let layers = &spec.steps[self.step];
        let extent = spec.layout.extent(layers);
        // Direct I/O needs the bytes to start as far into a block of the buffer as into their block on
        // the drive.
        let (within, is_last) = (extent.start % block, layers.end == spec.layout.layers.len());
        // Each value gets this many bytes of the buffer.
        let each = (within + extent.len()).next_multiple_of(block);
        let pages = values.iter().enumerate().flat_map(|(number, &(key, _))| {
            spec.layout.copy_ranges(spec.blocks[key], layers.clone(), number * each + within)
        });
        let pages: Vec<_> = pages.collect();
        transfer.copy(&mut context.gatherer.lock(), [(&mut *staging, &pages[..])].into_iter())?;
        let staged = staging.bytes_mut()?;
        // The padding would otherwise store what the buffer held before.
        for slot in staged.chunks_mut(each).take(values.len()) {
            slot[within + extent.len()..].fill(0);
        }
        let of_value = |pages: &[_]| pages.iter().map(|&page| checksum(staged, page)).collect();
        let checksums: Vec<Vec<_>> = pages.chunks(layers.len()).map(of_value).collect();
        let (target, memory) = (&self.reservation.file().target, staging.memory());
        let end = if is_last { each } else { within + extent.len() };
        let run = |direction| {
            let request = |(number, &(_, offset)): (usize, &(usize, u64))| {
                let range = number * each + within..number * each + end;
                Request::new(direction, target, offset + extent.start as u64, memory, range)
            };
            context.backend.runtime.run(&Vec::from_iter(values.iter().enumerate().map(request)))
        };
        let outcome = run(Direction::Write)?;
        if context.backend.is_on_tmpfs {
            // Read the pages back once. A tmpfs page's first read moves it between the kernel's LRU
            // lists, under one lock. If a get's threads all did that at once, its rate would fall to a
            // third.
            drop(run(Direction::Read));
        }
        let results = outcome.results().map(|result| result.map_err(Error::clone));
        Ok(results.zip(checksums).map(|(result, checksums)| result.map(|()| checksums)).collect())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.file = None;
        let written = std::mem::take(&mut *self.written.lock());
        let whole = |value: &Written| (value.steps_left == 0).then(|| value.checksums.clone());
        let committed =
            self.session.call(message::Request::Commit(written.iter().map(whole).collect()));
        let result = |value: Written| match value.steps_left {
            0 => committed.as_ref().map(|_| true).map_err(Error::clone),
            _ => Err(value.failure.unwrap_or_else(cancelled)),
        };
        let results: Vec<_> = written.into_iter().map(result).collect();
        let mut failures = results.iter().filter_map(|result| result.as_ref().err());
        if let Some(error) = failures.find(|&error| *error != cancelled()) {
            tracing::warn!("{}: cannot store blocks: {error}", self.uri_prefix);
        }
        let spec = &self.transfer.spec;
        let bytes = results.iter().flatten().count() * spec.layout.value_bytes();
        let keys = self.values.iter().map(|&(key, _)| key);
        self.transfer.record(0..spec.steps.len(), bytes, keys.zip(results));
    }
}
