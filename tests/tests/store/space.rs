//! Capacity and eviction.

use tutti_store::Options;
use tutti_tests::Store as Backend;
use tutti_tests::scripted::Script;

use crate::cache::{Cache, KIB, MIB, bytes, key, scripted};

crate::tests! { fn();
    eviction_keeps_values_that_are_hit,
    puts_go_on_when_every_value_is_hit,
    eviction_never_brings_back_an_old_value,
    most_of_the_capacity_holds_values,
    no_mix_of_sizes_leaves_much_of_the_capacity_empty,
    a_large_put_evicts_little_more_than_its_size,
    a_value_may_take_nearly_all_of_it,
    restarts_waste_no_segment,
    a_smaller_capacity_evicts_the_oldest,
}

fn held_bytes(script: &Script) -> u64 {
    script.objects().values().map(|bytes| bytes.len() as u64).sum()
}

fn eviction_keeps_values_that_are_hit() {
    for size in [2112, 64 * KIB, 512 * KIB] {
        let (script, quarter) = (Script::new(), 2 * MIB / size as u64);
        let cache = Cache::on(script, 8 * MIB);
        for round in 0..12 {
            cache.fill(round * quarter..(round + 1) * quarter, size);
            assert_eq!(cache.hits(0..quarter / 2, size).len() as u64, quarter / 2, "{size}");
        }
        assert_eq!(cache.hits(quarter / 2..quarter, size), [0; 0]);
        drop(cache);
        let hits = Cache::on(script, 8 * MIB).hits(0..quarter / 2, size);
        assert_eq!(hits.len() as u64, quarter / 2, "{size}");
    }
}

fn puts_go_on_when_every_value_is_hit() {
    let cache = Cache::on(Script::new(), 2 * MIB);
    for number in 0..100 {
        cache.fill(number..number + 1, 60 * KIB);
        assert_eq!(cache.hits(0..number + 1, 60 * KIB).last(), Some(&number));
    }
    let counts = cache.statistics().unwrap();
    assert!(counts.rescues > 0 && counts.rescues <= 100 + 18, "{counts:?}");
}

fn eviction_never_brings_back_an_old_value() {
    let (script, mut cache) = scripted(2 * MIB);
    cache.fill(0..2, 30 * KIB);
    assert_eq!(cache.hits(0..2, 30 * KIB), [0, 1]);
    cache.fill(2..20, 30 * KIB);
    cache.set(&key(0), b"new").and_then(|()| cache.delete(&[key(1)])).unwrap();
    for number in (20..160).step_by(4) {
        cache.fill(number..number + 4, 30 * KIB);
        drop(cache);
        cache = Cache::on(script, 2 * MIB);
        let sizes = cache.part_sizes(&[0, 1].map(key)).unwrap();
        assert!(sizes == [Some(vec![3]), None] || sizes == [None, None], "{sizes:?}");
    }
}

fn most_of_the_capacity_holds_values() {
    for size in [2112, 9344, 64 * KIB, 2048 * KIB] {
        let (script, fitting) = (Script::new(), 64 * MIB / size as u64);
        let cache = Cache::on(script, 64 * MIB);
        let keys: Vec<_> = (0..fitting * 5 / 4).map(key).collect();
        let results = cache.put(&keys, vec![cache.value(&bytes(0, size)); keys.len()]).unwrap();
        assert!(results.iter().all(Result::is_ok));
        let kept = cache.statistics().unwrap().keys;
        assert!(kept * 100 >= fitting * 85 && held_bytes(script) <= 64 * MIB, "{size}: {kept}");
    }
}

fn no_mix_of_sizes_leaves_much_of_the_capacity_empty() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut between = |low, high| (0..97).map(|_| random.usize(low * KIB..high * KIB)).collect();
    let mixes: [Vec<usize>; 7] = [
        vec![512 * KIB],
        vec![4 * KIB, 1024 * KIB],
        vec![300 * KIB, 900 * KIB],
        vec![8 * KIB, 8 * KIB, 8 * KIB, 4200 * KIB],
        between(1, 1024),
        between(400, 700),
        between(100, 4000),
    ];
    // A stripe of the second is 512 KiB.
    let backends: [fn() -> Backend; 2] = [Backend::memfs, || Backend::striped(4, 128 << 10)];
    for (make, sizes) in backends.iter().flat_map(|make| mixes.iter().map(move |mix| (make, mix))) {
        let backend = make();
        let cache = Cache::at(&backend, &Options::new(64 * MIB)).unwrap();
        let (memory, mut put_bytes) = (cache.memory(&bytes(0, 4200 * KIB)), 0);
        let mut keys = Vec::new();
        for (number, &size) in (0..).zip(sizes.iter().cycle()) {
            keys.push(key(number));
            let value = tutti_store::Span::new(&memory, 0..size).into();
            assert_eq!(cache.put(&[key(number)], vec![value]).unwrap(), [Ok(())]);
            put_bytes += size as u64;
            if put_bytes > 96 * MIB {
                break;
            }
        }
        let live: u64 = cache.part_sizes(&keys).unwrap().into_iter().flatten().flatten().sum();
        let percent = live * 100 / (64 * MIB);
        let first_sizes = &sizes[..2.min(sizes.len())];
        assert!(percent >= 75, "{} with {first_sizes:?}: {percent}%", backend.scheme);
    }
}

fn a_large_put_evicts_little_more_than_its_size() {
    for large in [240 * KIB, 256 * KIB, 300 * KIB, 2048 * KIB] {
        let cache = Cache::on(Script::new(), 16 * MIB);
        cache.fill(0..1200, 16 * KIB);
        let is_hit = |&number: &u64| cache.hits(number..number + 1, 16 * KIB).len() == 1;
        let hot: Vec<_> = (0..1200).step_by(8).filter(is_hit).collect();
        let before = cache.statistics().unwrap().keys;
        cache.set("large", &bytes(0, large)).unwrap();
        let evicted = before + 1 - cache.statistics().unwrap().keys;
        assert!(evicted as usize <= large / (16 * KIB) * 3 / 2 + 32, "{large}: {evicted}");
        assert!(hot.len() > 100 && hot.iter().all(is_hit), "{large}");
    }
}

fn a_value_may_take_nearly_all_of_it() {
    let (script, cache) = scripted(2 * MIB);
    for number in [0, 20, 40] {
        cache.fill(number..number + 10, 50 * KIB);
        assert_eq!(cache.hits(number..number + 10, 50 * KIB).len(), 10);
        cache.fill(number + 10..number + 11, 1900 * KIB);
        assert_eq!(cache.hits(number + 10..number + 11, 1900 * KIB).len(), 1);
        assert!(held_bytes(script) <= 2 * MIB);
    }
}

fn restarts_waste_no_segment() {
    let script = Script::new();
    (0..80).for_each(|number| Cache::on(script, 64 * MIB).fill(number..number + 1, 100));
    assert_eq!(Cache::on(script, 64 * MIB).hits(0..80, 100).len(), 80);
    assert_eq!(script.objects().len(), 2);
}

fn a_smaller_capacity_evicts_the_oldest() {
    let script = Script::new();
    Cache::on(script, 8 * MIB).fill(0..60, 100 * KIB);
    let cache = Cache::on(script, 2 * MIB);
    assert!(held_bytes(script) <= 2 * MIB);
    assert_eq!(cache.hits(0..60, 100 * KIB), (44..60).collect::<Vec<_>>());
}
