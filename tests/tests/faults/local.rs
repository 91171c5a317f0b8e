//! What the local-nvme backend does, and reports, where the machine refuses something.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Resource;
use tutti::{Code, Request, Result, StorageRuntime};

use crate::drives::{clone_file, mount_xfs};
use crate::sandbox::{deny, deny_io_uring, deny_o_direct, drop_root, limit, skip};
use crate::support::*;

fn start(drive: &Path, engine: &str) -> Result<StorageRuntime> {
    start_local(drive, &format!("io_engine: {engine}"))
}

/// Starts on io_uring as an ordinary user, to whom a memlock limit of `bytes` applies.
fn start_with_memlock(drive: &Path, bytes: u64) -> StorageRuntime {
    limit(Resource::Memlock, bytes);
    drop_root(&local_yaml(&provider(drive), ""));
    start(drive, "io_uring").unwrap_or_else(|error| skip(error))
}

fn round_trip(runtime: &StorageRuntime, uri: &str) {
    let bytes = noise(1, (8 << 20) + 1234);
    put(runtime, uri, &bytes).flush().unwrap();
    same(&get(runtime, uri).unwrap(), &bytes);
}

#[track_caller]
fn expect_one_fallback(runtime: &StorageRuntime, cause: &str, remedy: &str) {
    let fallbacks = runtime.statistics().unwrap().remove(0).fallbacks;
    let found: Vec<_> = fallbacks.iter().filter(|text| text.contains(cause)).collect();
    assert!(matches!(found[..], [text] if text.contains(remedy)), "{fallbacks:?}");
}

pub(crate) fn without_io_uring_threads_are_used(drive: &Path) {
    deny_io_uring();
    refused(start(drive, "io_uring"), Code::Unsupported, "io_uring is unavailable");
    let runtime = start(drive, "auto").unwrap();
    round_trip(&runtime, "file://a");
    assert_eq!(runtime.statistics().unwrap()[0].engine, "threads");
    expect_one_fallback(&runtime, "io_uring is unavailable", "seccomp");
}

pub(crate) fn without_o_direct_the_page_cache_is_used(drive: &Path) {
    deny_o_direct();
    let runtime = start(drive, "auto").unwrap();
    round_trip(&runtime, "file://a");
    round_trip(&runtime, "file://b");
    expect_one_fallback(&runtime, "refuses O_DIRECT", "ext4");
    assert_eq!(counter(&runtime, "bounced_bytes"), 0);
}

pub(crate) fn with_little_memlock_buffers_stay_unregistered(drive: &Path) {
    let runtime = start_with_memlock(drive, 2 << 20);
    round_trip(&runtime, "file://a");
    let (target, into) = (runtime.open("file://a").unwrap(), memory(&runtime, &vec![0; 4 << 20]));
    for _ in 0..4 {
        run(&runtime, &[Request::read(&target, 0, &into, ..)]);
    }
    expect_one_fallback(&runtime, "memlock limit of 2 MiB", "ulimit -l");
    assert_eq!(counter(&runtime, "registered_buffer_commands"), 0);
}

pub(crate) fn buffers_are_registered_and_released(drive: &Path) {
    let runtime = start_with_memlock(drive, 4 << 20);
    let target = runtime.create("file://a", 1 << 20).unwrap();
    // Together these buffers exceed the memlock limit, so each must be released in turn.
    for seed in 0..6 {
        let bytes = noise(seed, 1 << 20);
        let from = memory(&runtime, &bytes);
        for at in (0..1 << 20).step_by(1 << 16) {
            run(&runtime, &[Request::write(&target, at as u64, &from, at..at + (1 << 16))]);
        }
        assert_eq!(counter(&runtime, "registered_buffer_bytes"), 1 << 20);
        same(&fs::read(drive.join("a")).unwrap(), &bytes);
    }
    assert_eq!(counter(&runtime, "registered_buffer_bytes"), 0);
    assert_eq!(counter(&runtime, "registered_buffer_commands"), 48);
}

pub(crate) fn without_fallocate_files_still_grow_and_discard(drive: &Path) {
    deny(libc::SYS_fallocate, &[], libc::EOPNOTSUPP);
    let runtime = start(drive, "auto").unwrap();
    let mut bytes = noise(2, 200_000);
    let target = put(&runtime, "file://a", &bytes);
    target.discard(5, 150_000).unwrap();
    target.resize(300_000).unwrap();
    bytes[5..150_005].fill(0);
    bytes.resize(300_000, 0);
    same(&get(&runtime, "file://a").unwrap(), &bytes);
}

pub(crate) fn with_few_descriptors_many_files_work(drive: &Path) {
    limit(Resource::Nofile, 32);
    let runtime = start(drive, "auto").unwrap();
    // Take more descriptors than the cache leaves the program, so that opens meet the limit.
    let _own: Vec<_> = (0..16).map(|_| fs::File::open(drive).unwrap()).collect();
    let targets = create_many(&runtime, 200, 4096);
    let from = memory(&runtime, b"0123456789");
    let writes: Vec<_> = targets.iter().map(|to| Request::write(to, 3, &from, ..)).collect();
    run(&runtime, &writes);
    for target in &targets {
        assert_eq!(read(&runtime, target, 2, 3).unwrap(), b"\x0001");
        target.flush().unwrap();
    }
    assert_eq!(runtime.list("file://").unwrap().len(), 200);
    runtime.rename("file://0", "file://sub/0").unwrap();
    runtime.remove("file://1").unwrap();
}

/// A clone makes XFS report a larger alignment for the original.
pub(crate) fn a_file_that_xfs_has_cloned_is_still_itself(_: &Path) {
    let drive = mount_xfs(512, 4096);
    let runtime = start_local(&drive, "handle_cache_capacity: 2").unwrap();
    let mut bytes = noise(1, 1 << 20);
    let target = put(&runtime, "file://a", &bytes);
    clone_file(&drive.join("a"), &drive.join("clone"));
    create_many(&runtime, 20, 1);
    same(&read(&runtime, &target, 0, bytes.len()).unwrap(), &bytes);
    assert!(counter(&runtime, "descriptor_cache_misses") > 0);

    // A runtime that rewrote the whole block could undo the first one's writes to its other sectors.
    let later = start(&drive, "auto").unwrap();
    for (runtime, at) in [(&runtime, 512), (&later, 1024)] {
        write(runtime, &runtime.open("file://a").unwrap(), at as u64, &[7; 512]).unwrap();
        bytes[at..][..512].fill(7);
    }
    let rewritten = |runtime| counter(runtime, "read_modify_write_blocks");
    assert_eq!(rewritten(&later), rewritten(&runtime));
    same(&get(&later, "file://a").unwrap(), &bytes);
    same(&fs::read(drive.join("clone")).unwrap(), &noise(1, 1 << 20));
}

pub(crate) fn a_read_only_file_opens_for_reading(drive: &Path) {
    fs::write(drive.join("a"), b"kept").unwrap();
    fs::set_permissions(drive.join("a"), Permissions::from_mode(0o444)).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, drive.join("fifo"), 0o444.into()).unwrap();
    drop_root(&local_yaml(&provider(drive), ""));
    let runtime = start(drive, "auto").unwrap();
    let target = runtime.open("file://a").unwrap();
    refused(write(&runtime, &target, 0, b"x"), Code::PermissionDenied, "read-only");
    refused(target.resize(0), Code::PermissionDenied, "read-only");
    refused(target.discard(0, 1), Code::PermissionDenied, "read-only");
    refused(runtime.open("file://fifo"), Code::InvalidArgument, "not a regular file");
    assert_eq!(read(&runtime, &target, 0, 4).unwrap(), b"kept");
}

pub(crate) fn a_full_drive_leaves_no_file(drive: &Path) {
    let runtime = start(drive, "auto").unwrap();
    let target = put(&runtime, "file://a", b"kept");
    deny(libc::SYS_fallocate, &[], libc::ENOSPC);
    refused(runtime.create("file://sub/b", 1), Code::ResourceExhausted, "free some space");
    refused(target.resize(5), Code::ResourceExhausted, "free some space");
    assert_eq!(drive.read_dir().unwrap().count(), 1);
    assert_eq!(get(&runtime, "file://a").unwrap(), b"kept");
}

pub(crate) fn a_failed_flush_stays_failed(drive: &Path) {
    let runtime = start(drive, "auto").unwrap();
    for (uri, call) in [("file://data", libc::SYS_fdatasync), ("file://name", libc::SYS_fsync)] {
        let target = put(&runtime, uri, b"x");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                deny(call, &[], libc::EIO);
                refused(target.flush(), Code::DeviceError, "Input/output error");
            });
        });
        refused(target.flush(), Code::DeviceError, "Input/output error");
    }
}

pub(crate) fn a_failed_write_back_outlives_the_descriptor(drive: &Path) {
    let runtime = start_local(drive, "handle_cache_capacity: 4").unwrap();
    let target = put(&runtime, "file://a", b"in the page cache");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            deny(libc::SYS_sync_file_range, &[], libc::EIO);
            create_many(&runtime, 20, 1);
        });
    });
    refused(target.flush(), Code::DeviceError, "Input/output error");
}

#[allow(unsafe_code)]
pub(crate) fn a_short_write_is_never_success(drive: &Path) {
    fs::write(drive.join("a"), [0; 16384]).unwrap();
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    limit(Resource::Fsize, 8192);
    for engine in ENGINES {
        let runtime = start(drive, engine).unwrap();
        let (target, from) = (runtime.open("file://a").unwrap(), memory(&runtime, &[1; 16384]));
        let part = |(start, end)| Request::write(&target, start as u64, &from, start..end);
        let outcome = runtime.run(&[(0, 4096), (4096, 12288), (12288, 16384)].map(part)).unwrap();
        assert_eq!(outcome.failures().map(|(n, _)| n).collect::<Vec<_>>(), [1, 2]);
    }
}
