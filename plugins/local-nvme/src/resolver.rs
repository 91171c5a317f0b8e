//! The `local-file` resolver: a name is a path on the drive.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tutti_drives::{Caching, Directory, DrivePath, File, FileTable, ResolverView};
use tutti_sdk::{
    BackendContext, Capability, Code, Entry, Parcel, Resolved, Resolver, ResolverFactory, Result,
};

use crate::object::LocalObject;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LocalResolverConfig {
    /// Whether to read a file from the page cache, if most of it is there when it is opened.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    page_cache: bool,
}

pub(crate) struct LocalResolver {
    config: LocalResolverConfig,
    directory: Directory,
    files: FileTable,
}

impl ResolverFactory for LocalResolver {
    const TYPE: &'static str = "local-file";
    type Config = LocalResolverConfig;

    fn build(config: Self::Config, view: Parcel, _: &BackendContext) -> Result<Self> {
        match &view.decode::<ResolverView>()?.slices[..] {
            // A buffered write could undo a direct one to another part of its page.
            [slice] if config.page_cache && !slice.read_only => Err(Code::InvalidArgument
                .error("`page_cache` is only for reading; make the drive `read_only`")),
            [slice] => {
                let files = FileTable::default();
                Ok(Self { config, directory: Directory::open(slice, &files)?, files })
            }
            slices => Err(Code::InvalidArgument.error(format!(
                "`local-file` serves one drive, not {}; use `striped-file` for more",
                slices.len()
            ))),
        }
    }
}

impl LocalResolver {
    fn resolve_with(
        &self,
        name: &str,
        open: impl FnOnce(DrivePath) -> Result<Arc<File>>,
    ) -> Result<Resolved> {
        let path = self.directory.resolve(name)?;
        let long_name = path.to_string();
        Ok(Resolved::new(Parcel::private(LocalObject::new(open(path)?))).with_long_name(long_name))
    }

    fn open(&self, path: DrivePath) -> Result<Arc<File>> {
        let cached_path = self.config.page_cache.then(|| path.clone());
        let file = self.files.open(path, Caching::Direct)?;
        match cached_path.filter(|_| file.is_mostly_cached()) {
            Some(path) => self.files.open(path, Caching::Buffered),
            None => Ok(file),
        }
    }

    /// Removes the file without syncing its directory, and returns the path that it had.
    fn unlink(&self, name: &str) -> Result<DrivePath> {
        let path = self.directory.resolve(name)?;
        self.with_reopen(|| self.files.remove(&path))?;
        Ok(path)
    }

    /// Runs `call`, and again if it gave `NotFound` because the directory was deleted and recreated.
    fn with_reopen<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        match call() {
            Err(error)
                if error.code() == Code::NotFound && self.directory.view.reopen_if_deleted()? =>
            {
                call()
            }
            result => result,
        }
    }
}

impl Resolver for LocalResolver {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::RENAME, Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        self.with_reopen(|| self.resolve_with(name, |path| self.open(path)))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        self.directory.view.remake_if_deleted()?;
        self.resolve_with(name, |path| self.files.create(path, size, Caching::Direct))
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.unlink(name)?.sync_name()
    }

    fn remove_unsynced(&self, name: &str) -> Result<()> {
        self.unlink(name).map(drop)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (self.directory.resolve(from)?, self.directory.resolve(to)?);
        self.with_reopen(|| self.files.rename(&from, &to))?;
        FileTable::sync_rename(&from, &to)
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.directory.view.reopen_if_deleted()?;
        self.directory.list(prefix)
    }
}
