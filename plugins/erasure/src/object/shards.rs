//! An object's files on each drive, and batches of sectors to and from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tutti_sdk::{Direction, Error, Result};

use crate::array::{Array, Counter};
use crate::disk::{Block, Disk, Drive, File, Pages, Part, is_shortage};
use crate::geometry::Spot;

/// A sector on a drive, and its number in the memory of a batch.
pub(super) type Move = (Spot, usize);

pub(super) struct Shard<D: Disk> {
    files: [D::File; 2],
    unsynced: [AtomicBool; 2],
    /// It has failed a write or a sync. It may still be read, as all that is read is verified.
    evicted: AtomicBool,
    /// The header slot that may be overwritten.
    pub(super) spare_slot: AtomicU64,
}

impl<D: Disk> Shard<D> {
    pub(super) fn open(drive: &D::Drive, object: u64) -> Result<Self> {
        Self::with(|part| drive.open(object, part))
    }

    /// Its files' names are not durable yet.
    pub(super) fn create(drive: &D::Drive, object: u64) -> Result<Self> {
        Self::with(|part| drive.create(object, part))
    }

    /// The same, but it takes over any file that is there.
    pub(super) fn make(drive: &D::Drive, object: u64) -> Result<Self> {
        Self::with(|part| drive.open(object, part).or_else(|_| drive.create(object, part)))
    }

    fn with(file: impl Fn(Part) -> Result<D::File>) -> Result<Self> {
        Ok(Self {
            files: [file(Part::Data)?, file(Part::Meta)?],
            // A process that was killed may have left writes in a cache.
            unsynced: [true.into(), true.into()],
            evicted: false.into(),
            spare_slot: 0.into(),
        })
    }

    pub(super) fn files(&self) -> &[D::File] {
        &self.files
    }

    pub(super) fn file(&self, part: Part) -> &D::File {
        &self.files[part as usize]
    }
}

pub(super) struct Shards<D: Disk> {
    pub(super) array: Arc<Array<D>>,
    /// By drive.
    pub(super) all: Vec<Option<Shard<D>>>,
}

impl<D: Disk> Shards<D> {
    pub(super) fn present(&self) -> impl Iterator<Item = (usize, &Shard<D>)> {
        self.all.iter().enumerate().filter_map(|(drive, shard)| Some((drive, shard.as_ref()?)))
    }

    pub(super) fn is_live(&self, drive: usize) -> bool {
        self.all[drive].as_ref().is_some_and(|shard| !shard.evicted.load(SeqCst))
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (usize, &Shard<D>)> {
        self.present().filter(|&(drive, _)| self.is_live(drive))
    }

    pub(super) fn dead(&self) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(|&drive| !self.is_live(drive))
    }

    pub(super) fn evict(&self, drive: usize, cause: &Error) {
        if self.all[drive].as_ref().is_some_and(|shard| !shard.evicted.swap(true, SeqCst)) {
            self.array.add(Counter::EvictedShards, 1);
            tracing::warn!(
                "an object no longer writes to {}: {cause}",
                self.array.disk.name(drive)
            );
        }
    }

    pub(super) fn expect_quorum(&self) -> Result<()> {
        if self.dead().count() <= self.array.geometry.parity {
            return Ok(());
        }
        Err(self.array.loss("the object", self.dead()))
    }

    /// Reads from present shards, and returns the moves that failed.
    pub(super) fn read(
        &self,
        port: &mut D::Port,
        memory: &mut Pages,
        mut moves: Vec<Move>,
    ) -> Result<Vec<Move>> {
        moves.sort_unstable();
        let runs: Vec<_> = moves.chunk_by(follows).collect();
        let mut failed = self.run(port, Direction::Read, memory, &runs)?;
        // One bad sector fails its whole command, and must not count against its neighbours.
        if failed.iter().any(|(run, _)| run.len() > 1) {
            let singles: Vec<_> = failed.iter().flat_map(|(run, _)| run.chunks(1)).collect();
            failed = self.run(port, Direction::Read, memory, &singles)?;
        }
        let each =
            |(run, error): (&[Move], _)| if is_shortage(&error) { Err(error) } else { Ok(run[0]) };
        failed.into_iter().map(each).collect()
    }

    /// Writes to the shards that are live, and evicts those that fail. A full drive fails the call.
    pub(super) fn write(
        &self,
        port: &mut D::Port,
        memory: &mut Pages,
        moves: Vec<Move>,
    ) -> Result<()> {
        let failures = self.try_write(port, memory, moves)?;
        self.judge(failures)
    }

    /// The same, but it only says which drives failed.
    pub(super) fn try_write(
        &self,
        port: &mut D::Port,
        memory: &mut Pages,
        mut moves: Vec<Move>,
    ) -> Result<Vec<(usize, Error)>> {
        moves.retain(|(spot, _)| self.is_live(spot.drive));
        moves.sort_unstable();
        let runs: Vec<_> = moves.chunk_by(follows).collect();
        let failed = self.run(port, Direction::Write, memory, &runs);
        for Spot { drive, part, .. } in runs.iter().map(|run| run[0].0) {
            self.shard(drive).unsynced[part as usize].store(true, SeqCst);
        }
        Ok(failed?.into_iter().map(|(run, error)| (run[0].0.drive, error)).collect())
    }

    /// Does `work` on each live shard, by the rules of [`write`](Self::write).
    pub(super) fn change(&self, work: impl Fn(&Shard<D>) -> Result<()>) -> Result<()> {
        let results = self.live().map(|(drive, shard)| {
            shard.unsynced.iter().for_each(|unsynced| unsynced.store(true, SeqCst));
            work(shard).err().map(|error| (drive, error))
        });
        self.judge(results.flatten().collect())
    }

    pub(super) fn judge(&self, failures: Vec<(usize, Error)>) -> Result<()> {
        let mut shortage = Ok(());
        for (drive, error) in failures {
            if is_shortage(&error) { shortage = Err(error) } else { self.evict(drive, &error) }
        }
        shortage.and_then(|()| self.expect_quorum())
    }

    /// Makes all completed writes durable on every shard that is live afterwards.
    pub(super) fn sync(&self) -> Result<()> {
        let _open = self.keep_open()?;
        let failures = self.on_each(|shard| {
            let files = shard.files.iter().zip(&shard.unsynced);
            let mut unsynced = files.filter(|(_, unsynced)| unsynced.swap(false, SeqCst));
            unsynced.try_for_each(|(file, _)| file.sync())
        });
        // The kernel forgets what it has failed to write back, so even a lack of space evicts.
        failures.iter().for_each(|(drive, error)| self.evict(*drive, error));
        self.expect_quorum()
    }

    pub(super) fn sync_with_names(&self) -> Result<()> {
        self.sync()?;
        self.judge(self.on_each(|shard| shard.files.iter().try_for_each(File::sync_name)))
    }

    /// Holds the live shards' descriptors. Running out of those says nothing against a drive.
    pub(super) fn keep_open(&self) -> Result<Vec<Arc<dyn Send + Sync>>> {
        let kept = self.live().flat_map(|(_, shard)| shard.files().iter().map(File::keep_open));
        kept.filter(|kept| kept.as_ref().err().is_none_or(is_shortage)).collect()
    }

    /// Does slow `work` on all live shards at once, and says which failed.
    fn on_each(&self, work: impl Fn(&Shard<D>) -> Result<()> + Sync) -> Vec<(usize, Error)> {
        let live: Vec<_> = self.live().collect();
        let results = self.array.disk.each(&live, |one| work(one.1));
        live.iter().zip(results).filter_map(|(one, result)| Some((one.0, result.err()?))).collect()
    }

    fn shard(&self, drive: usize) -> &Shard<D> {
        self.all[drive].as_ref().expect("only present shards are addressed")
    }

    fn run<'m>(
        &self,
        port: &mut D::Port,
        direction: Direction,
        memory: &mut Pages,
        runs: &[&'m [Move]],
    ) -> Result<Vec<(&'m [Move], Error)>> {
        let geometry = &self.array.geometry;
        let block = |run: &&[Move]| {
            let (spot, first) = run[0];
            Block {
                drive: spot.drive,
                file: self.shard(spot.drive).file(spot.part),
                offset: geometry.bytes(spot.sector),
                bytes: first * geometry.sector..(first + run.len()) * geometry.sector,
            }
        };
        let results = D::run(port, direction, memory, &runs.iter().map(block).collect::<Vec<_>>())?;
        Ok(runs
            .iter()
            .zip(results)
            .filter_map(|(run, result)| Some((*run, result.err()?)))
            .collect())
    }
}

fn follows(&(spot, cell): &Move, next: &Move) -> bool {
    *next == (Spot { sector: spot.sector + 1, ..spot }, cell + 1)
}
