//! Background requests are throttled while their backend has reads.

use tutti::{MemoryKind, Request};
use tutti_tests::scripted::serve;

use crate::support::{Fixture, finish};

const WINDOW: usize = 4096;

#[test]
fn beside_a_read_background_bytes_go_one_window_at_a_time() {
    let fixture = Fixture::with_limits(|it| (it.background_bytes, it.queues) = (WINDOW as u64, 1));
    let script = fixture.script;
    script.put("large", &[0; 6 * WINDOW]);
    let target = fixture.runtime.open(&script.uri("large")).unwrap();
    let mut ones = fixture.runtime.allocate(6 * WINDOW, MemoryKind::Host).unwrap();
    ones.bytes_mut().unwrap().fill(1);
    script.hold();
    let memory = fixture.memory();
    let (read, held) = (fixture.read(&memory), script.take(1));

    let write = |range: std::ops::Range<usize>| {
        Request::write(&target, range.start as u64, &ones, range).in_background()
    };
    let writes =
        fixture.runtime.submit(&[write(100..3 * WINDOW), write(3 * WINDOW..6 * WINDOW)]).unwrap();
    let mut end = 100;
    while end < 6 * WINDOW {
        let slice = script.take(1).remove(0);
        assert_eq!(slice.offset(), end as u64);
        end += slice.len();
        assert!(end % WINDOW == 0 && slice.len() <= WINDOW, "{} bytes up to {end}", slice.len());
        serve(slice);
    }
    finish(&writes).status().unwrap();
    held.into_iter().for_each(serve);
    finish(&read).status().unwrap();
    assert!(script.objects()["large"][100..].iter().all(|&byte| byte == 1));
}
