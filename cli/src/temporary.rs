//! Names for unfinished objects, files and scratch directories, and sweeping up after a kill.
//!
//! A name is `.tutti-tmp1-SPACE-PID-SECONDS-RANDOM`, all in hexadecimal, and then maybe a dot and
//! a label. The `1` is the version of this form. SPACE identifies the boot and the PID namespace in
//! which PID means something, and SECONDS is the Unix time at which the name was made.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::LazyLock;
use std::time::SystemTime;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tutti::{Code, Result, StorageRuntime, Target};

const PREFIX: &str = ".tutti-tmp1-";
/// A process on another machine or in another container cannot be seen, so it gets this long.
const UNSEEN_OWNER_SECONDS: u64 = 24 * 60 * 60;

static SPACE: LazyLock<u64> = LazyLock::new(|| {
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

/// A name that nobody else has.
pub(crate) fn name() -> String {
    let (space, pid) = (*SPACE, std::process::id());
    format!("{PREFIX}{space:x}-{pid:x}-{:x}-{:x}", now_seconds(), fastrand::u32(..))
}

struct Owner {
    space: u64,
    pid: Pid,
    made_seconds: u64,
}

impl Owner {
    fn of(name: &str) -> Option<Self> {
        let fields = name.strip_prefix(PREFIX)?.split('.').next()?.split('-');
        let numbers: Option<Vec<_>> = fields.map(|hex| u64::from_str_radix(hex, 16).ok()).collect();
        let [space, pid, made_seconds, _] = numbers?[..] else { return None };
        Some(Self { space, pid: Pid::from_raw(pid.try_into().ok()?)?, made_seconds })
    }

    fn of_uri(uri: &str) -> Option<Self> {
        Self::of(uri.rsplit('/').next()?)
    }

    fn is_gone(&self) -> bool {
        if self.space == *SPACE {
            return test_kill_process(self.pid) == Err(Errno::SRCH);
        }
        now_seconds().saturating_sub(self.made_seconds) > UNSEEN_OWNER_SECONDS
    }
}

pub(crate) fn is_temporary(uri: &str) -> bool {
    Owner::of_uri(uri).is_some()
}

/// Removes what dead processes left in `directory`. What cannot be removed is another user's.
pub(crate) fn sweep_directory(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_str().and_then(Owner::of).is_some_and(|owner| owner.is_gone()) {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

/// Removes what dead processes left in a backend. Others may be sweeping too, so failures are fine.
pub(crate) fn sweep_backend(runtime: &StorageRuntime, scheme: &str) {
    for object in runtime.list(&format!("{scheme}://{PREFIX}")).unwrap_or_default() {
        if Owner::of_uri(&object.uri).is_some_and(|owner| owner.is_gone()) {
            let _ = runtime.remove(&object.uri);
        }
    }
}

/// Removes a temporary object when dropped, unless it has been renamed by then.
pub(crate) struct Temporary<'a> {
    runtime: &'a StorageRuntime,
    uri: String,
}

impl<'a> Temporary<'a> {
    /// They all live at the top of their backend, so that one listing finds the stale ones.
    pub(crate) fn create(
        runtime: &'a StorageRuntime,
        scheme: &str,
        label: &str,
        size: u64,
    ) -> Result<(Self, Target)> {
        let uri = format!("{scheme}://{}.{label}", name());
        let target = runtime.create(&uri, size)?;
        Ok((Self { runtime, uri }, target))
    }

    pub(crate) fn uri(&self) -> &str {
        &self.uri
    }
}

impl Drop for Temporary<'_> {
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

    fn is_stale(name: &str) -> bool {
        Owner::of(name).is_some_and(|owner| owner.is_gone())
    }

    #[test]
    fn a_live_owner_keeps_its_name_however_old() {
        assert!(is_temporary(&format!("file://{}.put", name())));
        assert!(!is_stale(&name()));
        assert!(!is_stale(&format!("{PREFIX}{:x}-{:x}-0-0", *SPACE, std::process::id())));
    }

    #[test]
    fn an_unseen_owner_gets_a_day() {
        let made = |ago: u64| format!("{PREFIX}{:x}-7fffffff-{:x}-0", !*SPACE, now_seconds() - ago);
        assert!(!is_stale(&made(UNSEEN_OWNER_SECONDS - 60)));
        assert!(is_stale(&made(UNSEEN_OWNER_SECONDS + 60)));
    }

    #[test]
    fn similar_names_belong_to_the_user() {
        for name in [".tutti-tmp1-notes", ".tutti-tmp1-1-2-3", ".tutti-tmp2-1-2-3-4", "1-2-3-4"] {
            assert!(Owner::of(name).is_none(), "{name}");
        }
    }
}
