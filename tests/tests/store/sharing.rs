//! Stores that several runtimes have open, as several processes would.

use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use tutti::{Code, StorageRuntime};
use tutti_store::{Lookups, Options, PagedCache, Store};
use tutti_tests::{Store as Backend, code};

use crate::cache::{Cache, KIB, MIB, key};
use crate::paged::{Pages, hits, keys, table};

const BLOCKS: usize = 100;

crate::tests! { fn();
    what_one_stores_the_other_gets_within_one_capacity,
    another_takes_over_when_the_owner_closes,
    a_clear_empties_one_namespace_for_good,
    touched_and_pinned_keys_outlast_others,
    a_ttl_goes_with_its_own_puts_and_spares_a_pinned_get,
    a_reader_with_a_small_capacity_evicts_nothing,
    a_read_only_process_follows_the_owners_that_come_and_go,
    replacing_in_the_smallest_store_from_several_processes_never_stalls,
    a_socket_that_is_removed_comes_back,
    backends_with_one_writer_serve_only_lookups,
    a_path_may_be_longer_than_a_socket_address,
    a_peer_that_breaks_the_protocol_is_dropped,
}

struct Member {
    store: Store,
    runtime: Arc<StorageRuntime>,
}

impl Member {
    fn open(backend: &Backend, capacity_bytes: u64) -> Self {
        Self::open_with(backend, &Options::new(capacity_bytes), true)
    }

    fn open_with(backend: &Backend, options: &Options, may_resize: bool) -> Self {
        let runtime = Arc::new(backend.start());
        Self {
            store: Store::open(
                runtime.clone(),
                &options.clone().keep_capacity(!may_resize).serve_lookups(),
            )
            .unwrap(),
            runtime,
        }
    }

    /// Stores a block at each of these keys. Key `n` gets `bytes(n, ..)`.
    fn put(&self, numbers: Range<u64>) {
        let blocks = table(0..(numbers.end - numbers.start) as u32);
        hits(self.pages(numbers.start).1.submit_put(&keys(numbers), &blocks, None));
    }

    fn pages(&self, seed: u64) -> (Pages, PagedCache) {
        let pages = Pages::new(&self.runtime, &[16 * KIB; 2], BLOCKS, seed);
        let cache = self.store.register_pages(pages.layers()).unwrap();
        (pages, cache)
    }

    fn lookups(&self) -> Lookups {
        let timeout = Duration::from_secs(60);
        Lookups::attach(self.store.addresses().into(), timeout).unwrap()
    }

    fn has(&self, namespace: &str, numbers: Range<u64>) -> Vec<bool> {
        self.lookups().contains(namespace, &raw(numbers)).unwrap()
    }
}

fn raw(numbers: Range<u64>) -> Vec<Vec<u8>> {
    numbers.map(|number| key(number).into()).collect()
}

fn what_one_stores_the_other_gets_within_one_capacity() {
    for backend in [Backend::local("auto"), Backend::striped(3, 8192)] {
        let (owner, other) = (Member::open(&backend, 32 * MIB), Member::open(&backend, 4 * MIB));
        assert_eq!(owner.store.id(), other.lookups().id());
        for (from, to, first) in [(&owner, &other, 0), (&other, &owner, 100)] {
            let (keys, blocks) = (keys(first..first + 100), table(0..100));
            let (_, cache) = from.pages(first);
            assert_eq!(hits(cache.submit_insert(&keys, &blocks, None)), [true; BLOCKS]);
            let (pages, cache) = to.pages(5000);
            assert_eq!(hits(cache.submit_get(&keys, &blocks, None)), [true; BLOCKS]);
            assert!((0..BLOCKS).all(|block| pages.holds(block, first + block as u64)));
        }
        let counts = other.lookups().statistics().unwrap();
        assert_eq!((counts.keys, counts.capacity_bytes), (200, 32 * MIB));
    }
}

fn another_takes_over_when_the_owner_closes() {
    let backend = Backend::local("auto");
    let [owner, second, third] = [32, 4, 4].map(|mib| Member::open(&backend, mib * MIB));
    let lookups = third.lookups();
    second.put(0..100);
    drop(owner);
    let (pages, cache) = third.pages(5000);
    let get = || cache.submit_get(&keys(0..100), &table(0..100), None).unwrap().wait();
    while get() != vec![Ok(true); BLOCKS] {}
    assert!((0..BLOCKS).all(|block| pages.holds(block, block as u64)));
    while lookups.statistics().is_err() {}
    assert_eq!(lookups.statistics().unwrap().capacity_bytes, 32 * MIB);
}

fn a_clear_empties_one_namespace_for_good() {
    let backend = Backend::local("auto");
    let (owner, other) = (Member::open(&backend, 32 * MIB), Member::open(&backend, 32 * MIB));
    let (_, cache) = other.pages(0);
    for (namespace, numbers) in [("a", 0..3), ("b", 0..3), ("a", 3..6)] {
        hits(cache.in_namespace(namespace).submit_put(&keys(numbers), &table(0..3), None));
    }
    other.store.forget("a").unwrap();
    assert_eq!((owner.has("a", 0..6), owner.has("b", 0..3)), (vec![false; 6], vec![true; 3]));
    drop((other, owner));
    let again = Member::open(&backend, 32 * MIB);
    assert_eq!((again.has("a", 0..6), again.has("b", 0..3)), (vec![false; 6], vec![true; 3]));
    again.store.forget("b").unwrap();
    assert_eq!(again.has("b", 0..3), [false; 3]);
}

fn touched_and_pinned_keys_outlast_others() {
    let backend = Backend::local("auto");
    let member = Member::open(&backend, 4 * MIB);
    let (lookups, (_, cache)) = (member.lookups(), member.pages(0));
    for first in (0..600).step_by(20) {
        hits(cache.submit_put(&keys(first..first + 20), &table(0..20), None));
        lookups.touch("", &raw(0..2), false).unwrap();
    }
    assert_eq!(member.has("", 0..4), [true, true, false, false]);

    // Pinned values stay readable after their eviction, which does not wait for them.
    let (present, pin) = lookups.touch("", &raw(590..600), true).unwrap();
    assert_eq!(present, [true; 10]);
    let blocks: Vec<_> = (0..1000).map(|number| number % 100).collect();
    assert_eq!(hits(cache.submit_put(&keys(1000..2000), &blocks, None)), [true; 1000]);
    assert_eq!(member.has("", 590..600), [false; 10]);
    member.store.delete(&raw(590..591)).unwrap();
    let get = || hits(cache.submit_get(&keys(590..593), &table(0..3), None));
    assert_eq!(get(), [false, true, true]);
    drop(pin);
    while get() != [false; 3] {}
}

fn a_ttl_goes_with_its_own_puts_and_spares_a_pinned_get() {
    // A slow machine may need longer to pin the values before they expire.
    for ttl in [1, 8, 64].map(Duration::from_secs) {
        let backend = Backend::local("auto");
        let owner = Member::open(&backend, 32 * MIB);
        let other = Member::open_with(&backend, &Options::new(32 * MIB).ttl(ttl), true);
        owner.put(0..2);
        other.put(2..5);
        let lookups = owner.lookups();
        let (present, _pin) = lookups.touch("", &raw(2..4), true).unwrap();
        if present == [true; 2] {
            std::thread::sleep(ttl);
            assert_eq!(owner.has("", 0..4), [true, true, false, false]);
            let get = other.pages(9).1.submit_get(&keys(2..5), &table(0..3), None);
            return assert_eq!(get.unwrap().wait(), [Ok(true), Ok(true), Ok(false)]);
        }
    }
    panic!("the values were never pinned");
}

fn a_reader_with_a_small_capacity_evicts_nothing() {
    let backend = Backend::local("auto");
    Member::open(&backend, 32 * MIB).put(0..100);
    let small = Member::open_with(&backend, &Options::new(MIB), false);
    assert_eq!(small.has("", 0..100), [true; 100]);
}

fn a_read_only_process_follows_the_owners_that_come_and_go() {
    let backend = Backend::local("auto");
    Member::open(&backend, 32 * MIB).put(0..10);
    let before = crate::reopening::files(&backend);
    let reader = Member::open_with(&backend, &Options::new(MIB).read_only(true), true);
    let (lookups, (pages, cache)) = (reader.lookups(), reader.pages(5000));
    let wait_for_hits = |first| {
        let get = || cache.submit_get(&keys(first..first + 10), &table(0..10), None);
        while lookups.contains("", &raw(first..first + 10)) != Ok(vec![true; 10]) {}
        while get().unwrap().wait() != vec![Ok(true); 10] {}
        assert!((0..10).all(|block| pages.holds(block, first + block as u64)));
    };
    wait_for_hits(0);
    assert_eq!(reader.store.clear(None).unwrap_err().code(), Code::PermissionDenied);
    assert!(crate::reopening::files(&backend) == before);
    for first in [10, 20] {
        let writer = Member::open(&backend, 32 * MIB);
        writer.put(first..first + 10);
        wait_for_hits(first);
        assert_eq!(reader.store.clear(None).unwrap_err().code(), Code::PermissionDenied);
        let refused = cache.submit_put(&keys(0..1), &[0], None).unwrap().wait().remove(0);
        assert_eq!(refused.unwrap_err().code(), Code::PermissionDenied);
        drop(writer);
        wait_for_hits(0);
    }
}

/// Each put's tombstones may need an eviction, which waits for the space that others have reserved.
fn replacing_in_the_smallest_store_from_several_processes_never_stalls() {
    let backend = Backend::local_in("/dev/shm".as_ref(), "auto");
    let caches = [(); 3].map(|()| Cache::at(&backend, &Options::new(MIB)).unwrap());
    std::thread::scope(|scope| {
        for (number, cache) in caches.iter().enumerate() {
            scope.spawn(move || {
                for round in 0..40 {
                    cache.fill(0..2, [100, 300][round % 2] * KIB);
                    cache.delete(&[key(1)]).unwrap();
                    (number == 0 && round % 8 == 0).then(|| cache.clear(Some("other")).unwrap());
                }
            });
        }
    });
    caches[0].fill(0..1, KIB);
    assert_eq!(caches[2].hits(0..2, KIB), [0]);
}

fn a_socket_that_is_removed_comes_back() {
    let backend = Backend::local("auto");
    let owner = Member::open(&backend, 8 * MIB);
    std::fs::remove_file(owner.store.addresses()[0].clone()).unwrap();
    assert_eq!(Member::open(&backend, 8 * MIB).store.id(), owner.store.id());
}

fn backends_with_one_writer_serve_only_lookups() {
    for backend in [Backend::memfs(), Backend::erasure(2, 1, 4096)] {
        let (member, options) = (Member::open(&backend, 16 * MIB), Options::new(16 * MIB));
        assert_eq!(Store::can_share(&member.runtime, &options), Ok(false));
        let second = Store::open(member.runtime.clone(), &options);
        assert_eq!(code(second), Some(Code::Busy));
        member.put(0..1);
        assert_eq!(member.has("", 0..2), [true, false]);
        let address = member.store.addresses()[0].clone();
        drop(member);
        assert!(!address.exists());
    }
}

fn a_path_may_be_longer_than_a_socket_address() {
    let parent = tempfile::TempDir::with_prefix("x".repeat(200)).unwrap();
    let backend = Backend::local_in(parent.path(), "auto");
    let (owner, other) = (Member::open(&backend, 8 * MIB), Member::open(&backend, 8 * MIB));
    other.put(0..1);
    assert_eq!(owner.has("", 0..1), [true]);
}

fn a_peer_that_breaks_the_protocol_is_dropped() {
    let backend = Backend::local("auto");
    let member = Member::open(&backend, 8 * MIB);
    for message in [
        &b"TUTTI-IX\x02\0\0\0"[..],
        b"TUTTI-IX\x01\0\0\0\xff\xff\xff\xff",
        b"TUTTI-IX\x01\0\0\0\x01\0\0\0\x63",
    ] {
        let (mut socket, mut answer) =
            (UnixStream::connect(member.store.addresses()[0].clone()).unwrap(), Vec::new());
        socket.write_all(message).unwrap();
        socket.read_to_end(&mut answer).unwrap();
        assert_eq!(answer, b"TUTTI-IX\x01\0\0\0");
    }
    assert_eq!(member.has("", 0..1), [false]);
}
