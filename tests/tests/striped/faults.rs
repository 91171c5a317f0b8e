//! Files that do not belong together, and drives in the wrong order.

use std::fs;
use std::path::{Path, PathBuf};

use tutti::{Code, StorageRuntime};
use tutti_tests::Store;

use crate::support::*;
use crate::{UNIT, file, files, long_uri, rotation, start, start_on};

fn edit(path: &Path, from: &str, to: &str) {
    fs::write(path, fs::read_to_string(path).unwrap().replacen(from, to, 1)).unwrap();
}

/// For each drive in turn, applies `damage` to the shard and descriptor of `a`, and checks that `a`
/// fails with `cause` but can be listed and removed. An intact object `b` is stored beside it.
#[track_caller]
fn check_damage(damage: impl Fn(&Path, &Path), cause: &str) {
    for drive in 0..3 {
        let (store, runtime) = start(3);
        for name in ["a", "b"] {
            put(&runtime, &long_uri(name, &store.drives, ""), &noise(1, 50_000));
        }
        damage(&file(&store, drive, &format!("a.shard{drive}")), &file(&store, drive, "a.stripe"));
        for uri in [store.uri("a"), long_uri("a", &store.drives, "")] {
            refused(runtime.open(&uri), Code::DataLoss, cause);
            refused(runtime.open(&uri), Code::DataLoss, &format!("drive {drive}"));
        }
        refused(runtime.rename("striped://a", "striped://c"), Code::DataLoss, cause);
        assert_eq!(runtime.list("striped://a").unwrap()[0].size, 50_000);
        runtime.remove("striped://a").unwrap();
        assert!(files(&store).iter().all(|path| path.contains("/b.")), "{:?}", files(&store));
    }
}

fn file_of_b(file_of_a: &Path) -> PathBuf {
    file_of_a.with_file_name("b").with_extension(file_of_a.extension().unwrap())
}

fn take_from_b(path: &Path) {
    fs::rename(file_of_b(path), path).unwrap();
}

#[test]
fn a_missing_short_or_foreign_shard_fails_its_object() {
    let cut = |shard: &Path| fs::File::options().write(true).open(shard)?.set_len(3 * UNIT - 1);
    let copy_without_label = |shard: &Path| {
        fs::remove_file(shard)?;
        fs::write(shard, fs::read(file_of_b(shard))?)
    };
    check_damage(|shard, _| fs::remove_file(shard).unwrap(), "is missing");
    check_damage(|shard, _| cut(shard).unwrap(), "is short");
    check_damage(|shard, _| take_from_b(shard), "is another shard");
    check_damage(|shard, _| copy_without_label(shard).unwrap(), "lacks the label");
}

#[test]
fn a_missing_damaged_or_foreign_descriptor_fails_its_object() {
    check_damage(|_, descriptor| fs::remove_file(descriptor).unwrap(), "a.stripe is missing");
    check_damage(|_, descriptor| fs::write(descriptor, b"").unwrap(), "is damaged");
    for (from, to) in [("50000", "40000"), (" 2 ", " 1 "), (" 2 ", " 3 "), (" 2 ", " 0 ")] {
        check_damage(|_, descriptor| edit(descriptor, from, to), "is damaged");
    }
    let take_both = |shard: &Path, descriptor: &Path| [shard, descriptor].map(take_from_b);
    check_damage(|shard, descriptor| _ = take_both(shard, descriptor), "object id");
}

#[test]
fn an_object_that_has_lost_every_descriptor_can_be_found_and_removed() {
    let (store, runtime) = start(2);
    put(&runtime, "striped://a", b"lost");
    (0..2).for_each(|drive| fs::remove_file(file(&store, drive, "a.stripe")).unwrap());
    refused(runtime.open("striped://a"), Code::DataLoss, "a.stripe is missing");
    assert_eq!(runtime.list("striped://").unwrap()[0].uri, "striped://a");
    runtime.remove("striped://a").unwrap();
    assert_eq!(files(&store), [""; 0]);
}

#[test]
fn a_descriptor_from_before_a_resize_is_data_loss() {
    let (store, runtime) = start(2);
    let target = runtime.create("striped://a", 10).unwrap();
    let old = fs::read(file(&store, 1, "a.stripe")).unwrap();
    target.resize(20).unwrap();
    fs::write(file(&store, 1, "a.stripe"), old).unwrap();
    refused(runtime.open("striped://a"), Code::DataLoss, "has size 10, not 20");
}

/// Checks that nothing opens, removes or replaces `a`.
#[track_caller]
fn expect_refused_unchanged(store: &Store, runtime: &StorageRuntime, code: Code, cause: &str) {
    put(runtime, "striped://new", b"new");
    let before = files(store);
    refused(runtime.open("striped://a"), code, cause);
    refused(runtime.remove("striped://a"), code, cause);
    refused(runtime.rename("striped://new", "striped://a"), code, cause);
    assert_eq!(files(store), before);
    runtime.remove("striped://new").unwrap();
}

#[test]
fn fewer_drives_or_another_order_are_refused() {
    let store = Store::striped(3, UNIT);
    put(&store.start(), "striped://a", b"kept");
    let fewer = start_on(&store.drives[..2], UNIT);
    let cause = "shard 0 of 3, but this is drive 0 of 2";
    expect_refused_unchanged(&store, &fewer, Code::InvalidArgument, cause);
    for (order, cause) in [
        ([0, 2, 1], "shard 2 of 3, but this is drive 1 of 3"),
        ([1, 0, 2], "shard 1 of 3, but this is drive 0 of 3"),
        ([1, 2, 0], "shard 1 of 3, but this is drive 0 of 3"),
    ] {
        let before = files(&store);
        let runtime = start_on(&order.map(|drive| store.drives[drive].clone()), UNIT);
        refused(runtime.open("striped://a"), Code::InvalidArgument, cause);
        refused(runtime.remove("striped://a"), Code::InvalidArgument, "their first order");
        refused(runtime.create("striped://b", 1), Code::InvalidArgument, "their first order");
        assert_eq!(files(&store), before);
    }
    assert_eq!(get(&store.start(), "striped://a").unwrap(), b"kept");
}

#[test]
fn an_unknown_version_is_refused_and_kept() {
    let (store, runtime) = start(2);
    put(&runtime, "striped://a", b"kept");
    let descriptor = file(&store, 1, "a.stripe");
    let ours = fs::read_to_string(&descriptor).unwrap();
    let json = ours.splitn(4, ' ').last().unwrap().trim_end();
    let crc = crc_fast::crc32_iscsi(format!("tutti-stripe 3 {json}").as_bytes());
    fs::write(&descriptor, format!("tutti-stripe 3 {crc:08x} {json}\n")).unwrap();
    expect_refused_unchanged(&store, &runtime, Code::Unsupported, "version 3");
    fs::write(&descriptor, &ours).unwrap();
    fs::write(file(&store, 0, "a.intent"), "tutti-intent 7 anything").unwrap();
    expect_refused_unchanged(&store, &runtime, Code::Unsupported, "version 7");
}

#[test]
fn another_unit_or_rotation_is_refused() {
    let (store, runtime) = start(3);
    let right = rotation(&put(&runtime, "striped://a", b"kept"));
    let wrong = |name| long_uri(name, &store.drives, &format!("&rot={}", right + 1));
    let remedy = format!("write `rot={right}`");
    refused(runtime.open(&wrong("a")), Code::InvalidArgument, &remedy);
    refused(runtime.rename("striped://a", &wrong("b")), Code::InvalidArgument, &remedy);
    assert_eq!(get(&runtime, &long_uri("a", &store.drives, "")).unwrap(), b"kept");

    let other = start_on(&store.drives, 4096);
    refused(other.open("striped://a"), Code::InvalidArgument, "set it to 8192");
    refused(other.open(&long_uri("a", &store.drives, "")), Code::InvalidArgument, "`unit` is 8192");
}

#[test]
fn a_failed_create_or_resize_changes_nothing() {
    let (store, runtime) = start(3);
    for size in [1 << 60, u64::MAX] {
        refused(runtime.create("striped://a", size), Code::ResourceExhausted, "drive 0");
    }
    refused(runtime.create(&store.uri(&"n".repeat(250)), 1), Code::InvalidArgument, "too long");
    assert_eq!(files(&store), [""; 0]);

    let target = put(&runtime, "striped://a", b"kept");
    refused(target.resize(1 << 60), Code::ResourceExhausted, "drive 0");
    assert_eq!(get(&runtime, "striped://a").unwrap(), b"kept");
}
