//! Puts from the caller's memory. Each drive's keys are written a *group* at a time: values that lie
//! together in a segment, and go in one batch.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti::{Batch, Error, Outcome, Result, StorageRuntime, Stream};
use tutti_os::thread::catch_panic;

use super::reserve::{self, Assignment, Space, Step};
use super::traffic::Counted;
use super::{CallError, Client, Patience, when_ended};
use crate::backend::StoreBackend;
use crate::backend::monitor::Watch;
use crate::log::weight;
use crate::options::Options;
use crate::pending::{self, Pending, Promise};
use crate::protocol::message::{Begin, Offer};
use crate::protocol::remote::Provenance;
use crate::value::Value;
use crate::write_plan::{ChecksumPlan, WritePlan};

/// One drive's keys of a put. The fields drop in order, so the caller's memory is released first.
struct DrivePut {
    assignment: Assignment,
    /// The values that have no space yet, by their indices in the put.
    values: HashMap<usize, Value>,
    results: Arc<Results>,
}

/// Takes the results of one drive's keys. They have ended when it is dropped.
struct Results {
    /// `None` once the keys have been abandoned.
    promise: Arc<Mutex<Option<Arc<Promise<()>>>>>,
    drive: String,
    counted: Counted,
}

/// Values and the space for them.
pub(crate) struct Group {
    values: Vec<(u64, Value)>,
    space: Space,
}

/// Describes values to the owner.
pub(crate) fn offer(options: &Options, keys: &[impl AsRef<[u8]>], values: &[Value]) -> Begin {
    let offer = |(key, value): (&_, &Value)| Offer {
        key: AsRef::<[u8]>::as_ref(key).to_vec(),
        bytes: value.bytes(),
        parts: value.parts().len() as u16,
    };
    Begin {
        namespace: options.namespace.clone(),
        values: keys.iter().zip(values).map(offer).collect(),
        replaces: !matches!(options.put_policy.provenance, Provenance::Downloaded(_)),
        is_gated: options.put_policy.is_gated,
        is_paged: false,
        ttl_ms: options.put_policy.ttl_ms,
        provenance: options.put_policy.provenance,
    }
}

impl Client {
    /// Starts a put whose arguments have been checked. With a stream, it returns once every value has
    /// space and is on that stream. With `waits`, it waits for room in the write queue.
    pub(crate) fn put(
        self: &Arc<Self>,
        options: &Options,
        keys: &[impl AsRef<[u8]>],
        values: Vec<Value>,
        stream: Option<&Stream>,
        waits: bool,
    ) -> Result<Pending<()>> {
        let bytes = values.iter().map(|value| weight(value.bytes())).sum();
        let beginning = self.traffic.start_put(bytes, options.write_queue_bytes, waits)?;
        let begin =
            |link: &_| reserve::begin(link, offer(options, keys, &values), self.drives.len());
        let (promise, pending) = pending::pair(keys.len());
        let assignments = match self.with_link(Patience::Handover, begin) {
            Ok(assignments) => assignments,
            Err(CallError::Other(error)) if error.code() != tutti::Code::DeviceError => {
                return Err(error);
            }
            Err(error) => {
                drop(values);
                promise.fail_rest(&Vec::from_iter(0..keys.len()), &error.into());
                return Ok(pending);
            }
        };
        reserve::unassigned(&assignments, keys.len()).for_each(|key| promise.set(key, Ok(())));
        let (promise, mut values) =
            (Arc::new(promise), Vec::from_iter(values.into_iter().map(Some)));
        let start = |assignment: Assignment| {
            let own =
                assignment.positions.iter().filter_map(|&key| Some((key, values[key].take()?)));
            let values: HashMap<_, _> = own.collect();
            let bytes = values.values().map(|value| weight(value.bytes())).sum();
            DrivePut { results: self.track(&assignment, &promise, bytes), assignment, values }
        };
        let puts: Vec<_> = assignments.into_iter().map(start).collect();
        drop((values, beginning, promise));
        match stream {
            Some(stream) => self.put_on_stream(puts, stream),
            None => puts.into_iter().for_each(|put| {
                let client = self.clone();
                self.queue_put(put.assignment.drive, move || client.put_from_host(put));
            }),
        }
        Ok(pending)
    }

    fn track(
        &self,
        assignment: &Assignment,
        promise: &Arc<Promise<()>>,
        bytes: u64,
    ) -> Arc<Results> {
        let promise = Arc::new(Mutex::new(Some(promise.clone())));
        let (own, keys) = (promise.clone(), Vec::from(assignment.positions.clone()));
        let counted = self.traffic.track_put(assignment.drive, bytes, move |error| {
            let promise = own.lock().take();
            promise.inspect(|promise| promise.fail_rest(&keys, error));
        });
        Arc::new(Results { promise, drive: self.drives[assignment.drive].name.clone(), counted })
    }

    fn put_from_host(&self, mut put: DrivePut) {
        let drive = put.assignment.drive;
        while !put.is_finished() {
            let limit_bytes = self.traffic.wait_for_window(drive);
            let Some((backend, group)) = put.next_group(self, limit_bytes) else { continue };
            let bytes = group.values.iter().map(|(_, value)| weight(value.bytes())).sum();
            let in_flight =
                Some((self.traffic.start_write(drive, bytes), backend.monitor.watch(bytes)));
            let results = put.results.clone();
            if put.is_finished() {
                // The last group ends the put, and nothing else may then keep it open.
                drop(put);
                return self.submit(
                    drive,
                    &backend.runtime,
                    vec![(group, results)],
                    None,
                    in_flight,
                );
            }
            self.submit(drive, &backend.runtime, vec![(group, results)], None, in_flight);
        }
    }

    /// A stream runs its batches one after another, so each batch has a group from every drive.
    fn put_on_stream(&self, mut puts: Vec<DrivePut>, stream: &Stream) {
        while let Some(drive) = puts.first().map(|put| put.assignment.drive) {
            let next =
                |put: &mut DrivePut| Some((put.next_group(self, u64::MAX)?.1, put.results.clone()));
            let groups: Vec<_> = puts.iter_mut().filter_map(next).collect();
            puts.retain(|put| !put.is_finished());
            if let (Ok(backend), false) = (self.backend(drive), groups.is_empty()) {
                catch_panic(|| self.submit(drive, &backend.runtime, groups, Some(stream), None));
            }
        }
    }

    /// Submits groups as one batch, which the committer of `drive` finishes. `in_flight` is dropped when
    /// the writes have ended.
    fn submit(
        &self,
        drive: usize,
        runtime: &StorageRuntime,
        groups: Vec<(Group, Arc<Results>)>,
        stream: Option<&Stream>,
        in_flight: Option<(Counted, Watch)>,
    ) {
        let (groups, results): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
        match (Group::submit(runtime, &groups, stream), &self.lanes[drive]) {
            (Ok((batch, checksums)), Some(lane)) => {
                let (writing, watch) = in_flight.unzip();
                when_ended(&lane.committer, batch, watch, move |outcome| {
                    drop(writing);
                    for ((group, checksums), results) in
                        groups.into_iter().zip(checksums).zip(results)
                    {
                        if !results.is_abandoned() {
                            results.set(group.commit(&outcome, checksums));
                        }
                    }
                })
            }
            (started, _) => {
                let error = started.err().unwrap_or_else(crate::log::read_only);
                for (group, results) in groups.into_iter().zip(results) {
                    let failed = vec![Err(error.clone()); group.values.len()];
                    drop(group.values);
                    results.set(group.space.commit(failed));
                }
            }
        }
    }
}

impl DrivePut {
    fn is_finished(&self) -> bool {
        self.assignment.positions.is_empty() || self.results.is_abandoned()
    }

    /// Reserves space for the next values. If that fails, so do all that are left.
    fn next_group<'a>(
        &mut self,
        client: &'a Client,
        limit_bytes: u64,
    ) -> Option<(&'a StoreBackend, Group)> {
        let backend = client.backend(self.assignment.drive);
        match backend
            .and_then(|backend| Ok((backend, self.assignment.reserve(backend, limit_bytes)?)))
        {
            Ok((backend, Step { overtaken, space })) => {
                self.results.set(overtaken.into_iter().map(|key| (key, Ok(()))).collect());
                Some((
                    backend,
                    Group::new(space?, |key| self.values.remove(&key).unwrap_or_default()),
                ))
            }
            Err(error) => {
                // The owner has logged why it has no space.
                let keys = Vec::from(std::mem::take(&mut self.assignment.positions));
                self.results.fail(&keys, &error);
                None
            }
        }
    }
}

impl Group {
    /// `value` is given each key's index in the put.
    pub(crate) fn new(space: Space, mut value: impl FnMut(usize) -> Value) -> Self {
        Self {
            values: space.values.iter().map(|&(key, offset)| (offset, value(key))).collect(),
            space,
        }
    }

    #[cfg(test)]
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.space.values.iter().map(|&(position, _)| position)
    }

    /// Starts the writes. Each group gets the index of its first request, and the plan of its checksums.
    pub(crate) fn submit(
        runtime: &StorageRuntime,
        groups: &[Self],
        stream: Option<&Stream>,
    ) -> Result<(Batch, Vec<(usize, ChecksumPlan)>)> {
        let plans = groups
            .iter()
            .map(|it| WritePlan::new(runtime, &it.values, &it.space.extent, stream.is_none()));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        let (mut requests, mut firsts) = (Vec::new(), Vec::new());
        for (plan, group) in plans.iter().zip(groups) {
            firsts.push(requests.len());
            requests.extend(plan.requests(&group.space.file.target));
        }
        let batch = match stream {
            Some(stream) => runtime.submit_on(stream, &requests)?,
            None => runtime.submit(&requests)?,
        };
        Ok((
            batch,
            firsts.into_iter().zip(plans.into_iter().map(WritePlan::into_checksums)).collect(),
        ))
    }

    /// Returns each key's index in the put, and its result.
    pub(crate) fn commit(
        self,
        outcome: &Outcome,
        (first, checksums): (usize, ChecksumPlan),
    ) -> Vec<(usize, Result<()>)> {
        let written = checksums.finish(outcome, first, &self.values);
        drop(self.values);
        self.space.commit(written)
    }
}

impl Results {
    fn is_abandoned(&self) -> bool {
        self.promise.lock().is_none()
    }

    fn set(&self, results: Vec<(usize, Result<()>)>) {
        if let Some(error) = results.iter().find_map(|(_, result)| result.as_ref().err()) {
            tracing::warn!("{}: cannot store values: {error}", self.drive);
        }
        if let Some(promise) = &*self.promise.lock() {
            results.into_iter().for_each(|(key, result)| promise.set(key, result));
        }
    }

    fn fail(&self, keys: &[usize], error: &Error) {
        self.promise.lock().iter().for_each(|promise| promise.fail_rest(keys, error));
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        // Whoever sees the put end must find its room in the queue free.
        self.counted.leave_queue();
        let promise = self.promise.lock().take();
        drop(promise);
    }
}
