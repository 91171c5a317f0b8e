//! The `erasure-file` resolver, and the targets that it opens.

use tutti_drives::ResolverView;
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Entry, Health, Maintenance, Parcel, ParcelType, Progress,
    Resolved, Resolver, ResolverFactory, Result, Target,
};

use super::config::ErasureContract;
use super::directories::Directories;
use crate::array::Array;
use crate::set::Set;
use crate::set::open_objects::Handle;

/// An open object, as the resolver hands it to the datapath.
pub(super) struct ErasureTarget(pub(super) Handle<Directories>);

impl ParcelType for ErasureTarget {
    const TYPE_ID: &'static str = "erasure-nvme-payload";
    const VERSION: u32 = 1;
}

impl Target for ErasureTarget {
    fn size(&self) -> Result<u64> {
        Ok(self.0.size())
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.0.with_committer(|committer| committer.resize(size))
    }

    fn discard(&self, offset: u64, length: u64) -> Result<()> {
        self.0.with_committer(|committer| committer.discard(offset..offset + length))
    }

    fn flush(&self) -> Result<()> {
        self.0.with_committer(|committer| committer.flush())
    }
}

pub(super) struct ErasureFiles(Set<Directories>);

impl ResolverFactory for ErasureFiles {
    const TYPE: &'static str = "erasure-file";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, backend: &BackendContext) -> Result<Self> {
        let config = backend.config::<ErasureContract>()?;
        let (slices, geometry) = (view.decode::<ResolverView>()?.slices, config.geometry());
        if slices.len() != geometry.width() {
            return Err(Code::InvalidArgument.error(format!(
                "{} drives were granted for {} shards; make the allocation and the shards agree",
                slices.len(),
                geometry.width()
            )));
        }
        let codec =
            config.codec().map_err(|error| Code::InvalidArgument.error(error.to_string()))?;
        let set = Set::start(Array::new(Directories::new(slices)?, geometry, codec))?;
        set.array.storage.remove_world_access();
        set.warn_if_degraded()?;
        Ok(Self(set))
    }
}

fn resolved(handle: Handle<Directories>) -> Resolved {
    Resolved::new(Parcel::private(ErasureTarget(handle)))
}

impl Resolver for ErasureFiles {
    fn capabilities(&self) -> &[Capability] {
        use Capability as C;
        &[C::CREATE, C::RENAME, C::LIST, C::HEALTH, C::SCRUB, C::REBUILD]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        self.0.open(name).map(resolved)
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        self.0.create(name, size).map(resolved)
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.0.remove(name)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.0.rename(from, to)
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.0.list(prefix)
    }

    fn footprint(&self, size: u64) -> u64 {
        self.0.array.geometry.footprint(size)
    }

    fn health(&self) -> Result<Health> {
        self.0.health()
    }

    fn maintain(&self, task: &Maintenance, progress: &mut Progress) -> Result<()> {
        match task {
            Maintenance::Replace(paths) if progress.cursor.is_empty() => {
                let drives = paths.iter().map(|path| self.0.array.storage.index_of(path));
                let drives = drives.collect::<Result<std::collections::BTreeSet<_>>>()?;
                self.0.catalog.replace_drives(&Vec::from_iter(drives))?;
            }
            Maintenance::Scrub | Maintenance::Rebuild | Maintenance::Replace(_) => {}
            _ => return Err(Code::Unsupported.error("this task needs a newer erasure plugin")),
        }
        self.0.maintain(*task == Maintenance::Scrub, usize::MAX, progress)
    }
}
