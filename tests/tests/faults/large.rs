//! Sizes past what 31 and 32 bits hold.

use tutti::{Code, MemoryKind, Request, StorageRuntime, Target};
use tutti_tests::Store;

use crate::MakeStore;
use crate::sandbox::skip;
use crate::support::{noise, read, run, same, write};

const GIB: u64 = 1 << 30;

fn start(make: MakeStore, bytes: u64) -> (Store, StorageRuntime, Target) {
    let mut store = make();
    if store.drives.is_empty() {
        store.spec = tutti_tests::memfs(tutti_tests::spec(), 6 * GIB);
    }
    let runtime = store.start();
    match runtime.create(&store.uri("large"), bytes) {
        Err(error) if error.code() == Code::ResourceExhausted => skip(error),
        created => (store, runtime, created.unwrap()),
    }
}

pub(crate) fn offsets_beyond_4_gib(make: MakeStore) {
    let (store, runtime, target) = start(make, 4 * GIB + (1 << 20));
    let (edge, bytes) = (4 * GIB - 70_001, noise(1, 500_000));
    write(&runtime, &target, edge, &bytes).and_then(|()| target.flush()).unwrap();
    let target = runtime.open(&store.uri("large")).unwrap();
    assert_eq!(target.size(), Ok(4 * GIB + (1 << 20)));
    same(&read(&runtime, &target, edge, bytes.len()).unwrap(), &bytes);
    // This is where an offset that wrapped would land.
    same(&read(&runtime, &target, 0, 500_000).unwrap(), &[0; 500_000]);
    target.discard(4 * GIB + 5, 100_000).and_then(|()| target.resize(4 * GIB + 200_000)).unwrap();
    let expected = [&bytes[..70_006], &[0; 100_000], &bytes[170_006..270_001]].concat();
    same(&read(&runtime, &target, edge, expected.len()).unwrap(), &expected);
}

/// The kernel registers at most 1 GiB as a buffer, and moves under 2 GiB in a call.
pub(crate) fn a_3_gib_buffer(make: MakeStore) {
    const CHUNK: usize = 1 << 20;
    let (_store, runtime, target) = start(make, 2 * GIB + CHUNK as u64);
    let mut memory =
        runtime.allocate(3 << 30, MemoryKind::Host).unwrap_or_else(|error| skip(error));
    let offsets = [(1 << 30) - 4096, (2 << 30) - 4096, (3 << 30) - CHUNK];
    for (offset, seed) in offsets.into_iter().zip(0..) {
        memory.copy_from(offset, &noise(seed, CHUNK)).unwrap();
        run(&runtime, &[Request::write(&target, seed * GIB, &memory, offset..offset + CHUNK)]);
        // Memory is registered with the kernel once it has been used often.
        for _ in 0..70 {
            run(&runtime, &[Request::read(&target, seed * GIB, &memory, offset..offset + CHUNK)]);
        }
        same(&memory.bytes().unwrap()[offset..][..CHUNK], &noise(seed, CHUNK));
    }
    let start = (1 << 30) - CHUNK;
    run(&runtime, &[Request::read(&target, 0, &memory, start..)]);
    let found = &memory.bytes().unwrap()[start..];
    for seed in 0..3 {
        same(&found[seed << 30..][..CHUNK], &noise(seed as u64, CHUNK));
    }
    same(&found[CHUNK..2 * CHUNK], &vec![0; CHUNK]);
}
