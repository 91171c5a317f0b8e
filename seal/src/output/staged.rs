//! One sector's files while they are written.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use tutti::Result;
use tutti_os::access::{Access, NEW_FILE_MODE};
use tutti_porep::{NODE_BYTES, Node, Run};

use super::files::{Commitments, P_AUX, SectorFiles, T_AUX, Tree};
use super::{SectorPaths, cannot, sync_directory};

/// It stays open until it is synced, because Linux may forget a closed file's failed writeback.
struct OpenFile {
    file: File,
    path: PathBuf,
}

impl OpenFile {
    /// Reserving the space keeps the batch's many growing files from interleaving on the drive.
    fn create(path: PathBuf, bytes: u64, access: Access) -> Result<Self> {
        let create = || {
            let file =
                File::options().write(true).create_new(true).mode(NEW_FILE_MODE).open(&path)?;
            access.grant(&file)?;
            match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
                Ok(()) | Err(Errno::OPNOTSUPP) => Ok(file),
                Err(error) => Err(error.into()),
            }
        };
        let file = create().map_err(cannot("create", &path))?;
        Ok(Self { file, path })
    }

    fn write(&self, first_node: u64, bytes: &[u8]) -> Result<()> {
        let written = self.file.write_all_at(bytes, first_node * NODE_BYTES as u64);
        written.map_err(cannot("write", &self.path))
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(cannot("write", &self.path))
    }
}

/// A directory that is removed, with whatever it still holds, when this is dropped.
struct Staging(PathBuf);

impl Drop for Staging {
    fn drop(&mut self) {
        // If this fails, the next run removes it.
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub(crate) struct StagedSector {
    layout: SectorFiles,
    destination: SectorPaths,
    access: Access,
    sealed: OpenFile,
    cache: Vec<OpenFile>,
    /// It is last, so that the files are closed before they are removed.
    staging: Staging,
}

impl StagedSector {
    pub(super) fn create(
        layout: SectorFiles,
        directory: PathBuf,
        destination: SectorPaths,
        access: Access,
    ) -> Result<Self> {
        let make = |path: &Path| access.create_directory(path).map_err(cannot("create", path));
        make(&directory)?;
        let (paths, staging) = (SectorPaths::staged(&directory), Staging(directory));
        make(&paths.cache)?;
        let sealed = OpenFile::create(paths.sealed, layout.proof.sector_bytes(), access)?;
        let create =
            |(name, bytes)| OpenFile::create(paths.cache.join::<String>(name), bytes, access);
        let cache = layout.list().into_iter().map(create).collect::<Result<_>>()?;
        Ok(Self { layout, destination, access, sealed, cache, staging })
    }

    pub(crate) fn write_layer(&self, layer: usize, first_node: u64, labels: &[Node]) -> Result<()> {
        self.cache[layer - 1].write(first_node, labels.as_flattened())
    }

    pub(crate) fn write_sealed(&self, first_node: u64, nodes: &[Node]) -> Result<()> {
        self.sealed.write(first_node, nodes.as_flattened())
    }

    pub(crate) fn write_tree(&self, tree: Tree, run: &Run<'_>) -> Result<()> {
        let place = self.layout.locate(tree, run);
        place.map_or(Ok(()), |(file, node)| self.cache[file].write(node, run.nodes.as_flattened()))
    }

    /// Adds the last files and syncs them all. Returns where they are, and where they belong.
    pub(super) fn finish(&self, commitments: &Commitments) -> Result<(SectorPaths, &SectorPaths)> {
        let paths = SectorPaths::staged(&self.staging.0);
        let t_aux = self.layout.t_aux(&self.destination.cache);
        for (name, bytes) in [(P_AUX, commitments.p_aux()), (T_AUX, t_aux)] {
            let file = OpenFile::create(paths.cache.join(name), bytes.len() as u64, self.access)?;
            file.write(0, &bytes)?;
            file.sync()?;
        }
        self.cache.iter().chain([&self.sealed]).try_for_each(OpenFile::sync)?;
        sync_directory(&paths.cache)?;
        // A later run needs to see the staged replica, if only the cache has been renamed.
        sync_directory(&self.staging.0)?;
        sync_directory(self.staging.0.parent().expect("it is in the output directory"))?;
        Ok((paths, &self.destination))
    }
}
