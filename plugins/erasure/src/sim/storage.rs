//! A model of drives that lose, tear and misplace what they are given.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use tutti_ec::{Codec, Matrix};
use tutti_sdk::{Code, Direction, Result};

use crate::array::Array;
use crate::geometry::Geometry;
use crate::storage::{BlockTransfer, Drive, File, FileKind, LockMode, Pages, Storage};

pub(crate) const SECTOR_BYTES: usize = 256;
type Sector = Arc<[u8; SECTOR_BYTES]>;
type Name = (u64, FileKind);

/// What a file holds. An absent sector has no space yet, and reads as zeros.
#[derive(Clone, Default, PartialEq)]
struct Image {
    sectors: BTreeMap<u64, Sector>,
    length: u64,
}

#[derive(Clone, Default, PartialEq)]
struct Inode {
    cached: Image,
    durable: Image,
    /// The writes since the last sync, oldest first.
    pending: Vec<(u64, Sector)>,
}

/// One physical drive.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Medium {
    label: Option<Vec<u8>>,
    names: BTreeMap<Name, usize>,
    durable_names: BTreeMap<Name, usize>,
    inodes: Vec<Inode>,
}

impl Medium {
    pub(super) fn objects(&self) -> BTreeSet<u64> {
        self.names.keys().map(|name| name.0).collect()
    }
}

/// All drives, and the faults that are in force. A *bay* is a drive index of the set.
#[derive(Default)]
pub(crate) struct World {
    pub(super) rng: Rng,
    pub(crate) media: Vec<Medium>,
    /// By index, the medium that is plugged in there.
    pub(super) bays: Vec<usize>,
    pub(super) absent: BTreeSet<usize>,
    /// The bays whose drives misbehave, in each call with probability `fault_rate`.
    pub(super) faulty: BTreeSet<usize>,
    pub(super) fault_rate: f32,
    pub(super) full: BTreeSet<usize>,
    /// The process dies after this many more changes.
    pub(super) crash_after: Option<u32>,
    /// Counts the excuses for an error: a drive had no space, or a runtime died.
    pub(super) excuses: u32,
}

impl World {
    pub(super) fn is_dead(&self) -> bool {
        self.crash_after == Some(0)
    }

    /// Each unsynced write, length and name is kept or lost by itself, and a write may be torn.
    pub(super) fn cut_power(&mut self) {
        let (rng, keep) = (&mut self.rng.fork(), self.rng.f32());
        for medium in &mut self.media {
            for inode in &mut medium.inodes {
                let image = &mut inode.durable;
                for (number, sector) in inode.pending.drain(..).filter(|_| self.rng.f32() < keep) {
                    let old = image.sectors.get(&number);
                    let sector = if rng.u8(..8) == 0 { torn(rng, old, &sector) } else { sector };
                    image.sectors.insert(number, sector);
                }
                if rng.bool() {
                    image.length = inode.cached.length;
                }
                image.sectors.split_off(&image.length);
                inode.cached = image.clone();
            }
            let names = medium.names.keys().chain(medium.durable_names.keys());
            let pick = |name: &Name| {
                let from = if rng.bool() { &medium.names } else { &medium.durable_names };
                Some((*name, *from.get(name)?))
            };
            medium.names = names.filter_map(pick).collect();
            medium.durable_names = medium.names.clone();
        }
    }

    /// Flips a bit at rest, in any file of a drive.
    pub(super) fn flip_bit(&mut self, bay: usize) {
        let medium = &mut self.media[self.bays[bay]];
        let Some(&inode) = self.rng.choice(medium.names.values()) else { return };
        let inode = &mut medium.inodes[inode];
        let Some((&number, sector)) = self.rng.choice(&inode.cached.sectors) else { return };
        let mut sector = **sector;
        sector[self.rng.usize(..SECTOR_BYTES)] ^= 1 << self.rng.u8(..8);
        for image in [&mut inode.cached, &mut inode.durable] {
            image.sectors.insert(number, sector.into());
        }
    }

    fn misbehaves(&mut self, bay: usize) -> bool {
        self.faulty.contains(&bay) && self.rng.f32() < self.fault_rate
    }

    fn reach(&mut self, at: Bay) -> Result<()> {
        if self.is_dead() || self.absent.contains(&at.bay) || self.bays[at.bay] != at.medium {
            return Err(Code::DeviceError.error("no answer"));
        }
        Ok(())
    }

    /// Counts down to the scheduled crash, and fails if the drive cannot be reached.
    fn begin_change(&mut self, at: Bay) -> Result<&mut Medium> {
        self.crash_after = self.crash_after.map(|crash_after| crash_after.saturating_sub(1));
        self.reach(at)?;
        Ok(&mut self.media[at.medium])
    }

    fn allocate(&mut self, at: Bay) -> Result<()> {
        let is_full = self.full.contains(&at.bay);
        self.excuses += u32::from(is_full);
        if is_full { Err(Code::ResourceExhausted.error("full")) } else { Ok(()) }
    }

    fn inode(&mut self, file: &SimFile) -> &mut Inode {
        &mut self.media[file.at.medium].inodes[file.inode]
    }

    fn write(&mut self, file: &SimFile, mut number: u64, bytes: &[u8]) -> Result<()> {
        self.begin_change(file.at)?;
        let old = self.inode(file).cached.sectors.get(&number).cloned();
        if old.is_none() {
            self.allocate(file.at)?;
        }
        let (mut sector, mut result) = (Sector::new(bytes.try_into().unwrap()), Ok(()));
        if self.misbehaves(file.at.bay) {
            match self.rng.u8(..5) {
                0 => return Ok(()),
                1 => sector = torn(&mut self.rng, old.as_ref(), &sector),
                2 => number = self.rng.u64(..=number + 8),
                3 => return Err(Code::DeviceError.error("write failed")),
                _ => result = Err(Code::DeviceError.error("write failed, but landed")),
            }
        }
        let inode = self.inode(file);
        inode.cached.sectors.insert(number, sector.clone());
        inode.cached.length = inode.cached.length.max(number + 1);
        inode.pending.push((number, sector));
        result
    }

    fn read(&mut self, file: &SimFile, number: u64, into: &mut [u8]) -> Result<()> {
        self.reach(file.at)?;
        if self.misbehaves(file.at.bay) || number >= self.inode(file).cached.length {
            return Err(Code::DeviceError.error("read failed"));
        }
        let sector = self.inode(file).cached.sectors.get(&number);
        into.copy_from_slice(sector.map_or(&[0; SECTOR_BYTES], |sector| &**sector));
        Ok(())
    }
}

fn torn(rng: &mut Rng, old: Option<&Sector>, new: &Sector) -> Sector {
    let (mut bytes, length) =
        (old.map_or([0; SECTOR_BYTES], |old| **old), rng.usize(..SECTOR_BYTES));
    bytes[..length].copy_from_slice(&new[..length]);
    bytes.into()
}

#[derive(Clone)]
pub(crate) struct SimStorage(Arc<Mutex<World>>);

impl SimStorage {
    pub(crate) fn new(rng: Rng, media: Vec<Medium>) -> Self {
        let bays = (0..media.len()).collect();
        Self(Arc::new(Mutex::new(World { rng, media, bays, ..World::default() })))
    }

    pub(crate) fn array(&self, geometry: Geometry) -> Array<Self> {
        let codec = Codec::new(geometry.data, geometry.parity, Matrix::Cauchy).unwrap();
        Array::new(self.clone(), geometry, codec)
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

#[derive(Clone, Copy)]
struct Bay {
    bay: usize,
    medium: usize,
}

pub(crate) struct SimDrive {
    storage: SimStorage,
    at: Bay,
}

pub(crate) struct SimFile {
    storage: SimStorage,
    at: Bay,
    inode: usize,
}

impl Storage for SimStorage {
    type Drive = SimDrive;
    type File = SimFile;
    type IoQueue = ();

    fn drive_name(&self, index: usize) -> String {
        format!("d{index}")
    }

    fn attach(&self, bay: usize) -> Result<Arc<SimDrive>> {
        let mut world = self.world();
        let at = Bay { bay, medium: world.bays[bay] };
        world.reach(at).map(|()| Arc::new(SimDrive { storage: self.clone(), at }))
    }

    fn new_queue(&self) -> Result<()> {
        Ok(())
    }

    fn transfer(
        (): &mut (),
        direction: Direction,
        memory: &mut Pages,
        commands: &[BlockTransfer<'_, SimFile>],
    ) -> Result<Vec<Result<()>>> {
        let transfer = |BlockTransfer { file, offset, bytes, .. }: &BlockTransfer<'_, SimFile>| {
            let mut world = file.storage.world();
            let sectors = memory[bytes.clone()].chunks_mut(SECTOR_BYTES);
            (offset / SECTOR_BYTES as u64..).zip(sectors).try_for_each(|(number, sector)| {
                match direction {
                    Direction::Read => world.read(file, number, sector),
                    Direction::Write => world.write(file, number, sector),
                }
            })
        };
        Ok(commands.iter().map(transfer).collect())
    }

    fn map_parallel(count: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Vec<Result<()>> {
        (0..count).map(work).collect()
    }

    fn random(&self) -> Result<u64> {
        Ok(self.world().rng.u64(..))
    }
}

impl Drive for SimDrive {
    type File = SimFile;

    fn label(&self) -> Result<Option<Vec<u8>>> {
        let mut world = self.storage.world();
        world.reach(self.at).map(|()| world.media[self.at.medium].label.clone())
    }

    fn set_label(&self, label: &[u8]) -> Result<()> {
        self.storage.world().begin_change(self.at)?.label = Some(label.to_vec());
        Ok(())
    }

    /// Only one runtime exists at a time, so no lock conflicts.
    fn lock(&self, _: u64, _: LockMode) -> Result<bool> {
        self.storage.world().reach(self.at).map(|()| true)
    }

    fn open(&self, object: u64, kind: FileKind) -> Result<SimFile> {
        let mut world = self.storage.world();
        world.reach(self.at)?;
        let inode = world.media[self.at.medium].names.get(&(object, kind));
        let inode = *inode.ok_or_else(|| Code::NotFound.error("no such file"))?;
        Ok(SimFile { storage: self.storage.clone(), at: self.at, inode })
    }

    fn create(&self, object: u64, kind: FileKind) -> Result<SimFile> {
        let mut world = self.storage.world();
        world.allocate(self.at)?;
        let medium = world.begin_change(self.at)?;
        let inode = medium.inodes.len();
        assert_eq!(medium.names.insert((object, kind), inode), None);
        medium.inodes.push(Inode::default());
        Ok(SimFile { storage: self.storage.clone(), at: self.at, inode })
    }

    fn remove(&self, object: u64, kind: FileKind) -> Result<()> {
        self.storage.world().begin_change(self.at)?.names.remove(&(object, kind));
        Ok(())
    }

    fn objects(&self) -> Result<Vec<u64>> {
        let mut world = self.storage.world();
        world.reach(self.at).map(|()| Vec::from_iter(world.media[self.at.medium].objects()))
    }
}

impl SimFile {
    fn fill(&self, world: &mut World, sectors: Range<u64>) -> Result<()> {
        let zeros = Sector::new([0; SECTOR_BYTES]);
        if sectors.clone().any(|number| !world.inode(self).cached.sectors.contains_key(&number)) {
            world.allocate(self.at)?;
        }
        let image = &mut world.inode(self).cached;
        image.length = image.length.max(sectors.end);
        sectors.for_each(|number| _ = image.sectors.entry(number).or_insert_with(|| zeros.clone()));
        Ok(())
    }

    /// Takes effect on the medium at once, which is the worst case.
    fn punch(&self, world: &mut World, sectors: Range<u64>) {
        let inode = world.inode(self);
        inode.pending.retain(|(number, _)| !sectors.contains(number));
        for image in [&mut inode.cached, &mut inode.durable] {
            image.sectors.retain(|number, _| !sectors.contains(number));
        }
    }
}

impl File for SimFile {
    fn keep_open(&self) -> Result<Arc<dyn Send + Sync>> {
        Ok(Arc::new(()))
    }

    fn length(&self) -> Result<u64> {
        let mut world = self.storage.world();
        world.reach(self.at).map(|()| world.inode(self).cached.length * SECTOR_BYTES as u64)
    }

    fn resize(&self, bytes: u64) -> Result<()> {
        let (mut world, length) = (self.storage.world(), bytes / SECTOR_BYTES as u64);
        world.begin_change(self.at)?;
        let old = world.inode(self).cached.length;
        self.fill(&mut world, old..length)?;
        self.punch(&mut world, length..u64::MAX);
        world.inode(self).cached.length = length;
        Ok(())
    }

    fn reserve(&self, bytes: u64) -> Result<()> {
        let mut world = self.storage.world();
        world.begin_change(self.at)?;
        self.fill(&mut world, 0..bytes / SECTOR_BYTES as u64)
    }

    fn free(&self, bytes: Range<u64>) -> Result<()> {
        let mut world = self.storage.world();
        world.begin_change(self.at)?;
        self.punch(&mut world, bytes.start / SECTOR_BYTES as u64..bytes.end / SECTOR_BYTES as u64);
        Ok(())
    }

    /// As on Linux, a failure drops the unsynced writes, and the next sync succeeds.
    fn sync(&self) -> Result<()> {
        let mut world = self.storage.world();
        world.begin_change(self.at)?;
        let fails = world.misbehaves(self.at.bay);
        let inode = world.inode(self);
        inode.pending.clear();
        if fails {
            inode.cached = inode.durable.clone();
            return Err(Code::DeviceError.error("sync failed"));
        }
        inode.durable = inode.cached.clone();
        Ok(())
    }

    fn sync_name(&self) -> Result<()> {
        let mut world = self.storage.world();
        if world.misbehaves(self.at.bay) {
            return Err(Code::DeviceError.error("sync failed"));
        }
        let medium = world.begin_change(self.at)?;
        medium.durable_names = medium.names.clone();
        Ok(())
    }
}
