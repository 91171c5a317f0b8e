//! Drives that fill, fail or lose the end of a file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use tutti::{Code, Error, Result, StorageRuntime, Target};
use tutti_tests::Store;

use crate::MakeStore;
use crate::sandbox::*;
use crate::support::*;

const BYTES: usize = 4 << 20;

/// Checks that `error` has one of `codes`, and a remedy after a semicolon.
#[track_caller]
fn expect_error_with_remedy(error: &Error, codes: &[Code]) {
    assert!(codes.contains(&error.code()) && error.message().contains("; "), "{error}");
}

#[track_caller]
fn expect_no_space<T>(result: Result<T>) {
    refused(result, Code::ResourceExhausted, "; ");
}

fn mount_small_tmpfs() -> PathBuf {
    let root = unshare_mounts();
    run_or_skip(Command::new("mount").args(["-t", "tmpfs", "-o", "size=48m", "tmpfs"]).arg(&root));
    root
}

pub(crate) fn full(make: MakeStore) {
    let root = mount_small_tmpfs();
    let store = make();
    let (runtime, uri) = (store.start(), |number: u64| store.uri(&format!("object{number}")));
    let store_one = |number| {
        let target = runtime.create(&uri(number), BYTES as u64)?;
        write(&runtime, &target, 0, &noise(number, BYTES)).and_then(|()| target.flush()).unwrap();
        Result::Ok(target)
    };
    let targets: Vec<_> = (0..).map_while(|number| store_one(number).ok()).collect();
    let count = targets.len() as u64;
    targets[1].discard(0, BYTES as u64).unwrap();
    let mut filler = File::create(root.join("ballast")).unwrap();
    while filler.write_all(&[1; 4096]).is_ok() {}

    expect_no_space(store_one(count));
    expect_no_space(targets[0].resize(3 * BYTES as u64));
    assert_eq!(runtime.list(&store.uri("")).unwrap().len() as u64, count);
    // The discard freed this range's space, so a write to it may find none.
    match write(&runtime, &targets[1], 0, &noise(1, BYTES)) {
        Ok(()) => same(&get(&runtime, &uri(1)).unwrap(), &noise(1, BYTES)),
        Err(error) => expect_error_with_remedy(&error, &[Code::ResourceExhausted]),
    }
    for number in (0..count).filter(|&number| number != 1) {
        same(&get(&runtime, &uri(number)).unwrap(), &noise(number, BYTES));
    }

    // Removing is the remedy, so it must need no space.
    while filler.write_all(&[1; 4096]).is_ok() {}
    drop(targets);
    (1..4).for_each(|number| runtime.remove(&uri(number)).unwrap());
    drop(store_one(1).unwrap());
    (0..2).for_each(|number| same(&get(&runtime, &uri(number)).unwrap(), &noise(number, BYTES)));
}

pub(crate) fn space_is_reserved_without_fallocate(make: MakeStore) {
    let root = mount_small_tmpfs();
    deny(libc::SYS_fallocate, &[], libc::EOPNOTSUPP);
    let store = make();
    let runtime = store.start();
    expect_no_space(runtime.create(&store.uri("huge"), 50 << 20));
    let [created, grown] = [("created", BYTES), ("grown", 1001)]
        .map(|(name, size)| runtime.create(&store.uri(name), size as u64).unwrap());
    grown.resize(BYTES as u64).unwrap();
    let free = || rustix::fs::statvfs(&root).map(|found| found.f_bfree * found.f_frsize).unwrap();
    // The erasure backend's maps take their space as they are written.
    let spare = if store.scheme == "ec" { 1 << 20 } else { 0 };
    fs::write(root.join("ballast"), vec![1; (free() - spare) as usize]).unwrap();

    expect_no_space(runtime.create(&store.uri("more"), 2 << 20));
    expect_no_space(created.resize(2 * BYTES as u64));
    for (target, seed) in [(&created, 1), (&grown, 2)] {
        write(&runtime, target, 0, &noise(seed, BYTES)).and_then(|()| target.flush()).unwrap();
        same(&get(&runtime, target.uri()).unwrap(), &noise(seed, BYTES));
    }
}

/// Mounts a new XFS with these sectors and blocks on the temporary directory.
pub(crate) fn mount_xfs(sector_bytes: u32, block_bytes: u32) -> PathBuf {
    require_root("a loop device");
    let root = unshare_mounts();
    let image = root.join("image");
    File::create(&image).and_then(|file| file.set_len(320 << 20)).unwrap();
    let [sector, block] = [sector_bytes, block_bytes].map(|bytes| format!("size={bytes}"));
    let options = ["-q", "-m", "reflink=1", "-s", &sector, "-b", &block];
    run_or_skip(Command::new("mkfs.xfs").args(options).arg(&image));
    let options = ["--find", "--show", "--sector-size", &sector_bytes.to_string()];
    let device = run_or_skip(Command::new("losetup").args(options).arg(&image));
    let mounted = Command::new("mount").arg(&device).arg(&root).output();
    // A device that is mounted is detached when its mount ends.
    run_or_skip(Command::new("losetup").args(["--detach", &device]));
    if !mounted.is_ok_and(|output| output.status.success()) {
        skip(format!("this kernel cannot mount XFS with blocks of {block_bytes} bytes"));
    }
    root
}

pub(crate) fn clone_file(from: &Path, to: &Path) {
    rustix::fs::ioctl_ficlone(File::create(to).unwrap(), File::open(from).unwrap()).unwrap();
}

/// Files still take small writes after being cloned, which `cp -a` does on XFS.
pub(crate) fn cloned_on_xfs(make: MakeStore) {
    let root = mount_xfs(512, 4096);
    let (store, ..) = start_with_object(make);
    let files =
        store.drives.iter().flat_map(|drive| tree(drive).into_iter().map(|f| drive.join(f)));
    files.enumerate().for_each(|(number, file)| clone_file(&file, &root.join(number.to_string())));
    check_small_writes(&store);
}

fn check_small_writes(store: &Store) {
    let (runtime, mut bytes) = (store.start(), noise(0, BYTES));
    let target = runtime.open(&store.uri("object")).unwrap();
    for (at, length) in [(5, 10), (512, 512), (20_480, 4096), (100_000, 100_000)] {
        bytes[at..][..length].fill(7);
        write(&runtime, &target, at as u64, &bytes[at..][..length]).unwrap();
    }
    target.flush().unwrap();
    same(&get(&runtime, target.uri()).unwrap(), &bytes);
}

/// With 16 KiB sectors, direct I/O needs more than 4096 bytes, as it may where pages are 64 KiB.
pub(crate) fn with_large_sectors(make: MakeStore) {
    mount_xfs(16 << 10, 16 << 10);
    let (store, ..) = start_with_object(make);
    check_small_writes(&store);
}

fn start_with_object(make: MakeStore) -> (Store, StorageRuntime, Target) {
    let store = make();
    let runtime = store.start();
    let target = put(&runtime, &store.uri("object"), &noise(0, BYTES));
    target.flush().unwrap();
    (store, runtime, target)
}

fn expect_all_io_to_fail(runtime: &StorageRuntime, target: &Target) {
    let codes = [Code::DeviceError, Code::DataLoss, Code::NotReady];
    for (offset, length) in [(0, BYTES), (5, 10), (8192, 4096)] {
        expect_error_with_remedy(&read(runtime, target, offset, length).unwrap_err(), &codes);
        let written = write(runtime, target, offset, &noise(1, length));
        expect_error_with_remedy(&written.and_then(|()| target.flush()).unwrap_err(), &codes);
    }
}

pub(crate) fn failing_calls(make: MakeStore) {
    deny_io_uring();
    let (_store, runtime, target) = start_with_object(make);
    let reads = [libc::SYS_pread64, libc::SYS_preadv, libc::SYS_preadv2];
    let writes = [libc::SYS_pwrite64, libc::SYS_pwritev, libc::SYS_pwritev2];
    deny_everywhere([reads, writes].as_flattened(), libc::EIO);
    expect_all_io_to_fail(&runtime, &target);
}

/// Gets real errors from the kernel, by shrinking the loop device under an ext4 to nothing.
pub(crate) fn a_device_that_dies(make: MakeStore) {
    require_root("a loop device");
    let root = unshare_mounts();
    let path = root.join("image");
    let image = File::create(&path).unwrap();
    image.set_len(64 << 20).unwrap();
    run_or_skip(Command::new("mkfs.ext4").args(["-q", "-b", "4096"]).arg(&path));
    run_or_skip(Command::new("mount").args(["-o", "loop,errors=continue"]).args([&path, &root]));
    let device = run_or_skip(Command::new("findmnt").args(["-no", "SOURCE"]).arg(&root));
    let (_store, runtime, target) = start_with_object(make);
    image.set_len(0).unwrap();
    run_or_skip(Command::new("losetup").args(["--set-capacity", &device]));
    expect_all_io_to_fail(&runtime, &target);
}

pub(crate) fn truncated_under_a_reader(make: MakeStore) {
    let (store, runtime, target) = start_with_object(make);
    let expected = noise(0, BYTES);
    for (index, drive) in store.drives.iter().enumerate() {
        let size = |path: &_| fs::metadata(path).unwrap().len();
        let data = tree(drive).into_iter().map(|name| drive.join(name)).max_by_key(size).unwrap();
        File::options().write(true).open(&data).unwrap().set_len(size(&data) / 4 + 100).unwrap();
        let mut failures = 0;
        for (number, chunk) in expected.chunks(100_000).enumerate() {
            match read(&runtime, &target, number as u64 * 100_000, chunk.len()) {
                Ok(found) => same(&found, chunk),
                Err(error) => {
                    expect_error_with_remedy(&error, &[Code::DataLoss, Code::OutOfRange]);
                    failures += 1;
                }
            }
        }
        assert_eq!(failures == 0, store.scheme == "ec" && index == 0, "{failures} failures");
    }
}
