//! Reads and writes the start of a target, and compares it with a model in memory.

use fastrand::Rng;
use tutti::{MemoryKind, Request, StorageRuntime, Target};

use crate::support::{read, run, write};

pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    // An odd length, so that no two blocks are alike. Copying it is quick, even unoptimized.
    let mut tile = vec![0; 65521];
    Rng::with_seed(seed).fill(&mut tile);
    let mut bytes = tile.repeat(length.div_ceil(tile.len()));
    bytes.truncate(length);
    bytes
}

/// Writes and reads the first `size` bytes in many shapes, and returns their final contents.
pub(crate) fn exercise(runtime: &StorageRuntime, target: &Target, size: usize) -> Vec<u8> {
    let (mut random, mut model) = (Rng::with_seed(size as u64), noise(0, size));
    write(runtime, target, 0, &model).unwrap();
    let mut memory = runtime.allocate(size + 8192, MemoryKind::Host).unwrap();
    // A sector; one, two and many pages; more than any drive takes at once; and odd bytes.
    let lengths = [512, 4096, 8192, 12288, 68 << 10, (1 << 20) + 4096, 1, 513, 4097, 70001];
    for (round, length) in (1..).zip(lengths.repeat(3)) {
        let step = [4096, 512, 1][round as usize % 3];
        let at = random.usize(..=size - length) / step * step;
        let shift = random.usize(..8192) / step * step;
        let (bytes, fresh) = (shift..shift + length, noise(round, length));
        memory.bytes_mut().unwrap()[bytes.clone()].copy_from_slice(&fresh);
        run(runtime, &[Request::write(target, at as u64, &memory, bytes.clone())]);
        model[at..at + length].copy_from_slice(&fresh);

        let at = random.usize(..=size - length) / step * step;
        run(runtime, &[Request::read(target, at as u64, &memory, bytes.clone())]);
        assert!(memory.bytes().unwrap()[bytes] == model[at..at + length], "{length} at {at}");
    }
    // Neighbours in the target that are scattered in memory make vectored commands.
    for block in [4096, 512] {
        let mut slots: Vec<_> = (0..300).map(|slot| slot * block..(slot + 1) * block).collect();
        random.shuffle(&mut slots);
        let fresh = noise(block as u64, 300 * block);
        memory.bytes_mut().unwrap()[..fresh.len()].copy_from_slice(&fresh);
        let places = || slots.iter().cloned().zip((0..).step_by(block));
        let writes = places().map(|(slot, at)| Request::write(target, at as u64, &memory, slot));
        run(runtime, &writes.collect::<Vec<_>>());
        places().for_each(|(slot, at)| model[at..at + block].copy_from_slice(&fresh[slot]));
        memory.bytes_mut().unwrap().fill(0xa5);
        let reads = places().map(|(slot, at)| Request::read(target, at as u64, &memory, slot));
        run(runtime, &reads.collect::<Vec<_>>());
        assert!(memory.bytes().unwrap()[..fresh.len()] == fresh, "scattered blocks of {block}");
    }
    for zeros in [100..200, 4000..300_001] {
        target.discard(zeros.start as u64, zeros.len() as u64).unwrap();
        model[zeros].fill(0);
    }
    write(runtime, target, size as u64 - 3, b"end").unwrap();
    model[size - 3..].copy_from_slice(b"end");
    assert!(read(runtime, target, 0, size).unwrap() == model);
    target.flush().unwrap();
    model
}
