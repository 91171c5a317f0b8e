//! Requests that need no staging where the backend allows, and must look the same either way.

use tutti::MemoryKind::Device;
use tutti::{Capability, Code};

use super::device::Lane;
use crate::case::{IO, cases};
use crate::fault::{Checked, equal, refused};
use crate::fixture::{BLOCK, Fixture, MIB};
use crate::model::{Model, Move};

cases!(IO;
    declared_shortcuts_are_taken,
    strided_and_paged_requests_move_each_block,
    a_used_object_can_be_discarded_and_resized[DISCARD, RESIZE],
    a_second_handle_cannot_resize_a_mapped_object_in_use[MAPPED, RESIZE],
);

const SIZE: usize = 4 * MIB;

fn declared_shortcuts_are_taken(f: &Fixture) -> Checked {
    let (mut model, lane) = (Model::pair(f, Device, SIZE)?, Lane::new(f)?);
    let aligned = [Move::read(0, MIB, MIB), Move::write(2 * MIB, 0, MIB)];
    let staged =
        [Move::read(MIB + 1, 2 * MIB, 999), Move::read(3 * MIB, 3 * MIB, BLOCK).with_checksum()];
    model.perform(Some(&lane.stream), &[aligned, staged].concat())?;
    let has_shortcut = f.supports(Capability::MAPPED) || f.supports(Capability::DEVICE_MEMORY);
    equal(
        "unstaged bytes",
        f.statistics()?.unstaged_bytes,
        u64::from(has_shortcut) * 2 * MIB as u64,
    )
}

fn strided_and_paged_requests_move_each_block(f: &Fixture) -> Checked {
    crate::host::strided_and_paged(f, Device, Some(&Lane::new(f)?.stream))
}

fn a_used_object_can_be_discarded_and_resized(f: &Fixture) -> Checked {
    let (mut model, lane) = (Model::pair(f, Device, SIZE)?, Lane::new(f)?);
    let other = f.runtime.open(model.targets[0].uri())?;
    model.perform(Some(&lane.stream), &[Move::read(0, 0, SIZE)])?;
    other.discard(5, 3 * MIB as u64)?;
    model.objects[0][5..][..3 * MIB].fill(0);
    model.perform(Some(&lane.stream), &[Move::read(0, 0, SIZE)])?;
    for size in [5 * SIZE, 2 * MIB] {
        other.resize(size as u64)?;
        model.objects[0].resize(size, 0);
        model.scramble()?;
        model.perform(
            Some(&lane.stream),
            &[Move::write(size - MIB, 0, MIB), Move::read(0, MIB, MIB)],
        )?;
    }
    Ok(())
}

fn a_second_handle_cannot_resize_a_mapped_object_in_use(f: &Fixture) -> Checked {
    let (mut model, lane) = (Model::pair(f, Device, SIZE)?, Lane::new(f)?);
    let (other, write) = (f.runtime.open(model.targets[0].uri())?, [Move::write(0, 0, SIZE)]);
    model.perform(Some(&lane.stream), &write)?;
    model.scramble()?;
    let stall = lane.stall()?;
    let batch = lane.submit(&model, &write)?;
    stall.meanwhile(|| refused("a resize", other.resize(2 * SIZE as u64), Code::Busy))?;
    model.settle(&write, &batch.wait())?;
    model.verify()
}
