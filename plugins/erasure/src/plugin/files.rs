//! Real drives: a folder `erasure` in each granted directory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tutti_drives::{Batcher, Caching, Directory, DrivePath, Files, Io, ResolverSlice};
use tutti_sdk::{Code, Direction, Result};

use super::drive_locks::DriveLocks;
use crate::disk::{Block, Disk, Drive, File, LockMode, Pages, Part};
use crate::geometry::SECTOR_BYTES;
use crate::object::CATALOG;

const FOLDER: &str = "erasure";
const LABEL: &str = "erasure/label";
const NEXT_LABEL: &str = "erasure/label.new";
const LOCKS: &str = "erasure/locks";
const OBJECTS: &str = "erasure/objects/";
const LABEL_BYTES_MAX: u64 = 1 << 20;

pub(super) type ShardFile = Arc<tutti_drives::File>;

pub(super) struct Directories {
    slices: Vec<ResolverSlice>,
    attached: Mutex<Vec<Option<Arc<Folder>>>>,
    /// What tells each drive's directory, as it was at the start, from any other at its path.
    fingerprints: Vec<Option<String>>,
    files: Arc<Files>,
    io: Io,
}

impl Directories {
    pub(super) fn new(slices: Vec<ResolverSlice>) -> Result<Self> {
        let attached = Mutex::new(vec![None; slices.len()]);
        let fingerprints = slices.iter().map(fingerprint).collect();
        Ok(Self { slices, attached, fingerprints, files: Files::new(), io: Io::on_threads()? })
    }

    /// Removes world access from the set's files on each drive that is there.
    pub(super) fn tighten(&self) {
        (0..self.slices.len()).flat_map(|index| self.attach(index)).for_each(|one| one.tighten());
    }

    /// The index of the drive whose directory is `path`, however that is spelt.
    pub(super) fn index_of(&self, path: &Path) -> Result<usize> {
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let wanted = real(path);
        let is_wanted = |slice: &ResolverSlice| {
            wanted.is_some()
                && [&slice.view_path, &slice.backing_mount_path]
                    .map(|path| real(path))
                    .contains(&wanted)
        };
        self.slices.iter().position(is_wanted).ok_or_else(|| {
            let names: Vec<_> = (0..self.slices.len()).map(|index| self.name(index)).collect();
            Code::InvalidArgument.error(format!(
                "{} is not one of this backend's drives; name one of {}",
                path.display(),
                names.join(", ")
            ))
        })
    }
}

fn fingerprint(slice: &ResolverSlice) -> Option<String> {
    Directory::open(slice).and_then(|directory| directory.fingerprint()).ok()
}

impl Disk for Directories {
    type Drive = Folder;
    type File = ShardFile;
    type Port = Batcher;

    fn name(&self, index: usize) -> String {
        match &self.slices[index].view_path {
            path if path.as_os_str().is_empty() => format!("drive {index}"),
            path => path.display().to_string(),
        }
    }

    fn attach(&self, index: usize) -> Result<Arc<Folder>> {
        let directory = Directory::open_for(&self.slices[index], &self.files)?;
        let locks = directory.place(LOCKS)?;
        let known = &mut self.attached.lock()[index];
        known
            .take_if(|known| !known.locks.lock().as_ref().is_some_and(|table| table.is_at(&locks)));
        let new =
            || Arc::new(Folder { directory, files: self.files.clone(), locks: Mutex::default() });
        Ok(known.get_or_insert_with(new).clone())
    }

    fn has_its_first_directories(&self) -> bool {
        let mut pairs = self.slices.iter().zip(&self.fingerprints);
        pairs.all(|(slice, first)| first.is_some() && fingerprint(slice) == *first)
    }

    fn port(&self) -> Result<Batcher> {
        self.io.batcher()
    }

    fn run(
        port: &mut Batcher,
        direction: Direction,
        memory: &mut Pages,
        blocks: &[Block<'_, ShardFile>],
    ) -> Result<Vec<Result<()>>> {
        let blocks = blocks.iter().map(|Block { drive, file, offset, bytes }| {
            tutti_drives::Block { drive: *drive, file, offset: *offset, bytes: bytes.clone() }
        });
        port.run(direction, memory, &blocks.collect::<Vec<_>>())
    }

    fn each<T: Sync>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<()> + Sync,
    ) -> Vec<Result<()>> {
        tutti_os::parallel::map(items.len(), items.len(), |index| work(&items[index]))
    }

    fn random(&self) -> Result<u64> {
        tutti_os::random()
    }

    fn pause(&self) {
        // Rivals that waited equally long could keep meeting.
        std::thread::sleep(Duration::from_micros(500 + self.random().unwrap_or(0) % 1000));
    }
}

pub(super) struct Folder {
    directory: Directory,
    files: Arc<Files>,
    /// Opened at the first lock, so that looking at a directory puts nothing in it.
    locks: Mutex<Option<DriveLocks>>,
}

impl Folder {
    fn place(&self, object: u64, part: Part) -> Result<DrivePath> {
        let ending = if part == Part::Data { "data" } else { "meta" };
        self.directory.place(&format!("{OBJECTS}{object:016x}.{ending}"))
    }

    fn tighten(&self) {
        self.directory.folder(FOLDER).iter().for_each(DrivePath::tighten_folder);
    }

    /// Sectors go through the page cache where direct I/O needs larger blocks.
    fn for_sectors(&self, file: ShardFile) -> Result<ShardFile> {
        match file.takes_multiples_of(SECTOR_BYTES) {
            true => Ok(file),
            false => self.files.open_as(file.place(), Caching::Buffered),
        }
    }
}

impl Drive for Folder {
    type File = ShardFile;

    fn label(&self) -> Result<Option<Vec<u8>>> {
        let file = match self.files.open_as(self.directory.place(LABEL)?, Caching::Buffered) {
            Err(error) if error.code() == Code::NotFound => return Ok(None),
            file => file?,
        };
        let mut bytes = vec![0; file.known_size().min(LABEL_BYTES_MAX) as usize];
        Ok(Some(file.read_record(&mut bytes)?.to_vec()))
    }

    fn set_label(&self, label: &[u8]) -> Result<()> {
        let (next, place) = (self.directory.place(NEXT_LABEL)?, self.directory.place(LABEL)?);
        let _ = self.files.remove(&next);
        let file = self.files.create_as(next.clone(), 0, Caching::Buffered)?;
        file.write_record(label).and_then(|()| file.sync_data())?;
        self.files.rename(&next, &place)?;
        Files::sync_rename(&next, &place)
    }

    fn lock(&self, object: u64, hold: LockMode) -> Result<bool> {
        let mut locks = self.locks.lock();
        if locks.is_none() {
            // The drive may have been away at the start.
            self.tighten();
            let catalog = self.place(CATALOG, Part::Data)?;
            *locks = Some(DriveLocks::open(
                self.directory.place(LOCKS)?,
                catalog,
                self.directory.is_read_only(),
            )?);
        }
        locks.as_mut().expect("it was just set").set(object, hold)
    }

    fn open(&self, object: u64, part: Part) -> Result<ShardFile> {
        self.for_sectors(self.files.open(self.place(object, part)?)?)
    }

    fn create(&self, object: u64, part: Part) -> Result<ShardFile> {
        self.for_sectors(self.files.create(self.place(object, part)?, 0)?)
    }

    fn remove(&self, object: u64, part: Part) -> Result<()> {
        self.files.remove(&self.place(object, part)?)
    }

    fn objects(&self) -> Result<Vec<u64>> {
        let id = |entry: tutti_sdk::Entry| {
            let (id, ending) = entry.name.strip_prefix(OBJECTS)?.split_once('.')?;
            u64::from_str_radix(id, 16).ok().filter(|_| matches!(ending, "data" | "meta"))
        };
        Ok(self.directory.list(OBJECTS)?.into_iter().filter_map(id).collect())
    }
}

impl File for ShardFile {
    fn keep_open(&self) -> Result<Arc<dyn Send + Sync>> {
        tutti_drives::File::keep_open(self)
    }

    fn length(&self) -> Result<u64> {
        self.size()
    }

    fn resize(&self, bytes: u64) -> Result<()> {
        tutti_drives::File::resize(self, bytes)
    }

    fn reserve(&self, bytes: u64) -> Result<()> {
        if self.size()? < bytes {
            self.set_length(bytes)?;
        }
        tutti_drives::File::reserve(self, 0..bytes)
    }

    fn free(&self, bytes: Range<u64>) -> Result<()> {
        self.discard(bytes.start..bytes.end.min(self.size()?).max(bytes.start))
    }

    /// A file that was deleted still takes writes, but must not count among those that keep them.
    fn sync(&self) -> Result<()> {
        self.sync_data()?;
        if !self.is_unlinked() {
            return Ok(());
        }
        Err(Code::DataLoss.error(format!(
            "{} was deleted while in use; run `tutti status` for the remedy",
            self.place()
        )))
    }

    fn sync_name(&self) -> Result<()> {
        self.place().sync_name()
    }
}
