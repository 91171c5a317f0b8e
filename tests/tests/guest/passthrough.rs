//! The passthrough engine on files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::json;
use tutti::{Code, StorageRuntime, Target};

use crate::machine::*;
use crate::model::{exercise, noise};
use crate::support::{counter, create_many, read, refused, write};

fn config(directory: &str) -> Config {
    Config::new("file", directories(&[directory.into()]), "passthrough")
}

/// Makes an empty ext4 on a drive, and returns its device, its directory and a runtime on it.
fn start(drive: usize, options: &str) -> (String, String, StorageRuntime) {
    let device = blank(drive);
    let directory = mount(&device, &format!("{EXT4} {options}"));
    let runtime = config(&directory).start();
    (device, directory, runtime)
}

fn commands(runtime: &StorageRuntime) -> u64 {
    // Linux 6.1 sends back the first commands that name a registered buffer.
    counter(runtime, "commands") - counter(runtime, "retried_commands")
}

pub(crate) fn commands_of_every_length_stay_inside_a_partition() {
    let device = blank(3);
    let sector: u32 = sh(format!("blockdev --getss {device}")).parse().unwrap();
    let mut before = noise(9, 5 << 20);
    before[..4096].fill(0);
    before[450] = 0x83;
    before[454..458].copy_from_slice(&((5 << 20) / sector).to_le_bytes());
    before[458..462].copy_from_slice(&((64 << 20) / sector).to_le_bytes());
    before[510..512].copy_from_slice(b"\x55\xaa");
    fs::write(&device, &before).unwrap();
    sh(format!("sync; blockdev --rereadpt {device}"));
    let partition = format!("{device}p1");
    let directory = mount(&partition, EXT4);
    let runtime = config(&directory).start();
    assert_eq!(runtime.statistics().unwrap()[0].engine, "passthrough");

    let size = (3 << 20) + 77;
    let target = runtime.create("file://a", size as u64).unwrap();
    assert!(read(&runtime, &target, 0, size).unwrap() == vec![0; size]);
    // This fills the page cache, which must not outlive the next flush.
    assert_eq!(fs::read(format!("{directory}/a")).unwrap().len(), size);
    let mut model = exercise(&runtime, &target, size);
    assert!(fs::read(format!("{directory}/a")).unwrap() == model);
    assert_eq!(counter(&runtime, "buffered_bytes"), 0);
    for size in [5000, 2 << 20] {
        target.resize(size as u64).unwrap();
        model.resize(size, 0);
        assert!(read(&runtime, &target, 0, size).unwrap() == model);
    }
    drop((target, runtime));
    expect_clean(&partition);
    let mut after = vec![0; before.len()];
    File::open(&device).unwrap().read_exact_at(&mut after, 0).unwrap();
    assert!(after == before, "bytes before the partition have changed");
}

pub(crate) fn a_fragmented_file_verifies() {
    const EXTENTS: usize = 600;
    let (device, directory, runtime) = start(1, "");
    // Cutting every other block out of a file leaves each of the rest an extent by itself.
    let path = format!("{directory}/a");
    fs::write(&path, noise(1, 2 * EXTENTS * 4096)).unwrap();
    let file = File::options().write(true).open(&path).unwrap();
    file.sync_all().unwrap();
    for block in (0..EXTENTS as u64).rev() {
        let collapse = rustix::fs::FallocateFlags::COLLAPSE_RANGE;
        rustix::fs::fallocate(&file, collapse, 2 * block * 4096, 4096).unwrap();
    }
    file.sync_all().unwrap();
    drop(file);
    // The gaps go to other files, which a stray command would hit.
    let others = || (0..EXTENTS / 4).map(|n| format!("{directory}/{n}"));
    others().for_each(|other| fs::write(other, [7; 4096]).unwrap());
    sh("sync");

    let (size, target) = (EXTENTS * 4096, runtime.open("file://a").unwrap());
    assert!(read(&runtime, &target, 0, size).unwrap() == fs::read(&path).unwrap());
    assert_eq!(commands(&runtime), EXTENTS as u64);
    let model = exercise(&runtime, &target, size);
    sh("echo 3 >/proc/sys/vm/drop_caches");
    assert!(fs::read(&path).unwrap() == model);
    others().for_each(|other| assert!(fs::read(other).unwrap() == [7; 4096]));
    drop((target, runtime));
    expect_clean(&device);
}

pub(crate) fn an_encrypted_file_is_refused() {
    let device = blank(0);
    let directory = mount(&device, &format!("{EXT4} -O encrypt"));
    sh(format!("umount {directory}"));
    let set_up = format!(
        "mount -o test_dummy_encryption,inlinecrypt {device} {directory}
         mkdir {directory}/secret; echo text >{directory}/secret/plain"
    );
    skip_unless("inline encryption for ext4", set_up);
    let runtime = config(&directory).start();
    refused(runtime.create("file://secret/a", 8192), Code::Unsupported, "encrypted");
}

pub(crate) fn xfs_works_and_its_shared_extents_are_refused() {
    let device = blank(0);
    let directory = mount(&device, "mkfs.xfs -f -m reflink=1");
    let runtime = config(&directory).start();
    let target = runtime.create("file://a", 2_000_003).unwrap();
    let model = exercise(&runtime, &target, 2_000_003);
    let [original, clone] = ["a", "b"].map(|name| format!("{directory}/{name}"));
    rustix::fs::ioctl_ficlone(File::create(&clone).unwrap(), File::open(original).unwrap())
        .unwrap();
    refused(write(&runtime, &target, 0, &[1; 4096]), Code::DataLoss, "shared with another file");
    refused(runtime.open("file://b"), Code::DataLoss, "shared with another file");
    sh("echo 3 >/proc/sys/vm/drop_caches");
    assert!(fs::read(clone).unwrap() == model);
    drop((target, runtime));
    unmount_all();
    sh(format!("xfs_repair -n {device}"));
}

pub(crate) fn files_without_plain_extents_are_refused() {
    let (_, directory, runtime) = start(0, "-O inline_data");
    sh(format!(
        "cd {directory}; echo hi >inline; head -c 8192 /dev/urandom >sparse; truncate -s 1M sparse
         fallocate -l 1M reserved"
    ));
    refused(runtime.open("file://inline"), Code::DataLoss, "inline in the filesystem's metadata");
    refused(runtime.open("file://sparse"), Code::DataLoss, "byte 8192 is a hole");
    refused(runtime.open("file://reserved"), Code::DataLoss, "reserved but never written");
    refused(runtime.create("file://huge", 1 << 40), Code::ResourceExhausted, "free some space");
    assert_eq!(sh(format!("cat {directory}/inline; ls {directory} | wc -l")), "hi\n4");
    assert_eq!(commands(&runtime), 0);
}

pub(crate) fn a_moved_extent_stops_writes() {
    let (device, directory, runtime) = start(0, "");
    let target = runtime.create("file://a", 1 << 20).unwrap();
    write(&runtime, &target, 0, &[1; 1 << 20]).unwrap();
    // Another program takes the file's first block out, and writes a new last one.
    let file = File::options().write(true).open(format!("{directory}/a")).unwrap();
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::COLLAPSE_RANGE, 0, 4096).unwrap();
    file.write_all_at(&[1; 4096], (1 << 20) - 4096).unwrap();
    drop(file);
    let sent = commands(&runtime);
    refused(write(&runtime, &target, 0, &[2; 1 << 20]), Code::DataLoss, "byte 0 was moved");
    assert_eq!(commands(&runtime), sent);
    let again = runtime.open("file://a").unwrap();
    assert!(read(&runtime, &again, 0, 1 << 20).unwrap() == [1; 1 << 20]);

    File::options().write(true).open(format!("{directory}/a")).unwrap().set_len(5000).unwrap();
    refused(write(&runtime, &again, 8192, &[2; 4096]), Code::OutOfRange, "shrunk to 5000");
    refused(read(&runtime, &again, 4096, 905), Code::OutOfRange, "shrunk to 5000");
    drop((target, again, runtime));
    expect_clean(&device);
}

pub(crate) fn another_writer_and_another_runtime() {
    let (_, directory, runtime) = start(0, "");
    let target = runtime.create("file://a", 8192).unwrap();
    let writer = File::options().write(true).open(format!("{directory}/a")).unwrap();
    refused(write(&runtime, &target, 0, b"x"), Code::Busy, "another program or engine");
    writer.write_all_at(b"theirs", 4096).unwrap();
    drop(writer);
    assert_eq!(read(&runtime, &target, 4096, 6).unwrap(), b"theirs");

    // Each writes every other byte of the same block, while the file keeps growing.
    let [other, third] = [(); 2].map(|()| config(&directory).start());
    let [theirs, growing] = [&other, &third].map(|runtime| runtime.open("file://a").unwrap());
    std::thread::scope(|scope| {
        for (first, runtime, target) in [(0, &runtime, &target), (1, &other, &theirs)] {
            let each = move |at| write(runtime, target, at, &[at as u8]).unwrap();
            scope.spawn(move || (first..200).step_by(2).for_each(each));
        }
        (1..20).for_each(|more| growing.resize(8192 + more * 3000).unwrap());
    });
    assert_eq!(read(&runtime, &target, 0, 200).unwrap(), Vec::from_iter(0..200));
}

#[allow(unsafe_code)]
pub(crate) fn a_stale_mapped_page_is_never_written_back() {
    const SIZE: usize = 3000;
    let (_, directory, runtime) = start(0, "");
    // Each is a call that changes part of the page, and leaves these bytes alone.
    for (name, kept) in [("discard", 512..SIZE), ("shrink", 0..2000), ("grow", 0..SIZE)] {
        let target = runtime.create(&format!("file://{name}"), SIZE as u64).unwrap();
        write(&runtime, &target, 0, &[1; SIZE]).unwrap();
        target.flush().unwrap();
        let file = File::open(format!("{directory}/{name}")).unwrap();
        // SAFETY: the one reference to its bytes ends before they change.
        let mapping = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        assert_eq!(mapping[0], 1);
        write(&runtime, &target, 0, &[2; SIZE]).unwrap();
        match name {
            "discard" => target.discard(0, 512).unwrap(),
            "shrink" => target.resize(2000).unwrap(),
            _ => target.resize(3500).unwrap(),
        }
        target.flush().unwrap();
        let found = read(&runtime, &target, kept.start as u64, kept.len()).unwrap();
        assert!(found.iter().all(|&byte| byte == 2), "{name}");
    }
}

pub(crate) fn a_read_only_xfs_file_opens_twice() {
    let directory = mount(&blank(0), "mkfs.xfs -f");
    sh(format!("echo bytes >{directory}/a; mount -o remount,ro {directory}"));
    let runtime = config(&directory).start();
    let first = runtime.open("file://a").unwrap();
    assert_eq!(read(&runtime, &first, 0, 5).unwrap(), b"bytes");
    let second = runtime.open("file://a").unwrap();
    assert_eq!(read(&runtime, &second, 0, 5).unwrap(), b"bytes");
    refused(write(&runtime, &second, 0, b"x"), Code::PermissionDenied, "is read-only");
}

pub(crate) fn the_wrong_device_is_refused() {
    sh("mkdir -p /tmp/plain");
    let elsewhere = config("/tmp/plain").start();
    refused(elsewhere.create("file://a", 4096), Code::InvalidArgument, "not directly on an NVMe");
    assert!(config("/tmp/plain").doctor("passthrough").starts_with("failure"));
    assert_eq!(sh("ls /tmp/plain"), "");

    let (device, directory, runtime) = start(0, "");
    let [ours, other] = [&device, &blank(4)].map(|device| device.replace("nvme", "ng"));
    assert!(config(&directory).doctor("passthrough").starts_with("ok"));
    sh(format!("mv {ours} /dev/aside"));
    let absent = runtime.create("file://a", 4096);
    sh(format!("cp -a {other} {ours}"));
    let swapped = runtime.create("file://a", 4096);
    sh(format!("mv /dev/aside {ours}"));
    refused(absent, Code::NotReady, "cannot open /dev/ng");
    refused(swapped, Code::InvalidArgument, "is the wrong device");

    // Even if sysfs agreed, the superblock on the namespace would not be this filesystem's.
    let [generic, theirs] =
        [&ours, &other].map(|node| node.replace("/dev/", "/sys/class/nvme-generic/") + "/dev");
    sh(format!("mount --bind {theirs} {generic}; mv {ours} /dev/aside; cp -a {other} {ours}"));
    let forged = runtime.create("file://a", 4096);
    sh(format!("mv /dev/aside {ours}; umount $(realpath {generic})"));
    refused(forged, Code::InvalidArgument, "holds other bytes");
    assert_eq!(sh(format!("ls {directory}")), "lost+found");
}

/// Twelve files of [`noise`] that share four descriptors.
fn start_with_evicted_files() -> (StorageRuntime, Vec<Target>) {
    let directory = mount(&blank(0), EXT4);
    let config = config(&directory).with("datapaths", "config.handle_cache_capacity", json!(4));
    let runtime = config.start();
    let targets = create_many(&runtime, 12, 5000);
    for (seed, target) in (0..).zip(&targets) {
        write(&runtime, target, 0, &noise(seed, 5000)).unwrap();
    }
    (runtime, targets)
}

pub(crate) fn evicted_descriptors_come_back() {
    let (runtime, targets) = start_with_evicted_files();
    for (seed, target) in (0..).zip(&targets) {
        assert!(read(&runtime, target, 0, 5000).unwrap() == noise(seed, 5000));
    }
    assert!(counter(&runtime, "descriptor_cache_misses") >= 12);
}

/// Removing or renaming an evicted file reopens it, and then opens it again for its kernel lease.
pub(crate) fn names_change_with_one_descriptor_to_spare() {
    let (runtime, targets) = start_with_evicted_files();
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.pop();
    let remover = std::thread::spawn(move || runtime.remove("file://0").map(|()| runtime));
    eventually(|| remover.is_finished().then_some(()));
    drop(taken);
    let runtime = remover.join().unwrap().unwrap();
    assert!(read(&runtime, &targets[0], 0, 5000).unwrap() == noise(0, 5000));
}
