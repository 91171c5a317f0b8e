//! Names, and their confinement to the granted directory.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tutti::Code;
use tutti_tests::Store;

use crate::sandbox::deny;
use crate::support::{get, put, refused, start_local, tree};

#[test]
fn short_and_long_names_reach_one_file() {
    let store = Store::local("auto");
    let (runtime, drive) = (store.start(), &store.drives[0]);
    let target = put(&runtime, "file://a/b c?%41.bin", b"bytes");
    assert_eq!(fs::read(drive.join("a/b c?%41.bin")).unwrap(), b"bytes");
    assert_eq!(target.long_uri(), format!("file://{}/a/b c?%41.bin", drive.display()));
    assert_eq!(get(&runtime, target.long_uri()).unwrap(), b"bytes");

    let alias = drive.with_file_name("alias");
    symlink(drive, &alias).unwrap();
    let uri = format!("file://{}/a//./b c?%41.bin", alias.display());
    assert_eq!(get(&runtime, &uri).unwrap(), b"bytes");
}

#[test]
fn nothing_outside_the_directory_is_reached() {
    let store = Store::local("auto");
    let (runtime, drive) = (store.start(), &store.drives[0]);
    let outside = drive.with_file_name("d0-outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("kept"), b"kept").unwrap();
    symlink("../d0-outside", drive.join("relative")).unwrap();
    symlink(&outside, drive.join("absolute")).unwrap();
    symlink("../d0-outside/kept", drive.join("link")).unwrap();
    put(&runtime, "file://inside", b"inside");

    let long = [outside.display().to_string(), format!("{}/../d0-outside", drive.display())];
    for folder in
        ["../d0-outside", "x/../../d0-outside", "relative", "absolute", &long[0], &long[1]]
    {
        let (kept, new) = (format!("file://{folder}/kept"), format!("file://{folder}/sub/new"));
        refused(runtime.open(&kept), Code::InvalidArgument, "outside");
        refused(runtime.create(&new, 1), Code::InvalidArgument, "outside");
        refused(runtime.remove(&kept), Code::InvalidArgument, "outside");
        refused(runtime.remove_unsynced(&kept), Code::InvalidArgument, "outside");
        refused(runtime.rename(&kept, "file://taken"), Code::InvalidArgument, "outside");
        refused(runtime.rename("file://inside", &kept), Code::InvalidArgument, "outside");
        refused(runtime.list(&format!("file://{folder}/")), Code::InvalidArgument, "outside");
    }
    refused(runtime.open("file://link"), Code::InvalidArgument, "outside");
    assert!(runtime.create("file://link", 1).is_err());
    assert_eq!(runtime.list("file://").unwrap().len(), 1);
    assert_eq!(outside.read_dir().unwrap().count(), 1);
    assert_eq!(fs::read(outside.join("kept")).unwrap(), b"kept");
}

#[test]
fn only_regular_files_are_objects() {
    let store = Store::local("auto");
    let (runtime, drive) = (store.start(), &store.drives[0]);
    mknodat(CWD, drive.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    fs::create_dir(drive.join("folder")).unwrap();
    put(&runtime, "file://file", b"x");
    for uri in ["file://fifo", "file://folder"] {
        refused(runtime.open(uri), Code::InvalidArgument, "not a regular file");
        refused(runtime.remove(uri), Code::InvalidArgument, "not a regular file");
        refused(runtime.remove_unsynced(uri), Code::InvalidArgument, "not a regular file");
        refused(runtime.rename("file://file", uri), Code::InvalidArgument, "not a regular file");
    }
    for uri in ["file://", "file://.", "file://file/", "file://a\0b", "file://file/x"] {
        refused(runtime.create(uri, 1), Code::InvalidArgument, "");
    }
    assert_eq!(tree(drive), ["fifo", "file"]);
}

#[test]
fn a_failed_create_leaves_nothing() {
    let store = Store::local("auto");
    let runtime = store.start();
    for size in [1 << 60, u64::MAX] {
        refused(runtime.create("file://a/b/huge", size), Code::ResourceExhausted, "a/b/huge");
    }
    let too_long = format!("file://a/b/{}", "n".repeat(300));
    refused(runtime.create(&too_long, 1), Code::InvalidArgument, "too long");
    assert_eq!(store.drives[0].read_dir().unwrap().count(), 0);
}

#[test]
fn remove_syncs_and_remove_unsynced_does_not() {
    let store = Store::local("auto");
    let runtime = store.start();
    let [synced, unsynced] = ["file://a/synced", "file://a/unsynced"];
    put(&runtime, synced, b"x");
    put(&runtime, unsynced, b"x");
    // The filter lasts as long as its thread.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for call in [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_syncfs] {
                deny(call, &[], libc::EIO);
            }
            runtime.remove_unsynced(unsynced).unwrap();
            assert!(!store.drives[0].join("a/unsynced").exists());
            refused(runtime.remove(synced), Code::DeviceError, "cannot sync");
        });
    });
}

#[test]
fn listing_goes_by_prefix_at_any_depth() {
    let store = Store::local("auto");
    let (runtime, drive) = (store.start(), &store.drives[0]);
    for name in ["ab", "a/x", "a/y/z", "b"] {
        put(&runtime, &store.uri(name), name.as_bytes());
    }
    symlink(".", drive.join("a/loop")).unwrap();
    let names = |prefix: &str| -> Vec<String> {
        let objects = runtime.list(&store.uri(prefix)).unwrap().into_iter();
        objects.map(|object| format!("{} {}", &object.uri[7..], object.size)).collect()
    };
    assert_eq!(names("a"), ["a/x 3", "a/y/z 5", "ab 2"]);
    assert_eq!(names("a/y"), ["a/y/z 5"]);
    assert_eq!(names("none/"), [""; 0]);
    let drive = drive.to_str().unwrap();
    assert_eq!(names(&format!("{drive}/b")), [format!("{drive}/b 1")]);
    assert_eq!(names(drive).len(), 4);
}

#[test]
fn a_deleted_directory_is_reopened_or_made_again() {
    let root = tempfile::tempdir().unwrap();
    let drive = root.path().join("above/drive");
    fs::create_dir_all(&drive).unwrap();
    let runtime = start_local(&drive, "").unwrap();
    fs::remove_dir_all(root.path().join("above")).unwrap();
    refused(runtime.open("file://a"), Code::NotFound, "cannot open");
    assert!(!drive.exists(), "a failed open must not make the directory");
    put(&runtime, "file://a", b"made again").flush().unwrap();
    assert_eq!(fs::read(drive.join("a")).unwrap(), b"made again");

    fs::remove_dir_all(&drive).and_then(|()| fs::create_dir(&drive)).unwrap();
    fs::write(drive.join("b"), b"followed").unwrap();
    assert_eq!(get(&runtime, "file://b").unwrap(), b"followed");
}
