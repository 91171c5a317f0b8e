//! Shards that are damaged, swapped, foreign or stale.

use std::os::unix::fs::FileExt;

use tutti::Code;

use super::*;

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

/// Damages the first row on more drives than parity covers. A second call undoes that.
fn toggle_loss(store: &Store) {
    (0..3).for_each(|drive| flip(&shard(store, drive, "data"), 0));
}

#[test]
fn a_read_repairs_flipped_bits() {
    let (store, bytes) = set_with_one_object();
    let before = contents(&store);
    // Parity moves on with each stripe, so one of these rows has data on each drive.
    for (drive, stripe) in (0..2).flat_map(|drive| (0..3).map(move |stripe| (drive, stripe))) {
        flip(&shard(&store, drive, "data"), stripe * UNIT + 9);
    }
    let runtime = store.start();
    same(&get(&runtime, "ec://a").unwrap(), &bytes);
    let by_reading = counter(&runtime, "repaired_bytes");
    assert!(by_reading > 0);
    assert_eq!(by_reading + maintain(&runtime, &Maintenance::Scrub).bytes_repaired, 6 * 4096);
    for (name, bytes) in contents(&store).iter().filter(|(name, _)| !name.contains("/0000")) {
        same(bytes, &before[name]);
    }
}

#[test]
fn a_row_with_too_much_damage_fails_alone() {
    let (store, bytes) = set_with_one_object();
    toggle_loss(&store);
    let runtime = store.start();
    let target = runtime.open("ec://a").unwrap();
    refused(read(&runtime, &target, 0, SIZE), Code::DataLoss, "/d1");
    let stripe = 3 * UNIT as usize;
    same(&read(&runtime, &target, stripe as u64, SIZE - stripe).unwrap(), &bytes[stripe..]);
    let scrub = runtime.maintain("ec", &Maintenance::Scrub, |_| ControlFlow::Continue(()));
    let message = &scrub.unwrap().failed_objects.messages[0];
    assert!(message.starts_with("a: part of the stripe at byte 0"), "{message}");
    toggle_loss(&store);
    same(&read(&runtime, &target, 0, SIZE).unwrap(), &bytes);
}

#[test]
fn swapped_foreign_short_and_missing_shards_are_detected_and_repaired() {
    fn foreign(store: &Store, extension: &str) {
        let other = Store::erasure(3, 2, UNIT);
        put(&other.start(), "ec://a", &noise(2, SIZE)).flush().unwrap();
        fs::copy(shard(&other, 1, extension), shard(store, 1, extension)).unwrap();
    }
    let faults: [fn(&Store, &str); 4] = [
        |store, extension| swap(&shard(store, 0, extension), &shard(store, 3, extension)),
        foreign,
        |store, extension| fs::write(shard(store, 2, extension), [0; 5000]).unwrap(),
        |store, extension| fs::remove_file(shard(store, 4, extension)).unwrap(),
    ];
    for fault in faults {
        for extensions in [&["data"][..], &["meta"], &["data", "meta"]] {
            let (store, bytes) = set_with_one_object();
            extensions.iter().for_each(|extension| fault(&store, extension));
            let runtime = store.start();
            assert!(extensions == ["data"] || !drives_with_problems(&runtime).is_empty());
            same(&get(&runtime, "ec://a").unwrap(), &bytes);
            maintain(&runtime, &Maintenance::Scrub);
            drop(runtime);
            assert_fully_redundant(&store, &bytes);
        }
    }
}

#[test]
fn shards_put_back_from_an_old_copy_give_no_old_bytes() {
    let (store, mut bytes) = set_with_one_object();
    let paths =
        [1, 2].map(|drive| ["data", "meta"].map(|extension| shard(&store, drive, extension)));
    let old: Vec<_> = paths.iter().flatten().map(|path| (path, fs::read(path).unwrap())).collect();
    bytes[5000..90_000].copy_from_slice(&noise(3, 85_000));
    let runtime = store.start();
    write(&runtime, &runtime.open("ec://a").unwrap(), 5000, &bytes[5000..90_000]).unwrap();
    drop(runtime);
    old.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

    let runtime = store.start();
    assert_eq!(drives_with_problems(&runtime), [1, 2]);
    maintain(&runtime, &Maintenance::Rebuild);
    drop(runtime);
    assert_fully_redundant(&store, &bytes);
}

#[test]
fn health_reports_a_short_shard_and_a_scrub_repairs_labels_too() {
    let (store, bytes) = set_with_one_object();
    let label = |drive: usize| store.drives[drive].join("erasure/label");
    let before = fs::read(label(0)).unwrap();
    (0..5).for_each(|drive| flip(&label(drive), 30 + 4096 * (drive as u64 % 2)));
    fs::write(shard(&store, 2, "data"), b"").unwrap();
    let runtime = store.start();
    assert_eq!(drives_with_problems(&runtime), [2]);
    maintain(&runtime, &Maintenance::Scrub);
    assert!(fs::read(label(0)).unwrap() == before);
    assert_fully_redundant(&store, &bytes);
}

#[test]
fn a_loss_is_remembered_until_a_scrub_finds_none() {
    let (store, _) = set_with_one_object();
    toggle_loss(&store);
    store.start().maintain("ec", &Maintenance::Scrub, |_| ControlFlow::Break(())).unwrap();
    let runtime = store.start();
    let message = &runtime.health("ec").unwrap().failed_objects.messages[0];
    assert!(message.starts_with("a: the last scrub"), "{message}");
    toggle_loss(&store);
    maintain(&runtime, &Maintenance::Scrub);
    assert!(runtime.health("ec").unwrap().is_healthy());
}

#[test]
fn an_object_that_is_lost_is_still_listed() {
    let (store, _) = set_with_one_object();
    (0..3).for_each(|drive| fs::remove_file(shard(&store, drive, ".meta")).unwrap());
    let listed = store.start().list("ec://").unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|one| (&*one.uri, one.size))), [("ec://a", 0)]);
}
