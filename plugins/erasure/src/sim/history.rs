//! One history: random work, crashes and faults, checked against the model.
//!
//! It is a series of *phases*. In each, up to K drives are faulty in every way, and any drive may
//! be full. Only a full drive or a crash excuses an error. A phase ends with replacing, rebuilding
//! and scrubbing, themselves under crashes, after which any other K drives may turn faulty.
//!
//! In a *reckless* phase different drives are absent at each start, with no rebuild in between.
//! That exceeds the guarantee, so reads may fail. They must still return no wrong byte, and all
//! data must be readable once the drives are back.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use tutti_sdk::{Code, Progress, Result};

use super::model::{Model, VALUES};
use super::storage::{Medium, SECTOR_BYTES, SimStorage};
use crate::array::Workspace;
use crate::geometry::Geometry;
use crate::set::Set;
use crate::set::open_objects::Handle;

const NAMES: [&str; 3] =
    ["a", "b", "a-long-name-that-soon-fills-the-catalog-and-so-has-it-compacted"];

/// Maps each name to the index of its model.
type Naming = BTreeMap<&'static str, usize>;

pub(super) struct History {
    rng: Rng,
    storage: SimStorage,
    geometry: Geometry,
    set: Option<Set<SimStorage>>,
    handles: BTreeMap<usize, Handle<SimStorage>>,
    models: Vec<Model>,
    naming: Naming,
    reckless: bool,
}

impl History {
    pub(super) fn run(seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let (data, parity) = rng.choice([(2, 1), (2, 1), (3, 1), (3, 2), (4, 2), (4, 3)]).unwrap();
        let geometry = Geometry {
            data,
            parity,
            sector: SECTOR_BYTES,
            unit_rows: rng.u64(1..=3),
            fanout: rng.u64(1..=2) * (data + parity) as u64 + 1,
            tier_slots: 1 + rng.u64(..2),
            log_rows: rng.u64(6..=16),
            band_bytes_min: 4 * SECTOR_BYTES as u64,
            cached_pages_max: rng.usize(2..32),
        };
        let storage = SimStorage::new(rng.fork(), vec![Medium::default(); data + parity]);
        let (set, handles, models, naming, reckless) = Default::default();
        let mut history = Self { rng, storage, geometry, set, handles, models, naming, reckless };
        history.restart();
        for _ in 0..history.rng.u8(1..=3) {
            history.phase();
            history.heal();
        }
        history.lose_drives();
    }

    fn some_drives(&mut self, count: usize) -> BTreeSet<usize> {
        self.rng.choose_multiple(0..self.geometry.width(), count).into_iter().collect()
    }

    fn phase(&mut self) {
        self.reckless = self.rng.u8(..4) == 0;
        let faulty =
            if self.reckless { BTreeSet::new() } else { self.some_drives(self.geometry.parity) };
        self.storage.world().faulty = faulty.clone();
        self.storage.world().fault_rate = self.rng.choice([0.0, 0.01, 0.05, 0.3]).unwrap();
        for _ in 0..self.rng.u8(5..50) {
            let bay = self.rng.choice(faulty.iter().copied());
            match (self.rng.u8(..24), bay) {
                (0, Some(bay)) => self.storage.world().flip_bit(bay),
                (1, Some(bay)) => {
                    let absent = &mut self.storage.world().absent;
                    *absent = &*absent ^ &[bay].into();
                }
                (2, _) => {
                    let count = usize::from(self.rng.u8(..3) == 0) * self.rng.usize(1..=3);
                    self.storage.world().full = self.some_drives(count);
                }
                (3..=5, _) => self.schedule_crash(),
                (6, _) if self.rng.u8(..4) == 0 => self.start_without_quorum(),
                (7, _) => drop(self.maintain()),
                _ => self.random_operation(),
            }
            if self.storage.world().is_dead() {
                self.restart();
            }
        }
    }

    fn schedule_crash(&mut self) {
        let longest = self.rng.choice([4, 30, 200]).unwrap();
        self.storage.world().crash_after = Some(self.rng.u32(1..longest));
    }

    fn start(&self) -> Result<Set<SimStorage>> {
        Set::start(self.storage.array(self.geometry))
    }

    /// Kills the runtime, and perhaps cuts the power.
    fn kill(&mut self) {
        self.storage.world().crash_after = Some(0);
        (self.handles, self.set) = Default::default();
        self.models.iter_mut().for_each(Model::reopened);
        let mut world = self.storage.world();
        if self.rng.u8(..3) != 0 {
            world.cut_power();
        }
        (world.crash_after, world.excuses) = (None, world.excuses + 1);
    }

    fn restart(&mut self) {
        while self.set.is_none() || self.storage.world().is_dead() {
            self.kill();
            if self.reckless {
                let count = self.rng.usize(..=self.geometry.parity);
                self.storage.world().absent = self.some_drives(count);
            }
            if self.rng.u8(..3) == 0 {
                self.schedule_crash();
            }
            self.set = self.call(|| self.start()).ok();
        }
    }

    /// Runs a call of the protocol, and panics if it fails without an excuse.
    fn call<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let excuses = self.storage.world().excuses;
        call().inspect_err(|error| {
            let world = self.storage.world();
            let is_full = world.excuses != excuses && error.code() == Code::ResourceExhausted;
            let is_beyond = self.reckless && error.code() == Code::DataLoss;
            assert!(world.is_dead() || is_full || is_beyond, "loss: {error}");
        })
    }

    fn set(&self) -> &Set<SimStorage> {
        self.set.as_ref().unwrap()
    }

    fn random_operation(&mut self) {
        let name = self.rng.choice(NAMES).unwrap();
        let size_max = self.geometry.size_max().min(12_000) as usize;
        let size = self.rng.usize(..=size_max);
        let Some(&number) = self.naming.get(name) else {
            self.models.push(Model::new(&vec![0; size]));
            let created = self.call(|| self.set().create(name, size as u64)).map(drop);
            return self
                .apply_name_change(created, |naming, models| _ = naming.insert(name, models - 1));
        };
        match self.rng.u8(..24) {
            0 => {
                let removed = self.call(|| self.set().remove(name));
                self.apply_name_change(removed, |naming, _| _ = naming.remove(name));
            }
            1 | 2 => {
                let to = self.rng.choice(NAMES).unwrap();
                let moved = self.call(|| self.set().rename(name, to));
                self.apply_name_change(moved, |naming, _| {
                    naming.remove(name);
                    naming.insert(to, number);
                });
            }
            3 | 4 => self.close(number),
            _ if self.open(name) => self.use_object(number, size),
            _ => {}
        }
    }

    /// A change of names that failed was made whole or not at all. This finds out which.
    fn apply_name_change(&mut self, result: Result<()>, change: impl FnOnce(&mut Naming, usize)) {
        let mut after = self.naming.clone();
        change(&mut after, self.models.len());
        if result.is_ok() {
            self.naming = after;
            return;
        }
        let found = loop {
            self.restart();
            let exists = |name| match self.set().open(name) {
                Err(error) if error.code() == Code::NotFound => Ok(None),
                opened => opened.map(|_| Some(name)),
            };
            let found = self.call(|| NAMES.iter().map(|name| exists(*name)).collect());
            match found {
                Ok(found) => break Vec::into_iter(found).flatten().collect::<BTreeSet<_>>(),
                Err(_) => self.kill(),
            }
        };
        let matches = |naming: &Naming| naming.keys().eq(&found);
        assert!(matches(&self.naming) || matches(&after), "wrong names {found:?}");
        if matches(&after) {
            self.naming = after;
        }
    }

    fn open(&mut self, name: &'static str) -> bool {
        let number = self.naming[name];
        if self.handles.contains_key(&number) {
            return true;
        }
        let Ok(handle) = self.call(|| self.set().open(name)) else { return false };
        let (size, is_stable) = (handle.size() as usize, handle.is_stable());
        self.models[number].check_size(size);
        self.handles.insert(number, handle);
        // Reading repairs, so leave some damage for later.
        if self.rng.bool()
            && let Some(bytes) = self.read(number, 0, size)
            && is_stable
        {
            self.models[number].observed(&bytes);
        }
        true
    }

    fn close(&mut self, number: usize) {
        if self.handles.remove(&number).is_some() {
            self.models[number].reopened();
        }
    }

    fn read(&mut self, number: usize, start: usize, end: usize) -> Option<Vec<u8>> {
        let read = self.call_object(number, |object, workspace| {
            object.read_to_vec(workspace, start as u64..end as u64)
        });
        read.inspect(|bytes| self.models[number].check(start..end, bytes)).ok()
    }

    fn call_object<T>(
        &self,
        number: usize,
        job: impl FnOnce(&Handle<SimStorage>, &mut Workspace<SimStorage>) -> Result<T>,
    ) -> Result<T> {
        self.call(|| {
            self.set().array.with_workspace(|workspace| job(&self.handles[&number], workspace))
        })
    }

    fn use_object(&mut self, number: usize, new_size: usize) {
        let size = self.handles[&number].size() as usize;
        let longest = self.rng.choice([8, SECTOR_BYTES, 4 * SECTOR_BYTES, size]).unwrap();
        let step =
            self.rng.choice([1, SECTOR_BYTES, self.geometry.stripe_bytes() as usize]).unwrap();
        let start = self.rng.usize(..=size) / step * step;
        let end = (start + self.rng.usize(..=longest)).next_multiple_of(step).min(size);
        match self.rng.u8(..16) {
            0..=7 => {
                let bytes: Vec<_> = (start..end).map(|_| self.rng.u8(..VALUES)).collect();
                let done = self.call_object(number, |object, workspace| {
                    object.write_all(workspace, start as u64, &bytes)
                });
                self.models[number].write(done.is_ok(), start, &bytes);
            }
            8 | 9 => drop(self.read(number, start, end)),
            10..=12 => {
                let done = self.call(|| self.handles[&number].with_committer(|it| it.flush()));
                if done.is_ok() && self.handles[&number].is_stable() {
                    self.models[number].flushed();
                }
            }
            13 => {
                let done = self
                    .call(|| self.handles[&number].with_committer(|it| it.resize(new_size as u64)));
                self.models[number].resize(done.is_ok(), size, new_size);
            }
            _ => {
                let done = self.call(|| {
                    self.handles[&number].with_committer(|it| it.discard(start as u64..end as u64))
                });
                self.models[number].write(done.is_ok(), start, &vec![0; end - start]);
            }
        }
    }

    /// A scrub or a rebuild, in small steps with other work in between. It may be given up.
    fn maintain(&mut self) -> Option<Progress> {
        let (is_scrub, mut progress) = (self.rng.bool(), Progress::default());
        while !progress.finished {
            let leaves = self.rng.usize(1..20);
            self.call(|| self.set().maintain(is_scrub, leaves, &mut progress)).ok()?;
            if self.rng.u8(..3) == 0 {
                self.random_operation();
            }
            if self.rng.u8(..8) == 0 || self.storage.world().is_dead() {
                return None;
            }
        }
        Some(progress)
    }

    /// With K+1 drives away, a start is refused and changes nothing.
    fn start_without_quorum(&mut self) {
        self.kill();
        let gone = self.some_drives(self.geometry.parity + 1);
        let absent = std::mem::replace(&mut self.storage.world().absent, gone);
        let before = self.storage.world().media.clone();
        assert_eq!(self.start().err().map(|error| error.code()), Some(Code::DataLoss));
        assert!(before == self.storage.world().media, "a refused start changed the drives");
        self.storage.world().absent = absent;
        self.restart();
    }

    /// Brings every drive back or replaces it, and restores full redundancy.
    fn heal(&mut self) {
        let mut world = self.storage.world();
        let faulty = std::mem::take(&mut world.faulty);
        (world.absent, world.full) = Default::default();
        let replaced: Vec<_> = faulty.into_iter().filter(|_| self.rng.u8(..3) == 0).collect();
        for &bay in &replaced {
            world.bays[bay] = world.media.len();
            world.media.push(Medium::default());
        }
        drop(world);
        // A reckless phase may have evicted too many shards for a commit, so reopen the objects.
        if std::mem::take(&mut self.reckless) {
            self.kill();
        }
        for _ in 0..self.rng.u8(..3) {
            self.restart();
            self.schedule_crash();
            if self.call(|| self.set().catalog.replace_drives(&replaced)).is_ok() {
                self.maintain();
            }
        }
        self.restart();
        self.storage.world().crash_after = None;
        self.call(|| self.set().catalog.replace_drives(&replaced)).unwrap();
        // The first scrub may only finish one that was begun while drives were still faulty.
        for is_scrub in [false, true, true] {
            let mut progress = Progress::default();
            while !progress.finished {
                self.set().maintain(is_scrub, 10, &mut progress).unwrap();
            }
            assert_eq!(progress.failed_objects.messages, [""; 0], "loss");
        }
        let health = self.set().health().unwrap();
        assert!(health.is_healthy(), "{health:?}");
    }

    /// Checks that every object is readable without K drives, and that no orphan is left.
    fn lose_drives(&mut self) {
        self.kill();
        self.storage.world().absent = self.some_drives(self.geometry.parity);
        self.set = self.call(|| self.start()).ok();
        let listed = self.set().list("").unwrap();
        let listed: Vec<_> = listed.iter().map(|entry| &*entry.name).collect();
        assert_eq!(listed, Vec::from_iter(self.naming.keys().copied()), "wrong names");
        for (name, number) in self.naming.clone() {
            assert!(self.open(name));
            self.read(number, 0, self.handles[&number].size() as usize).unwrap();
        }
        self.set().maintain(false, 1, &mut Progress::default()).unwrap();
        let world = self.storage.world();
        for bay in (0..world.bays.len()).filter(|bay| !world.absent.contains(bay)) {
            assert_eq!(world.media[world.bays[bay]].objects().len(), 1 + self.naming.len());
        }
    }
}
