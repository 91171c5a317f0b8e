//! Names temporary objects, files and directories, and removes those that a killed process left.
//!
//! A name is `.tutti-tmp1-SCOPE-PID-SECONDS-RANDOM` in hexadecimal, optionally followed by a dot
//! and a label. The `1` is the format's version. SCOPE identifies the boot and the PID namespace
//! that PID belongs to, and SECONDS is the Unix time of creation.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::LazyLock;
use std::time::SystemTime;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tutti::{Code, Result, StorageRuntime, Target};

const PREFIX: &str = ".tutti-tmp1-";
/// A process in another boot or PID namespace cannot be seen, so its names expire after this long.
const FOREIGN_TTL_SECONDS: u64 = 24 * 60 * 60;

static PID_SCOPE: LazyLock<u64> = LazyLock::new(|| {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let (Ok(boot), Ok(namespace)) = (boot, fs::read_link("/proc/self/ns/pid")) else {
        return fastrand::u64(..);
    };
    let mut hasher = DefaultHasher::new();
    (boot, namespace).hash(&mut hasher);
    hasher.finish()
});

fn now_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub(crate) fn unique_name() -> String {
    let (scope, pid) = (*PID_SCOPE, std::process::id());
    format!("{PREFIX}{scope:x}-{pid:x}-{:x}-{:x}", now_seconds(), fastrand::u32(..))
}

/// The SCOPE, PID and SECONDS of a temporary name, or of a URI that ends with one.
fn parse(name: &str) -> Option<(u64, Pid, u64)> {
    let fields = name.rsplit('/').next()?.strip_prefix(PREFIX)?.split('.').next()?.split('-');
    let numbers: Option<Vec<_>> = fields.map(|hex| u64::from_str_radix(hex, 16).ok()).collect();
    let [scope, pid, seconds, _] = numbers?[..] else { return None };
    Some((scope, Pid::from_raw(pid.try_into().ok()?)?, seconds))
}

/// Whether `name` is a temporary name whose owner has died or is presumed dead.
fn is_stale(name: &str) -> bool {
    match parse(name) {
        Some((scope, pid, _)) if scope == *PID_SCOPE => test_kill_process(pid) == Err(Errno::SRCH),
        Some((_, _, created)) => now_seconds().saturating_sub(created) > FOREIGN_TTL_SECONDS,
        None => false,
    }
}

pub(crate) fn is_temporary(uri: &str) -> bool {
    parse(uri).is_some()
}

/// Errors are ignored, because an entry that cannot be removed belongs to another user.
pub(crate) fn remove_stale_files(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_stale) {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

/// Errors are ignored, because another process may be removing the same objects.
pub(crate) fn remove_stale_objects(runtime: &StorageRuntime, scheme: &str) {
    for object in runtime.list(&format!("{scheme}://{PREFIX}")).unwrap_or_default() {
        if is_stale(&object.uri) {
            let _ = runtime.remove(&object.uri);
        }
    }
}

/// Removes a temporary object when dropped, unless it has been renamed by then.
pub(crate) struct TemporaryObject<'a> {
    runtime: &'a StorageRuntime,
    uri: String,
}

impl<'a> TemporaryObject<'a> {
    /// Creates the object at the top level of the backend, where one listing finds all stale ones.
    pub(crate) fn create(
        runtime: &'a StorageRuntime,
        scheme: &str,
        label: &str,
        size: u64,
    ) -> Result<(Self, Target)> {
        let uri = format!("{scheme}://{}.{label}", unique_name());
        let target = runtime.create(&uri, size)?;
        Ok((Self { runtime, uri }, target))
    }

    pub(crate) fn uri(&self) -> &str {
        &self.uri
    }
}

impl Drop for TemporaryObject<'_> {
    fn drop(&mut self) {
        match self.runtime.remove(&self.uri) {
            Err(error) if error.code() != Code::NotFound => {
                tracing::warn!("a temporary object stays until the next `put`: {error}");
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_owner_keeps_its_name_however_old() {
        assert!(is_temporary(&format!("file://{}.put", unique_name())));
        assert!(!is_stale(&unique_name()));
        assert!(!is_stale(&format!("{PREFIX}{:x}-{:x}-0-0", *PID_SCOPE, std::process::id())));
    }

    #[test]
    fn a_foreign_owners_name_is_stale_after_a_day() {
        let made =
            |ago: u64| format!("{PREFIX}{:x}-7fffffff-{:x}-0", !*PID_SCOPE, now_seconds() - ago);
        assert!(!is_stale(&made(FOREIGN_TTL_SECONDS - 60)));
        assert!(is_stale(&made(FOREIGN_TTL_SECONDS + 60)));
    }

    #[test]
    fn similar_names_belong_to_the_user() {
        for name in [".tutti-tmp1-notes", ".tutti-tmp1-1-2-3", ".tutti-tmp2-1-2-3-4", "1-2-3-4"] {
            assert!(!is_temporary(name), "{name}");
        }
    }
}
