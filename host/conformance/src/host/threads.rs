//! Many threads on one runtime.

use std::sync::mpsc::{self, TrySendError};

use tutti::{Code, MemoryKind::Host, Request};

use crate::assert::{Result, ensure, equal, same_bytes};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB, in_parallel, join};
use crate::model::{Model, Op};
use crate::random::compare_in_parallel;

cases!(IO;
    each_keeps_its_own_objects_right,
    writes_to_disjoint_bytes_of_one_block_all_survive,
    one_batch_fills_one_block_from_many_requests,
    a_read_is_right_while_its_neighbours_are_written,
    one_creator_of_a_name_wins,
    a_replaced_name_always_opens_a_whole_object[RENAME],
);

const THREADS: usize = 4;

fn each_keeps_its_own_objects_right(f: &Fixture) -> Result {
    compare_in_parallel(f, (Host, 200 * KIB), &[None; THREADS], 6)
}

/// Each thread has its own target. No byte is written twice, so no later write hides a lost one.
fn writes_to_disjoint_bytes_of_one_block_all_survive(f: &Fixture) -> Result {
    const PIECE: usize = 37;
    const PIECES: usize = 2 * BLOCK / PIECE;
    let bytes = f.random_bytes(PIECES * PIECE);
    let target = f.create("shared", bytes.len())?;
    let memory = f.runtime.register(bytes.clone())?;
    in_parallel(THREADS, |thread| {
        let mine = f.runtime.open(target.uri())?;
        for at in (thread..PIECES).step_by(THREADS).map(|piece| piece * PIECE) {
            let write = [Request::write(&mine, at as u64, &memory, at..at + PIECE)];
            match thread {
                0 => f.runtime.submit(&write)?.wait().status()?,
                _ => f.runtime.run(&write)?.status()?,
            }
        }
        Ok(())
    })?;
    f.verify(&target, &bytes)
}

fn one_batch_fills_one_block_from_many_requests(f: &Fixture) -> Result {
    let mut model = Model::pair(f, Host, 2 * BLOCK)?;
    // The gaps keep the writes from being merged into one.
    let mut writes: Vec<_> = (0..128).map(|n| Op::write(n * 41, n * 40, 39)).collect();
    f.rng().shuffle(&mut writes);
    model.run_and_verify(None, &writes)
}

fn a_read_is_right_while_its_neighbours_are_written(f: &Fixture) -> Result {
    let bytes = f.random_bytes(BLOCK);
    let target = f.object_with("shared", &bytes)?;
    in_parallel(2, |thread| {
        let memory = f.runtime.allocate(1000, Host)?;
        for round in 0..60 {
            if thread == 0 {
                f.write(&target, round % 2 * 2000, &f.random_bytes(1000))?;
            } else {
                f.runtime.run(&[Request::read(&target, 1000, &memory, ..)])?.status()?;
                same_bytes("a range that nothing writes", &memory.bytes()?, &bytes[1000..2000])?;
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn one_creator_of_a_name_wins(f: &Fixture) -> Result {
    for round in 0..4 {
        let uri = f.uri(&format!("contested-{round}"));
        let won = in_parallel(THREADS, |thread| match f.runtime.create(&uri, thread as u64 + 1) {
            Err(error) if error.code() == Code::AlreadyExists => Ok(None),
            created => Ok(Some(created?.size()?)),
        })?;
        let sizes: Vec<_> = won.into_iter().flatten().collect();
        equal("the sizes that were created", sizes, vec![f.runtime.open(&uri)?.size()?])?;
    }
    Ok(())
}

/// Version `n` of the object is `n` pages of the byte `n`.
fn a_replaced_name_always_opens_a_whole_object(f: &Fixture) -> Result {
    let version = |number: usize| vec![number as u8; number * BLOCK];
    let (current, mut last) = (f.uri("current"), 0);
    drop(f.object_with("current", &version(1))?);
    let replace = |number| -> Result {
        Ok(f.runtime.rename(f.object_with("next", &version(number))?.uri(), &current)?)
    };
    let mut observe = || -> Result {
        let target = f.runtime.open(&current)?;
        let number = target.size()? as usize / BLOCK;
        ensure!((last..12).contains(&number), "version {number} came after version {last}");
        last = number;
        f.verify(&target, &version(number))
    };
    // Each rename waits until the reader is about to open the name, so that the two always race.
    std::thread::scope(|scope| {
        let (begins, begun) = mpsc::sync_channel(0);
        let replacer = scope.spawn(move || (2..12).zip(begun).try_for_each(|(n, ())| replace(n)));
        while begins.try_send(()) != Err(TrySendError::Disconnected(())) {
            observe()?;
        }
        join(replacer)
    })?;
    f.verify(&f.runtime.open(&current)?, &version(11))
}
