//! Reading sysfs and procfs. Kernels and containers leave files out, so absence is no error here.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[derive(clap::Args)]
pub(super) struct Tree {
    /// The directory that has the machine's `sys` and `proc`
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

impl Tree {
    pub(super) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// The words after `key`, on the line of `file` that starts with it.
    pub(super) fn field(&self, file: &str, key: &str) -> Option<Vec<String>> {
        let text = fs::read(self.path(file)).ok()?;
        let text = String::from_utf8_lossy(&text);
        let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
        Some(rest.split_whitespace().map(String::from).collect())
    }

    /// A line of `meminfo`, such as `MemTotal`.
    pub(super) fn memory_bytes(&self, key: &str) -> Option<u64> {
        let words = self.field("proc/meminfo", &format!("{key}:"))?;
        words.first()?.parse::<u64>().ok()?.checked_mul(1024)
    }

    /// The NUMA nodes and their directories. A kernel without NUMA has none.
    pub(super) fn nodes(&self) -> Vec<(u32, PathBuf)> {
        numbered(&self.path("sys/devices/system/node"), "node", "")
    }
}

/// The one value in an attribute file.
pub(super) fn value<T: FromStr>(file: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// A directory's entries, sorted.
pub(super) fn entries(directory: &Path) -> Vec<PathBuf> {
    let found = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The entries whose names are a number between `prefix` and `suffix`, by number.
pub(super) fn numbered(directory: &Path, prefix: &str, suffix: &str) -> Vec<(u32, PathBuf)> {
    let number = |path: PathBuf| {
        let digits = path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
        Some((digits.parse().ok()?, path))
    };
    let mut found: Vec<_> = entries(directory).into_iter().filter_map(number).collect();
    found.sort();
    found
}
