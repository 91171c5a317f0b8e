//! Filesystems that only a case and its peers can see, and that end with them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::fs::{major, minor};

use crate::eventually;
use crate::sandbox::{require_root, run_or_skip, unshare_mounts};

/// Call it before any mount. It also keeps the store's markers of stale drives out of the machine's
/// `/var/tmp`, unless the case needs that directory.
pub(crate) fn isolate() {
    let needed = [unshare_mounts(), std::env::current_exe().unwrap()];
    if !needed.iter().any(|path| path.starts_with("/var/tmp")) {
        tmpfs("/var/tmp".as_ref(), 1);
    }
}

pub(crate) fn tmpfs(point: &Path, mebibytes: u64) {
    let size = format!("size={mebibytes}m");
    run_or_skip(Command::new("mount").args(["-t", "tmpfs", "-o", &size, "tmpfs"]).arg(point));
}

/// A new ext4 on a loop device, which goes away with the mount.
pub(crate) fn ext4(point: &Path, mebibytes: u64) {
    ext4_in(&point.with_extension("image"), point, mebibytes);
}

/// An [`ext4`] whose image is on another, so that it can [`hang`].
pub(crate) fn nested_ext4(point: &Path, mebibytes: u64) {
    let outer = point.with_extension("outer");
    fs::create_dir(&outer).unwrap();
    ext4(&outer, 2 * mebibytes);
    ext4_in(&outer.join("image"), point, mebibytes);
}

/// Blocks the reads of a [`nested_ext4`] as well as its writes. A loop device serves its requests in
/// turn, so they all wait behind one write to its frozen image.
pub(crate) fn hang(point: &Path) -> Frozen {
    let (file, device) =
        (File::create(point.join("plug")).unwrap(), point.metadata().unwrap().dev());
    let in_flight = format!("/sys/dev/block/{}:{}/inflight", major(device), minor(device));
    run_or_skip(Command::new("cat").arg(&in_flight));
    let frozen = Frozen::new(&point.with_extension("outer"));
    std::thread::spawn(move || file.sync_all());
    let has_write = |counts: String| counts.split_whitespace().nth(1) != Some("0");
    eventually("a write is stuck", || has_write(fs::read_to_string(&in_flight).unwrap()));
    frozen
}

fn ext4_in(image: &Path, point: &Path, mebibytes: u64) {
    require_root("a loop device");
    File::create(image).and_then(|file| file.set_len(mebibytes << 20)).unwrap();
    run_or_skip(Command::new("mkfs.ext4").args(["-q", "-b4096"]).arg(image));
    run_or_skip(Command::new("mount").args(["-o", "loop"]).arg(image).arg(point));
}

pub(crate) fn remount(point: &Path, option: &str) {
    run_or_skip(Command::new("mount").args(["-o", &format!("remount,{option}")]).arg(point));
}

pub(crate) fn bind(source: &Path, point: &Path) {
    fs::create_dir_all(point).unwrap();
    run_or_skip(Command::new("mount").arg("--bind").arg(source).arg(point));
}

/// Takes a filesystem from its path. Files that are open on it go on working.
pub(crate) fn unmount_lazily(point: &Path) {
    run_or_skip(Command::new("umount").arg("--lazy").arg(point));
}

/// A filesystem on which every write blocks until this is dropped.
pub(crate) struct Frozen(Child);

impl Frozen {
    /// `point` must come from [`ext4`]. Another process thaws it, so that a killed case does too.
    pub(crate) fn new(point: &Path) -> Self {
        let device = |path: &Path| path.metadata().unwrap().dev();
        assert_ne!(device(point), device(point.parent().unwrap()), "nothing is mounted there");
        let mut thaw = Command::new("sh");
        thaw.args(["-c", r#"timeout 120 cat; fsfreeze --unfreeze "$0""#]).arg(point);
        let frozen = Self(thaw.stdin(Stdio::piped()).process_group(0).spawn().unwrap());
        run_or_skip(Command::new("fsfreeze").arg("--freeze").arg(point));
        frozen
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.0.wait().unwrap();
    }
}
