//! Operators and cleaners that remove files under an open store.

use std::fs;
use std::path::Path;

use tutti::Code;
use tutti_store::Options;
use tutti_tests::Store as Backend;

use crate::cache::{Cache, KIB, MIB, bytes, key};

crate::tests! { fn();
    what_is_put_and_flushed_after_a_sweep_survives,
    a_store_outlives_one_of_its_drives_being_emptied,
    drives_that_are_away_cost_no_value,
    losing_the_label_loses_no_value,
    losing_a_segment_loses_only_its_values_and_revives_none,
    an_idle_store_notices,
    a_store_whose_directory_was_replaced_leaves_the_new_one_alone,
}

const VALUE_BYTES: usize = 100 * KIB;

fn open(backend: &Backend) -> Cache {
    Cache::open(&backend.start().into(), &Options::new(8 * MIB)).unwrap()
}

fn open_large(backend: &Backend) -> tutti::Result<Cache> {
    Cache::open(&backend.start().into(), &Options::new(32 * MIB))
}

fn empty(directory: &Path) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
}

fn segment(backend: &Backend, number: u64) -> std::path::PathBuf {
    backend.drives[0].join(format!("kv.{number:010}.segment"))
}

fn what_is_put_and_flushed_after_a_sweep_survives() {
    let sweeps: [fn(&Path); 2] = [empty, |directory| fs::remove_dir_all(directory).unwrap()];
    // The first count fits the segment that has been removed.
    for (sweep, count) in sweeps.into_iter().flat_map(|sweep| [(sweep, 1), (sweep, 300)]) {
        let backend = Backend::local("auto");
        let cache = open(&backend);
        cache.fill(0..100, 3 * KIB);
        cache.flush().unwrap();
        sweep(&backend.drives[0]);
        cache.fill(100..100 + count, 3 * KIB);
        cache.flush().unwrap();
        let expected: Vec<_> = (100..100 + count).collect();
        assert_eq!(cache.hits(0..400, 3 * KIB), expected);
        let second = Cache::open(&backend.start().into(), &Options::new(8 * MIB));
        assert_eq!(second.err().map(|error| error.code()), Some(Code::Busy));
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
    let losses: [fn(&Path) -> std::io::Result<()>; 3] =
        [|path| fs::remove_file(path), |path| fs::write(path, ""), |path| fs::write(path, "x")];
    for lose in losses {
        let backend = Backend::local("auto");
        let cache = open(&backend);
        cache.fill(0..3, VALUE_BYTES);
        lose(&backend.drives[0].join("kv.label")).unwrap();
        cache.close().unwrap();
        assert_eq!(open(&backend).hits(0..3, VALUE_BYTES), [0, 1, 2]);
    }
}

/// Each value has a segment. The fourth replaces key 0, and has the tombstone of key 1.
fn history(backend: &Backend) -> Cache {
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
    // The entries of a file that has been emptied cannot be read, so the older segments go too.
    for (is_emptied, left) in [(false, &[2, 3, 4][..]), (true, &[3, 4])] {
        let backend = Backend::local("auto");
        let (cache, lost) = (history(&backend), segment(&backend, 4));
        let copy = fs::read(&lost).unwrap();
        if is_emptied { fs::write(&lost, "") } else { fs::remove_file(&lost) }.unwrap();
        while cache.contains(&[key(0)]).unwrap() == [true] {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        cache.close().unwrap();
        assert_eq!(open(&backend).hits(0..5, VALUE_BYTES), left);
        fs::write(&lost, copy).unwrap();
        assert_eq!(open(&backend).hits(0..5, VALUE_BYTES), left);
    }
}

fn an_idle_store_notices() {
    let backend = Backend::local("auto");
    let cache = history(&backend);
    let used_bytes = cache.statistics().unwrap().used_bytes;
    fs::remove_file(segment(&backend, 3)).unwrap();
    wait_for_loss(&cache);
    cache.flush().unwrap();
    assert_eq!(cache.hits(1..5, VALUE_BYTES), [3, 4]);
    assert!(cache.statistics().unwrap().used_bytes < used_bytes);
}

fn a_store_whose_directory_was_replaced_leaves_the_new_one_alone() {
    let backend = Backend::local("auto");
    let first = history(&backend);
    fs::remove_dir_all(&backend.drives[0]).unwrap();
    let second = open(&backend);
    second.fill(10..20, VALUE_BYTES);
    assert_eq!(first.set("k", &bytes(0, VALUE_BYTES)).unwrap_err().code(), Code::NotReady);
    drop((first, second));
    assert_eq!(open(&backend).hits(0..20, VALUE_BYTES), (10..20).collect::<Vec<_>>());
}
