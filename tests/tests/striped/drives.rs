//! Drives that are unmounted, emptied, deleted or replaced.

use std::fs;
use std::path::Path;

use tutti::{Code, StorageRuntime, Target};
use tutti_tests::Store;

use crate::support::*;
use crate::{UNIT, file, files, long_uri, start_on};

const DRIVES: usize = 4;

/// A set that holds `striped://a`, and that object's bytes.
fn store_with_object() -> (Store, Vec<u8>) {
    let (store, bytes) = (Store::striped(DRIVES, UNIT), noise(1, 50_000));
    put(&store.start(), "striped://a", &bytes).flush().unwrap();
    (store, bytes)
}

/// Simulates an unmount: the drive moves aside, and an empty directory takes its path.
fn unmount(drive: &Path) {
    fs::rename(drive, drive.with_extension("away")).and_then(|()| fs::create_dir(drive)).unwrap();
}

/// Undoes [`unmount`], and panics if anything was stored in the bare mount point.
fn mount(drive: &Path) {
    fs::remove_dir(drive).and_then(|()| fs::rename(drive.with_extension("away"), drive)).unwrap();
}

fn empty(drive: &Path) {
    fs::remove_dir_all(drive.join("striped")).unwrap();
}

/// Leaves the drives as a release that wrote no labels would have.
fn unlabel(store: &Store) {
    for drive in 0..DRIVES {
        fs::remove_file(file(store, drive, &format!(".drive-{drive}-of-{DRIVES}"))).unwrap();
    }
}

#[track_caller]
fn expect_name_changes_refused(store: &Store, runtime: &StorageRuntime, drive: usize) {
    let cause = &format!("drive {drive}: ");
    let elsewhere: Vec<_> = store.drives.iter().map(|drive| drive.join("elsewhere")).collect();
    refused(runtime.create("striped://new", 1), Code::NotReady, cause);
    refused(runtime.create(&long_uri("new", &elsewhere, ""), 1), Code::NotReady, cause);
    refused(runtime.rename("striped://a", "striped://b"), Code::NotReady, cause);
    refused(runtime.remove("striped://a"), Code::NotReady, cause);
}

#[track_caller]
fn expect_writes_refused(runtime: &StorageRuntime, target: &Target, code: Code, drive: usize) {
    let cause = &format!("drive {drive}: ");
    for unit in 0..DRIVES as u64 {
        refused(write(runtime, target, unit * UNIT, b"new"), code, cause);
    }
    refused(target.resize(10), code, cause);
    refused(target.discard(0, 10), code, cause);
    refused(target.flush(), code, cause);
}

#[test]
fn nothing_changes_while_a_drive_is_unmounted_from_the_start() {
    for (drive, has_labels) in (0..DRIVES).flat_map(|drive| [(drive, true), (drive, false)]) {
        let (store, bytes) = store_with_object();
        if !has_labels {
            unlabel(&store);
        }
        unmount(&store.drives[drive]);
        let runtime = store.start();
        expect_name_changes_refused(&store, &runtime, drive);
        refused(runtime.open("striped://a"), Code::NotReady, "not mounted");
        mount(&store.drives[drive]);
        let runtime = store.start();
        put(&runtime, "striped://new", b"new");
        same(&get(&runtime, "striped://a").unwrap(), &bytes);
    }
}

#[test]
fn a_set_with_no_objects_left_still_notices_an_unmounted_drive() {
    for (drive, has_labels) in [(0, true), (0, false), (2, true), (2, false)] {
        let (store, _) = store_with_object();
        store.start().remove("striped://a").unwrap();
        if !has_labels {
            unlabel(&store);
        }
        unmount(&store.drives[drive]);
        expect_name_changes_refused(&store, &store.start(), drive);
    }
}

#[test]
fn nothing_changes_once_a_drive_is_unmounted_under_a_runtime() {
    for drive in [0, 2] {
        let (store, bytes) = store_with_object();
        let runtime = store.start();
        let target = runtime.open("striped://a").unwrap();
        write(&runtime, &target, 0, &bytes[..10]).unwrap();
        unmount(&store.drives[drive]);
        expect_name_changes_refused(&store, &runtime, drive);
        expect_writes_refused(&runtime, &target, Code::NotReady, drive);
        mount(&store.drives[drive]);
        target.flush().unwrap();
        same(&get(&runtime, "striped://a").unwrap(), &bytes);
    }
}

#[test]
fn another_sets_drive_is_refused() {
    let ((mut store, _), (other, _)) = (store_with_object(), store_with_object());
    store.drives[1].clone_from(&other.drives[1]);
    let runtime = start_on(&store.drives, UNIT);
    expect_name_changes_refused(&store, &runtime, 1);
    refused(runtime.open("striped://a"), Code::NotReady, "another set");
}

/// Checks that the lost object can be listed and removed, and that new objects are then kept.
#[track_caller]
fn expect_recovery(store: &Store, runtime: &StorageRuntime) {
    refused(runtime.open("striped://a"), Code::DataLoss, "is missing");
    assert_eq!(runtime.list("striped://").unwrap()[0].uri, "striped://a");
    runtime.remove("striped://a").unwrap();
    assert_eq!(files(store), [""; 0]);
    put(runtime, "striped://a", b"later").flush().unwrap();
    let runtime = store.start();
    runtime.rename("striped://a", "striped://b").unwrap();
    assert_eq!(get(&runtime, "striped://b").unwrap(), b"later");
}

#[test]
fn emptied_drives_are_labelled_again() {
    for drives in [&[0][..], &[2], &[0, 1, 2]] {
        let (store, _) = store_with_object();
        drives.iter().for_each(|&drive| empty(&store.drives[drive]));
        expect_recovery(&store, &store.start());
    }
}

#[test]
fn a_drive_that_is_emptied_or_deleted_under_a_runtime_fails_its_objects_and_is_reused() {
    let damages: [fn(&Path); 3] = [
        empty,
        |drive| fs::remove_dir_all(drive).unwrap(),
        |drive| fs::remove_dir_all(drive).and_then(|()| fs::create_dir(drive)).unwrap(),
    ];
    for damage in damages {
        for (drive, has_labels) in [(0, true), (2, true), (2, false)] {
            let (store, _) = store_with_object();
            if !has_labels {
                unlabel(&store);
            }
            let runtime = store.start();
            let target = runtime.open("striped://a").unwrap();
            damage(&store.drives[drive]);
            expect_writes_refused(&runtime, &target, Code::DataLoss, drive);
            expect_recovery(&store, &runtime);
        }
    }
}

#[test]
fn a_flush_notices_a_deleted_descriptor() {
    let (store, _) = store_with_object();
    let runtime = store.start();
    let target = runtime.open("striped://a").unwrap();
    fs::remove_file(file(&store, 3, "a.stripe")).unwrap();
    refused(target.flush(), Code::DataLoss, "a.stripe was deleted");
}

#[test]
fn a_moved_set_remembers_its_new_directories() {
    let (store, bytes) = store_with_object();
    let (old, new) = (&store.drives[1], store.drives[1].with_extension("new"));
    fs::create_dir(&new).unwrap();
    fs::rename(old.join("striped"), new.join("striped")).unwrap();
    let mut moved = store.drives.clone();
    moved[1] = new;
    let runtime = start_on(&moved, UNIT);
    put(&runtime, "striped://b", b"more");
    same(&get(&runtime, "striped://a").unwrap(), &bytes);
    expect_name_changes_refused(&store, &store.start(), 1);
}

#[test]
fn a_drive_that_is_gone_for_good_is_replaced_by_starting_anew() {
    let (store, _) = store_with_object();
    unmount(&store.drives[3]);
    refused(store.start().create("striped://a", 1), Code::NotReady, "remove the folder `striped`");
    store.drives[..3].iter().for_each(|drive| empty(drive));
    put(&store.start(), "striped://a", b"new");
    assert_eq!(get(&store.start(), "striped://a").unwrap(), b"new");
}

#[test]
fn runtimes_that_label_new_drives_at_once_agree() {
    let store = Store::striped(DRIVES, UNIT);
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let store = &store;
            scope.spawn(move || drop(put(&store.start(), &store.uri(name), b"kept")));
        }
    });
    let runtime = store.start();
    runtime.remove("striped://a").unwrap();
    assert_eq!(runtime.list("striped://").unwrap().len(), 2);
}
