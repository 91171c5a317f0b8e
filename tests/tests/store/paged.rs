//! Paged caches.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tutti::{Code, Direction, Memory, Result, StorageRuntime};
use tutti_store::{Layer, Options, PagedCache, Span, Transfer, Value};
use tutti_tests::Store as Backend;
use tutti_tests::scripted::{Script, serve};

use crate::cache::{Cache, KIB, MIB, bytes, key, restore, scripted};
use crate::faults::{fail, hold};

const FOR_EVER: Duration = Duration::from_secs(600);

crate::tests! { fn();
    a_damaged_page_is_a_miss_and_never_reaches_the_cache,
    a_put_replaces_and_an_insert_does_not,
    a_failing_drive_fails_the_keys_and_drops_nothing,
    early_layers_arrive_while_late_ones_wait,
    a_cancel_ends_a_transfer_whose_drive_hangs,
    a_put_larger_than_the_store_keeps_its_last_blocks,
    a_flush_and_a_close_wait_for_transfers,
    bad_layers_and_block_tables_are_refused,
}

type BackendTest = fn(&Backend, Arc<StorageRuntime>);

pub(crate) const BACKEND_TESTS: &[(&str, BackendTest)] =
    &[("blocks_of_any_shape_come_back", blocks_of_any_shape_come_back)];

/// A cache whose layers are interleaved, with a gap after each block.
pub(crate) struct Pages {
    memory: Arc<Memory>,
    sizes: Vec<usize>,
    blocks: usize,
}

impl Pages {
    const GAP: usize = 24;

    /// Block `n` has `bytes(seed + n, ..)`.
    pub(crate) fn new(runtime: &StorageRuntime, sizes: &[usize], blocks: usize, seed: u64) -> Self {
        let stride = sizes.iter().sum::<usize>() + Self::GAP;
        let all = (seed..).take(blocks).flat_map(|seed| bytes(seed, stride)).collect();
        Self { memory: runtime.register(all).unwrap().into(), sizes: sizes.into(), blocks }
    }

    fn value_bytes(&self) -> usize {
        self.sizes.iter().sum()
    }

    pub(crate) fn layers(&self) -> Vec<Layer> {
        let (stride, mut start) = (self.value_bytes() + Self::GAP, 0);
        let layer = |&size: &usize| {
            start += size;
            Layer::new(&self.memory, self.blocks, size).strided(start - size, stride)
        };
        self.sizes.iter().map(layer).collect()
    }

    /// A block's pages, and the gap after them.
    fn block(&self, number: usize) -> Vec<u8> {
        let stride = self.value_bytes() + Self::GAP;
        self.memory.bytes().unwrap()[number * stride..][..stride].to_vec()
    }

    pub(crate) fn holds(&self, number: usize, seed: u64) -> bool {
        self.block(number).starts_with(&bytes(seed, self.value_bytes()))
    }
}

pub(crate) fn keys(numbers: Range<u64>) -> Vec<String> {
    numbers.map(key).collect()
}

pub(crate) fn table(blocks: Range<u32>) -> Vec<u32> {
    blocks.collect()
}

pub(crate) fn hits(transfer: Result<Transfer>) -> Vec<bool> {
    transfer.unwrap().wait().into_iter().map(Result::unwrap).collect()
}

fn codes(transfer: Result<Transfer>) -> Vec<Code> {
    transfer.unwrap().wait().into_iter().map(|result| result.unwrap_err().code()).collect()
}

fn paged(cache: &Cache, sizes: &[usize], blocks: usize, seed: u64) -> (Pages, PagedCache) {
    let pages = Pages::new(&cache.runtime, sizes, blocks, seed);
    let registered = cache.register_pages(pages.layers()).unwrap();
    (pages, registered)
}

fn blocks_of_any_shape_come_back(_: &Backend, runtime: Arc<StorageRuntime>) {
    let shapes: [(&[usize], usize); 5] = [
        (&[8 * KIB; 5], 40),
        (&[1, 4097, 100], 300),
        (&[18 * KIB; 20], 5),
        (&[700 * KIB + 1; 4], 2),
        (&[2200 * KIB, 7], 2),
    ];
    for (number, (sizes, blocks)) in shapes.into_iter().enumerate() {
        let options = Options::new(60 * MIB).namespace(number.to_string());
        let (keys, mut order) = (keys(0..blocks as u64), table(0..blocks as u32));
        let cache = Cache::open(&runtime, &options).unwrap();
        let (_, from) = paged(&cache, sizes, blocks, 0);
        assert_eq!(hits(from.submit_put(&keys, &order, None)), vec![true; blocks]);
        // The first time, the entries are still in memory.
        let mut open = Some(cache);
        for by_layer in [false, true] {
            let cache = open.take().unwrap_or_else(|| Cache::open(&runtime, &options).unwrap());
            let (pages, to) = paged(&cache, sizes, blocks + 1, 1000);
            fastrand::Rng::with_seed(1).shuffle(&mut order);
            let get =
                if by_layer { PagedCache::submit_get_by_layer } else { PagedCache::submit_get };
            assert_eq!(hits(get(&to, &keys, &order, None)), vec![true; blocks]);
            for (seed, &block) in order.iter().enumerate() {
                let mut expected = bytes(1000 + u64::from(block), pages.value_bytes() + Pages::GAP);
                expected[..pages.value_bytes()]
                    .copy_from_slice(&bytes(seed as u64, pages.value_bytes()));
                assert!(pages.block(block as usize) == expected, "{sizes:?} {block}");
            }
            assert_eq!(hits(to.submit_get(&["absent"], &[blocks as u32], None)), [false]);
            assert!(pages.holds(blocks, 1000 + blocks as u64));
            assert!(cache.fetch(&key(1)) == Some(bytes(1, pages.value_bytes())));
        }
    }
}

fn a_damaged_page_is_a_miss_and_never_reaches_the_cache() {
    let (script, cache) = scripted(8 * MIB);
    hits(paged(&cache, &[4 * KIB; 3], 3, 0).1.submit_put(&keys(0..3), &[0, 1, 2], None));
    drop(cache);
    let mut objects = script.objects();
    let segment = objects.iter_mut().find(|(name, _)| name.ends_with("segment")).unwrap().1;
    segment[(3 + 2) * 4 * KIB + 17] ^= 1;
    restore(script, &objects);
    let cache = Cache::on(script, 8 * MIB);
    let (pages, to) = paged(&cache, &[4 * KIB; 3], 3, 100);
    let transfer = to.submit_get(&keys(0..3), &[0, 1, 2], None).unwrap();
    assert_eq!(transfer.wait_for_layer(2, FOR_EVER), Ok(false));
    assert_eq!(hits(Ok(transfer)), [true, false, true]);
    assert!(pages.holds(0, 0) && pages.holds(1, 101) && pages.holds(2, 2));
    assert_eq!(cache.contains(&keys(0..3)).unwrap(), [true, false, true]);
    assert_eq!(cache.statistics().unwrap().damaged, 1);
}

fn a_put_replaces_and_an_insert_does_not() {
    let (script, cache) = scripted(8 * MIB);
    let (_, from) = paged(&cache, &[100, 200], 3, 0);
    hits(from.submit_put(&["a", "b"], &[0, 0], None));
    hits(from.submit_put(&["a"], &[1], None));
    let insert = from.submit_insert(&["b", "c"], &[2, 2], None).unwrap();
    assert_eq!((insert.wait(), insert.moved_bytes()), (vec![Ok(true); 2], 300));
    hits(from.in_namespace("other").submit_put(&["a"], &[2], None));
    drop(cache);
    let cache = Cache::on(script, 8 * MIB);
    assert_eq!(["a", "b", "c"].map(|key| cache.fetch(key)), [1, 0, 2].map(|n| Some(bytes(n, 300))));
    let (_, other_shape) = paged(&cache, &[200, 100], 1, 0);
    assert_eq!(codes(other_shape.submit_get(&["a"], &[0], None)), [Code::InvalidArgument]);
}

fn a_failing_drive_fails_the_keys_and_drops_nothing() {
    let (script, cache) = scripted(8 * MIB);
    let (_, pages) = paged(&cache, &[4 * KIB], 2, 0);
    hits(pages.submit_put(&["a"], &[0], None));
    cache.flush().unwrap();
    fail(script, Direction::Read);
    assert_eq!(codes(pages.submit_get(&["a"], &[1], None)), [Code::DeviceError]);
    fail(script, Direction::Write);
    assert_eq!(codes(pages.submit_put(&["b"], &[1], None)), [Code::DeviceError]);
    script.clear_faults();
    assert_eq!(hits(pages.submit_get(&["a", "b"], &[0, 1], None)), [true, false]);
}

fn early_layers_arrive_while_late_ones_wait() {
    let (script, cache) = scripted(8 * MIB);
    hits(paged(&cache, &[128 * KIB; 2], 1, 0).1.submit_put(&["a"], &[0], None));
    let (pages, to) = paged(&cache, &[128 * KIB; 2], 1, 100);
    script.hold_if(|request| request.offset() == 128 * KIB as u64);
    let transfer = to.submit_get_by_layer(&["a"], &[0], None).unwrap();
    assert_eq!(transfer.wait_for_layer(0, FOR_EVER), Ok(true));
    assert_eq!(transfer.wait_for_layer(1, Duration::ZERO).unwrap_err().code(), Code::Timeout);
    assert_eq!(transfer.wait_for_layer(2, FOR_EVER).unwrap_err().code(), Code::OutOfRange);
    script.release(1);
    assert_eq!(transfer.wait_for_layer(1, FOR_EVER), Ok(true));
    assert!(hits(Ok(transfer)) == [true] && pages.holds(0, 0));
}

fn a_cancel_ends_a_transfer_whose_drive_hangs() {
    let (script, cache) = scripted(64 * MIB);
    hits(paged(&cache, &[4 * KIB], 1, 0).1.submit_put(&["a"], &[0], None));
    cache.flush().unwrap();
    let (pages, to) = paged(&cache, &[4 * KIB], 1, 100);
    script.hold_if(|request| request.offset() == 0);
    let get = to.submit_get(&["a"], &[0], None).unwrap();
    let held = script.take(1);
    get.cancel();
    assert_eq!(get.wait_for_layer(0, FOR_EVER), Ok(false));
    assert_eq!(codes(Ok(get)), [Code::NotReady]);
    script.clear_faults();
    held.into_iter().for_each(serve);

    // Only a few threads write to one segment at once, so most of these blocks wait to be copied.
    let (_, from) = paged(&cache, &[2048 * KIB], 20, 0);
    hold(script, Direction::Write);
    let put = from.submit_put(&keys(0..20), &table(0..20), None).unwrap();
    let held = script.take(1);
    put.cancel();
    assert_eq!(codes(Ok(put)), [Code::NotReady; 20]);
    script.clear_faults();
    held.into_iter().for_each(serve);
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| cache.close().unwrap());
        while !closing.is_finished() {
            script.release(0);
        }
    });
    assert!(pages.holds(0, 100), "a cancelled get wrote to the cache");
    assert!(Cache::on(script, 64 * MIB).hits(0..20, 2048 * KIB).len() <= 8);
}

fn a_put_larger_than_the_store_keeps_its_last_blocks() {
    let cache = Cache::on(Script::new(), 2 * MIB);
    let (_, from) = paged(&cache, &[16 * KIB; 2], 200, 0);
    assert_eq!(hits(from.submit_put(&keys(0..200), &table(0..200), None)), [true; 200]);
    let (kept, counts) = (cache.hits(0..200, 32 * KIB), cache.statistics().unwrap());
    assert!(kept.len() > 20 && kept.ends_with(&[198, 199]), "{kept:?}");
    assert_eq!((counts.puts, counts.failed_puts, counts.queued_bytes), (200, 0, 0));
}

fn a_flush_and_a_close_wait_for_transfers() {
    let (script, cache) = scripted(8 * MIB);
    let (_, from) = paged(&cache, &[4 * KIB], 50, 0);
    let first = from.submit_put(&keys(0..50), &table(0..50), None).unwrap();
    cache.flush().unwrap();
    assert!(first.is_done());
    drop(from.submit_put(&keys(50..51), &[7], None));
    cache.close().unwrap();
    assert_eq!(from.submit_get(&["a"], &[0], None).unwrap_err().code(), Code::NotReady);
    assert_eq!(Cache::on(script, 8 * MIB).fetch(&key(50)), Some(bytes(7, 4 * KIB)));
}

fn bad_layers_and_block_tables_are_refused() {
    let cache = Cache::on(Script::new(), 8 * MIB);
    let memory = cache.memory(&[0; 999]);
    let layer = |blocks, page_bytes, start, stride| {
        Layer::new(&memory, blocks, page_bytes).strided(start, stride)
    };
    for (layers, cause) in [
        (vec![], "0 layers"),
        (vec![layer(11, 100, 0, 100)], "do not fit"),
        (vec![layer(0, 100, 0, 100)], "do not fit"),
        (vec![layer(2, 100, 0, usize::MAX)], "do not fit"),
        (vec![layer(2, 100, 0, 99)], "no overlap"),
        (vec![layer(2, 10, 0, 10), layer(3, 10, 500, 10)], "as many"),
        (vec![layer(4, 60, 0, 100), layer(4, 41, 60, 100)], "layers 0 and 1 overlap"),
        (vec![layer(4, 60, 0, 100), layer(4, 40, 59, 100)], "layers 0 and 1 overlap"),
    ] {
        let error = cache.register_pages(layers).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    let pages = cache.register_pages(vec![layer(4, 60, 0, 100), layer(4, 40, 60, 100)]).unwrap();
    for (keys, blocks, cause) in [
        (&["a"][..], &[0, 1][..], "one block for each key"),
        (&["a"], &[4], "no block 4"),
        (&["a", "b"], &[3, 3], "two keys have block 3"),
        (&[""], &[0], "key 0 has 0 bytes"),
    ] {
        let error = pages.submit_get(keys, blocks, None).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    assert_eq!(hits(pages.submit_get(&[""; 0], &[], None)), [true; 0]);
    let value = Value::new().part([Span::new(&memory, 0..60)]).part([Span::new(&memory, 60..100)]);
    cache.put(&["plain"], vec![value]).unwrap();
    assert_eq!(hits(pages.submit_get(&["plain"], &[1], None)), [true]);
}
