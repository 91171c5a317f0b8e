//! Stores on several independent drives, of which some leave, return, join or fail.

use std::fs;
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tutti::{Code, Maintenance, Spec, StorageRuntime};
use tutti_store::{Location, Options};
use tutti_tests::code;
use tutti_tests::scripted::{Script, TIMEOUT};

use crate::cache::{Cache, KIB, MIB, key};
use crate::paged::{Pages, hits, keys, table};

const SIZE: usize = 16 * KIB;

crate::tests! { fn();
    values_go_to_the_drives_in_turn_and_the_order_of_the_list_is_free,
    a_drive_that_is_missing_at_the_start_costs_its_share_and_returns_empty,
    a_drive_that_missed_no_change_keeps_its_values,
    a_stale_drive_that_is_opened_alone_serves_nothing,
    half_of_the_drives_need_a_witness_and_most_of_them_do_not,
    drives_that_another_user_has_run_without_are_refused,
    two_owners_cannot_divide_the_drives,
    a_partial_list_cannot_clear_or_resize,
    a_drive_that_vanishes_in_use_costs_its_share_and_joins_again,
    a_bare_mount_point_stays_empty_until_it_is_said_to_be_a_new_drive,
    a_new_drive_joins_and_is_filled_before_anything_is_evicted,
    a_full_store_moves_capacity_to_a_new_drive_within_its_limit,
    a_process_that_lacks_a_drive_shares_the_others,
    another_stores_drive_is_left_untouched,
    a_drive_with_io_errors_costs_its_share,
}

/// Directories that are all in one temporary directory.
struct Drives {
    paths: Vec<PathBuf>,
    _root: TempDir,
}

impl Drives {
    fn new(count: usize) -> Self {
        let root = TempDir::with_prefix("tutti-test-").unwrap();
        Self { paths: (0..count).map(|n| root.path().join(format!("d{n}"))).collect(), _root: root }
    }

    fn try_open(&self, listed: &[usize], options: &Options) -> tutti::Result<Cache> {
        let paths = listed.iter().map(|&drive| self.paths[drive].clone()).collect();
        Cache::at_location(&Location::Directories(paths), options)
    }

    fn open(&self, listed: &[usize], capacity_mib: u64) -> Cache {
        self.try_open(listed, &Options::new(capacity_mib * MIB)).unwrap()
    }

    fn unplug(&self, drive: usize) {
        fs::rename(&self.paths[drive], self.paths[drive].with_extension("away")).unwrap();
    }

    fn plug_in(&self, drive: usize) {
        fs::rename(self.paths[drive].with_extension("away"), &self.paths[drive]).unwrap();
    }

    fn used_bytes(&self) -> u64 {
        self.paths
            .iter()
            .flat_map(|path| files(path))
            .map(|it| it.metadata().map_or(0, |it| it.len()))
            .sum()
    }
}

fn files(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().map(|file| file.unwrap().path()).collect()
}

fn keys_by_drive(cache: &Cache) -> Vec<u64> {
    cache.drives().unwrap().iter().map(|drive| drive.keys.unwrap()).collect()
}

fn wait_for_failed_drives(cache: &Cache, count: u64) {
    let start = Instant::now();
    while cache.statistics().unwrap().failed_drives != count {
        assert!(start.elapsed() < TIMEOUT, "{:?}", cache.drives());
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Deletes the even keys and replaces the odd ones.
fn change(cache: &Cache, numbers: Range<u64>) {
    for number in numbers {
        match number % 2 {
            0 => drop(cache.delete(&[key(number)]).unwrap()),
            _ => cache.set(&key(number), b"new").unwrap(),
        }
    }
}

fn assert_changed(cache: &Cache, numbers: Range<u64>) {
    for number in numbers {
        assert_eq!(cache.fetch(&key(number)), (number % 2 == 1).then(|| b"new".into()), "{number}");
    }
}

fn values_go_to_the_drives_in_turn_and_the_order_of_the_list_is_free() {
    let drives = Drives::new(4);
    let cache = drives.open(&[0, 1, 2, 3], 64);
    cache.fill(0..60, SIZE);
    let pages = Pages::new(&cache.runtime, &[SIZE], 40, 60);
    let paged = cache.register_pages(pages.layers()).unwrap();
    assert_eq!(hits(paged.submit_put(&keys(60..100), &table(0..40), None)), [true; 40]);
    assert_eq!(keys_by_drive(&cache), [25; 4]);
    assert_eq!(hits(paged.submit_get(&keys(0..40), &table(0..40), None)), [true; 40]);
    assert!((0..40).all(|block| pages.holds(block, block as u64)));
    cache.close().unwrap();
    assert_eq!(drives.open(&[2, 0, 3, 1], 64).hits(0..100, SIZE).len(), 100);
    assert_eq!(
        code(drives.try_open(&[0, 1, 0], &Options::existing())),
        Some(Code::InvalidArgument)
    );
}

fn a_drive_that_is_missing_at_the_start_costs_its_share_and_returns_empty() {
    for lost in [0, 3] {
        let drives = Drives::new(4);
        drives.open(&[0, 1, 2, 3], 64).fill(0..100, SIZE);
        drives.unplug(lost);
        let cache = drives.open(&[0, 1, 2, 3], 64);
        assert_eq!(cache.hits(0..100, SIZE).len(), 75);
        assert!(!cache.health().unwrap().is_healthy() && !drives.paths[lost].exists());
        change(&cache, 0..40);
        drop(cache);
        drives.plug_in(lost);
        let cache = drives.open(&[0, 1, 2, 3], 64);
        assert_changed(&cache, 0..40);
        assert_eq!((cache.hits(40..100, SIZE).len(), keys_by_drive(&cache)[lost]), (45, 0));
        cache.fill(100..140, SIZE);
        drop(cache);
        assert_eq!(keys_by_drive(&drives.open(&[0, 1, 2, 3], 64))[lost], 10);
    }
}

fn a_drive_that_missed_no_change_keeps_its_values() {
    let drives = Drives::new(3);
    drives.open(&[0, 1, 2], 64).fill(0..30, SIZE);
    for listed in [&[1][..], &[0, 2]] {
        let cache = drives.open(listed, 64);
        assert_eq!(cache.hits(0..30, SIZE).len(), 10 * listed.len());
    }
    assert_eq!(drives.open(&[0, 1, 2], 64).hits(0..30, SIZE).len(), 30);
    // A flush cannot vouch for an absent drive, which may have a killed owner's deletes in its cache.
    drives.open(&[0, 2], 64).flush().unwrap();
    assert_eq!(drives.open(&[0, 1, 2], 64).hits(0..30, SIZE).len(), 20);
}

fn a_stale_drive_that_is_opened_alone_serves_nothing() {
    let drives = Drives::new(2);
    drives.open(&[0, 1], 64).fill(0..20, SIZE);
    change(&drives.open(&[0], 64), 0..20);
    assert_eq!(
        code(drives.try_open(&[1], &Options::existing().read_only(true))),
        Some(Code::NotReady)
    );
    assert_eq!(drives.open(&[1], 64).statistics().unwrap().keys, 0);
}

/// The machine's record of a store.
fn witness(drives: &Drives) -> PathBuf {
    let path = drives.paths[0].as_os_str().as_encoded_bytes();
    let hash = siphasher::sip::SipHasher13::new().hash(path).to_le_bytes();
    let is_its = |file: &PathBuf| {
        file.extension().is_some_and(|it| it == "roster-v1")
            && fs::read(file).is_ok_and(|bytes| bytes.windows(8).any(|it| it == hash))
    };
    let witnesses: Vec<_> = files("/var/tmp".as_ref()).into_iter().filter(is_its).collect();
    assert_eq!(witnesses.len(), 1);
    witnesses[0].clone()
}

/// As the restart of a container does.
fn forget_witness(drives: &Drives) {
    fs::remove_file(witness(drives)).unwrap();
}

fn drives_that_another_user_has_run_without_are_refused() {
    let drives = Drives::new(3);
    drives.open(&[0, 1, 2], 64).fill(0..30, SIZE);
    let own = witness(&drives);
    let (before, others) = (fs::read(&own).unwrap(), own.with_extension("other-user"));
    change(&drives.open(&[1, 2], 64), 0..30);
    fs::rename(&own, &others).and_then(|()| fs::write(&own, before)).unwrap();
    assert_eq!(code(drives.try_open(&[0], &Options::new(64 * MIB))), Some(Code::NotReady));
    assert_changed(&drives.open(&[0, 1, 2], 64), 0..30);
    fs::remove_file(others).unwrap();
}

fn half_of_the_drives_need_a_witness_and_most_of_them_do_not() {
    let drives = Drives::new(2);
    drives.open(&[0, 1], 64).fill(0..20, SIZE);
    drives.unplug(1);
    change(&drives.open(&[0, 1], 64), 0..20);
    drives.plug_in(1);
    drives.unplug(0);
    forget_witness(&drives);
    for options in [Options::new(64 * MIB), Options::existing().read_only(true)] {
        assert_eq!(code(drives.try_open(&[0, 1], &options)), Some(Code::NotReady));
    }
    drives.try_open(&[0, 1], &Options::existing().for_maintenance().give_up_drives(true)).unwrap();
    forget_witness(&drives);
    assert_eq!(drives.open(&[0, 1], 64).statistics().unwrap().keys, 0);

    let drives = Drives::new(3);
    drives.open(&[0, 1, 2], 64).fill(0..30, SIZE);
    drives.unplug(2);
    forget_witness(&drives);
    assert_eq!(drives.open(&[0, 1, 2], 64).hits(0..30, SIZE).len(), 20);
}

fn two_owners_cannot_divide_the_drives() {
    let drives = Drives::new(2);
    drives.open(&[0, 1], 64).fill(0..20, SIZE);
    let first = drives.open(&[0], 64);
    let second = std::thread::scope(|scope| {
        let second = scope.spawn(|| drives.open(&[1], 64));
        change(&first, 0..20);
        first.close().unwrap();
        second.join().unwrap()
    });
    assert_eq!(second.statistics().unwrap().keys, 0);
}

fn a_partial_list_cannot_clear_or_resize() {
    let drives = Drives::new(3);
    drives.open(&[0, 1, 2], 64).fill(0..30, SIZE);
    let cache = drives.open(&[0, 1], 64);
    assert_eq!(code(cache.clear(Some("other"))), Some(Code::InvalidArgument));
    assert_eq!(code(cache.resize(128 * MIB)), Some(Code::InvalidArgument));
    drop(cache);
    assert_eq!(drives.open(&[0, 1, 2], 64).hits(0..30, SIZE).len(), 30);
}

fn a_drive_that_vanishes_in_use_costs_its_share_and_joins_again() {
    let drives = Drives::new(4);
    let (owner, other) = (drives.open(&[0, 1, 2, 3], 64), drives.open(&[3, 2, 1, 0], 64));
    other.fill(0..100, SIZE);
    drives.unplug(0);
    fs::create_dir(&drives.paths[0]).unwrap();
    wait_for_failed_drives(&other, 1);
    assert_eq!(other.hits(0..100, SIZE).len(), 75);
    assert!(other.prometheus().unwrap().contains("d0\"} 0\n"));
    change(&other, 0..40);
    owner.fill(40..100, SIZE);
    other.flush().unwrap();
    assert_eq!((other.hits(40..100, SIZE).len(), files(&drives.paths[0]).len()), (60, 0));

    fs::remove_dir(&drives.paths[0]).unwrap();
    drives.plug_in(0);
    wait_for_failed_drives(&other, 0);
    assert_changed(&other, 0..40);
    other.fill(100..140, SIZE);
    assert_eq!((keys_by_drive(&owner)[0], owner.hits(40..140, SIZE).len()), (10, 100));
    drop((other, owner));
    assert_eq!(drives.open(&[0, 1, 2, 3], 64).hits(40..140, SIZE).len(), 100);
}

fn a_bare_mount_point_stays_empty_until_it_is_said_to_be_a_new_drive() {
    let drives = Drives::new(3);
    drives.open(&[0, 1, 2], 64).fill(0..30, SIZE);
    drives.unplug(1);
    fs::create_dir(&drives.paths[1]).unwrap();
    for first in [30, 60] {
        drives.open(&[0, 1, 2], 64).fill(first..first + 30, SIZE);
        assert_eq!(files(&drives.paths[1]), [] as [PathBuf; 0]);
    }
    let cache = drives.open(&[0, 1, 2], 64);
    let replace = |path: &Path| {
        cache.maintain(&Maintenance::Replace(vec![path.into()]), |_| ControlFlow::Continue(()))
    };
    assert_eq!(code(replace("/nowhere".as_ref())), Some(Code::InvalidArgument));
    assert!(replace(&drives.paths[1]).unwrap().finished && cache.health().unwrap().is_healthy());
    cache.fill(90..120, SIZE);
    drop(cache);
    assert_eq!(keys_by_drive(&drives.open(&[0, 1, 2], 64)), [50, 10, 50]);

    // A directory that was only emptied is still on its drive.
    files(&drives.paths[1]).iter().for_each(|file| fs::remove_file(file).unwrap());
    let cache = drives.open(&[0, 1, 2], 64);
    assert_eq!(
        (cache.health().unwrap().is_healthy(), keys_by_drive(&cache)),
        (true, vec![50, 0, 50])
    );
}

fn a_new_drive_joins_and_is_filled_before_anything_is_evicted() {
    let drives = Drives::new(2);
    drives.open(&[0], 32).fill(0..1200, SIZE);
    let cache = drives.open(&[1, 0], 32);
    (1200..1500).step_by(20).for_each(|first| cache.fill(first..first + 20, SIZE));
    assert_eq!(keys_by_drive(&cache), [300, 1200]);
    assert_eq!(cache.hits(0..1500, SIZE).len(), 1500);
}

fn a_full_store_moves_capacity_to_a_new_drive_within_its_limit() {
    let drives = Drives::new(3);
    let cache = drives.open(&[0, 1], 24);
    cache.fill(0..2000, SIZE);
    let kept = cache.statistics().unwrap().keys;
    drop(cache);
    let cache = drives.open(&[0, 1, 2], 24);
    assert_eq!(cache.statistics().unwrap().keys, kept);
    for first in (2000..4000).step_by(10) {
        cache.fill(first..first + 10, SIZE);
        assert!(cache.statistics().unwrap().used_bytes > 22 * MIB, "{first}: {:?}", cache.drives());
        assert!(drives.used_bytes() <= 24 * MIB + 1024);
    }
    let keys = keys_by_drive(&cache);
    assert!(
        keys.iter().all(|count| count.abs_diff(keys[0]) < keys[0] / 10),
        "{:?}",
        cache.drives()
    );
    assert_eq!(cache.hits(3200..4000, SIZE).len(), 800);
}

fn a_process_that_lacks_a_drive_shares_the_others() {
    let drives = Drives::new(3);
    let (owner, other) = (drives.open(&[0, 1], 64), drives.open(&[1, 2], 64));
    owner.fill(0..20, SIZE);
    assert_eq!(other.hits(0..20, SIZE).len(), 10);
    change(&other, 0..20);
    assert_changed(&owner, 0..20);
    assert_eq!((keys_by_drive(&owner), files(&drives.paths[2]).len()), (vec![0, 10], 0));
    drop(owner);
    other.flush().unwrap();
    other.fill(20..30, SIZE);
    assert_changed(&other, 0..20);
    assert_eq!(keys_by_drive(&other), [15, 5]);
}

fn another_stores_drive_is_left_untouched() {
    let drives = Drives::new(3);
    drives.open(&[0, 1], 64).fill(0..10, SIZE);
    drives.open(&[2], 64).fill(10..20, SIZE);
    assert_eq!(
        code(drives.try_open(&[0, 2], &Options::new(64 * MIB))),
        Some(Code::InvalidArgument)
    );
    let cache = drives.open(&[2, 0, 1], 64);
    cache.fill(20..30, SIZE);
    assert!(cache.drives().unwrap()[0].problem.as_ref().unwrap().contains("another store"));
    drop(cache);
    assert_eq!(drives.open(&[2], 64).hits(0..30, SIZE), Vec::from_iter(10..20));
}

fn a_drive_with_io_errors_costs_its_share() {
    let scripts = [(); 4].map(|()| Script::new());
    let spec = scripts.iter().fold(Spec::new(), |spec, script| script.add_to(spec));
    let runtime = Arc::new(StorageRuntime::new(&spec).unwrap());
    let cache =
        Cache::open(&runtime, &Options::new(64 * MIB).drives(scripts.map(Script::scheme))).unwrap();
    cache.fill(0..100, SIZE);
    scripts[2].fail_if(Code::DeviceError, |_| true);
    let values = vec![cache.value(b"value"); 8];
    assert_eq!(cache.put(&keys(100..108), values).unwrap().iter().flatten().count(), 6);
    wait_for_failed_drives(&cache, 1);
    assert_eq!(cache.hits(0..100, SIZE).len(), 75);

    // It has missed nothing, so it comes back with its values.
    scripts[2].clear_faults();
    wait_for_failed_drives(&cache, 0);
    assert_eq!(cache.hits(0..100, SIZE).len(), 100);
    scripts[2].fail_if(Code::DeviceError, |_| true);
    cache.delete(&keys(0..40)).and_then(|_| cache.flush()).unwrap();
    scripts[2].clear_faults();
    wait_for_failed_drives(&cache, 0);
    assert_eq!((cache.hits(0..40, SIZE).len(), cache.hits(40..100, SIZE).len()), (0, 45));
}
