//! The storage traits on real drives. Each drive is a folder `erasure` in a granted directory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tutti_drives::{
    BlockingQueue, Caching, Directory, DrivePath, FileTable, QueueFactory, ResolverSlice, if_found,
};
use tutti_sdk::{Code, Direction, Result};

use super::drive_locks::DriveLocks;
use crate::format::CATALOG;
use crate::geometry::SECTOR_BYTES;
use crate::storage::{BlockTransfer, Drive, File, FileKind, LockMode, Pages, Storage};

const FOLDER: &str = "erasure";
const LABEL: &str = "erasure/label";
const NEXT_LABEL: &str = "erasure/label.new";
const LOCKS: &str = "erasure/locks";
const OBJECTS: &str = "erasure/objects/";
const LABEL_BYTES_MAX: u64 = 1 << 20;

pub(super) type ShardFile = Arc<tutti_drives::File>;

pub(super) struct Directories {
    slices: Vec<ResolverSlice>,
    attached: Mutex<Vec<Option<Arc<DriveDirectory>>>>,
    /// Each directory's identity at start-up, which tells an emptied drive from an unmounted one.
    fingerprints: Vec<Option<String>>,
    files: FileTable,
    io: QueueFactory,
}

impl Directories {
    pub(super) fn new(slices: Vec<ResolverSlice>) -> Result<Self> {
        let (attached, files) = (Mutex::new(vec![None; slices.len()]), FileTable::default());
        let fingerprints = slices.iter().map(fingerprint).collect();
        Ok(Self { slices, attached, fingerprints, files, io: QueueFactory::on_threads()? })
    }

    /// Removes world access from the set's files on each drive that is there.
    pub(super) fn remove_world_access(&self) {
        let drives = (0..self.slices.len()).flat_map(|index| self.attach(index));
        drives.for_each(|drive| drive.remove_world_access());
    }

    /// The index of the drive whose directory is `path`, which may be relative or go through links.
    pub(super) fn index_of(&self, path: &Path) -> Result<usize> {
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let wanted = real(path);
        let is_wanted = |slice: &ResolverSlice| {
            let paths = [&slice.view_path, &slice.backing_mount_path];
            wanted.is_some() && paths.iter().any(|path| real(path) == wanted)
        };
        self.slices.iter().position(is_wanted).ok_or_else(|| {
            let names: Vec<_> =
                (0..self.slices.len()).map(|index| self.drive_name(index)).collect();
            Code::InvalidArgument.error(format!(
                "{} is not one of this backend's drives; name one of {}",
                path.display(),
                names.join(", ")
            ))
        })
    }
}

fn fingerprint(slice: &ResolverSlice) -> Option<String> {
    Directory::open(slice, &FileTable::default()).ok()?.view.fingerprint().ok()
}

impl Storage for Directories {
    type Drive = DriveDirectory;
    type File = ShardFile;
    type IoQueue = BlockingQueue;

    fn drive_name(&self, index: usize) -> String {
        match &self.slices[index].view_path {
            path if path.as_os_str().is_empty() => format!("drive {index}"),
            path => path.display().to_string(),
        }
    }

    fn attach(&self, index: usize) -> Result<Arc<DriveDirectory>> {
        let directory = Directory::open(&self.slices[index], &self.files)?;
        let locks = directory.resolve(LOCKS)?;
        let known = &mut self.attached.lock()[index];
        // Reuse the attached drive, and so its locks, only while its lock file is still in place.
        known.take_if(|old| !old.locks.lock().as_ref().is_some_and(|open| open.is_at(&locks)));
        let files = self.files.clone();
        let new = || Arc::new(DriveDirectory { directory, files, locks: Mutex::default() });
        Ok(known.get_or_insert_with(new).clone())
    }

    fn directories_are_unchanged(&self) -> bool {
        let mut pairs = self.slices.iter().zip(&self.fingerprints);
        pairs.all(|(slice, first)| first.is_some() && fingerprint(slice) == *first)
    }

    fn new_queue(&self) -> Result<BlockingQueue> {
        self.io.blocking_queue()
    }

    fn transfer(
        queue: &mut BlockingQueue,
        direction: Direction,
        memory: &mut Pages,
        commands: &[BlockTransfer<'_, ShardFile>],
    ) -> Result<Vec<Result<()>>> {
        queue.run(direction, memory, commands)
    }

    fn map_parallel(count: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Vec<Result<()>> {
        tutti_os::parallel::map(count, count, work)
    }

    fn random(&self) -> Result<u64> {
        tutti_os::random()
    }
}

pub(super) struct DriveDirectory {
    directory: Directory,
    files: FileTable,
    /// Opened at the first lock, so that merely reading a label creates no file.
    locks: Mutex<Option<DriveLocks>>,
}

impl DriveDirectory {
    fn shard_path(&self, object: u64, kind: FileKind) -> Result<DrivePath> {
        let extension = if kind == FileKind::Data { "data" } else { "meta" };
        self.directory.resolve(&format!("{OBJECTS}{object:016x}.{extension}"))
    }

    fn remove_world_access(&self) {
        self.directory.folder(FOLDER).iter().for_each(DrivePath::remove_world_access);
    }

    /// Reopens `file` through the page cache if direct I/O needs blocks larger than a sector.
    fn for_sectors(&self, file: ShardFile) -> Result<ShardFile> {
        match file.takes_multiples_of(SECTOR_BYTES) {
            true => Ok(file),
            false => self.files.open(file.path(), Caching::Buffered),
        }
    }
}

impl Drive for DriveDirectory {
    type File = ShardFile;

    fn label(&self) -> Result<Option<Vec<u8>>> {
        let opened = self.files.open(self.directory.resolve(LABEL)?, Caching::Buffered);
        let Some(file) = if_found(opened)? else { return Ok(None) };
        let mut bytes = vec![0; file.known_size().min(LABEL_BYTES_MAX) as usize];
        Ok(Some(file.read_record(&mut bytes)?.to_vec()))
    }

    fn set_label(&self, label: &[u8]) -> Result<()> {
        self.files.replace(
            &self.directory.resolve(LABEL)?,
            &self.directory.resolve(NEXT_LABEL)?,
            label,
        )
    }

    fn lock(&self, object: u64, mode: LockMode) -> Result<bool> {
        let mut locks = self.locks.lock();
        if locks.is_none() {
            // The drive may have been absent when start-up did this.
            self.remove_world_access();
            let catalog = self.shard_path(CATALOG, FileKind::Data)?;
            let lock_file = self.directory.resolve(LOCKS)?;
            *locks = Some(DriveLocks::open(lock_file, catalog, self.directory.view.read_only)?);
        }
        locks.as_mut().expect("it was just set").set(object, mode)
    }

    fn open(&self, object: u64, kind: FileKind) -> Result<ShardFile> {
        self.for_sectors(self.files.open(self.shard_path(object, kind)?, Caching::Direct)?)
    }

    fn create(&self, object: u64, kind: FileKind) -> Result<ShardFile> {
        self.for_sectors(self.files.create(self.shard_path(object, kind)?, 0, Caching::Direct)?)
    }

    fn remove(&self, object: u64, kind: FileKind) -> Result<()> {
        self.files.remove(&self.shard_path(object, kind)?)
    }

    fn objects(&self) -> Result<Vec<u64>> {
        let id = |entry: tutti_sdk::Entry| {
            let (id, extension) = entry.name.strip_prefix(OBJECTS)?.split_once('.')?;
            u64::from_str_radix(id, 16).ok().filter(|_| matches!(extension, "data" | "meta"))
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

    /// A deleted file still accepts writes and syncs but keeps nothing, so its sync must fail.
    fn sync(&self) -> Result<()> {
        self.sync_data()?;
        if !self.is_unlinked() {
            return Ok(());
        }
        Err(Code::DataLoss.error(format!(
            "{} was deleted while in use; run `tutti status` for the remedy",
            self.path()
        )))
    }

    fn sync_name(&self) -> Result<()> {
        self.path().sync_name()
    }
}
