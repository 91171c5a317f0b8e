//! Stored bytes that change or go missing.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tutti_sdk::{Code, Direction};
use tutti_store::{Span, Value};
use tutti_tests::scripted::{Script, serve};

use crate::cache::{Cache, KIB, MIB, Objects, bytes, key, restore, scripted};

crate::tests! { fn();
    a_flipped_bit_is_one_miss_reported_once,
    no_damaged_block_brings_back_an_old_value,
    a_damaged_layer_fails_only_gets_that_read_it,
    losing_changes_drops_the_values_that_they_may_have_replaced,
    losing_a_segment_of_new_keys_loses_only_those,
    a_bad_sector_in_a_journal_loses_nothing,
    a_delete_holds_for_a_key_that_a_bad_read_hid,
    one_bad_read_hides_nothing,
    a_value_that_bad_reads_hid_stays_lost,
    a_segment_that_was_away_at_an_open_stays_lost,
    a_get_whose_buffer_is_overwritten_drops_nothing,
    a_transient_loss_drops_nothing,
    a_page_that_is_written_again_cuts_off_those_after_it,
    swapped_segments_and_those_of_another_store_never_hit,
}

const CAPACITY: u64 = 4 * MIB;
const FIRST: &str = "kv.0000000001.segment";
const SECOND: &str = "kv.0000000002.segment";

/// Opens a store on a copy of `objects` that has had `change` applied.
fn changed(script: &Script, objects: &Objects, change: impl FnOnce(&mut Objects)) -> Cache {
    let mut objects = objects.clone();
    change(&mut objects);
    restore(script, &objects);
    Cache::on(script, CAPACITY)
}

fn a_flipped_bit_is_one_miss_reported_once() {
    let script = Script::new();
    Cache::on(script, CAPACITY).fill(0..10, 2112);
    let flip = |objects: &mut Objects| objects.get_mut(FIRST).unwrap()[4 * 2112 + 77] ^= 4;
    let cache = changed(script, &script.objects(), flip);
    for _ in 0..2 {
        assert_eq!(cache.hits(0..10, 2112), [0, 1, 2, 3, 5, 6, 7, 8, 9]);
        assert_eq!(cache.statistics().unwrap().damaged, 1);
    }
    drop(cache);
    assert_eq!(Cache::on(script, CAPACITY).contains(&[key(4)]).unwrap(), [false]);
}

/// Keys 0 to 7 fill the first segment and more. Later ones replace key 0 and delete key 1.
fn history(script: &Script) -> Objects {
    let cache = Cache::on(script, CAPACITY);
    cache.fill(0..8, 16 * KIB);
    cache.set(&key(0), &bytes(100, 16 * KIB)).unwrap();
    cache.delete(&[key(1)]).unwrap();
    cache.fill(8..16, 16 * KIB);
    drop(cache);
    script.objects()
}

fn no_damaged_block_brings_back_an_old_value() {
    let script = Script::new();
    let objects = history(script);
    for (name, stored) in &objects {
        for at in (40..stored.len()).step_by(4096) {
            let cache = changed(script, &objects, |all| all.get_mut(name).unwrap()[at] ^= 1);
            let replaced = cache.fetch(&key(0));
            assert!(replaced.iter().all(|found| *found == bytes(100, 16 * KIB)), "{name} {at}");
            assert_eq!(cache.fetch(&key(1)), None, "{name} {at}");
            assert!(cache.hits(2..16, 16 * KIB).len() + replaced.iter().len() >= 14, "{name} {at}");
        }
    }
}

fn a_damaged_layer_fails_only_gets_that_read_it() {
    let (script, cache) = scripted(CAPACITY);
    let memory = cache.memory(&bytes(0, 200));
    let value = Value::from(Span::new(&memory, 0..100)).part([Span::new(&memory, 100..200)]);
    assert_eq!(cache.put(&["k"], vec![value]).unwrap(), [Ok(())]);
    drop(cache);
    let cache = changed(script, &script.objects(), |all| all.get_mut(FIRST).unwrap()[150] ^= 1);
    let layer = |n| cache.get(&["k"], vec![cache.value(&[0; 100])], n..=n).unwrap().remove(0);
    assert_eq!([layer(0), layer(1), layer(0)], [Ok(true), Ok(false), Ok(false)]);
}

fn losing_changes_drops_the_values_that_they_may_have_replaced() {
    let script = Script::new();
    let objects = history(script);
    let losses: [fn(&mut Objects); 3] = [
        |all| drop(all.remove(SECOND)),
        |all| all.get_mut(SECOND).unwrap().truncate(64 * KIB),
        |all| all.get_mut(SECOND).unwrap().rchunks_mut(32 * KIB).next().unwrap().fill(0xff),
    ];
    for lose in losses {
        let cache = changed(script, &objects, lose);
        assert_eq!([cache.fetch(&key(0)), cache.fetch(&key(1))], [None, None]);
        assert!(cache.hits(2..16, 16 * KIB).contains(&15));
    }
}

fn losing_a_segment_of_new_keys_loses_only_those() {
    let script = Script::new();
    Cache::on(script, CAPACITY).fill(0..3, 100 * KIB);
    let cache = changed(script, &script.objects(), |all| drop(all.remove(SECOND)));
    assert_eq!(cache.hits(0..3, 100 * KIB), [0, 2]);
}

fn a_bad_sector_in_a_journal_loses_nothing() {
    let script = Script::new();
    Cache::on(script, CAPACITY).fill(0..4, KIB);
    let bad = (script.objects()[FIRST].len() - 8 * KIB) as u64;
    script.fail_if(Code::DeviceError, move |it| {
        (it.direction(), it.offset()) == (Direction::Read, bad)
    });
    assert_eq!(Cache::on(script, CAPACITY).hits(0..4, KIB), [0, 1, 2, 3]);
}

/// Fills both copies of the first segment's second journal page.
fn fill_second_page(all: &mut Objects, byte: u8) {
    all.get_mut(FIRST).unwrap().rchunks_mut(8 * KIB).nth(1).unwrap().fill(byte);
}

fn a_delete_holds_for_a_key_that_a_bad_read_hid() {
    for misread in [0, 0xff] {
        let script = Script::new();
        two_pages(script, true);
        let intact = script.objects();
        let cache = changed(script, &intact, |all| fill_second_page(all, misread));
        assert_eq!(cache.delete(&[key(1)]).unwrap(), [false]);
        drop(cache);
        let reveal = |all: &mut Objects| drop(all.insert(FIRST.into(), intact[FIRST].clone()));
        assert_eq!(changed(script, &script.objects(), reveal).hits(0..2, KIB), [0]);
    }
}

/// Keys 0 and 1 are in the first two pages of the first segment. With `sealed`, key 2 is in another.
fn two_pages(script: &Script, sealed: bool) {
    let cache = Cache::on(script, CAPACITY);
    for number in 0..2 {
        cache.fill(number..number + 1, KIB);
        cache.flush().unwrap();
    }
    cache.fill(2..2 + u64::from(sealed), 100 * KIB);
}

/// The next `count` reads of the copies of that second page succeed, and bring nothing.
fn misread_second_page(script: &Script, count: usize) {
    let (end, seen) = (script.objects()[FIRST].len() as u64, AtomicUsize::new(0));
    let page = end - 16 * KIB as u64..end - 8 * KIB as u64;
    script.serve_with(move |request| {
        let is_page = request.direction() == Direction::Read && page.contains(&request.offset());
        match is_page && seen.fetch_add(1, Relaxed) < count {
            true => request.complete(Ok(())),
            false => serve(request),
        }
    });
}

fn one_bad_read_hides_nothing() {
    let script = Script::new();
    two_pages(script, false);
    misread_second_page(script, 2);
    assert_eq!(Cache::on(script, CAPACITY).hits(0..2, KIB), [0, 1]);
}

fn a_value_that_bad_reads_hid_stays_lost() {
    for sealed in [false, true] {
        let script = Script::new();
        two_pages(script, sealed);
        misread_second_page(script, usize::MAX);
        assert_eq!(Cache::on(script, CAPACITY).contains(&[key(1)]).unwrap(), [false]);
        script.clear_faults();
        (0..2).for_each(|_| assert_eq!(Cache::on(script, CAPACITY).hits(0..2, KIB), [0]));
    }
}

fn a_segment_that_was_away_at_an_open_stays_lost() {
    let script = Script::new();
    Cache::on(script, CAPACITY).fill(0..3, 100 * KIB);
    let whole = script.objects();
    changed(script, &whole, |all| drop(all.remove(SECOND))).delete(&[key(1)]).unwrap();
    script.put(SECOND, &whole[SECOND]);
    assert_eq!(Cache::on(script, CAPACITY).hits(0..3, 100 * KIB), [0, 2]);
}

fn a_get_whose_buffer_is_overwritten_drops_nothing() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..2, 64 * KIB);
    let into = cache.memory(&[0; 64 * KIB]);
    let get = |n| cache.submit_get(&[key(n)], vec![Span::new(&into, 0..64 * KIB).into()], ..);
    cache.get(&[key(1)], vec![Span::new(&into, 0..64 * KIB).into()], ..).unwrap();
    // The buffer has another value's bytes by the time that this get's checksum is taken.
    let is_first = AtomicUsize::new(0);
    script.serve_with(move |request| {
        match request.len() == 64 * KIB && is_first.fetch_add(1, Relaxed) == 0 {
            true => request.complete(Ok(())),
            false => serve(request),
        }
    });
    assert_eq!(get(0).unwrap().wait(), [Ok(false)]);
    assert_eq!((cache.hits(0..2, 64 * KIB), cache.statistics().unwrap().damaged), (vec![0, 1], 0));
}

fn a_transient_loss_drops_nothing() {
    let (script, cache) = scripted(CAPACITY);
    cache.fill(0..2, 64 * KIB);
    script.fail_if(Code::DataLoss, |request| request.len() == 64 * KIB);
    (0..3).for_each(|_| assert_eq!(cache.hits(0..2, 64 * KIB), [0; 0]));
    script.clear_faults();
    assert_eq!(cache.hits(0..2, 64 * KIB), [0, 1]);
}

fn a_page_that_is_written_again_cuts_off_those_after_it() {
    let script = Script::new();
    Cache::on(script, CAPACITY).fill(0..1, KIB);
    let delete = |cache: &Cache| cache.delete(&[key(1)]).and_then(|_| cache.flush()).unwrap();
    let cache = Cache::on(script, CAPACITY);
    delete(&cache);
    cache.fill(1..2, KIB);
    drop(cache);
    // This finds that the tombstone cancelled nothing, and so leaves no mark.
    drop(Cache::on(script, CAPACITY));
    delete(&changed(script, &script.objects(), |all| fill_second_page(all, 0xff)));
    assert_eq!(Cache::on(script, CAPACITY).hits(0..2, KIB), [0]);
}

fn swapped_segments_and_those_of_another_store_never_hit() {
    let (script, other) = (Script::new(), Script::new());
    Cache::on(script, CAPACITY).fill(0..3, 100 * KIB);
    Cache::on(other, CAPACITY).set(&key(0), &bytes(9, 100 * KIB)).unwrap();
    let cache = changed(script, &script.objects(), |all| {
        let first = all.insert(FIRST.into(), other.objects()[FIRST].clone());
        all.insert(SECOND.into(), first.unwrap());
    });
    assert_eq!(cache.hits(0..3, 100 * KIB), [2]);
}
