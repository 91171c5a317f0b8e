//! One history: random work, crashes and faults, checked against the model.
//!
//! It is a series of *eras*. In each, up to K drives are faulty in every way, and any drive may be
//! full; only a full drive or a crash excuses an error. An era ends with replacing, rebuilding and
//! scrubbing, themselves under crashes, after which the next era's K may be any others.
//!
//! A *reckless* era has other drives away at each start, with no rebuild in between. That is past
//! the promise, so reads may fail, but they must not lie, and all must be back with the drives.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use tutti_ec::{Codec, Matrix};
use tutti_sdk::{Code, Progress, Result};

use super::disk::{Platter, SECTOR_BYTES, SimDisk, World};
use super::model::{Model, VALUES};
use crate::array::Array;
use crate::geometry::Geometry;
use crate::set::{Handle, Set};

const NAMES: [&str; 3] =
    ["a", "b", "a-long-name-that-soon-fills-the-catalog-and-so-has-it-compacted"];

/// From names to their models' numbers.
type Naming = BTreeMap<&'static str, usize>;

pub(super) struct History {
    rng: Rng,
    disk: SimDisk,
    geometry: Geometry,
    set: Option<Arc<Set<SimDisk>>>,
    handles: BTreeMap<usize, Handle<SimDisk>>,
    models: Vec<Model>,
    naming: Naming,
    reckless: bool,
    /// As of the start of the current call.
    upsets: u32,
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
        let disk = SimDisk(Arc::new(Mutex::new(World::new(rng.fork(), data + parity))));
        let (handles, models, naming) = Default::default();
        let mut history = Self {
            rng,
            disk,
            geometry,
            set: None,
            handles,
            models,
            naming,
            reckless: false,
            upsets: 0,
        };
        history.restart();
        for _ in 0..history.rng.u8(1..=3) {
            history.era();
            history.heal();
        }
        history.lose_drives();
    }

    fn some_drives(&mut self, count: usize) -> BTreeSet<usize> {
        self.rng.choose_multiple(0..self.geometry.width(), count).into_iter().collect()
    }

    fn era(&mut self) {
        self.reckless = self.rng.u8(..4) == 0;
        let faulty =
            if self.reckless { BTreeSet::new() } else { self.some_drives(self.geometry.parity) };
        self.disk.world().faulty = faulty.clone();
        self.disk.world().fault_rate = self.rng.choice([0.0, 0.01, 0.05, 0.3]).unwrap();
        for _ in 0..self.rng.u8(5..50) {
            let bay = self.rng.choice(faulty.iter().copied());
            match (self.rng.u8(..24), bay) {
                (0, Some(bay)) => self.disk.world().rot(bay),
                (1, Some(bay)) => {
                    let absent = &mut self.disk.world().absent;
                    *absent = &*absent ^ &[bay].into();
                }
                (2, _) => {
                    let count = usize::from(self.rng.u8(..3) == 0) * self.rng.usize(1..=3);
                    self.disk.world().full = self.some_drives(count);
                }
                (3..=5, _) => self.light_fuse(),
                (6, _) if self.rng.u8(..4) == 0 => self.black_out(),
                (7, _) => drop(self.maintain()),
                _ => self.work(),
            }
            if self.disk.world().is_dead() {
                self.restart();
            }
        }
    }

    fn light_fuse(&mut self) {
        let longest = self.rng.choice([4, 30, 200]).unwrap();
        self.disk.world().fuse = Some(self.rng.u32(1..longest));
    }

    fn start(&self) -> Result<Arc<Set<SimDisk>>> {
        let codec = Codec::new(self.geometry.data, self.geometry.parity, Matrix::Cauchy).unwrap();
        Set::start(Array::new(self.disk.clone(), self.geometry, codec))
    }

    /// Kills the runtime, and perhaps cuts the power.
    fn kill(&mut self) {
        self.disk.world().fuse = Some(0);
        (self.handles, self.set) = Default::default();
        self.models.iter_mut().for_each(Model::reopened);
        let mut world = self.disk.world();
        if self.rng.u8(..3) != 0 {
            world.cut_power();
        }
        (world.fuse, world.upsets) = (None, world.upsets + 1);
    }

    fn restart(&mut self) {
        while self.set.is_none() || self.disk.world().is_dead() {
            self.kill();
            if self.reckless {
                let count = self.rng.usize(..=self.geometry.parity);
                self.disk.world().absent = self.some_drives(count);
            }
            if self.rng.u8(..3) == 0 {
                self.light_fuse();
            }
            self.set = self.call(|this| this.start()).ok();
        }
    }

    /// Runs a call of the protocol, which needs an excuse to fail.
    fn call<T>(&mut self, call: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.upsets = self.disk.world().upsets;
        call(self).inspect_err(|error| {
            let world = self.disk.world();
            let is_full = world.upsets != self.upsets && error.code() == Code::ResourceExhausted;
            let is_beyond = self.reckless && error.code() == Code::DataLoss;
            assert!(world.is_dead() || is_full || is_beyond, "loss: {error}");
        })
    }

    fn set(&self) -> &Arc<Set<SimDisk>> {
        self.set.as_ref().unwrap()
    }

    fn work(&mut self) {
        let name = self.rng.choice(NAMES).unwrap();
        let size_max = self.geometry.size_max().min(12_000) as usize;
        let size = self.rng.usize(..=size_max);
        let Some(&number) = self.naming.get(name) else {
            self.models.push(Model::new(&vec![0; size]));
            let created = self.call(|this| this.set().create(name, size as u64)).map(drop);
            return self.renamed(created, |naming, models| _ = naming.insert(name, models - 1));
        };
        match self.rng.u8(..24) {
            0 => {
                let removed = self.call(|this| this.set().remove(name));
                self.renamed(removed, |naming, _| _ = naming.remove(name));
            }
            1 | 2 => {
                let to = self.rng.choice(NAMES).unwrap();
                let moved = self.call(|this| this.set().rename(name, to));
                self.renamed(moved, |naming, _| {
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
    fn renamed(&mut self, result: Result<()>, change: impl FnOnce(&mut Naming, usize)) {
        let mut after = self.naming.clone();
        change(&mut after, self.models.len());
        if result.is_ok() {
            self.naming = after;
            return;
        }
        let found = loop {
            self.restart();
            let exists = |this: &Self, name| match this.set().open(name) {
                Err(error) if error.code() == Code::NotFound => Ok(None),
                opened => opened.map(|_| Some(name)),
            };
            let found = self.call(|this| NAMES.iter().map(|name| exists(this, *name)).collect());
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
        let Ok(handle) = self.call(|this| this.set().open(name)) else { return false };
        let (size, is_settled) = (handle.size() as usize, handle.is_settled());
        self.models[number].check_size(size);
        self.handles.insert(number, handle);
        // Reading repairs, so leave some damage for later.
        if self.rng.bool()
            && let Some(bytes) = self.read(number, 0, size)
            && is_settled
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
        let read =
            self.on(number, |object, space| object.read_to_vec(space, start as u64..end as u64));
        read.inspect(|bytes| self.models[number].check(start..end, bytes)).ok()
    }

    fn on<T>(
        &mut self,
        number: usize,
        job: impl FnOnce(&Handle<SimDisk>, &mut crate::array::Workspace<SimDisk>) -> Result<T>,
    ) -> Result<T> {
        self.call(|this| this.set().array.work(|space| job(&this.handles[&number], space)))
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
                let done =
                    self.on(number, |object, space| object.write_all(space, start as u64, &bytes));
                self.models[number].write(done.is_ok(), start, &bytes);
            }
            8 | 9 => drop(self.read(number, start, end)),
            10..=12 => {
                if self.on(number, |object, space| object.flush(space)).is_ok()
                    && self.handles[&number].is_settled()
                {
                    self.models[number].flushed();
                }
            }
            13 => {
                let done = self.on(number, |object, space| object.resize(space, new_size as u64));
                self.models[number].resize(done.is_ok(), size, new_size);
            }
            _ => {
                let done = self
                    .on(number, |object, space| object.discard(space, start as u64..end as u64));
                self.models[number].write(done.is_ok(), start, &vec![0; end - start]);
            }
        }
    }

    /// A scrub or a rebuild, in small steps with other work in between. It may be given up.
    fn maintain(&mut self) -> Option<Progress> {
        let (is_scrub, mut progress) = (self.rng.bool(), Progress::default());
        while !progress.finished {
            let leaves = self.rng.usize(1..20);
            self.call(|this| this.set().maintain(is_scrub, leaves, &mut progress)).ok()?;
            if self.rng.u8(..3) == 0 {
                self.work();
            }
            if self.rng.u8(..8) == 0 || self.disk.world().is_dead() {
                return None;
            }
        }
        Some(progress)
    }

    /// With K+1 drives away, a start is refused and changes nothing.
    fn black_out(&mut self) {
        self.kill();
        let gone = self.some_drives(self.geometry.parity + 1);
        let absent = std::mem::replace(&mut self.disk.world().absent, gone);
        let before = self.disk.world().platters.clone();
        assert_eq!(self.start().err().map(|error| error.code()), Some(Code::DataLoss));
        assert!(before == self.disk.world().platters, "a refused start changed the drives");
        self.disk.world().absent = absent;
        self.restart();
    }

    /// Brings every drive back or replaces it, and restores full redundancy.
    fn heal(&mut self) {
        let mut world = self.disk.world();
        let faulty = std::mem::take(&mut world.faulty);
        (world.absent, world.full) = Default::default();
        let replaced: Vec<_> = faulty.into_iter().filter(|_| self.rng.u8(..3) == 0).collect();
        for &bay in &replaced {
            world.bays[bay] = world.platters.len();
            world.platters.push(Platter::default());
        }
        drop(world);
        // What a reckless era has evicted may be too many to commit to.
        if std::mem::take(&mut self.reckless) {
            self.kill();
        }
        for _ in 0..self.rng.u8(..3) {
            self.restart();
            self.light_fuse();
            if self.call(|this| this.set().replace(&replaced)).is_ok() {
                self.maintain();
            }
        }
        self.restart();
        self.disk.world().fuse = None;
        self.call(|this| this.set().replace(&replaced)).unwrap();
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

    /// Everything is still there without K drives, and nothing else is.
    fn lose_drives(&mut self) {
        self.kill();
        self.disk.world().absent = self.some_drives(self.geometry.parity);
        self.set = self.call(|this| this.start()).ok();
        let listed = self.set().list("").unwrap();
        let listed: Vec<_> = listed.iter().map(|entry| &*entry.name).collect();
        assert_eq!(listed, Vec::from_iter(self.naming.keys().copied()), "wrong names");
        for (name, number) in self.naming.clone() {
            assert!(self.open(name));
            self.read(number, 0, self.handles[&number].size() as usize).unwrap();
        }
        self.set().maintain(false, 1, &mut Progress::default()).unwrap();
        let world = self.disk.world();
        for bay in (0..world.bays.len()).filter(|bay| !world.absent.contains(bay)) {
            assert_eq!(world.platters[world.bays[bay]].objects().len(), 1 + self.naming.len());
        }
    }
}
