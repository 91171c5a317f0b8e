//! Counts allocations by standing in for glibc's `malloc`. A Rust global allocator would miss those
//! of a plugin file, which has its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use tutti::{Direction, MemoryKind, Request};
use tutti_tests::Store;

thread_local! {
    static COUNT: Cell<u64> = const { Cell::new(0) };
}

macro_rules! counted {
    ($($name:ident => $real:ident($($argument:ident: $type:ty),+);)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),+) -> *mut c_void {
            unsafe extern "C" {
                fn $real($($argument: $type),+) -> *mut c_void;
            }
            COUNT.set(COUNT.get() + 1);
            // SAFETY: this is glibc's other name for the function, with the same contract.
            unsafe { $real($($argument),+) }
        }
    )+};
}

counted! {
    malloc => __libc_malloc(size: usize);
    calloc => __libc_calloc(count: usize, size: usize);
    realloc => __libc_realloc(old: *mut c_void, size: usize);
    memalign => __libc_memalign(alignment: usize, size: usize);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: *mut *mut c_void, alignment: usize, size: usize) -> c_int {
    // SAFETY: the caller passes a valid alignment, and a place for the address.
    let address = unsafe {
        *out = memalign(alignment, size);
        *out
    };
    if address.is_null() { libc::ENOMEM } else { 0 }
}

fn count(body: impl FnOnce()) -> u64 {
    let before = COUNT.get();
    body();
    COUNT.get() - before
}

pub(crate) fn a_warm_queue_makes_none(store: &Store) {
    const BLOCK: usize = 4096;
    const DEPTH: usize = 32;
    // SAFETY: the text ends with a NUL, and the copy is freed once.
    let in_a_library =
        count(|| unsafe { libc::free(libc::strdup(std::hint::black_box(c"x").as_ptr()).cast()) });
    assert_eq!(in_a_library, 1, "the counter must see what shared libraries allocate");

    let runtime = store.start();
    let target = runtime.create(&store.uri("object"), (2 * DEPTH * BLOCK) as u64).unwrap();
    let memory = runtime.allocate(DEPTH * BLOCK, MemoryKind::Host).unwrap();
    let (mut queue, mut done) = (runtime.queue(store.scheme).unwrap(), Vec::with_capacity(DEPTH));
    let mut rounds = |count| {
        for round in 0..count {
            let direction = [Direction::Write, Direction::Read][round % 2];
            // Neighbours, which may be merged, and then requests with gaps between them.
            let stride = 1 + round / 2 % 2;
            for at in (0..DEPTH).map(|n| n * BLOCK) {
                let request =
                    Request::new(direction, &target, (at * stride) as u64, &memory, at..at + BLOCK);
                queue.push(request, 0).unwrap();
            }
            while queue.in_flight() > 0 {
                queue.poll(None, &mut done).unwrap();
            }
            assert_eq!(done.drain(..).filter(|end| end.result.is_ok()).count(), DEPTH);
        }
    };
    rounds(16);
    // A list of completions grows when more arrive together than ever before, which can happen
    // late, but only a few times. An allocation per request or per poll shows in every attempt.
    let counts = [(); 5].map(|()| count(|| rounds(8)));
    assert!(counts.contains(&0), "allocations for each {} requests: {counts:?}", 8 * DEPTH);
}
