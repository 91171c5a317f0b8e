//! Requests that some backends serve without staging. The results must be the same either way.

use tutti::MemoryKind::Device;
use tutti::{Capability, Code};

use super::app::AppStream;
use crate::assert::{Result, equal, refused};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, MIB};
use crate::model::{Model, Op};

cases!(IO;
    declared_shortcuts_are_taken,
    strided_and_paged_requests_move_each_block,
    a_used_object_can_be_discarded_and_resized[DISCARD, RESIZE],
    a_second_handle_cannot_resize_a_mapped_object_in_use[MAPPED, RESIZE],
);

const SIZE: usize = 4 * MIB;

fn declared_shortcuts_are_taken(f: &Fixture) -> Result {
    let (mut model, app) = (Model::pair(f, Device, SIZE)?, AppStream::new(f)?);
    let aligned = [Op::read(0, MIB, MIB), Op::write(2 * MIB, 0, MIB)];
    let staged =
        [Op::read(MIB + 1, 2 * MIB, 999), Op::read(3 * MIB, 3 * MIB, BLOCK).with_checksum()];
    model.run_and_verify(Some(&app.stream), &[aligned, staged].concat())?;
    let has_shortcut = f.supports(Capability::MAPPED) || f.supports(Capability::DEVICE_MEMORY);
    let expected = if has_shortcut { 2 * MIB as u64 } else { 0 };
    equal("unstaged bytes", f.statistics()?.unstaged_bytes, expected)
}

fn strided_and_paged_requests_move_each_block(f: &Fixture) -> Result {
    crate::host::blocks::strided_and_paged(f, Device, Some(&AppStream::new(f)?.stream))
}

fn a_used_object_can_be_discarded_and_resized(f: &Fixture) -> Result {
    let (mut model, app) = (Model::pair(f, Device, SIZE)?, AppStream::new(f)?);
    let other = f.runtime.open(model.targets[0].uri())?;
    model.run_and_verify(Some(&app.stream), &[Op::read(0, 0, SIZE)])?;
    other.discard(5, 3 * MIB as u64)?;
    model.object_bytes[0][5..][..3 * MIB].fill(0);
    model.run_and_verify(Some(&app.stream), &[Op::read(0, 0, SIZE)])?;
    for size in [5 * SIZE, 2 * MIB] {
        other.resize(size as u64)?;
        model.object_bytes[0].resize(size, 0);
        model.randomize_memory()?;
        let ops = [Op::write(size - MIB, 0, MIB), Op::read(0, MIB, MIB)];
        model.run_and_verify(Some(&app.stream), &ops)?;
    }
    Ok(())
}

fn a_second_handle_cannot_resize_a_mapped_object_in_use(f: &Fixture) -> Result {
    let (mut model, app) = (Model::pair(f, Device, SIZE)?, AppStream::new(f)?);
    let (other, write) = (f.runtime.open(model.targets[0].uri())?, [Op::write(0, 0, SIZE)]);
    model.run_and_verify(Some(&app.stream), &write)?;
    model.randomize_memory()?;
    let stall = app.stall()?;
    let batch = app.submit(&model, &write)?;
    stall.while_running(|| refused("a resize", other.resize(2 * SIZE as u64), Code::Busy))?;
    model.wait_and_verify(&write, &batch)
}
