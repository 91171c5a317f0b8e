//! What holds on every backend.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tutti::{Code, StorageRuntime};
use tutti_store::{Options, Span, Value};
use tutti_tests::Store as Backend;

use crate::cache::{Cache, KIB, MIB, bytes, key};

type Runtime = Arc<StorageRuntime>;

crate::tests! { fn(&Backend, Runtime);
    real_block_sizes_come_back_before_and_after_reopening,
    scattered_parts_come_back_whole_or_layer_by_layer,
    random_changes_match_a_model,
    disk_use_stays_within_the_capacity_across_restarts,
    a_get_racing_eviction_gives_right_bytes_or_a_miss,
    one_owner_at_a_time_and_names_keep_stores_apart,
}

/// A capacity for about `bytes` of values.
fn capacity(runtime: &Runtime, bytes: u64) -> u64 {
    8 * runtime.footprint(&runtime.backends().next().unwrap().scheme, bytes / 8).unwrap()
}

fn open(runtime: &Runtime, bytes: u64) -> Cache {
    Cache::open(runtime, &Options::new(capacity(runtime, bytes))).unwrap()
}

fn real_block_sizes_come_back_before_and_after_reopening(_: &Backend, runtime: Runtime) {
    let sizes = [0, 1, 2112, 4096, 8448, 9344, 10_496, 18_432, 65_536, 70_001, 2048 * KIB];
    let batches = || (0..).step_by(5).map(|first| first..first + 5).zip(sizes);
    let check = |cache: &Cache| {
        for (numbers, size) in batches() {
            assert_eq!(cache.hits(numbers, size).len(), 5, "{size} bytes");
        }
    };
    let cache = open(&runtime, 48 * MIB);
    batches().for_each(|(numbers, size)| cache.fill(numbers, size));
    check(&cache);
    cache.close().unwrap();
    check(&open(&runtime, 48 * MIB));
}

fn scattered_parts_come_back_whole_or_layer_by_layer(_: &Backend, runtime: Runtime) {
    let source = bytes(1, 300 * KIB);
    let layers = [
        vec![9000..11_112, 3..100],
        vec![],
        vec![100_000..150_000, 150_000..190_001],
        vec![4096..8192, 0..1],
    ];
    let layer = |n: usize| layers[n].iter().flat_map(|at| source[at.clone()].to_vec()).collect();
    let expected: Vec<Vec<u8>> = (0..layers.len()).map(layer).collect();
    let cache = open(&runtime, 16 * MIB);
    let memory = cache.memory(&source);
    let spans = |layer: &Vec<_>| layer.iter().cloned().map(|at| Span::new(&memory, at)).collect();
    let value = layers.iter().map(spans).fold(Value::new(), |value, part: Vec<_>| value.part(part));
    assert_eq!(cache.put(&["k"], vec![value]).unwrap(), [Ok(())]);
    drop(cache);

    let cache = open(&runtime, 16 * MIB);
    assert_eq!(cache.part_sizes(&["k", "x"]).unwrap(), [Some(vec![2209, 0, 90_001, 4097]), None]);
    assert!(cache.fetch("k") == Some(expected.concat()));
    for parts in [0..1, 1..2, 2..3, 3..4, 1..4] {
        let wanted = expected[parts.clone()].concat();
        let (into, cut) = (cache.memory(&vec![0; wanted.len()]), wanted.len() / 3);
        let rest = wanted.len() - cut;
        let value =
            Value::new().part([Span::new(&into, rest..wanted.len()), Span::new(&into, 0..rest)]);
        assert_eq!(cache.submit_get(&["k"], vec![value], parts).unwrap().wait(), [Ok(true)]);
        assert!(into.bytes().unwrap()[..wanted.len()] == [&wanted[cut..], &wanted[..cut]].concat());
    }
}

/// Within the capacity every key must be right. Past it a key may miss, and is never stale.
fn random_changes_match_a_model(_: &Backend, runtime: Runtime) {
    let mut random = fastrand::Rng::with_seed(7);
    let (mut cache, mut model) = (open(&runtime, 12 * MIB), HashMap::new());
    let (mut in_flight, mut evicted) = (Vec::new(), 0);
    for step in 0..1500 {
        let name = key(random.u64(..60));
        match random.u8(..100) {
            0 => {
                cache.flush().unwrap();
                evicted += cache.statistics().unwrap().evictions;
                drop(cache);
                cache = open(&runtime, 12 * MIB);
            }
            1..10 => {
                cache.delete(&[&name]).unwrap();
                model.remove(&name);
            }
            10..70 => {
                let size = [random.usize(..3000), 16 * KIB, random.usize(..150 * KIB)][step % 3];
                let value = bytes(step as u64, size);
                in_flight.push(cache.submit_put(&[&name], vec![cache.value(&value)]).unwrap());
                model.insert(name, value);
            }
            _ => {
                in_flight.drain(..).for_each(|put| assert_eq!(put.wait(), [Ok(())]));
                let found = cache.fetch(&name);
                let may_miss = evicted + cache.statistics().unwrap().evictions > 0;
                let is_right = found.as_ref() == model.get(&name);
                assert!(is_right || (may_miss && found.is_none()), "{step}");
            }
        }
    }
    assert_eq!(cache.statistics().unwrap().damaged, 0);
}

fn disk_use_stays_within_the_capacity_across_restarts(backend: &Backend, runtime: Runtime) {
    let disk_use = || {
        let files = backend.drives.iter().flat_map(|drive| walk(drive));
        let objects = runtime.list(&backend.uri("")).unwrap();
        files.sum::<u64>().max(objects.iter().map(|object| object.size).sum())
    };
    // The directories, a backend's own records and the lock are not objects of the store.
    drop(runtime.create(&backend.uri("first"), 1).unwrap());
    let before = disk_use() + 4096 * backend.drives.len() as u64;
    for restart in 0..3 {
        let cache = open(&runtime, 16 * MIB);
        for first in (restart * 256..(restart + 1) * 256).step_by(32) {
            cache.fill(first..first + 32, 64 * KIB);
            // A removal may be under way, so the count comes first.
            let counted = cache.statistics().unwrap().used_bytes;
            let (used, limit) = (disk_use().saturating_sub(before), capacity(&runtime, 16 * MIB));
            assert!(used <= counted && counted <= limit, "{used}, {counted}");
        }
    }
    let hits = open(&runtime, 16 * MIB).hits(0..768, 64 * KIB);
    assert!(hits.len() > 40, "{}", hits.len());
    assert_eq!(hits, (768 - hits.len() as u64..768).collect::<Vec<_>>());
}

/// The bytes that each file under `directory` takes.
fn walk(directory: &std::path::Path) -> Vec<u64> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().map(Result::unwrap);
    let sizes = entries.flat_map(|entry| match entry.metadata() {
        Ok(found) if found.is_dir() => walk(&entry.path()),
        found => found.iter().map(|found| found.blocks() * 512).collect(),
    });
    sizes.collect()
}

fn a_get_racing_eviction_gives_right_bytes_or_a_miss(_: &Backend, runtime: Runtime) {
    let (cache, stored) = (open(&runtime, 8 * MIB), AtomicU64::new(0));
    let fill = |wait_for_a_get: &dyn Fn()| {
        for first in (0..640).step_by(8) {
            cache.fill(first..first + 8, 33 * KIB);
            stored.store(first + 8, Relaxed);
            wait_for_a_get();
        }
    };
    let mut random = fastrand::Rng::with_seed(3);
    crate::support::beside(fill, || {
        let number = stored.load(Relaxed).saturating_sub(random.u64(..250));
        cache.hits(number..number + 4, 33 * KIB);
    });
    let counts = cache.statistics().unwrap();
    assert!(counts.evictions > 0 && counts.hits > 0, "{counts:?}");
    assert!(counts.damaged == 0 && counts.failed_gets == 0, "{counts:?}");
}

fn one_owner_at_a_time_and_names_keep_stores_apart(backend: &Backend, runtime: Runtime) {
    let (options, cache) = (Options::new(64 * MIB), open(&runtime, 16 * MIB));
    cache.set("k", b"first").unwrap();
    let another = (!backend.drives.is_empty()).then(|| Arc::new(backend.start()));
    for runtime in another.iter().chain([&runtime]) {
        match Cache::open(runtime, &options) {
            Ok(second) => assert_eq!(second.fetch("k").unwrap(), b"first"),
            Err(error) => {
                assert_eq!((error.code(), backend.scheme == "file"), (Code::Busy, false));
                assert!(error.message().contains(&std::process::id().to_string()), "{error}");
            }
        }
    }
    let other = Cache::open(&runtime, &options.clone().name("kv-2")).unwrap();
    assert_eq!(other.fetch("k"), None);
    other.set("k", b"second").unwrap();
    cache.close().unwrap();
    assert_eq!(cache.contains(&["k"]).unwrap_err().code(), Code::NotReady);
    assert_eq!(open(&runtime, 16 * MIB).fetch("k").unwrap(), b"first");
}
