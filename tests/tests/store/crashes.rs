//! Power cuts: whatever was written since the last flush may be lost, block by block.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tutti::Capability;
use tutti_tests::scripted::{Hook, Script, TIMEOUT};

use crate::cache::{Cache, KIB, MIB, Objects, bytes, key, restore, scripted};

crate::tests! { fn();
    after_power_cuts_flushed_keys_hit_and_others_are_right_or_miss,
    pages_beyond_a_torn_one_never_rejoin_the_journal,
    unflushed_puts_reach_the_journal_without_a_flush_call,
    a_flush_reaches_the_backend,
    only_a_backend_that_buffers_writes_is_flushed_in_the_background,
    a_power_cut_while_the_label_is_made_leaves_a_store_that_opens,
}

/// `new`, with about one changed block in `odds` as it was in `old`.
fn tear(old: &Objects, mut new: Objects, odds: u8, random: &mut fastrand::Rng) -> Objects {
    new.retain(|name, _| old.contains_key(name) || random.u8(..odds) != 0);
    for (name, bytes) in &mut new {
        let old = old.get(name).cloned().unwrap_or_else(|| vec![0; bytes.len()]);
        for (block, old) in bytes.chunks_mut(4096).zip(old.chunks(4096)) {
            if random.u8(..odds) == 0 {
                block.copy_from_slice(old);
            }
        }
    }
    new
}

fn after_power_cuts_flushed_keys_hit_and_others_are_right_or_miss() {
    for seed in 0..12 {
        let (script, mut random) = (Script::new(), fastrand::Rng::with_seed(seed));
        // What each key has been since the last flush, starting with what it was then.
        let mut history = HashMap::<_, Vec<Option<Vec<u8>>>>::new();
        for _ in 0..6 {
            let cache = Cache::on(script, 16 * MIB);
            for name in (0..40).map(key) {
                let (found, past) = (cache.fetch(&name), history.entry(name).or_insert(vec![None]));
                let may_miss = past.len() > 1;
                assert!(past.contains(&found) || (may_miss && found.is_none()), "seed {seed}");
                *past = vec![found];
            }
            let (mut flushed, flush_at) = (Objects::new(), random.u8(..40));
            for step in 0..50 {
                if step == flush_at {
                    cache.flush().unwrap();
                    flushed = script.objects();
                    history.values_mut().for_each(|past| drop(past.drain(..past.len() - 1)));
                }
                let name = key(random.u64(..40));
                let value =
                    (random.u8(..5) > 0).then(|| bytes(random.u64(..), random.usize(1..20_000)));
                match &value {
                    Some(value) => drop(cache.submit_put(&[&name], vec![cache.value(value)])),
                    None => drop(cache.delete(&[&name])),
                }
                // Long keys make entries that span pages.
                drop(cache.submit_put(&[vec![step + 1; 1000]], vec![cache.value(b"filler")]));
                history.get_mut(&name).unwrap().push(value);
            }
            drop(cache);
            let mut torn = tear(&flushed, script.objects(), random.u8(2..8), &mut random);
            // The label is written only after a flush has ended, and this one never did.
            torn.insert("kv.label".into(), flushed["kv.label"].clone());
            restore(script, &torn);
        }
    }
}

fn pages_beyond_a_torn_one_never_rejoin_the_journal() {
    let (script, cache) = scripted(16 * MIB);
    for (name, value) in [("kept", "kept"), ("torn", "torn"), ("k", "old")] {
        cache.set(name, value.as_bytes()).and_then(|()| cache.flush()).unwrap();
    }
    drop(cache);
    let mut objects = script.objects();
    let segment = objects.get_mut("kv.0000000001.segment").unwrap();
    let end = segment.len();
    segment[end - 16 * KIB..end - 8 * KIB].fill(0);
    restore(script, &objects);
    Cache::on(script, 16 * MIB).set("k", b"new").unwrap();
    let cache = Cache::on(script, 16 * MIB);
    let found = ["kept", "torn", "k"].map(|name| cache.fetch(name));
    assert_eq!(found, [Some(b"kept".into()), None, Some(b"new".into())]);
}

fn unflushed_puts_reach_the_journal_without_a_flush_call() {
    let (script, copy, start) = (Script::new(), Script::new(), Instant::now());
    // Copies of a durable store would exclude each other.
    copy.undeclare(Capability::DURABLE);
    let cache = Cache::on(script, 4 * MIB);
    cache.fill(0..3, KIB);
    loop {
        restore(copy, &script.objects());
        if Cache::on(copy, 4 * MIB).hits(0..3, KIB) == [0, 1, 2] {
            return;
        }
        assert!(start.elapsed() < TIMEOUT, "the journal was never written");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn a_flush_reaches_the_backend() {
    let (script, cache) = scripted(4 * MIB);
    cache.fill(0..6, 100 * KIB);
    let before = script.calls(Hook::Flush);
    cache.flush().unwrap();
    cache.flush().unwrap();
    assert_eq!(script.calls(Hook::Flush) - before, script.objects().len() - 1);
}

fn only_a_backend_that_buffers_writes_is_flushed_in_the_background() {
    let (scripts, start) = ([Script::new(), Script::new()], Instant::now());
    scripts[1].undeclare(Capability::WRITE_THROUGH);
    let caches = scripts.map(|script| Cache::on(script, 4 * MIB));
    let flushes = || scripts.map(|script| script.calls(Hook::Flush));
    let before = flushes();
    caches.iter().for_each(|cache| cache.fill(0..1, KIB));
    while flushes() == before && start.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(flushes(), [before[0], before[1] + 1]);
}

fn a_power_cut_while_the_label_is_made_leaves_a_store_that_opens() {
    let script = Script::new();
    drop(Cache::on(script, 4 * MIB));
    let label = script.objects().remove("kv.label").unwrap();
    for written in [0, 8, 30, 16 * KIB, 16 * KIB + 20] {
        script.put("kv.label", &[&label[..written], &vec![0; label.len() - written]].concat());
        Cache::on(script, 4 * MIB).set("k", b"value").unwrap();
        assert_eq!(Cache::on(script, 4 * MIB).fetch("k").unwrap(), b"value");
    }
    script.put("kv.label", &[]);
    assert_eq!(Cache::on(script, 4 * MIB).fetch("k"), None);
}
