//! Taking world access away from a folder that a backend owns.

use std::io::{self, ErrorKind};
use std::path::Path;

use cap_std::fs::{MetadataExt, OpenOptions, OpenOptionsExt};

use super::DrivePath;

const WORLD: u32 = 0o007;

impl DrivePath {
    /// Removes world access from this folder and all that is in it, unless the drive is read-only.
    /// What cannot be changed is logged, as it keeps nothing from working.
    ///
    /// A folder with no world access already hides its contents, so those are not visited.
    pub fn tighten_folder(&self) {
        let found = self.patiently(|| self.root.current().dir.metadata(&self.path));
        if self.root.read_only || !found.is_ok_and(|found| found.mode() & WORLD != 0) {
            return;
        }
        // This folder comes last, so that a run that is cut short is repeated.
        let inside = self.tighten_contents();
        if let Err(error) = self.tighten(&self.path).and(inside)
            && error.kind() != ErrorKind::ReadOnlyFilesystem
        {
            tracing::warn!(
                "cannot remove world access from all of {self}: {error}; run `chmod -R o= {self}` \
                 as root"
            );
        }
    }

    /// Visits every entry even if some fail, and follows no link.
    fn tighten_contents(&self) -> io::Result<()> {
        let (mut folders, mut outcome) = (vec![self.path.clone()], Ok(()));
        while let Some(folder) = folders.pop() {
            let mut visit = || {
                let mut outcome = Ok(());
                for child in self.patiently(|| self.root.current().dir.read_dir(&folder))? {
                    let child = child?;
                    let (path, kind) = (folder.join(child.file_name()), child.file_type()?);
                    if !kind.is_symlink() {
                        outcome = outcome.and(self.tighten(&path));
                    }
                    folders.extend(kind.is_dir().then_some(path));
                }
                outcome
            };
            outcome = outcome.and(visit());
        }
        outcome
    }

    fn tighten(&self, path: &Path) -> io::Result<()> {
        let (root, mut options) = (self.root.current(), OpenOptions::new());
        // An ordinary open would break another process's lease on the file.
        options.read(true).custom_flags(libc::O_PATH);
        match self.patiently(|| root.dir.open_with(path, &options)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            file => root.access()?.tighten(&file?.into_std()),
        }
    }
}
