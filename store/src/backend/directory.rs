//! Telling one directory from another, and a drive from its empty mount point.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use siphasher::sip::SipHasher13;
use tutti::{Code, Result};

/// A hash that every release computes alike.
pub(crate) fn stable_hash(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}

/// Hashes an absolute path, whatever its spare slashes.
pub(crate) fn path_hash(path: &Path) -> u64 {
    stable_hash(path.components().collect::<PathBuf>().as_os_str().as_bytes())
}

/// Identifies a directory in every container, by its filesystem, its inode and its time of birth.
pub(crate) fn fingerprint(path: &Path) -> io::Result<u64> {
    let found = path.metadata()?;
    let born = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::BTIME);
    let born = born.map_or((0, 0), |all| (all.stx_btime.tv_sec, all.stx_btime.tv_nsec));
    let filesystem = Some(rustix::fs::statvfs(path)?.f_fsid).filter(|&id| id != 0);
    let fields = [filesystem.unwrap_or(found.dev()), found.ino(), born.0 as u64, born.1.into()];
    Ok(stable_hash(fields.map(u64::to_le_bytes).as_flattened()))
}

/// Fails if `/etc/fstab` has a mount point above `path` on which nothing is mounted.
pub(crate) fn check_mounted(path: &Path) -> Result<()> {
    let read = |table| std::fs::read_to_string(table).ok();
    let (Some(wanted), Some(mounted)) = (read("/etc/fstab"), read("/proc/self/mounts")) else {
        return Ok(());
    };
    let real = path
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)));
    match real.and_then(|real| bare_mount_point(&real, &wanted, &mounted)) {
        None => Ok(()),
        Some(point) => Err(Code::NotReady.error(format!(
            "nothing is mounted on {}; mount its drive, or take it out of /etc/fstab",
            point.display()
        ))),
    }
}

/// `wanted` and `mounted` are tables in the format of `fstab(5)`.
fn bare_mount_point(path: &Path, wanted: &str, mounted: &str) -> Option<PathBuf> {
    let points = |table: &str| -> Vec<PathBuf> {
        let lines = table.lines().filter(|line| !line.trim_start().starts_with('#'));
        let points = lines.filter_map(|line| line.split_whitespace().nth(1));
        points.map(|point| point.replace(r"\040", " ").into()).collect()
    };
    // A mount further down hides whatever is, or is not, mounted above it.
    let (wanted, mounted) = (points(wanted), points(mounted));
    let mut unmounted = path.ancestors().take_while(|&above| !mounted.iter().any(|it| it == above));
    unmounted
        .find(|&above| above.parent().is_some() && wanted.iter().any(|it| it == above))
        .map(Into::into)
}

#[test]
fn a_mount_point_is_bare_only_if_it_is_listed_and_not_mounted() {
    let wanted = "# /dev/c /mnt/c\n/dev/r / ext4\n/dev/a /mnt/a/ ext4\n /dev/b\t/mnt/b\\040b xfs\n";
    let mounted = "/dev/a /mnt/a ext4\ntmpfs /mnt/b\\040b/ram tmpfs\n";
    let bare = |path: &str| bare_mount_point(path.as_ref(), wanted, mounted);
    assert_eq!(bare("/mnt/b b/kv"), Some("/mnt/b b".into()));
    for path in ["/mnt/a/kv", "/mnt/b b/ram/kv", "/mnt/c/kv", "/mnt/b bb", "/tmp"] {
        assert_eq!(bare(path), None, "{path}");
    }
}
