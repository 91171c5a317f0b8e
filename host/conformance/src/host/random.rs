//! Seeded comparisons with the in-memory model.

use fastrand::Rng;
use tutti::{Capability, MemoryKind::Host};

use crate::assert::Result;
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, Fixture, KIB, MIB};
use crate::model::Model;
use crate::random::{compare, random_offset};

cases!(IO; unaligned_batches_match_a_model, batches_between_other_changes_match_a_model);

fn unaligned_batches_match_a_model(f: &Fixture) -> Result {
    let sizes = [MIB + 70 * KIB + 13, 3 * BLOCK - 1, 64 * KIB];
    let mut model = Model::new(f, &sizes, &[(Host, MIB), (Host, 100 * KIB + 1)])?;
    compare(&mut model, &mut f.rng(), None, 40, |_, _| Ok(()))
}

fn batches_between_other_changes_match_a_model(f: &Fixture) -> Result {
    let mut model = Model::new(f, &[300 * KIB + 1, 5 * BLOCK], &[(Host, 400 * KIB)])?;
    compare(&mut model, &mut f.rng(), None, 40, change)
}

/// Resizes, discards from or reopens an object, as far as the backend can.
fn change(model: &mut Model<'_>, rng: &mut Rng) -> Result {
    let (f, index) = (model.fixture, rng.usize(..model.targets.len()));
    let (target, bytes) = (&mut model.targets[index], &mut model.object_bytes[index]);
    match rng.u8(..3) {
        0 if f.supports(Capability::RESIZE) => {
            bytes.resize(random_offset(rng, 700 * KIB), 0);
            target.resize(bytes.len() as u64)?;
        }
        1 if f.supports(Capability::DISCARD) => {
            let offset = random_offset(rng, bytes.len());
            let length = random_offset(rng, bytes.len() - offset);
            bytes[offset..][..length].fill(0);
            target.discard(offset as u64, length as u64)?;
        }
        _ => *target = f.runtime.open(target.uri())?,
    }
    model.randomize_memory()
}
