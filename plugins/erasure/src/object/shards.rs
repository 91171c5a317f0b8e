//! An object's files on each drive: batched I/O, syncs, and the eviction of drives that fail.
//!
//! A shard is *present* if it is open, *live* if it also takes writes, and otherwise *dead*.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tutti_sdk::{Direction, Error, Result};

use crate::array::{Array, Counter};
use crate::geometry::SectorAddress;
use crate::members::Members;
use crate::storage::{BlockTransfer, File, FileKind, Pages, Storage, is_shortage};

/// One sector to transfer: its address, and its index among the sectors of the batch's memory.
pub(super) type SectorIo = (SectorAddress, usize);

pub(super) struct Shard<S: Storage> {
    pub(super) files: [S::File; 2],
    unsynced: [AtomicBool; 2],
    /// A write or a sync has failed, so it gets no more. Reads are verified, and so still safe.
    evicted: AtomicBool,
    /// The header slot that may be overwritten. The other one holds this shard's newest header.
    pub(super) spare_slot: AtomicU64,
}

impl<S: Storage> Shard<S> {
    fn open(file: impl Fn(FileKind) -> Result<S::File>) -> Result<Self> {
        Ok(Self {
            files: [file(FileKind::Data)?, file(FileKind::Meta)?],
            // A killed process may have left unsynced writes in these files.
            unsynced: [true.into(), true.into()],
            evicted: false.into(),
            spare_slot: 0.into(),
        })
    }

    pub(super) fn file(&self, kind: FileKind) -> &S::File {
        &self.files[kind as usize]
    }
}

pub(super) struct Shards<S: Storage> {
    pub(super) array: Arc<Array<S>>,
    /// By drive.
    pub(super) all: Vec<Option<Shard<S>>>,
}

impl<S: Storage> Shards<S> {
    /// Gets each member's files from `file`. A drive that fails is left out, but a shortage fails.
    pub(super) fn open(
        members: &Members<S>,
        file: impl Fn(&S::Drive, FileKind) -> Result<S::File>,
    ) -> Result<Self> {
        let open = |drive: &S::Drive| Shard::open(|kind| file(drive, kind));
        let all = members.drives.iter().map(|drive| match drive.as_deref().map(open) {
            Some(Err(error)) if is_shortage(&error) => Err(error),
            opened => Ok(opened.and_then(Result::ok)),
        });
        Ok(Self { array: members.array.clone(), all: all.collect::<Result<_>>()? })
    }

    pub(super) fn present(&self) -> impl Iterator<Item = (usize, &Shard<S>)> {
        self.all.iter().enumerate().filter_map(|(drive, shard)| Some((drive, shard.as_ref()?)))
    }

    pub(super) fn is_live(&self, drive: usize) -> bool {
        self.all[drive].as_ref().is_some_and(|shard| !shard.evicted.load(SeqCst))
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (usize, &Shard<S>)> {
        self.present().filter(|&(drive, _)| self.is_live(drive))
    }

    pub(super) fn dead(&self) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(|&drive| !self.is_live(drive))
    }

    pub(super) fn evict(&self, drive: usize, cause: &Error) {
        if self.all[drive].as_ref().is_some_and(|shard| !shard.evicted.swap(true, SeqCst)) {
            self.array.add(Counter::EvictedShards, 1);
            let drive = self.array.storage.drive_name(drive);
            tracing::warn!("an object no longer writes to {drive}: {cause}");
        }
    }

    /// Fails unless at least N shards are live.
    pub(super) fn check_quorum(&self) -> Result<()> {
        if self.dead().count() <= self.array.geometry.parity {
            return Ok(());
        }
        Err(self.array.loss_error("the object", self.dead()))
    }

    /// Reads from present shards, and returns the sectors that failed, sorted.
    pub(super) fn read(
        &self,
        queue: &mut S::IoQueue,
        memory: &mut Pages,
        mut ios: Vec<SectorIo>,
    ) -> Result<Vec<SectorIo>> {
        ios.sort_unstable();
        let runs: Vec<_> = ios.chunk_by(is_adjacent).collect();
        let mut failed = self.transfer(queue, Direction::Read, memory, &runs)?;
        // One bad sector fails its whole command, so retry singly to save its neighbours.
        if failed.iter().any(|(run, _)| run.len() > 1) {
            let singles: Vec<_> = failed.iter().flat_map(|(run, _)| run.chunks(1)).collect();
            failed = self.transfer(queue, Direction::Read, memory, &singles)?;
        }
        match failed.iter().find(|(_, error)| is_shortage(error)) {
            Some((_, shortage)) => Err(shortage.clone()),
            None => Ok(failed.iter().map(|(run, _)| run[0]).collect()),
        }
    }

    /// Writes to the live shards, and handles failures with [`evict_failed`](Self::evict_failed).
    pub(super) fn write(
        &self,
        queue: &mut S::IoQueue,
        memory: &mut Pages,
        ios: Vec<SectorIo>,
    ) -> Result<()> {
        self.evict_failed(self.try_write(queue, memory, ios)?)
    }

    /// Writes to the live shards, and returns the drives that failed without evicting them.
    pub(super) fn try_write(
        &self,
        queue: &mut S::IoQueue,
        memory: &mut Pages,
        mut ios: Vec<SectorIo>,
    ) -> Result<Vec<(usize, Error)>> {
        ios.retain(|(address, _)| self.is_live(address.drive));
        ios.sort_unstable();
        let runs: Vec<_> = ios.chunk_by(is_adjacent).collect();
        let failed = self.transfer(queue, Direction::Write, memory, &runs);
        // Set the flags after the write, so that a concurrent sync cannot clear them too early.
        for SectorAddress { drive, kind, .. } in runs.iter().map(|run| run[0].0) {
            self.shard(drive).unsynced[kind as usize].store(true, SeqCst);
        }
        Ok(failed?.into_iter().map(|(run, error)| (run[0].0.drive, error)).collect())
    }

    /// Applies `change` to one file of each live shard, and handles failures as a write does.
    pub(super) fn modify(
        &self,
        kind: FileKind,
        change: impl Fn(&S::File) -> Result<()>,
    ) -> Result<()> {
        let results = self.live().map(|(drive, shard)| {
            shard.unsynced.iter().for_each(|unsynced| unsynced.store(true, SeqCst));
            change(shard.file(kind)).err().map(|error| (drive, error))
        });
        self.evict_failed(results.flatten().collect())
    }

    /// Gives the data files the length for an object of `size` bytes.
    pub(super) fn resize_data(&self, size: u64) -> Result<()> {
        self.modify(FileKind::Data, |file| file.resize(self.array.geometry.shard_bytes(size)))
    }

    /// Frees `sectors` of each live shard. Errors are ignored, as they only waste space.
    pub(super) fn free(&self, kind: FileKind, sectors: Range<u64>) {
        let geometry = &self.array.geometry;
        let bytes = geometry.bytes(sectors.start)..geometry.bytes(sectors.end);
        self.live().for_each(|(_, shard)| drop(shard.file(kind).free(bytes.clone())));
    }

    /// Frees one row's home sector on one drive, as [`free`](Self::free) does.
    pub(super) fn free_home(&self, drive: usize, row: u64) {
        let bytes = self.array.geometry.bytes(row)..self.array.geometry.bytes(row + 1);
        if self.is_live(drive) {
            let _ = self.shard(drive).file(FileKind::Data).free(bytes);
        }
    }

    /// Evicts the drives that failed. One that is only full stays live, and fails the call instead.
    pub(super) fn evict_failed(&self, failures: Vec<(usize, Error)>) -> Result<()> {
        let mut shortage = Ok(());
        for (drive, error) in failures {
            if is_shortage(&error) { shortage = Err(error) } else { self.evict(drive, &error) }
        }
        shortage.and_then(|()| self.check_quorum())
    }

    /// Makes all completed writes durable on every shard that is live afterwards.
    pub(super) fn sync(&self) -> Result<()> {
        let _open = self.keep_open()?;
        let failures = self.for_each_live(|shard| {
            let files = shard.files.iter().zip(&shard.unsynced);
            let mut unsynced = files.filter(|(_, unsynced)| unsynced.swap(false, SeqCst));
            unsynced.try_for_each(|(file, _)| file.sync())
        });
        // Linux drops the pages that it failed to write back, so here even a lack of space evicts.
        failures.iter().for_each(|(drive, error)| self.evict(*drive, error));
        self.check_quorum()
    }

    pub(super) fn sync_with_names(&self) -> Result<()> {
        self.sync()?;
        let failures = self.for_each_live(|shard| shard.files.iter().try_for_each(File::sync_name));
        self.evict_failed(failures)
    }

    /// Pins the live shards' descriptors. It fails only for a shortage, and not for a bad drive.
    pub(super) fn keep_open(&self) -> Result<Vec<Arc<dyn Send + Sync>>> {
        let kept = self.live().flat_map(|(_, shard)| shard.files.iter().map(File::keep_open));
        kept.filter(|kept| kept.as_ref().err().is_none_or(is_shortage)).collect()
    }

    /// Runs blocking `work` on all live shards concurrently, and returns the drives that failed.
    fn for_each_live(&self, work: impl Fn(&Shard<S>) -> Result<()> + Sync) -> Vec<(usize, Error)> {
        let live: Vec<_> = self.live().collect();
        let results = S::map_parallel(live.len(), &|index| work(live[index].1));
        live.iter().zip(results).filter_map(|(one, result)| Some((one.0, result.err()?))).collect()
    }

    fn shard(&self, drive: usize) -> &Shard<S> {
        self.all[drive].as_ref().expect("only present shards are addressed")
    }

    /// Issues one command for each run of adjacent sectors, and returns the runs that failed.
    fn transfer<'m>(
        &self,
        queue: &mut S::IoQueue,
        direction: Direction,
        memory: &mut Pages,
        runs: &[&'m [SectorIo]],
    ) -> Result<Vec<(&'m [SectorIo], Error)>> {
        let geometry = &self.array.geometry;
        let command = |run: &&[SectorIo]| {
            let (address, first) = run[0];
            BlockTransfer {
                drive: address.drive,
                file: self.shard(address.drive).file(address.kind),
                offset: geometry.bytes(address.sector),
                bytes: first * geometry.sector..(first + run.len()) * geometry.sector,
            }
        };
        let commands: Vec<_> = runs.iter().map(command).collect();
        let results = runs.iter().zip(S::transfer(queue, direction, memory, &commands)?);
        Ok(results.filter_map(|(run, result)| Some((*run, result.err()?))).collect())
    }
}

fn is_adjacent(&(address, index): &SectorIo, next: &SectorIo) -> bool {
    *next == (SectorAddress { sector: address.sector + 1, ..address }, index + 1)
}
