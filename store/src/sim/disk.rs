//! Drives in memory that know which of their bytes are durable, and that fail on request.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;
use tutti::{Code, Result};

const SECTOR_BYTES: usize = 512;

pub(super) struct Disk {
    drives: Vec<Drive>,
    /// Every file that has ever been made, by inode. One that is open outlives its name.
    files: Vec<File>,
    /// How many more changes the drives take before the process that makes them is killed.
    pub(super) changes_left: Option<u32>,
    pub(super) is_killed: bool,
    /// If set, writes succeed and change nothing.
    pub(super) drops_writes: bool,
    random: Rng,
}

#[derive(Default)]
struct Drive {
    names: BTreeMap<String, usize>,
    /// The names that a power cut is sure to keep, or may bring back.
    durable_names: BTreeMap<String, usize>,
    is_away: bool,
}

struct File {
    drive: usize,
    bytes: Vec<u8>,
    /// What each sector that has changed since the last flush held then.
    durable_sectors: BTreeMap<usize, [u8; SECTOR_BYTES]>,
}

impl Disk {
    pub(super) fn new(drives: usize, random: Rng) -> Self {
        let drives = (0..drives).map(|_| Drive::default()).collect();
        Self {
            drives,
            files: Vec::new(),
            changes_left: None,
            is_killed: false,
            drops_writes: false,
            random,
        }
    }

    pub(super) fn is_away(&self, drive: usize) -> bool {
        self.drives[drive].is_away
    }

    pub(super) fn set_away(&mut self, drive: usize, is_away: bool) {
        self.drives[drive].is_away = is_away;
    }

    pub(super) fn used_bytes(&self) -> u64 {
        let inodes = self.drives.iter().flat_map(|drive| drive.names.values());
        inodes.map(|&inode| self.files[inode].bytes.len() as u64).sum()
    }

    fn reach(&self, drive: usize) -> Result<()> {
        match self.is_killed || self.drives[drive].is_away {
            true => Err(Code::DeviceError.error("an injected fault")),
            false => Ok(()),
        }
    }

    /// Counts a change, which is made even if the process is killed during it.
    fn change(&mut self, drive: usize) -> Result<()> {
        self.reach(drive)?;
        self.is_killed = self.changes_left == Some(0);
        self.changes_left = self.changes_left.and_then(|left| left.checked_sub(1));
        Ok(())
    }

    pub(super) fn open(&self, drive: usize, name: &str) -> Result<usize> {
        self.reach(drive)?;
        self.drives[drive]
            .names
            .get(name)
            .copied()
            .ok_or_else(|| Code::NotFound.error("no such file"))
    }

    pub(super) fn list(&self, drive: usize) -> Result<Vec<(String, u64)>> {
        self.reach(drive)?;
        let names = self.drives[drive].names.iter();
        Ok(names
            .map(|(name, &inode)| (name.clone(), self.files[inode].bytes.len() as u64))
            .collect())
    }

    pub(super) fn create(&mut self, drive: usize, name: &str, size: u64) -> Result<usize> {
        if self.open(drive, name).is_ok() {
            return Err(Code::AlreadyExists.error("the file exists"));
        }
        self.change(drive)?;
        self.drives[drive].names.insert(name.into(), self.files.len());
        self.files.push(File {
            drive,
            bytes: vec![0; size as usize],
            durable_sectors: BTreeMap::new(),
        });
        Ok(self.files.len() - 1)
    }

    pub(super) fn remove(&mut self, drive: usize, name: &str, is_synced: bool) -> Result<()> {
        self.open(drive, name).and_then(|_| self.change(drive))?;
        self.drives[drive].names.remove(name);
        if is_synced && !self.is_killed {
            self.drives[drive].durable_names.remove(name);
        }
        self.reach(drive)
    }

    pub(super) fn size(&self, inode: usize) -> Result<u64> {
        self.reach(self.files[inode].drive).map(|()| self.files[inode].bytes.len() as u64)
    }

    pub(super) fn read(&self, inode: usize, range: Range<usize>) -> Result<&[u8]> {
        self.reach(self.files[inode].drive).map(|()| &self.files[inode].bytes[range])
    }

    /// A kill during a write leaves only some of it.
    pub(super) fn write(&mut self, inode: usize, offset: usize, mut bytes: &[u8]) -> Result<()> {
        let drive = self.files[inode].drive;
        self.change(drive)?;
        if self.drops_writes {
            return Ok(());
        }
        if self.is_killed {
            bytes = &bytes[..self.random.usize(..=bytes.len() / SECTOR_BYTES) * SECTOR_BYTES];
        }
        let file = &mut self.files[inode];
        for sector in offset / SECTOR_BYTES..(offset + bytes.len()).div_ceil(SECTOR_BYTES) {
            file.durable_sectors.entry(sector).or_insert(file.bytes.as_chunks().0[sector]);
        }
        file.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.reach(drive)
    }

    pub(super) fn flush(&mut self, inode: usize) -> Result<()> {
        let drive = self.files[inode].drive;
        self.change(drive).and_then(|()| self.reach(drive))?;
        self.files[inode].durable_sectors.clear();
        let Drive { names, durable_names, .. } = &mut self.drives[drive];
        durable_names
            .extend(names.iter().find(|it| *it.1 == inode).map(|(name, _)| (name.clone(), inode)));
        Ok(())
    }

    /// Undoes some of what is not durable: names, whole blocks, or single sectors.
    pub(super) fn cut_power(&mut self) {
        let (random, odds) = (&mut self.random, [1, 2, 2, 4, 16][self.files.len() % 5]);
        for Drive { names, durable_names, .. } in &mut self.drives {
            let all: BTreeSet<_> = names.keys().chain(durable_names.keys()).cloned().collect();
            for name in all.into_iter().filter(|_| random.u32(..odds) == 0) {
                match durable_names.get(&name) {
                    Some(&inode) => names.insert(name, inode),
                    None => names.remove(&name),
                };
            }
            durable_names.clone_from(names);
        }
        let sectors_together = if random.bool() { 8 } else { 1 };
        for file in &mut self.files {
            let mut decided = (usize::MAX, false);
            for (sector, durable) in std::mem::take(&mut file.durable_sectors) {
                if decided.0 != sector / sectors_together {
                    decided = (sector / sectors_together, random.u32(..odds) == 0);
                }
                if decided.1 {
                    file.bytes.as_chunks_mut().0[sector] = durable;
                }
            }
        }
    }
}
