//! The kernel's pools of reserved huge pages.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use tutti::{Code, Error, Result};

use super::tree::{Tree, numbered, value};

/// The pages of one size, on the machine or on one of its nodes.
pub(super) struct Pool {
    pub(super) page_bytes: u64,
    directory: PathBuf,
}

impl Pool {
    /// The machine's pools, smallest pages first.
    pub(super) fn all(tree: &Tree) -> Vec<Self> {
        Self::under(&tree.path("sys/kernel/mm"))
    }

    /// The pools under `sys/kernel/mm`, or under a node's directory.
    pub(super) fn under(parent: &Path) -> Vec<Self> {
        let pools = numbered(&parent.join("hugepages"), "hugepages-", "kB").into_iter();
        let pools = pools.filter(|&(kib, _)| kib > 0);
        pools.map(|(kib, directory)| Self { page_bytes: u64::from(kib) << 10, directory }).collect()
    }

    pub(super) fn file(&self) -> PathBuf {
        self.directory.join("nr_hugepages")
    }

    fn counter(&self, name: &str) -> u64 {
        value(self.directory.join(format!("{name}_hugepages"))).unwrap_or(0)
    }

    /// The pages that the pool keeps. Surplus ones leave it as soon as they are freed.
    pub(super) fn size(&self) -> Result<u64> {
        let all: u64 = value(self.file()).ok_or_else(|| {
            let file = self.file();
            Code::NotFound.error(format!("{} has no count; mount sysfs", file.display()))
        })?;
        Ok(all.saturating_sub(self.counter("surplus")))
    }

    /// The pages that are neither used nor promised to a mapping.
    pub(super) fn available(&self) -> u64 {
        self.counter("free").saturating_sub(self.counter("resv"))
    }

    /// Asks for `pages`, and gives the size that results. A write succeeds even if it gains none.
    pub(super) fn resize(&self, pages: u64) -> Result<u64> {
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
