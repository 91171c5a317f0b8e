//! Unaligned writes from several processes to the same blocks.

use std::thread;

use tutti::{MemoryKind, Request, StorageRuntime};
use tutti_tests::Store;

use crate::child::{ProcessBarrier, fork};

const PIECE: usize = 61;
const ROUNDS: usize = 40;
const PIECES_PER_ROUND: usize = 16;
const SIZE: usize = ROUNDS * PIECES_PER_ROUND * PIECE;

/// No byte is 0, which is what a lost write leaves.
fn expected() -> Vec<u8> {
    (0..SIZE).map(|at| (at % 251) as u8 + 1).collect()
}

fn prepare(store: &Store) {
    store.start().create(&store.uri("shared"), SIZE as u64).unwrap();
}

/// Writes the even or the odd pieces, once each, and calls `pace` before each round of them.
fn write_half(store: &Store, runtime: &StorageRuntime, half: usize, mut pace: impl FnMut()) {
    let target = runtime.open(&store.uri("shared")).unwrap();
    let memory = runtime.register(expected()).unwrap();
    let piece =
        |n: usize| Request::write(&target, (n * PIECE) as u64, &memory, n * PIECE..(n + 1) * PIECE);
    for first in (0..ROUNDS).map(|round| round * PIECES_PER_ROUND) {
        let writes: Vec<_> =
            (first + half..first + PIECES_PER_ROUND).step_by(2).map(piece).collect();
        pace();
        for writes in writes.chunks(1 + first % 3) {
            runtime.run(writes).unwrap().status().unwrap();
        }
    }
}

fn verify(store: &Store) {
    let runtime = store.start();
    let target = runtime.open(&store.uri("shared")).unwrap();
    let memory = runtime.allocate(SIZE, MemoryKind::Host).unwrap();
    runtime.run(&[Request::read(&target, 0, &memory, ..)]).unwrap().status().unwrap();
    let (found, expected) = (memory.bytes().unwrap(), expected());
    let lost = found.chunks(PIECE).zip(expected.chunks(PIECE)).filter(|(a, b)| a != b).count();
    assert_eq!(lost, 0, "pieces were lost");
}

pub(crate) fn two_processes_share_blocks_and_lose_nothing(store: &Store) {
    prepare(store);
    let [ours, theirs] = ProcessBarrier::pair();
    let (child, ()) = fork((), |()| write_half(store, &store.start(), 1, || theirs.wait()));
    drop(theirs);
    write_half(store, &store.start(), 0, || ours.wait());
    child.assert_succeeds();
    verify(store);
}

/// Children fork while another thread takes and releases block locks. Half exit at once, which must
/// not release its lock, and half stay until the end, which must not keep it.
pub(crate) fn idle_children_neither_keep_nor_release_a_lock(store: &Store) {
    prepare(store);
    let runtimes = [store.start(), store.start()];
    let ([ours, theirs], mut staying) = (ProcessBarrier::pair(), Vec::new());
    let round = std::sync::Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| write_half(store, &runtimes[0], 0, || _ = round.wait()));
        write_half(store, &runtimes[1], 1, || {
            round.wait();
            staying.push(fork((), |()| theirs.wait()).0);
            fork((), drop).0.assert_succeeds();
        });
    });
    drop(runtimes);
    verify(store);
    write_half(store, &store.start(), 0, || ());
    staying.iter().for_each(|_| ours.wait());
    staying.into_iter().for_each(|child| child.assert_succeeds());
}
