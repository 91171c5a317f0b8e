//! The caller's own pointers and streams: the right ones work, and the wrong ones are refused.
#![allow(unsafe_code)]

use tutti::MemoryKind::{self, Device, Host, Managed};
use tutti::{Code, Memory, StorageRuntime};

use super::app::AppStream;
use crate::assert::{Result, refused};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, FOREVER, Fixture};
use crate::model::{Model, Op};

cases!(IO;
    gpu_memory_without_a_stream_is_refused,
    a_null_stream_is_refused,
    a_pointer_of_the_wrong_kind_is_refused,
    a_missing_gpu_is_refused,
    the_callers_own_memory_and_stream_work,
);

fn gpu_memory_without_a_stream_is_refused(f: &Fixture) -> Result {
    for kind in [Device, Managed] {
        let model = Model::pair(f, kind, BLOCK)?;
        let write = model.requests(&[Op::write(0, 0, BLOCK)]);
        refused("`submit`", f.runtime.submit(&write), Code::Unsupported)?;
        refused("`run`", f.runtime.run(&write), Code::Unsupported)?;
        refused("`try_submit`", f.runtime.try_submit(&write)?.states.remove(0), Code::Unsupported)?;
        model.verify()?;
    }
    refused("viewing device memory", f.runtime.allocate(1, Device)?.bytes(), Code::Unsupported)
}

fn a_null_stream_is_refused(f: &Fixture) -> Result {
    // SAFETY: null is allowed.
    let stream = unsafe { f.runtime.stream_from_raw(std::ptr::null_mut()) };
    refused("a null stream", stream, Code::InvalidArgument)
}

/// Registers `memory`, less its first `skip` bytes, as if the application had allocated it.
fn adopt(f: &Fixture, memory: Memory, skip: usize, kind: MemoryKind) -> tutti::Result<Memory> {
    let (address, length) = (memory.as_ptr().wrapping_add(skip), memory.len() - skip);
    // SAFETY: the owner keeps the range mapped, and nothing else can use it any more.
    unsafe { f.runtime.register_raw(address, length, kind, memory) }
}

fn a_pointer_of_the_wrong_kind_is_refused(f: &Fixture) -> Result {
    for (real, claimed) in [(Host, Device), (Host, Managed), (Device, Host), (Device, Managed)] {
        let registered = adopt(f, f.runtime.allocate(BLOCK, real)?, 0, claimed);
        refused(&format!("{real:?} memory as {claimed:?}"), registered, Code::InvalidArgument)?;
    }
    Ok(())
}

fn a_missing_gpu_is_refused(f: &Fixture) -> Result {
    f.runtime.shutdown(FOREVER)?;
    refused("GPU 999", StorageRuntime::new(&f.setup.spec.clone().accel_id(999)), Code::NotFound)
}

fn the_callers_own_memory_and_stream_work(f: &Fixture) -> Result {
    const CU_STREAM_LEGACY: usize = 1;
    let mut model = Model::new(f, &[8 * BLOCK], &[])?;
    model.memories.push(adopt(f, f.runtime.allocate(8 * BLOCK + 3, Device)?, 3, Device)?);
    model.memory_bytes.push(vec![0; 8 * BLOCK]);
    let app = AppStream::new(f)?;
    for raw in [app.stream.as_raw(), std::ptr::without_provenance_mut(CU_STREAM_LEGACY)] {
        // SAFETY: `app`'s stream outlives this one, and the default stream is never destroyed.
        let stream = unsafe { f.runtime.stream_from_raw(raw) }?;
        model.randomize_memory()?;
        let ops = [Op::write(1, 0, 3 * BLOCK), Op::read(4 * BLOCK, 4 * BLOCK, 4 * BLOCK)];
        model.run_and_verify(Some(&stream), &ops)?;
        stream.synchronize()?;
    }
    Ok(())
}
