//! The output directory, with `sealed/NAME` and `cache/NAME/` for each sector.
//!
//! `files` says what a sector's files are. They are written in a hidden directory by `staged`, and
//! renamed once they are durable. `existing` decides whether files that are there already are the
//! job's own, and a `receipt` vouches for those of a job that has not ended.

mod existing;
mod files;
mod receipt;
mod staged;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) use files::{Commitments, SectorFiles, Tree};
pub(crate) use receipt::{Receipt, data_version};
use rustix::fs::{CWD, RenameFlags, renameat_with};
pub(crate) use staged::StagedSector;
use tutti::{Code, Error, Result};
use tutti_cli_common::output::{log, plural};
use tutti_os::access::Access;
use tutti_os::lock::FileLock;
use tutti_porep::{Graph, Proof, sha256};

use crate::batch::Replica;
use crate::job::Sector;

/// The byte of the directory that every run has a shared lock on. Each sector has another.
const IN_USE: Range<u64> = 0..1;

/// A sector's replica and its cache directory.
pub(crate) struct SectorPaths {
    pub(crate) sealed: PathBuf,
    pub(crate) cache: PathBuf,
}

impl SectorPaths {
    fn staged(directory: &Path) -> Self {
        Self { sealed: directory.join("sealed"), cache: directory.join("cache") }
    }
}

pub(crate) struct Output {
    pub(crate) root: PathBuf,
    pub(crate) files: SectorFiles,
    access: Access,
    lock: FileLock,
}

fn cannot(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::io(format_args!("cannot {action} {}", path.display()), &error)
}

fn sync_directory(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| directory.sync_all()).map_err(cannot("sync", path))
}

/// The byte of a directory that a run locks while it works on the thing of this name.
pub(crate) fn lock_byte(name: &[u8]) -> Range<u64> {
    let byte = IN_USE.end + (u64::from_le_bytes(sha256(&[name]).as_chunks().0[0]) >> 2);
    byte..byte + 1
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// It is outside `sealed` and `cache`, where Lotus refuses any name that is not a sector's.
fn staging(root: &Path, sector: &Sector) -> PathBuf {
    root.join(format!(".{}.partial", sector.name()))
}

impl Output {
    /// The space that `sectors` need in `root`, or `None` if an earlier run may have begun them.
    pub(crate) fn new_bytes(root: &Path, proof: &Proof, sectors: &[Sector]) -> Option<u64> {
        let is_begun = |sector: &Sector| {
            let cache = root.join("cache").join(sector.name());
            [cache, staging(root, sector), Receipt::path(root, sector)].iter().any(|it| exists(it))
        };
        let bytes = sectors.len() as u64 * SectorFiles::new(proof).bytes();
        (!sectors.iter().any(is_begun)).then_some(bytes)
    }

    /// Creates the directory, and keeps other runs away from these sectors' names in it.
    pub(crate) fn open(root: &Path, proof: &Proof, sectors: &[Sector]) -> Result<Self> {
        fs::create_dir_all(root).map_err(cannot("create", root))?;
        let root = std::path::absolute(root).map_err(cannot("find", root))?;
        let access = Access::of_directory(&root).map_err(cannot("open", &root))?;
        let lock = FileLock::open(|| File::open(&root)).map_err(cannot("open", &root))?;
        lock.try_share(&IN_USE).map_err(cannot("lock", &root))?;
        for name in sectors.iter().map(Sector::name) {
            if !lock.try_share_alone(&lock_byte(name.as_bytes())).map_err(cannot("lock", &root))? {
                return Err(Code::Busy.error(format!(
                    "another run is sealing {name} into {}; wait for it, or stop it",
                    root.display()
                )));
            }
        }
        let output = Self { root, files: SectorFiles::new(proof), access, lock };
        for name in ["sealed", "cache"] {
            let path = output.make_directory(name)?;
            // Linux compares a rename's mounts before it looks for the name, so this moves nothing.
            let probe = fs::rename(output.root.join(".absent"), path.join(".absent"));
            let device = fs::metadata(&path).map_err(cannot("open", &path))?.dev();
            if device != output.lock.identity().0
                || probe.is_err_and(|error| error.kind() == ErrorKind::CrossesDevices)
            {
                return Err(Code::Unsupported.error(format!(
                    "{} is on another filesystem or mount, so sectors cannot be renamed into it; \
                     choose an --out that is all on one",
                    path.display()
                )));
            }
        }
        sync_directory(&output.root)?;
        Ok(output)
    }

    fn make_directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        match self.access.create_directory(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(path),
            made => made.map(|()| path.clone()).map_err(cannot("create", &path)),
        }
    }

    /// Makes the directory for layers that have no other place.
    pub(crate) fn scratch(&self) -> Result<PathBuf> {
        self.make_directory(".layers")
    }

    pub(crate) fn paths(&self, sector: &Sector) -> SectorPaths {
        let path = |kind| self.root.join(kind).join(sector.name());
        SectorPaths { sealed: path("sealed"), cache: path("cache") }
    }

    /// Sets the sector's commitments if it has been sealed, or fails if another's files have its name.
    /// What a killed run left of it is removed.
    pub(crate) fn find(&self, replica: &Replica<'_>, graph: &Graph) -> Result<()> {
        let (paths, staging) = (self.paths(replica.sector), staging(&self.root, replica.sector));
        let staged = SectorPaths::staged(&staging);
        let check = |paths: &SectorPaths| existing::check(&self.files, paths, replica, graph);
        // A run was killed between its two renames. Nothing vouches for the staged replica since
        // then, so undo the first.
        if exists(&paths.cache) && !exists(&paths.sealed) && !exists(&staged.cache) {
            let halves = SectorPaths { sealed: staged.sealed, cache: paths.cache.clone() };
            if check(&halves).is_ok() {
                fs::rename(&paths.cache, staged.cache).map_err(cannot("move", &paths.cache))?;
            }
        }
        let found = match replica.commitments.get() {
            Some(known) => self.check_received(replica.sector, known),
            None if !exists(&paths.sealed) && !exists(&paths.cache) => Ok(()),
            None => check(&paths).map(|found| _ = replica.commitments.set(found)),
        };
        found.map_err(|cause| {
            let path = if exists(&paths.sealed) { &paths.sealed } else { &paths.cache };
            Code::AlreadyExists.error(format!(
                "{} exists, and cannot be confirmed as this job's sector: {cause}; use another \
                 sector_id or --out, or remove it if it is of no use",
                path.display()
            ))
        })?;
        if exists(&staging) {
            fs::remove_dir_all(&staging).map_err(cannot("remove", &staging))?;
        }
        Ok(())
    }

    /// A sector with a receipt may have gone, but no other may have its name.
    fn check_received(&self, sector: &Sector, known: &Commitments) -> Result<(), String> {
        let paths = self.paths(sector);
        if existing::read_p_aux(&paths.cache).is_ok_and(|found| found != *known) {
            return Err("it has other commitments".into());
        }
        if !exists(&paths.sealed) || !exists(&paths.cache) {
            let (name, receipt) = (sector.name(), Receipt::path(&self.root, sector));
            let remedy = format!("to seal it again, remove {}", receipt.display());
            log("warning", &format!("{name} was sealed, and has been moved since; {remedy}"));
        }
        Ok(())
    }

    /// Names the staging directories of other jobs that no run is using, as they hold much space.
    pub(crate) fn warn_of_leftovers(&self) {
        let names =
            fs::read_dir(&self.root).into_iter().flatten().flatten().map(|it| it.file_name());
        let is_abandoned = |name: &std::ffi::OsString| {
            let sector =
                name.to_str().and_then(|it| it.strip_prefix('.')?.strip_suffix(".partial"));
            let is_locked = |it: &str| self.lock.is_held_by_another(&lock_byte(it.as_bytes()));
            sector.is_some_and(|sector| is_locked(sector).is_ok_and(|is_locked| !is_locked))
        };
        if let count @ 1.. = names.filter(is_abandoned).count() {
            let (root, sectors) = (self.root.display(), plural(count, "unfinished sector"));
            let remedy = "finish that job, or remove the hidden `.NAME.partial` directories";
            log("warning", &format!("{root} has {sectors} of another job; {remedy}"));
        }
    }

    /// Call it once the job's report has been printed.
    pub(crate) fn remove_receipts(&self, sectors: &[Sector]) {
        sectors.iter().for_each(|sector| _ = fs::remove_file(Receipt::path(&self.root, sector)));
    }

    /// Creates a sector's files under hidden names, and reserves their space.
    pub(crate) fn stage(&self, sector: &Sector) -> Result<StagedSector> {
        StagedSector::create(
            self.files,
            staging(&self.root, sector),
            self.paths(sector),
            self.access,
        )
    }

    /// Makes a sector's files durable, and then gives them their names. The replica comes last, so
    /// once it is there the whole sector is.
    pub(crate) fn publish(
        &self,
        replica: &Replica<'_>,
        files: &StagedSector,
        commitments: Commitments,
    ) -> Result<()> {
        let (from, to) = files.finish(&commitments)?;
        // A plain rename replaces only a directory that is empty.
        fs::rename(&from.cache, &to.cache).map_err(cannot("create", &to.cache))?;
        let named = sync_directory(&self.root.join("cache")).and_then(|()| {
            rename_new(&from.sealed, &to.sealed).map_err(cannot("create", &to.sealed))
        });
        if named.is_err() {
            let _ = fs::rename(&to.cache, &from.cache);
        }
        named.and_then(|()| sync_directory(&self.root.join("sealed")))?;
        replica.commitments.get_or_init(|| commitments);
        let Replica { sector, data_version, comm_d, .. } = *replica;
        Receipt { data_version, comm_d, commitments }.write(&self.root, &self.files.proof, sector)
    }
}

/// Gives a file a name that must not be taken. NFS has no such rename, but has links.
fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        Err(rustix::io::Errno::INVAL) => fs::hard_link(from, to),
        renamed => Ok(renamed?),
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.lock.is_held_by_another(&IN_USE).is_ok_and(|is_in_use| !is_in_use) {
            // This fails if it holds layers to resume from.
            let _ = fs::remove_dir(self.root.join(".layers"));
        }
    }
}
