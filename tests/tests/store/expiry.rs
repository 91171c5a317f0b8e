//! Values with a time to live.

use std::time::{Duration, Instant};

use tutti::Code;
use tutti_store::Options;
use tutti_tests::scripted::{Script, TIMEOUT};

use crate::cache::{Cache, KIB, MIB, key};

crate::tests! { fn();
    expired_values_miss_and_leave_the_drives,
    a_value_keeps_the_ttl_of_its_own_put,
    a_rescued_value_still_expires,
    a_ttl_of_zero_is_refused_and_a_huge_one_is_not,
}

const SHORT: Duration = Duration::from_millis(300);
const SIZE: usize = 20 * KIB;

fn open(script: &Script, ttl: Duration) -> tutti::Result<Cache> {
    Cache::open(&script.start().into(), &Options::new(4 * MIB).ttl(ttl))
}

fn expired_values_miss_and_leave_the_drives() {
    let (script, start) = (Script::new(), Instant::now());
    let cache = open(script, SHORT).unwrap();
    cache.fill(0..30, SIZE);
    std::thread::sleep(SHORT);
    assert_eq!(cache.contains(&[key(29)]).unwrap(), [false]);
    assert_eq!(cache.hits(0..30, SIZE), [0; 0]);
    while script.objects().len() > 1 {
        assert!(start.elapsed() < TIMEOUT, "the segments were never removed");
        std::thread::sleep(Duration::from_millis(50));
    }
    let counts = cache.statistics().unwrap();
    assert_eq!((counts.expired, counts.evictions, counts.keys), (30, 0, 0));
}

fn a_value_keeps_the_ttl_of_its_own_put() {
    let script = Script::new();
    Cache::on(script, 4 * MIB).fill(0..2, SIZE);
    open(script, Duration::from_secs(3600)).unwrap().fill(2..3, SIZE);
    open(script, SHORT).unwrap().fill(3..5, SIZE);
    // The value that this replaces must not come back when it expires.
    open(script, SHORT).unwrap().fill(1..2, SIZE);
    Cache::on(script, 4 * MIB).fill(4..5, SIZE);
    std::thread::sleep(SHORT);
    let reader = Cache::open(&script.start().into(), &Options::existing().read_only(true));
    assert_eq!(reader.unwrap().hits(0..5, SIZE), [0, 2, 4]);
    for _ in 0..2 {
        assert_eq!(Cache::on(script, 4 * MIB).hits(0..5, SIZE), [0, 2, 4]);
    }
}

fn a_rescued_value_still_expires() {
    // A slow machine may need longer to get the value rescued before it expires.
    for ttl in [1, 4, 16, 64].map(Duration::from_secs) {
        let script = Script::new();
        let cache = open(script, ttl).unwrap();
        cache.fill(0..1, SIZE);
        let expiry = Instant::now() + ttl;
        cache.hits(0..1, SIZE);
        drop(cache);
        let cache = Cache::on(script, 4 * MIB);
        cache.fill(1..200, SIZE);
        if cache.statistics().unwrap().rescues == 1 {
            std::thread::sleep(expiry.saturating_duration_since(Instant::now()));
            return assert_eq!(cache.hits(0..1, SIZE), [0; 0]);
        }
    }
    panic!("the value was never rescued");
}

fn a_ttl_of_zero_is_refused_and_a_huge_one_is_not() {
    let script = Script::new();
    assert_eq!(open(script, Duration::ZERO).err().unwrap().code(), Code::InvalidArgument);
    assert!(script.objects().is_empty());
    open(script, Duration::MAX).unwrap().fill(0..1, SIZE);
    assert_eq!(Cache::on(script, 4 * MIB).hits(0..1, SIZE), [0]);
}
