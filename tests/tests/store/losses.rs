//! Operators and cleaners that remove files under an open store.

use std::fs;
use std::path::Path;

use tutti::Code;
use tutti_store::Options;
use tutti_tests::Store as Backend;

use crate::cache::{Cache, KIB, MIB, bytes, key};

crate::tests! { fn();
    what_is_put_and_flushed_after_its_files_are_removed_survives,
    a_store_outlives_one_of_its_drives_being_emptied,
    a_store_outlives_all_its_erasure_coded_drives_being_emptied,
    drives_that_are_away_cost_no_value,
    losing_the_label_loses_no_value,
    losing_a_segment_loses_only_its_values_and_revives_none,
    a_second_loss_revives_no_value,
    gets_of_a_segment_that_was_cut_short_miss,
    a_store_whose_directory_is_moved_goes_on_there,
    an_idle_store_notices_a_lost_segment,
    a_store_whose_directory_was_replaced_leaves_the_new_one_alone,
}

const VALUE_BYTES: usize = 100 * KIB;

fn open(backend: &Backend) -> Cache {
    Cache::at(backend, &Options::new(8 * MIB)).unwrap()
}

fn open_large(backend: &Backend) -> tutti::Result<Cache> {
    Cache::at(backend, &Options::new(32 * MIB))
}

fn empty(directory: &Path) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
}

fn segment(backend: &Backend, number: u64) -> std::path::PathBuf {
    backend.drives[0].join(format!("kv.{number:010}.segment"))
}

fn what_is_put_and_flushed_after_its_files_are_removed_survives() {
    let removals: [fn(&Path); 2] = [empty, |directory| fs::remove_dir_all(directory).unwrap()];
    // One more value fits in the removed head segment, and 300 need new segments.
    for (removal, count) in removals.into_iter().flat_map(|removal| [(removal, 1), (removal, 300)])
    {
        let backend = Backend::local("auto");
        let cache = open(&backend);
        cache.fill(0..100, 3 * KIB);
        cache.flush().unwrap();
        removal(&backend.drives[0]);
        cache.fill(100..100 + count, 3 * KIB);
        cache.flush().unwrap();
        let expected: Vec<_> = (100..100 + count).collect();
        assert_eq!(cache.hits(0..400, 3 * KIB), expected);
        assert_eq!(open(&backend).status().unwrap().processes.len(), 2);
        cache.close().unwrap();
        assert_eq!(open(&backend).hits(0..400, 3 * KIB), expected);
    }
}

fn a_store_outlives_one_of_its_drives_being_emptied() {
    for (drive, is_open) in [(0, true), (2, true), (0, false), (2, false)] {
        let backend = Backend::striped(3, 8192);
        let mut cache = open_large(&backend).unwrap();
        cache.fill(0..10, VALUE_BYTES);
        if is_open { cache.flush() } else { cache.close() }.unwrap();
        empty(&backend.drives[drive]);
        match is_open {
            true => cache.flush().unwrap(),
            false => cache = open_large(&backend).unwrap(),
        }
        cache.fill(10..20, VALUE_BYTES);
        cache.close().unwrap();
        let left = open_large(&backend).unwrap().hits(0..20, VALUE_BYTES);
        assert_eq!(left, (10..20).collect::<Vec<_>>(), "{drive} {is_open}");
    }
}

fn a_store_outlives_all_its_erasure_coded_drives_being_emptied() {
    let backend = Backend::erasure(2, 1, 8192);
    let cache = open_large(&backend).unwrap();
    cache.fill(0..10, VALUE_BYTES);
    cache.flush().unwrap();
    backend.drives.iter().for_each(|drive| empty(drive));
    cache.flush().unwrap();
    cache.fill(10..20, VALUE_BYTES);
    cache.close().unwrap();
    assert_eq!(open_large(&backend).unwrap().hits(0..20, VALUE_BYTES), Vec::from_iter(10..20));
}

fn drives_that_are_away_cost_no_value() {
    for (backend, count) in [(Backend::striped(3, 8192), 1), (Backend::erasure(2, 1, 8192), 2)] {
        open_large(&backend).unwrap().fill(0..10, VALUE_BYTES);
        let away = || backend.drives[..count].iter().map(|at| (at, at.with_extension("away")));
        away().for_each(|(at, to)| fs::rename(at, to).and_then(|()| fs::create_dir(at)).unwrap());
        let runtime = tutti::StorageRuntime::new(&backend.spec);
        assert!(runtime.and_then(|it| Cache::open(&it.into(), &Options::new(32 * MIB))).is_err());
        away()
            .for_each(|(at, to)| fs::remove_dir_all(at).and_then(|()| fs::rename(to, at)).unwrap());
        assert_eq!(open_large(&backend).unwrap().hits(0..10, VALUE_BYTES).len(), 10);
    }
}

fn losing_the_label_loses_no_value() {
    let losses: [fn(&Path) -> std::io::Result<()>; 4] = [
        |path| fs::remove_file(path),
        |path| fs::write(path, ""),
        |path| fs::write(path, "x"),
        |path| fs::File::options().write(true).open(path)?.set_len(16 << 10),
    ];
    for lose in losses {
        let backend = Backend::local("auto");
        let cache = open(&backend);
        cache.fill(0..3, VALUE_BYTES);
        for _ in 0..2 {
            lose(&backend.drives[0].join("kv.label")).unwrap();
            cache.fill(0..1, VALUE_BYTES);
            cache.flush().unwrap();
        }
        cache.close().unwrap();
        assert_eq!(open(&backend).hits(0..3, VALUE_BYTES), [0, 1, 2]);
    }
}

/// Each value has a segment. The fourth replaces key 0, and has the tombstone of key 1.
fn with_replaced_keys(backend: &Backend) -> Cache {
    let cache = open(backend);
    cache.fill(0..3, VALUE_BYTES);
    cache.set(&key(0), &bytes(9, VALUE_BYTES)).and_then(|()| cache.delete(&[key(1)])).unwrap();
    cache.fill(3..5, VALUE_BYTES);
    cache.flush().unwrap();
    cache
}

fn wait_for_loss(cache: &Cache) {
    while cache.statistics().unwrap().damaged == 0 {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

fn losing_a_segment_loses_only_its_values_and_revives_none() {
    let left = [2, 3, 4];
    for is_emptied in [false, true] {
        let backend = Backend::local("auto");
        let (cache, lost) = (with_replaced_keys(&backend), segment(&backend, 4));
        let copy = fs::read(&lost).unwrap();
        if is_emptied { fs::write(&lost, "") } else { fs::remove_file(&lost) }.unwrap();
        cache.close().unwrap();
        assert_eq!(open(&backend).hits(0..5, VALUE_BYTES), left);
        fs::write(&lost, copy).unwrap();
        assert_eq!(open(&backend).hits(0..5, VALUE_BYTES), left);
    }
}

fn a_second_loss_revives_no_value() {
    let newest = |backend: &Backend| {
        (1..20).rev().map(|number| segment(backend, number)).find(|path| path.exists()).unwrap()
    };
    for is_deleted_first in [false, true] {
        let backend = Backend::local("auto");
        let cache = open(&backend);
        cache.fill(0..2, VALUE_BYTES);
        cache.flush().unwrap();
        let tombstones = newest(&backend);
        if is_deleted_first {
            cache.delete(&[key(0)]).and_then(|_| cache.flush()).unwrap();
        }
        cache.set(&key(0), &bytes(9, VALUE_BYTES)).unwrap();
        fs::remove_file(if is_deleted_first { tombstones } else { newest(&backend) }).unwrap();
        cache.close().unwrap();
        // A writer would journal the hit, perhaps in a new segment.
        let reader = Cache::at(&backend, &Options::existing().read_only(true)).unwrap();
        assert!(reader.fetch(&key(0)) == Some(bytes(9, VALUE_BYTES)));
        drop(reader);
        fs::remove_file(newest(&backend)).unwrap();
        assert!(open(&backend).fetch(&key(0)).is_none());
    }
}

fn gets_of_a_segment_that_was_cut_short_miss() {
    let backend = Backend::local("auto");
    open(&backend).fill(0..10, 20 * KIB);
    let reader = Cache::at(&backend, &Options::existing().read_only(true)).unwrap();
    fs::write(segment(&backend, 1), "").unwrap();
    let left = reader.hits(0..10, 20 * KIB);
    assert!(left.len() < 8 && left.last() == Some(&9), "{left:?}");
}

fn a_store_whose_directory_is_moved_goes_on_there() {
    let backend = Backend::local("auto");
    let (first, moved) = (open(&backend), backend.drives[0].with_extension("old"));
    fs::rename(&backend.drives[0], &moved).unwrap();
    fs::create_dir(&backend.drives[0]).unwrap();
    first.fill(0..3, VALUE_BYTES);
    first.flush().unwrap();
    assert_eq!(open(&backend).hits(0..3, VALUE_BYTES), [0; 0]);
    drop(first);
    empty(&backend.drives[0]);
    fs::rename(moved, &backend.drives[0]).unwrap();
    assert_eq!(open(&backend).hits(0..3, VALUE_BYTES), [0, 1, 2]);
}

fn an_idle_store_notices_a_lost_segment() {
    let backend = Backend::local("auto");
    let cache = with_replaced_keys(&backend);
    let used_bytes = cache.statistics().unwrap().used_bytes;
    fs::remove_file(segment(&backend, 3)).unwrap();
    wait_for_loss(&cache);
    cache.flush().unwrap();
    assert_eq!(cache.hits(1..5, VALUE_BYTES), [3, 4]);
    assert!(cache.statistics().unwrap().used_bytes < used_bytes);
}

fn a_store_whose_directory_was_replaced_leaves_the_new_one_alone() {
    let backend = Backend::local("auto");
    let first = with_replaced_keys(&backend);
    fs::remove_dir_all(&backend.drives[0]).unwrap();
    let second = open(&backend);
    second.fill(10..20, VALUE_BYTES);
    assert_eq!(first.set("k", &bytes(0, VALUE_BYTES)).unwrap_err().code(), Code::NotReady);
    drop((first, second));
    assert_eq!(open(&backend).hits(0..20, VALUE_BYTES), (10..20).collect::<Vec<_>>());
}
