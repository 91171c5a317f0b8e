//! The kernel's pools of reserved huge pages.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use tutti::{Code, Error, Result};
use tutti_os::sysfs;

use super::sysroot::{SysRoot, numbered_entries};

/// The pages of one size, on the machine or on one of its nodes.
pub(crate) struct HugePagePool {
    pub(crate) page_bytes: u64,
    directory: PathBuf,
}

impl HugePagePool {
    /// The machine's pools, smallest pages first.
    pub(crate) fn all(root: &SysRoot) -> Vec<Self> {
        Self::under(&root.path("sys/kernel/mm"))
    }

    /// The pools under `sys/kernel/mm`, or under a node's directory.
    pub(crate) fn under(parent: &Path) -> Vec<Self> {
        let pools = numbered_entries(&parent.join("hugepages"), "hugepages-", "kB").into_iter();
        let pools = pools.filter(|&(kib, _)| kib > 0);
        pools.map(|(kib, directory)| Self { page_bytes: u64::from(kib) << 10, directory }).collect()
    }

    pub(crate) fn file(&self) -> PathBuf {
        self.directory.join("nr_hugepages")
    }

    fn counter(&self, name: &str) -> u64 {
        sysfs::read(&self.directory, &format!("{name}_hugepages")).unwrap_or(0)
    }

    /// The number of persistent pages. Surplus pages do not count, as they vanish when freed.
    pub(crate) fn size(&self) -> Result<u64> {
        let all: u64 = sysfs::read(&self.directory, "nr_hugepages").map_err(|_| {
            Code::NotFound.error(format!("{} has no count; mount sysfs", self.file().display()))
        })?;
        Ok(all.saturating_sub(self.counter("surplus")))
    }

    /// The number of pages that are neither in use nor reserved for a mapping.
    pub(crate) fn available(&self) -> u64 {
        self.counter("free").saturating_sub(self.counter("resv"))
    }

    /// Asks for `pages` and returns the new size, since the write succeeds even if fewer are found.
    pub(crate) fn resize(&self, pages: u64) -> Result<u64> {
        let opened = OpenOptions::new().write(true).truncate(true).open(self.file());
        let written = opened.and_then(|mut file| file.write_all(format!("{pages}\n").as_bytes()));
        let action = format!("cannot write {}", self.file().display());
        written.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied
                .error(format!("{action}: {error}; run this as root, outside any container")),
            _ => Error::io(&action, &error),
        })?;
        self.size()
    }
}
