//! Host memory that is allocated, pinned, registered or split.

use tutti::{Code, MemoryKind, Request};

use crate::assert::{Result, refused, same_bytes};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB};
use crate::model::{Model, Op};

cases!(IO;
    registered_pinned_and_split_memory_work,
    new_memory_is_never_taken_for_freed_memory,
    bad_memory_is_refused,
    dropped_handles_cancel_nothing,
);

fn registered_pinned_and_split_memory_work(f: &Fixture) -> Result {
    const LENGTH: usize = 16 * BLOCK;
    let mut model = Model::new(f, &[LENGTH], &[(MemoryKind::Pinned, LENGTH)])?;
    let mut head = f.runtime.allocate(2 * LENGTH + 1, MemoryKind::Host)?;
    let tail = head.split_off(LENGTH + 1)?;
    for memory in [f.runtime.register(vec![0; LENGTH])?, head, tail] {
        model.memory_bytes.push(vec![0; memory.len()]);
        model.memories.push(memory);
    }
    model.randomize_memory()?;
    for memory in 0..model.memories.len() {
        let ops = [Op::write(0, BLOCK, 4 * BLOCK), Op::read(8 * BLOCK, 9 * BLOCK, 7 * BLOCK)];
        model.run_and_verify(None, &ops.map(|op| op.memory(memory)))?;
    }
    Ok(())
}

/// The kernel gives a new allocation the address of the last one. A backend that remembers pinned
/// pages by address would then move bytes through the old pages.
fn new_memory_is_never_taken_for_freed_memory(f: &Fixture) -> Result {
    const LENGTH: usize = 128 * KIB;
    let target = f.create("object", LENGTH)?;
    for _ in 0..24 {
        let bytes = f.random_bytes(LENGTH);
        let mut memory = f.runtime.allocate(LENGTH, MemoryKind::Host)?;
        memory.copy_from(0, &bytes)?;
        f.runtime.run(&[Request::write(&target, 0, &memory, ..)])?.status()?;
        // Read twice, as a backend may register the memory only after its first use.
        for _ in 0..2 {
            memory.bytes_mut()?.fill(0);
            f.runtime.run(&[Request::read(&target, 0, &memory, ..)])?.status()?;
            same_bytes("the memory", &memory.bytes()?, &bytes)?;
        }
    }
    Ok(())
}

fn bad_memory_is_refused(f: &Fixture) -> Result {
    refused("allocating 0 bytes", f.runtime.allocate(0, MemoryKind::Host), Code::InvalidArgument)?;
    refused("registering 0 bytes", f.runtime.register(Vec::new()), Code::InvalidArgument)?;
    if f.runtime.spec().accel_id() < 0 {
        for kind in [MemoryKind::Device, MemoryKind::Managed] {
            refused("GPU memory with no GPU", f.runtime.allocate(1, kind), Code::Unsupported)?;
        }
        refused("a stream with no GPU", f.runtime.create_stream(), Code::Unsupported)?;
    }
    let model = Model::pair(f, MemoryKind::Host, BLOCK)?;
    let view = model.memories[0].bytes()?;
    let read = f.runtime.submit(&model.requests(&[Op::read(0, 0, BLOCK)]));
    refused("reading into memory that is being viewed", read, Code::Busy)?;
    drop(view);
    model.verify()
}

fn dropped_handles_cancel_nothing(f: &Fixture) -> Result {
    let bytes = f.random_bytes(512 * KIB + 1);
    let target = f.create("object", bytes.len())?;
    let memory = f.runtime.register(bytes.clone())?;
    let batch = f.runtime.submit(&[Request::write(&target, 0, &memory, ..)])?;
    drop((target, memory));
    batch.wait().status()?;
    f.verify(&f.runtime.open(&f.uri("object"))?, &bytes)
}
