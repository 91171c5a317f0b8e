//! The `local-file` resolver: a name is a path on the drive.

use std::sync::Arc;

use tutti_drives::{Directory, DrivePath, File, Files, ResolverView};
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Entry, Parcel, Resolved, Resolver, ResolverFactory, Result,
};

use crate::object::Object;

pub(crate) struct LocalFiles {
    directory: Directory,
    files: Arc<Files>,
}

impl ResolverFactory for LocalFiles {
    const TYPE: &'static str = "local-file";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, _: &BackendContext) -> Result<Self> {
        match &view.decode::<ResolverView>()?.slices[..] {
            [slice] => {
                let files = Files::new();
                Ok(Self { directory: Directory::open_for(slice, &files)?, files })
            }
            slices => Err(Code::InvalidArgument.error(format!(
                "`local-file` serves one drive, not {}; use `striped-file` for more",
                slices.len()
            ))),
        }
    }
}

impl LocalFiles {
    fn at(
        &self,
        name: &str,
        open: impl FnOnce(DrivePath) -> Result<Arc<File>>,
    ) -> Result<Resolved> {
        let place = self.directory.place(name)?;
        let long_name = place.to_string();
        Ok(Resolved::new(Parcel::private(Object::new(open(place)?))).with_long_name(long_name))
    }

    /// Runs `call`, and again if it found nothing because the directory was deleted and made anew.
    fn following<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        match call() {
            Err(error)
                if error.code() == Code::NotFound && self.directory.reopen_if_deleted()? =>
            {
                call()
            }
            result => result,
        }
    }
}

impl Resolver for LocalFiles {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::RENAME, Capability::LIST]
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        self.following(|| self.at(name, |place| self.files.open(place)))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        self.directory.remake_if_deleted()?;
        self.at(name, |place| self.files.create(place, size))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let place = self.directory.place(name)?;
        self.following(|| self.files.remove(&place))?;
        place.sync_name()
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (self.directory.place(from)?, self.directory.place(to)?);
        self.following(|| self.files.rename(&from, &to))?;
        Files::sync_rename(&from, &to)
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.directory.reopen_if_deleted()?;
        self.directory.list(prefix)
    }
}
