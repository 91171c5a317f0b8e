//! Drives that leave, return, are replaced, or are not what the config says.

use tutti::Code;
use tutti_tests::{erasure, spec};

use super::*;

#[test]
fn any_two_drives_can_be_lost_and_only_parity_takes_extra_space() {
    let (store, bytes) = set_with_one_object();
    assert_fully_redundant(&store, &bytes);
    let rows = SIZE as u64 / (3 * UNIT) * 2 + 2;
    assert_eq!(shard(&store, 0, "data").metadata().unwrap().len(), rows * 4096);
}

#[test]
fn a_third_loss_names_the_drives_and_changes_nothing() {
    let (store, bytes) = set_with_one_object();
    toggle_drives(&store, &[0, 2, 3]);
    fs::create_dir(&store.drives[2]).unwrap();
    let before = contents(&store);
    for drive in ["/d0", "/d2", "/d3"] {
        refused(StorageRuntime::new(&store.spec), Code::DataLoss, drive);
    }
    assert!(before == contents(&store));
    toggle_drives(&store, &[0, 2, 3]);
    assert_fully_redundant(&store, &bytes);
}

#[test]
fn returning_drives_revive_nothing_and_are_rebuilt() {
    let (store, _) = set_with_one_object();
    drop(put(&store.start(), "ec://removed", b"gone"));
    toggle_drives(&store, &[1, 4]);
    let (runtime, bytes) = (store.start(), noise(2, 2 * SIZE));
    put(&runtime, "ec://next", &bytes).flush().unwrap();
    runtime.rename("ec://next", "ec://a").unwrap();
    runtime.remove("ec://removed").unwrap();
    toggle_drives(&store, &[1, 4]);

    let names: Vec<_> = runtime.list("ec://").unwrap().into_iter().map(|one| one.uri).collect();
    assert_eq!(names, ["ec://a"]);
    assert_eq!(drives_with_problems(&runtime), [1, 4]);
    assert_eq!(maintain(&runtime, &Maintenance::Rebuild).bytes_done, bytes.len() as u64);
    drop(runtime);
    // The rebuild deleted the orphans: `shard` asserts that only one object is left.
    assert!(shard(&store, 1, "data").exists());
    assert_fully_redundant(&store, &bytes);
}

#[test]
fn an_empty_directory_is_missing_until_it_is_named_as_a_replacement() {
    let (store, bytes) = set_with_one_object();
    toggle_drives(&store, &[3]);
    fs::create_dir(&store.drives[3]).unwrap();
    let runtime = store.start();
    maintain(&runtime, &Maintenance::Rebuild);
    drop(put(&runtime, "ec://b", b"more"));
    assert_eq!((drives_with_problems(&runtime), tree(&store.drives[3])), (vec![3], vec![]));

    let replace = |path: &Path| Maintenance::Replace(vec![path.into()]);
    let elsewhere = runtime.maintain("ec", &replace("/".as_ref()), |_| ControlFlow::Continue(()));
    refused(elsewhere, Code::InvalidArgument, "not one of this backend's drives");
    maintain(&runtime, &replace(&store.drives[3]));
    drop(runtime);

    let old = store.drives[3].with_extension("old");
    fs::rename(store.drives[3].with_extension("away"), &old).unwrap();
    assert_fully_redundant(&store, &bytes);
    swap(&old, &store.drives[3]);
    let health = store.start().health("ec").unwrap();
    assert!(health.drives[3].problem.as_ref().unwrap().contains("was replaced"));
}

#[test]
fn a_rebuild_goes_on_beside_reads_and_writes() {
    assert!((0..20).any(rebuild_under_load), "no write came in mid-rebuild");
}

/// Says whether the rebuild repaired bytes both before and after some write.
fn rebuild_under_load(seed: u64) -> bool {
    let store = Store::erasure(3, 2, UNIT).without(&[0, 1]);
    let (runtime, mut bytes) = (store.start(), noise(1, 8 << 20));
    let target = put(&runtime, "ec://a", &bytes);
    store.drives[..2].iter().for_each(|drive| fs::create_dir(drive).unwrap());
    let rebuild = |next_round: &dyn Fn()| {
        next_round();
        maintain(&runtime, &Maintenance::Replace(store.drives[..2].to_vec()));
    };
    let (mut rng, repaired) =
        (fastrand::Rng::with_seed(seed), || counter(&runtime, "repaired_bytes"));
    let mut rounds = Vec::new();
    beside(rebuild, || {
        let (at, length, before) = (rng.usize(..7 << 20), rng.usize(1..100_000), repaired());
        same(&read(&runtime, &target, at as u64, length).unwrap(), &bytes[at..][..length]);
        rng.fill(&mut bytes[at..][..length]);
        write(&runtime, &target, at as u64, &bytes[at..][..length]).unwrap();
        rounds.push((before, repaired()));
    });
    let total = repaired();
    drop((target, runtime));
    assert_fully_redundant(&store, &bytes);
    rounds.iter().any(|&(before, after)| before > 0 && after < total)
}

#[test]
fn drives_that_are_emptied_under_an_open_object_keep_no_writes() {
    for (emptied, is_kept) in [(2, true), (3, false)] {
        let (store, mut bytes) = set_with_one_object();
        let runtime = store.start();
        let target = runtime.open("ec://a").unwrap();
        write(&runtime, &target, 0, b"new").unwrap();
        bytes[..3].copy_from_slice(b"new");
        for drive in &store.drives[..emptied] {
            fs::remove_dir_all(drive.join("erasure")).unwrap();
        }
        if is_kept {
            target.flush().unwrap();
            assert_eq!(counter(&runtime, "evicted_shards"), 2);
            drop((target, runtime));
            same(&get(&store.start(), "ec://a").unwrap(), &bytes);
        } else {
            refused(target.flush(), Code::DataLoss, "/d2");
        }
    }
}

#[test]
fn a_config_that_disagrees_with_the_drives_is_refused() {
    let ((store, _), (other, _)) = (set_with_one_object(), set_with_one_object());
    let before = contents(&store);
    let order = |order: [usize; 5]| order.map(|drive| store.drives[drive].clone());
    let mut mixed = store.drives.clone();
    mixed[2].clone_from(&other.drives[2]);
    for (spec, text) in [
        (erasure(spec(), &store.drives, 1, UNIT), "parity_shards: 2"),
        (erasure(spec(), &store.drives, 2, 4096), "stripe_unit: 8192"),
        (erasure(spec(), &order([0, 2, 1, 3, 4]), 2, UNIT), "is drive 2 of its set"),
        (erasure(spec(), &mixed, 2, UNIT), "another erasure set"),
    ] {
        refused(StorageRuntime::new(&spec), Code::InvalidArgument, text);
    }
    assert!(before == contents(&store));
}

#[test]
fn a_new_set_needs_every_drive() {
    let store = Store::erasure(3, 2, UNIT);
    toggle_drives(&store, &[4]);
    refused(StorageRuntime::new(&store.spec), Code::NotReady, "/d4 is missing");
    assert!(contents(&store).is_empty());
}

#[test]
fn unsafe_geometries_are_refused_by_their_keys() {
    for (drives, config, text) in [
        (4, "data_shards: 2, parity_shards: 2", "data_shards"),
        (4, "data_shards: 4, parity_shards: 0", "parity_shards"),
        (4, "data_shards: 4, parity_shards: 2", "need 6 drives"),
        (3, "data_shards: 2, parity_shards: 1, stripe_unit: 5000", "stripe_unit"),
        (11, "data_shards: 6, parity_shards: 5, matrix: vandermonde", "auchy"),
    ] {
        let paths: Vec<_> = (0..drives).map(|drive| format!("d{drive}")).collect();
        let resource = format!("provider: {{type: directory, paths: {paths:?}}}");
        let spec = yaml_spec("ec", &resource, "", config);
        refused(StorageRuntime::new(&spec), Code::InvalidArgument, text);
    }
}
