//! Reads sysfs and procfs under `--root`. Kernels and containers omit files, so that is no error.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use tutti_os::sysfs;

/// The directory that has `sys` and `proc`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct SysRoot {
    /// Read `sys` and `proc` from this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

impl Default for SysRoot {
    fn default() -> Self {
        Self { root: "/".into() }
    }
}

impl SysRoot {
    /// Where a file such as `proc/meminfo` is.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// The value in a file that holds only one.
    pub fn read<T: FromStr>(&self, file: &str) -> Option<T> {
        sysfs::read(&self.root, file).ok()
    }

    /// The rest of the first line of `file` that starts with `key`, trimmed.
    pub fn field(&self, file: &str, key: &str) -> Option<String> {
        let text = fs::read(self.path(file)).ok()?;
        let text = String::from_utf8_lossy(&text);
        Some(text.lines().find_map(|line| line.strip_prefix(key))?.trim().into())
    }

    /// A value from `/proc/meminfo`, such as `MemTotal`.
    pub fn memory_bytes(&self, key: &str) -> Option<u64> {
        let text = self.field("proc/meminfo", &format!("{key}:"))?;
        text.split(' ').next()?.parse::<u64>().ok()?.checked_mul(1024)
    }

    /// A hexadecimal bit mask in this process's `status` file, such as `CapEff:`.
    pub fn status_mask(&self, key: &str) -> Option<u64> {
        u64::from_str_radix(&self.field("proc/self/status", key)?, 16).ok()
    }

    /// The NUMA nodes and their directories. A kernel without NUMA has none.
    pub fn nodes(&self) -> Vec<(u32, PathBuf)> {
        numbered_entries(&self.path("sys/devices/system/node"), "node", "")
    }
}

/// The entries of `dir` that are named `<prefix><number><suffix>`, sorted by number.
pub fn numbered_entries(dir: &Path, prefix: &str, suffix: &str) -> Vec<(u32, PathBuf)> {
    let number = |path: PathBuf| {
        let digits = path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
        Some((digits.parse().ok()?, path))
    };
    let mut entries: Vec<_> = sysfs::children(dir).into_iter().filter_map(number).collect();
    entries.sort_unstable();
    entries
}
