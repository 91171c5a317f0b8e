//! What a full store keeps: hits across a restart, the admission gate, and removals that are not synced.

use tutti::Direction;
use tutti_store::{Options, Span};
use tutti_tests::scripted::{Hook, Script, serve};

use crate::cache::{Cache, KIB, MIB, bytes, key, restore, scripted};
use crate::faults::hold;
use crate::paged::{Pages, hits, keys, table};

crate::tests! { fn();
    hits_survive_a_restart,
    recording_hits_never_evicts,
    a_pending_get_does_not_stall_puts,
    a_segment_that_is_still_read_stays_evicted_after_a_kill,
    evicted_segments_that_a_power_cut_brings_back_revive_nothing,
    the_gate_stores_a_key_of_a_churning_store_at_its_second_put,
    the_gate_stays_open_in_a_store_that_is_large_enough,
    the_gate_decides_once_for_a_paged_put_that_spans_segments,
}

const CAPACITY: u64 = 4 * MIB;
const SIZE: usize = 20 * KIB;

fn gated() -> Cache {
    let options = Options::new(CAPACITY).admission_gate(true);
    Cache::open(&Script::new().start().into(), &options).unwrap()
}

fn hits_survive_a_restart() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..40, SIZE);
    assert_eq!(cache.hits(10..20, SIZE).len(), 10);
    // A mark is for the value that was hit, and not for the key's next one.
    cache.fill(10..11, SIZE);
    drop(cache);
    let cache = Cache::on(script, CAPACITY);
    cache.fill(100..280, SIZE);
    assert_eq!(cache.hits(0..40, SIZE), (11..20).collect::<Vec<_>>());
}

fn recording_hits_never_evicts() {
    let script = Script::new();
    Cache::on(script, MIB).fill(0..20_000, 16);
    let present = Cache::on(script, MIB).hits(0..20_000, 16);
    assert!(present.len() > 2000);
    assert_eq!(Cache::on(script, MIB).hits(0..20_000, 16), present);
}

/// Starts a get of `key(0)` that stays in flight, overfills the store, and calls `meanwhile`.
fn with_a_pending_get(meanwhile: impl FnOnce(&'static Script, &Cache)) {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..2, SIZE);
    cache.flush().unwrap();
    hold(script, Direction::Read);
    let into = cache.memory(&[0; SIZE]);
    let get = cache.submit_get(&[key(0)], vec![Span::new(&into, 0..SIZE).into()], ..).unwrap();
    let read = script.take(1);
    script.clear_faults();
    cache.fill(2..600, SIZE);
    assert!(script.objects().values().map(Vec::len).sum::<usize>() as u64 <= CAPACITY);
    assert!(script.objects().contains_key("kv.0000000001.segment"));
    meanwhile(script, &cache);
    read.into_iter().for_each(serve);
    assert_eq!(get.wait(), [Ok(true)]);
    assert!(into.bytes().unwrap()[..SIZE] == bytes(0, SIZE));
    cache.flush().unwrap();
    assert!(!script.objects().contains_key("kv.0000000001.segment"));
}

fn a_pending_get_does_not_stall_puts() {
    with_a_pending_get(|script, cache| {
        assert!(script.calls(Hook::Remove) > 20);
        cache.flush().unwrap();
        assert_eq!(cache.hits(500..600, SIZE).len(), 100);
    });
}

fn a_segment_that_is_still_read_stays_evicted_after_a_kill() {
    with_a_pending_get(|script, _| {
        let copy = Script::new();
        // Copies of a durable store would exclude each other.
        copy.undeclare(tutti::Capability::DURABLE);
        restore(copy, &script.objects());
        // With twice the capacity, the open has no other reason to drop the segment.
        assert_eq!(Cache::on(copy, 2 * CAPACITY).hits(1..2, SIZE), [0; 0]);
    });
}

fn evicted_segments_that_a_power_cut_brings_back_revive_nothing() {
    for seed in 0..8 {
        let (script, cache) = scripted(CAPACITY);
        cache.fill(0..60, SIZE);
        cache.flush().unwrap();
        let mut objects = script.objects();
        cache.fill(100..300, SIZE);
        // These keys have been evicted, so their deletes log no tombstone.
        assert_eq!(cache.delete(&(0..60).map(key).collect::<Vec<_>>()).unwrap(), [false; 60]);
        let kept = cache.contains(&(100..300).map(key).collect::<Vec<_>>()).unwrap();
        cache.flush().unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        objects.retain(|_, _| seed == 0 || random.bool());
        objects.extend(script.objects());
        drop(cache);
        restore(script, &objects);
        let cache = Cache::on(script, 2 * CAPACITY);
        assert_eq!(cache.hits(0..60, SIZE), [0; 0], "seed {seed}");
        assert_eq!(cache.contains(&(100..300).map(key).collect::<Vec<_>>()).unwrap(), kept);
    }
}

fn the_gate_stores_a_key_of_a_churning_store_at_its_second_put() {
    let cache = gated();
    // Keys that come back only after their eviction show that the store is too small.
    cache.fill(0..300, SIZE);
    cache.fill(0..60, SIZE);
    let before = cache.statistics().unwrap();
    cache.fill(1000..1004, SIZE);
    let after = cache.statistics().unwrap();
    assert_eq!((after.refused_puts - before.refused_puts, after.puts), (4, before.puts));
    assert_eq!((after.queued_bytes, after.failed_puts), (0, 0));
    cache.fill(1000..1004, SIZE);
    assert_eq!(cache.hits(1000..1004, SIZE).len(), 4);

    cache.set(&key(299), b"new").unwrap();
    assert_eq!(cache.fetch(&key(299)).unwrap(), b"new");
    cache.set("twice", b"refused").unwrap();
    cache.put(&["twice"; 2], vec![cache.value(b"first"), cache.value(b"last")]).unwrap();
    assert_eq!(cache.fetch("twice").unwrap(), b"last");
}

fn the_gate_stays_open_in_a_store_that_is_large_enough() {
    let cache = gated();
    for start in (0..600).step_by(20) {
        cache.fill(start..start + 20, SIZE);
        assert_eq!(cache.hits(start..start + 20, SIZE).len(), 20);
    }
    let counts = cache.statistics().unwrap();
    assert!(counts.evictions > 0 && counts.refused_puts == 0, "{counts:?}");
}

fn the_gate_decides_once_for_a_paged_put_that_spans_segments() {
    let cache = gated();
    cache.fill(0..300, SIZE);
    cache.fill(0..60, SIZE);
    let pages = Pages::new(&cache.runtime, &[SIZE], 30, 1000);
    let paged = cache.register_pages(pages.layers()).unwrap();
    hits(paged.submit_put(&keys(1000..1030), &table(0..30), None));
    assert_eq!(cache.hits(1000..1030, SIZE), [0; 0]);
    // First the keys are known to the gate, and then they are present.
    for _ in 0..2 {
        hits(paged.submit_put(&keys(1000..1030), &table(0..30), None));
        assert_eq!(cache.contains(&keys(1000..1030)).unwrap(), [true; 30]);
    }
    assert_eq!(cache.hits(1000..1030, SIZE).len(), 30);
}
