//! The descriptor cache.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use tutti::{Code, Request, StorageRuntime};

use crate::support::*;

fn start(capacity: u32, engine: &str) -> (TempDir, StorageRuntime) {
    let drive = TempDir::new().unwrap();
    let config = format!("handle_cache_capacity: {capacity}, io_engine: {engine}");
    let runtime = start_local(drive.path(), &config).unwrap();
    (drive, runtime)
}

/// Closes every idle descriptor of a cache with room for two.
fn evict_all(runtime: &StorageRuntime) {
    let uris: Vec<_> = (0..8).map(|n| format!("file://churn{n}")).collect();
    let _open: Vec<_> = uris.iter().map(|uri| runtime.create(uri, 0).unwrap()).collect();
    uris.iter().for_each(|uri| runtime.remove(uri).unwrap());
}

fn descriptors_in(drive: &Path) -> usize {
    let open = fs::read_dir("/proc/self/fd").unwrap();
    let paths = open.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    paths.filter(|path| path.parent() == Some(drive)).count()
}

#[test]
fn many_files_are_served_through_few_descriptors() {
    for engine in ENGINES {
        let (drive, runtime) = start(4, engine);
        let targets = create_many(&runtime, 100, 5000);
        assert_eq!(descriptors_in(drive.path()), 4);
        let bytes = noise(1, 500_000);
        let (from, into) = (memory(&runtime, &bytes), memory(&runtime, &noise(2, 500_000)));
        let part = |n: usize| n * 5000..(n + 1) * 5000;
        let writes: Vec<_> =
            (0..100).map(|n| Request::write(&targets[n], 0, &from, part(n))).collect();
        let reads: Vec<_> =
            (0..100).map(|n| Request::read(&targets[n], 0, &into, part(n))).collect();
        runtime.submit(&writes).unwrap().wait().status().unwrap();
        run(&runtime, &reads);
        same(&into.bytes().unwrap(), &bytes);
        assert!(descriptors_in(drive.path()) <= 4);
        assert!(counter(&runtime, "descriptor_cache_evictions") >= 192);
        drop(targets);
        assert_eq!((descriptors_in(drive.path()), counter(&runtime, "open_descriptors")), (0, 0));
    }
}

#[test]
fn opens_of_one_file_share_a_descriptor() {
    let (drive, runtime) = start(0, "auto");
    let _first = runtime.create("file://a", 1).unwrap();
    fs::hard_link(drive.path().join("a"), drive.path().join("b")).unwrap();
    let _more = ["file://a", "file://b"].map(|uri| runtime.open(uri).unwrap());
    assert_eq!(descriptors_in(drive.path()), 1);
}

#[test]
fn an_evicted_target_outlives_changes_to_its_name() {
    let (_drive, runtime) = start(2, "auto");
    let names = ["removed", "moved", "replaced"];
    let targets = names.map(|name| put(&runtime, &format!("file://{name}"), name.as_bytes()));
    evict_all(&runtime);
    runtime.remove("file://removed").unwrap();
    runtime.rename("file://moved", "file://replaced").unwrap();
    for (target, name) in targets.iter().zip(names) {
        evict_all(&runtime);
        write(&runtime, target, 0, b"_").unwrap();
        assert_eq!(read(&runtime, target, 1, name.len() - 1).unwrap(), name.as_bytes()[1..]);
        target.flush().unwrap();
    }
    assert_eq!(get(&runtime, "file://replaced").unwrap(), b"_oved");
}

#[test]
fn a_file_replaced_from_outside_is_never_mistaken_for_the_old_one() {
    let (drive, runtime) = start(2, "auto");
    fs::write(drive.path().join("a"), b"old").unwrap();
    let old = runtime.open("file://a").unwrap();
    evict_all(&runtime);
    // ext4 gives the new file the same inode number.
    fs::remove_file(drive.path().join("a")).unwrap();
    fs::write(drive.path().join("a"), b"new").unwrap();
    refused(read(&runtime, &old, 0, 3), Code::NotFound, "removed or replaced");
    assert_eq!(get(&runtime, "file://a").unwrap(), b"new");
    refused(write(&runtime, &old, 0, b"bad"), Code::NotFound, "removed or replaced");
}

#[test]
fn a_reused_descriptor_number_reaches_the_new_file() {
    let (_drive, runtime) = start(1, "auto");
    let targets = [1, 2].map(|n| (put(&runtime, &format!("file://{n}"), &[n; 4096]), n));
    for (target, byte) in targets.iter().cycle().take(6) {
        // Often enough for the file to be registered with the ring.
        (0..10).for_each(|_| same(&read(&runtime, target, 0, 4096).unwrap(), &[*byte; 4096]));
    }
}

#[test]
fn reads_race_with_renames_and_evictions() {
    let (_drive, runtime) = start(1, "auto");
    let targets = [1, 2, 3].map(|n| (put(&runtime, &format!("file://{n}-0"), &[n; 4096]), n));
    let renames = |next_round: &dyn Fn()| {
        for step in 0..40 {
            let name = |step| format!("file://1-{step}");
            next_round();
            runtime.rename(&name(step), &name(step + 1)).unwrap();
        }
    };
    beside(renames, || {
        for (target, byte) in &targets {
            same(&read(&runtime, target, 0, 4096).unwrap(), &[*byte; 4096]);
        }
    });
}
