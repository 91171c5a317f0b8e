//! Puts of paged blocks: reserving space with the owner, gathering pages and writing them there, and
//! committing their checksums.

use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Direction, Error, Request, Result, Staging};

use super::context::{Context, checksum};
use super::transfer::{TransferState, cancelled};
use crate::client::Patience;
use crate::client::reserve::{self, Assignment, Space, Step};
use crate::client::traffic::Counted;
use crate::format::BLOCK_BYTES;
use crate::format::entry::Part;
use crate::protocol::message::{Begin, Offer};

/// The values of a reservation appear together, once the last of them has been written.
const RESERVATION_BYTES_MAX: u64 = 256 << 20;
const RESERVATION_KEYS_MAX: u64 = 4096;

/// One drive's keys of a transfer, which have no space yet.
pub(super) struct DrivePut {
    transfer: Arc<TransferState>,
    assignment: Assignment,
    counted: Arc<Counted>,
}

/// Writes one step of as many values as fit a buffer.
pub(super) struct Task {
    reservation: Arc<Reservation>,
    values: Range<usize>,
    step: usize,
}

/// Space reserved in one segment. Dropping it commits the values that have been written whole.
struct Reservation {
    transfer: Arc<TransferState>,
    drive: usize,
    /// `None` only while being dropped.
    space: Option<Space>,
    written: Mutex<Vec<Written>>,
    _counted: Arc<Counted>,
}

#[derive(Clone)]
struct Written {
    checksums: Vec<u32>,
    steps_left: usize,
    failure: Option<Error>,
}

/// Begins a transfer's put. Keys that need no write, or that fail here, get their results at once.
pub(super) fn begin(
    context: &Context,
    transfer: &Arc<TransferState>,
    replaces: bool,
) -> Vec<DrivePut> {
    let (spec, client, policy) = (&transfer.spec, &context.client, context.options.put_policy);
    let (bytes, parts) = (spec.layout.value_bytes() as u64, spec.layout.layers.len() as u16);
    let begin = |link: &_| {
        let values = spec.keys.iter().map(|key| Offer { key: key.clone(), bytes, parts }).collect();
        let (namespace, is_gated, ttl_ms) =
            (spec.namespace.to_string(), policy.is_gated, policy.ttl_ms);
        let begin = Begin {
            namespace,
            values,
            replaces,
            is_gated,
            is_paged: true,
            ttl_ms,
            provenance: policy.provenance,
        };
        reserve::begin(link, begin, client.drives.len())
    };
    let begun =
        context.options.check_writable().and_then(|()| transfer.wait_for_stream()).and_then(|()| {
            let is_wanted = (!transfer.is_cancelled()).then_some(()).ok_or_else(cancelled);
            is_wanted.and_then(|()| Ok(client.with_link(Patience::Handover, begin)?))
        });
    let assignments = match begun {
        Ok(assignments) => assignments,
        Err(error) => {
            transfer.finish_keys((0..spec.keys.len()).map(|key| (key, Err(error.clone()))));
            return Vec::new();
        }
    };
    transfer
        .finish_keys(reserve::unassigned(&assignments, spec.keys.len()).map(|key| (key, Ok(true))));
    let track = |assignment: Assignment| {
        let (own, keys) = (transfer.clone(), Vec::from(assignment.positions.clone()));
        let counted =
            client.traffic.track_put(assignment.drive, 0, move |error| own.abandon(&keys, error));
        DrivePut { transfer: transfer.clone(), assignment, counted: counted.into() }
    };
    assignments.into_iter().map(track).collect()
}

impl DrivePut {
    pub(super) fn drive(&self) -> usize {
        self.assignment.drive
    }

    pub(super) fn transfer(&self) -> &Arc<TransferState> {
        &self.transfer
    }

    /// Reserves space for all its keys, and passes the writes of each reservation to `queue`.
    pub(super) fn reserve_all(mut self, context: &Context, queue: &dyn Fn(Vec<Task>)) {
        let (transfer, drive) = (self.transfer.clone(), self.drive());
        let value_bytes = crate::log::weight(transfer.spec.layout.value_bytes() as u64);
        let limit_bytes = RESERVATION_BYTES_MAX.min(value_bytes * RESERVATION_KEYS_MAX);
        while !self.assignment.positions.is_empty()
            && !transfer.is_cancelled()
            && !transfer.has_ended()
        {
            match context
                .client
                .backend(drive)
                .and_then(|it| self.assignment.reserve(it, limit_bytes))
            {
                Ok(Step { overtaken, space }) => {
                    transfer.finish_keys(overtaken.into_iter().map(|key| (key, Ok(true))));
                    let Some(space) = space else { continue };
                    let (checksums, steps_left) =
                        (vec![0; transfer.spec.layout.layers.len()], transfer.spec.steps.len());
                    let written =
                        vec![Written { checksums, steps_left, failure: None }; space.values.len()]
                            .into();
                    let (transfer, _counted) = (transfer.clone(), self.counted.clone());
                    queue(
                        Reservation { transfer, drive, space: Some(space), written, _counted }
                            .tasks(context),
                    );
                }
                Err(error) => {
                    let keys = self.assignment.positions.drain(..);
                    transfer.finish_keys(keys.map(|key| (key, Err(error.clone()))));
                }
            }
        }
    }
}

impl Reservation {
    fn tasks(self, context: &Context) -> Vec<Task> {
        let (count, steps) = (self.space().values.len(), self.transfer.spec.steps.len());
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

    fn space(&self) -> &Space {
        self.space.as_ref().expect("only `drop` takes the space")
    }
}

impl Task {
    pub(super) fn transfer(&self) -> &Arc<TransferState> {
        &self.reservation.transfer
    }

    /// Its drive, and the number of its segment there.
    pub(super) fn segment(&self) -> (usize, u64) {
        (self.reservation.drive, self.reservation.space().file.number)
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
        let backend = context.client.working_backend(self.reservation.drive)?;
        let (spec, values) =
            (&transfer.spec, &self.reservation.space().values[self.values.clone()]);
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
        let (target, memory) = (&self.reservation.space().file.target, staging.memory());
        let end = if is_last { each } else { within + extent.len() };
        let run = |direction| {
            let request = |(number, &(_, offset)): (usize, &(usize, u64))| {
                let range = number * each + within..number * each + end;
                Request::new(direction, target, offset + extent.start as u64, memory, range)
            };
            backend.run(&Vec::from_iter(values.iter().enumerate().map(request)), self.bytes())
        };
        let outcome = run(Direction::Write)?;
        if backend.is_on_tmpfs {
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
        let (Some(space), spec) = (self.space.take(), &self.transfer.spec) else { return };
        let parts = |value: Written| {
            let parts = spec.layout.part_bytes().zip(value.checksums);
            let parts = (value.steps_left == 0)
                .then(|| parts.map(|(bytes, crc)| Part { bytes, crc }).collect());
            parts.ok_or_else(|| value.failure.unwrap_or_else(cancelled))
        };
        let results = space
            .commit(std::mem::take(&mut *self.written.lock()).into_iter().map(parts).collect());
        let mut failures = results.iter().filter_map(|(_, result)| result.as_ref().err());
        if let Some(error) = failures.find(|&error| *error != cancelled()) {
            tracing::warn!("cannot store blocks: {error}");
        }
        let bytes =
            results.iter().filter(|(_, result)| result.is_ok()).count() * spec.layout.value_bytes();
        let results = results.into_iter().map(|(key, result)| (key, result.map(|()| true)));
        self.transfer.record(0..spec.steps.len(), bytes, results);
    }
}
