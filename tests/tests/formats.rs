//! What a release stored opens in every later one. Each archive in `fixtures/formats` was written by
//! its release and is never changed. A release with a new format adds one:
//!
//! `cargo test -p tutti-tests --test formats -- --ignored`

#[path = "faults/sandbox.rs"]
#[allow(dead_code)]
mod sandbox;
#[path = "local_support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{fs, thread};

use support::{get, put, refused, same, tree, write};
use tempfile::TempDir;
use tutti::{Code, Memory, StorageRuntime};
use tutti_store::{Location, Options, Span, Store, Value};

const ARCHIVES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/formats");
const SCHEMES: [&str; 3] = ["file", "striped", "ec"];

fn start(root: &Path) -> Arc<StorageRuntime> {
    let drives = |name| [0, 1, 2].map(|number| root.join(format!("{name}{number}")));
    let spec = tutti_tests::local(tutti_tests::spec(), &root.join("local"), "auto");
    let spec = tutti_tests::striped(spec, &drives("striped"), 8192);
    StorageRuntime::new(&tutti_tests::erasure(spec, &drives("ec"), 1, 8192)).unwrap().into()
}

/// It depends on no library, compresses well, and shows a misplaced block.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|at| (seed + at % 7 + at / 512) as u8).collect()
}

fn tar(action: &str, archive: &Path, root: &Path) {
    let mut tar = Command::new("tar");
    tar.args(["--xattrs", "--sparse", "--owner=0", "--group=0", "-z", action]).arg(archive);
    assert!(tar.arg("-C").arg(root).arg(".").status().unwrap().success());
}

fn store(runtime: &Arc<StorageRuntime>) -> Store {
    Store::open(runtime.clone(), &Options::new(4 << 20).scheme("file").namespace("model")).unwrap()
}

/// A store on two independent drives.
fn drive_set(root: &Path) -> Store {
    let drives = Location::Directories(["set0", "set1"].map(|name| root.join(name)).into());
    Store::open_at(&drives, &Options::new(8 << 20)).unwrap()
}

/// Parts of uneven sizes.
fn value(memory: Memory) -> Vec<Value> {
    let memory = Arc::new(memory);
    let part = |range| [Span::new(&memory, range)];
    vec![Value::new().part(part(0..100)).part(part(100..memory.len()))]
}

#[test]
#[ignore = "it writes the archive of a new release"]
fn write_an_archive() {
    let root = TempDir::new().unwrap();
    (0..3).for_each(|number| fs::create_dir(root.path().join(format!("ec{number}"))).unwrap());
    let runtime = start(root.path());
    // These stay open, so that the archive has an erasure log that is in use.
    let _open = SCHEMES.map(|scheme| {
        let target = put(&runtime, &format!("{scheme}://old"), &pattern(1, 100_001));
        target.flush().and_then(|()| target.discard(40_000, 30_000)).unwrap();
        write(&runtime, &target, 5000, &pattern(2, 5000)).and_then(|()| target.flush()).unwrap();
        runtime.rename(&format!("{scheme}://old"), &format!("{scheme}://größe/a")).unwrap();
        target
    });
    let cache = store(&runtime);
    for (key, seed, length) in
        [("large", 3, 70_000), ("small", 0, 2112), ("gone", 0, 200), ("small", 4, 2112)]
    {
        let memory = runtime.register(pattern(seed, length)).unwrap();
        assert_eq!(cache.put(&[key], value(memory)).unwrap(), [Ok(())]);
    }
    cache.delete(&["gone"]).and_then(|_| cache.close()).unwrap();
    let set = drive_set(root.path());
    for (key, seed) in [(0, 9), (0, 0), (1, 1), (2, 2), (3, 3), (4, 4)] {
        let memory = set.runtime().register(pattern(seed, 40_000)).unwrap();
        assert_eq!(set.put(&[[key]], value(memory)).unwrap(), [Ok(())]);
    }
    set.delete(&[[4]]).and_then(|_| set.close()).unwrap();
    // A lock names this machine.
    for drive in ["local", "set0", "set1"] {
        fs::write(root.path().join(drive).join("kv.lock"), "").unwrap();
    }

    put(&runtime, "striped://moving", &pattern(5, 30_000)).flush().unwrap();
    let interrupt = || {
        for call in [libc::SYS_renameat, libc::SYS_renameat2] {
            sandbox::deny(call, &[], libc::EIO);
        }
        runtime.rename("striped://moving", "striped://moved").unwrap_err()
    };
    thread::scope(|scope| scope.spawn(interrupt).join().unwrap());
    assert!(tree(root.path()).iter().any(|name| name.ends_with(".intent")));

    let archive = Path::new(ARCHIVES).join(format!("{}.tar.gz", tutti_sdk::VERSION));
    assert!(!archive.exists(), "a release's archive is never written again");
    tar("-cf", &archive, root.path());
}

fn unpacked() -> impl Iterator<Item = TempDir> {
    let archives: Vec<PathBuf> =
        fs::read_dir(ARCHIVES).unwrap().map(|one| one.unwrap().path()).collect();
    assert!(!archives.is_empty());
    archives.into_iter().map(|archive| {
        let root = TempDir::new().unwrap();
        tar("-xf", &archive, root.path());
        root
    })
}

fn object() -> Vec<u8> {
    let mut bytes = pattern(1, 100_001);
    bytes[40_000..70_000].fill(0);
    bytes[5000..10_000].copy_from_slice(&pattern(2, 5000));
    bytes
}

#[test]
fn objects_open_and_can_be_changed() {
    for root in unpacked() {
        let runtime = start(root.path());
        for uri in SCHEMES.map(|scheme| format!("{scheme}://größe/a")) {
            same(&get(&runtime, &uri).unwrap(), &object());
            write(&runtime, &runtime.open(&uri).unwrap(), 0, b"new").unwrap();
            same(&get(&runtime, &uri).unwrap(), &[b"new", &object()[3..]].concat());
        }
        assert!(runtime.health("ec").unwrap().is_healthy());
    }
}

#[test]
fn parity_stands_in_for_each_drive() {
    for (root, lost) in (0..3).flat_map(|lost| unpacked().map(move |root| (root, lost))) {
        fs::remove_dir_all(root.path().join(format!("ec{lost}"))).unwrap();
        same(&get(&start(root.path()), "ec://größe/a").unwrap(), &object());
    }
}

#[test]
fn an_interrupted_rename_is_finished() {
    for root in unpacked() {
        let runtime = start(root.path());
        same(&get(&runtime, "striped://moved").unwrap(), &pattern(5, 30_000));
        assert_eq!(runtime.list("striped://mov").unwrap().len(), 1);
    }
}

#[test]
fn a_store_has_its_last_values() {
    for root in unpacked() {
        let runtime = start(root.path());
        let cache = store(&runtime);
        assert_eq!(cache.part_sizes(&["small", "gone"]).unwrap(), [Some(vec![100, 2012]), None]);
        for (key, expected) in [("large", pattern(3, 70_000)), ("small", pattern(4, 2112))] {
            let into = Arc::new(runtime.register(vec![0; expected.len()]).unwrap());
            let whole = vec![Span::new(&into, 0..expected.len()).into()];
            assert_eq!(cache.get(&[key], whole, ..).unwrap(), [Ok(true)]);
            same(&into.bytes().unwrap(), &expected);
        }
    }
}

#[test]
fn a_set_of_drives_has_its_last_values() {
    let roots: Vec<_> = unpacked().filter(|root| root.path().join("set0").exists()).collect();
    assert!(!roots.is_empty());
    for root in roots {
        let set = drive_set(root.path());
        assert_eq!(set.part_sizes(&[[4]]).unwrap(), [None]);
        for key in 0..4 {
            let into = Arc::new(set.runtime().register(vec![0; 40_000]).unwrap());
            let whole = vec![Span::new(&into, 0..40_000).into()];
            assert_eq!(set.get(&[[key]], whole, ..).unwrap(), [Ok(true)]);
            same(&into.bytes().unwrap(), &pattern(key.into(), 40_000));
        }
    }
}

#[test]
fn a_striped_drive_that_is_away_stops_every_change() {
    for (root, drive) in (0..3).flat_map(|drive| unpacked().map(move |root| (root, drive))) {
        let (here, away) = (root.path().join(format!("striped{drive}")), root.path().join("away"));
        fs::rename(&here, &away).unwrap();
        let runtime = start(root.path());
        refused(runtime.create("striped://new", 1), Code::NotReady, "not mounted");
        refused(runtime.open("striped://moved"), Code::NotReady, "not mounted");
        fs::remove_dir(&here).and_then(|()| fs::rename(&away, &here)).unwrap();
        same(&get(&start(root.path()), "striped://moved").unwrap(), &pattern(5, 30_000));
    }
}

#[test]
fn an_interrupted_rename_ends_after_a_drive_was_emptied() {
    for root in unpacked() {
        let runtime = start(root.path());
        put(&runtime, "striped://labels", b"");
        fs::remove_dir_all(root.path().join("striped1/striped")).unwrap();
        refused(runtime.open("striped://moved"), Code::DataLoss, "is missing");
        runtime.remove("striped://moved").unwrap();
        assert_eq!(runtime.list("striped://mov").unwrap().len(), 0);
    }
}
