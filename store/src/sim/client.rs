//! One simulated process. Each step is one request to the owner, or one batch of I/O.

use std::sync::Arc;

use tutti::{Memory, Outcome, Result};

use super::history::World;
use super::model::{self, Expectation, KEYS, Key, NAMESPACES};
use crate::client::get::Get;
use crate::client::link::Link;
use crate::client::put::{Group, offer};
use crate::client::reserve::{self, Assignment, Step};
use crate::options::Options;
use crate::protocol::message::{Reply, Request};
use crate::value::{Span, Value};
use crate::write_plan::ChecksumPlan;

pub(super) struct Process {
    pub(super) link: Arc<Link>,
    pub(super) is_remote: bool,
    /// What it has in flight.
    tasks: Vec<Task>,
}

/// The key, the number of the change and the value for each index of a put.
type Changes = Arc<[(Key, usize, Value)]>;

/// Each key of a get, what it may return, and its memory.
type Wanted = Vec<(Key, Expectation, Span)>;

enum Task {
    Reserve(Assignment, Changes),
    Write(Group, Changes),
    Commit(Group, Changes, Outcome, (usize, ChecksumPlan)),
    Read(Get, Wanted),
}

impl Process {
    pub(super) fn new(link: Arc<Link>, is_remote: bool) -> Self {
        Self { link, is_remote, tasks: Vec::new() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Takes the next step of something that is in flight.
    pub(super) fn advance(&mut self, world: &mut World) {
        match self.tasks.swap_remove(world.random.usize(..self.tasks.len())) {
            Task::Reserve(assignment, changes) => self.reserve(world, assignment, changes),
            Task::Write(group, changes) => {
                let is_dropped = world.random.u8(..50) == 0;
                let indices = group.positions().filter(|_| is_dropped);
                indices.for_each(|index| world.model.forfeit(changes[index].0, changes[index].1));
                world.disk.lock().drops_writes = is_dropped;
                let submitted = Group::submit(&world.runtime, std::slice::from_ref(&group), None);
                if let Ok((batch, mut checksums)) = submitted {
                    self.tasks.push(Task::Commit(
                        group,
                        changes,
                        batch.wait(),
                        checksums.remove(0),
                    ));
                }
                world.disk.lock().drops_writes = false;
            }
            Task::Commit(group, changes, outcome, checksums) => {
                let stored =
                    group.commit(&outcome, checksums).into_iter().filter(|it| it.1.is_ok());
                self.acknowledge(world, &changes, stored.map(|(index, _)| index));
            }
            Task::Read(get, wanted) => drop(finish_get(world, get, wanted)),
        }
    }

    fn reserve(&mut self, world: &mut World, mut assignment: Assignment, changes: Changes) {
        let backend = world.drives[assignment.drive].backend.clone().unwrap();
        let limit_bytes = if world.random.bool() { 1 } else { u64::MAX };
        let Ok(Step { overtaken, space }) = assignment.reserve(&backend, limit_bytes) else {
            return;
        };
        self.acknowledge(world, &changes, overtaken.into_iter());
        let group = space.map(|space| Group::new(space, |index| changes[index].2.clone()));
        self.tasks.extend(group.map(|group| Task::Write(group, changes.clone())));
        if !assignment.positions.is_empty() {
            self.tasks.push(Task::Reserve(assignment, changes));
        }
    }

    fn acknowledge(
        &self,
        world: &mut World,
        changes: &Changes,
        indices: impl Iterator<Item = usize>,
    ) {
        // An owner that was killed during the request has sent no reply.
        for &(key, change, _) in
            indices.filter(|_| !world.is_killed()).map(|at| &changes[at]).collect::<Vec<_>>()
        {
            world.model.acknowledge(key, change, world.is_shared, self.is_remote);
        }
    }

    pub(super) fn put(&mut self, world: &mut World) {
        let (namespace, keys) = pick_keys(world);
        let change = |key: &[u8; 1]| {
            let key = (namespace, key[0].into());
            let bytes = world.value_bytes();
            let change = world.model.request(key, Some(bytes));
            let memory =
                Arc::new(world.runtime.register(model::contents(key, change, bytes)).unwrap());
            let (cut, span) = (world.random.usize(..=bytes), |range| [Span::new(&memory, range)]);
            (key, change, Value::new().part(span(0..cut)).part(span(cut..bytes)))
        };
        let changes: Changes = keys.iter().map(change).collect();
        let values: Vec<_> = changes.iter().map(|(.., value)| value.clone()).collect();
        let begin = offer(&Options::existing().namespace(NAMESPACES[namespace]), &keys, &values);
        let Ok(assignments) = reserve::begin(&self.link, begin, world.drives.len()) else { return };
        for assignment in assignments {
            for &(key, change, _) in assignment.positions.iter().map(|&index| &changes[index]) {
                world.model.begin(key, change, Some(assignment.drive));
            }
            self.tasks.push(Task::Reserve(assignment, changes.clone()));
        }
    }

    pub(super) fn delete(&self, world: &mut World) {
        let (namespace, keys) = pick_keys(world);
        let hashes = self.link.hashes(NAMESPACES[namespace], &keys).unwrap();
        self.remove(
            world,
            keys.iter().map(|key| (namespace, key[0].into())),
            Request::Delete { hashes, cuts: true },
        );
    }

    pub(super) fn clear(&self, world: &mut World) {
        let namespace = world.random.usize(..NAMESPACES.len());
        let request = Request::Clear(Some(NAMESPACES[namespace].into()));
        if self.remove(world, (0..KEYS).map(|key| (namespace, key)), request) {
            world.model.flush();
        }
    }

    fn remove(&self, world: &mut World, keys: impl Iterator<Item = Key>, request: Request) -> bool {
        let changes: Vec<_> = keys.map(|key| (key, world.model.request(key, None))).collect();
        let is_done = self.link.call(request).is_ok() && !world.is_killed();
        for (key, change) in changes.into_iter().filter(|_| is_done) {
            world.model.acknowledge(key, change, world.is_shared, self.is_remote);
        }
        is_done
    }

    pub(super) fn flush(&self, world: &mut World) {
        if self.link.call(Request::Flush).is_ok() && !world.is_killed() {
            world.model.flush();
        }
    }

    /// Starts a get, whose reads come at a later step.
    pub(super) fn start_get(&mut self, world: &mut World) {
        let (namespace, keys) = pick_keys(world);
        if let Ok((get, mut wanted)) = self.locate(world, namespace, &keys) {
            wanted.iter_mut().for_each(|(_, expected, _)| expected.must_hit = false);
            self.tasks.push(Task::Read(get, wanted));
        }
    }

    /// Gets every key at once.
    pub(super) fn check_all(&self, world: &mut World) {
        let keys = Vec::from_iter((0..world.keys).map(|key| [key]));
        for namespace in 0..NAMESPACES.len() {
            match self.locate(world, namespace, &keys) {
                Ok((get, wanted)) => {
                    for (key, change) in finish_get(world, get, wanted) {
                        world.model.observe(key, change, world.is_shared);
                    }
                }
                Err(error) => assert!(world.has_fault(), "{error}"),
            }
        }
    }

    fn locate(
        &self,
        world: &mut World,
        namespace: usize,
        keys: &[[u8; 1]],
    ) -> Result<(Get, Wanted)> {
        let name = NAMESPACES[namespace];
        let Reply::Shapes(shapes) =
            self.link.call(Request::Shapes(self.link.hashes(name, keys)?))?
        else {
            panic!("the owner answered another request");
        };
        let want = |(key, shape): (&[u8; 1], Option<crate::index::Shape>)| {
            let (key, bytes) =
                ((namespace, key[0].into()), shape.map_or(1, |it| it.bytes() as usize));
            let memory: Arc<Memory> = world.runtime.register(vec![0; bytes]).unwrap().into();
            let mut expected = world.model.expect(key);
            expected.must_hit &= !world.evicts;
            (key, expected, Span::new(&memory, 0..bytes))
        };
        let wanted: Vec<_> = keys.iter().zip(shapes).map(want).collect();
        let values = wanted.iter().map(|(.., span)| span.clone().into()).collect();
        let located = Get::locate(&self.link, world.drives.len(), name, keys)?;
        let get = Get::new(
            (&world.runtime, &world.drives),
            Some(located),
            (name, keys),
            values,
            (0, None),
            false,
        )?;
        Ok((get, wanted))
    }
}

/// Checks a get's results, and returns the change that each hit is.
fn finish_get(world: &mut World, get: Get, wanted: Wanted) -> Vec<(Key, usize)> {
    let outcomes: Vec<_> = get.batches().map(|it| world.runtime.run(&it).unwrap()).collect();
    let check = |(result, (key, mut expected, span)): (_, (Key, Expectation, Span))| {
        expected.must_hit &= !world.is_killed();
        let bytes = span.memory.bytes().unwrap();
        Some((key, world.model.check(key, &expected, (result == Ok(true)).then_some(&bytes[..]))?))
    };
    get.finish(&outcomes).into_iter().zip(wanted).filter_map(check).collect()
}

/// A namespace, and a few different keys.
fn pick_keys(World { random, keys, .. }: &mut World) -> (usize, Vec<[u8; 1]>) {
    let count = random.usize(1..=3);
    (random.usize(..NAMESPACES.len()), random.choose_multiple((0..*keys).map(|key| [key]), count))
}
