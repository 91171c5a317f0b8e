//! Health, scrubbing and rebuilding.
//!
//! `health` changes nothing, so its checks run on any backend. A scrub or a rebuild may rewrite
//! every object, so those checks run only on a healthy backend that holds no other objects. No
//! check replaces a drive.

use std::ops::ControlFlow;

use tutti::{Capability, Code, Maintenance, Progress, Target};

use crate::assert::{Result, ensure, equal, refused, skip};
use crate::case::cases;
use crate::fixture::{BLOCK, Fixture, MIB, join};

cases!(&[];
    what_is_undeclared_is_refused,
    health_names_its_drives[HEALTH],
    health_counts_new_objects_as_whole[HEALTH, CREATE, READ, WRITE],
    a_scrub_ends_and_changes_no_byte[SCRUB, CREATE, READ, WRITE],
    a_rebuild_ends_and_changes_no_byte[REBUILD, CREATE, READ, WRITE],
    a_stopped_scrub_can_run_again[SCRUB, CREATE, READ, WRITE],
    writes_during_a_scrub_survive[SCRUB, CREATE, READ, WRITE],
);

const SIZES: [usize; 3] = [MIB + 5, 3 * BLOCK, 0];

type Objects = Vec<(Target, Vec<u8>)>;

fn create_objects(f: &Fixture) -> Result<Objects> {
    let make = |size: usize| {
        let bytes = f.random_bytes(size);
        let target = f.object_with(&size.to_string(), &bytes)?;
        target.flush()?;
        Ok((target, bytes))
    };
    SIZES.into_iter().map(make).collect()
}

fn verify(f: &Fixture, objects: &Objects) -> Result {
    objects.iter().try_for_each(|(target, bytes)| f.verify(target, bytes))
}

/// Skips the check unless the backend is empty and healthy, so that no user's data can change.
fn require_empty(f: &Fixture) -> Result {
    let scheme = &f.backend.scheme;
    let health = f.supports(Capability::HEALTH).then(|| f.runtime.health(scheme)).transpose()?;
    let listed = f.supports(Capability::LIST).then(|| f.runtime.list(&format!("{scheme}://")));
    let listed = listed.transpose()?.map(|objects| objects.len() as u64);
    match listed.max(health.as_ref().map(|health| health.objects)) {
        None => {
            skip("without `health` or `list`, the backend may hold objects that it would touch")
        }
        Some(1..) => skip("it would touch the backend's other objects; run it on empty drives"),
        Some(0) if health.is_some_and(|health| !health.is_healthy()) => {
            skip("it would touch a drive that has a problem; run it on healthy drives")
        }
        Some(0) => Ok(()),
    }
}

/// Runs `task` to its end, on drives that need no repair.
fn run_to_end(f: &Fixture, task: &Maintenance) -> Result {
    let (mut done, mut monotonic) = (0, Ok(()));
    let mut check = |progress: &Progress| {
        ensure!(progress.bytes_done >= done, "progress went back from {done}: {progress:?}");
        done = progress.bytes_done;
        Ok(())
    };
    let end = f.runtime.maintain(&f.backend.scheme, task, |progress| {
        monotonic = check(progress);
        if monotonic.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    monotonic?;
    equal("the objects that failed", end.failed_objects, Default::default())?;
    equal("the bytes repaired on healthy drives", end.bytes_repaired, 0)?;
    equal("the bytes done at the end", end.bytes_done, end.bytes_total)
}

fn what_is_undeclared_is_refused(f: &Fixture) -> Result {
    use Capability as C;
    let scheme = &f.backend.scheme;
    if [C::HEALTH, C::SCRUB, C::REBUILD].into_iter().all(|capability| f.supports(capability)) {
        return skip("the backend declares `health`, `scrub` and `rebuild`");
    }
    if !f.supports(C::HEALTH) {
        refused("the undeclared `health`", f.runtime.health(scheme), Code::Unsupported)?;
    }
    for (capability, task) in [
        (C::SCRUB, Maintenance::Scrub),
        (C::REBUILD, Maintenance::Rebuild),
        (C::REBUILD, Maintenance::Replace(Vec::new())),
    ] {
        if !f.supports(capability) {
            let result = f.runtime.maintain(scheme, &task, |_| ControlFlow::Break(()));
            refused(&format!("the undeclared `{capability}`"), result, Code::Unsupported)?;
        }
    }
    Ok(())
}

fn health_names_its_drives(f: &Fixture) -> Result {
    let health = f.runtime.health(&f.backend.scheme)?;
    for (index, drive) in health.drives.iter().enumerate() {
        let repeated = health.drives[..index].iter().any(|other| other.name == drive.name);
        ensure!(!drive.name.is_empty() && !repeated, "drive {index} has no name of its own");
    }
    ensure!(health.degraded_objects <= health.objects, "too many are degraded: {health:?}");
    Ok(())
}

fn health_counts_new_objects_as_whole(f: &Fixture) -> Result {
    let before = f.runtime.health(&f.backend.scheme)?;
    let objects = create_objects(f)?;
    let after = f.runtime.health(&f.backend.scheme)?;
    // Other programs may be making and removing objects too.
    ensure!(after.objects >= SIZES.len() as u64, "new objects are not counted: {after:?}");
    ensure!(after.is_healthy() || !before.is_healthy(), "new objects are not whole: {after:?}");
    verify(f, &objects)
}

fn changes_no_byte(f: &Fixture, task: &Maintenance) -> Result {
    require_empty(f)?;
    run_to_end(f, task).map_err(|stop| stop.during("with no objects"))?;
    let objects = create_objects(f)?;
    run_to_end(f, task)?;
    verify(f, &objects)
}

fn a_scrub_ends_and_changes_no_byte(f: &Fixture) -> Result {
    changes_no_byte(f, &Maintenance::Scrub)
}

fn a_rebuild_ends_and_changes_no_byte(f: &Fixture) -> Result {
    changes_no_byte(f, &Maintenance::Rebuild)
}

fn a_stopped_scrub_can_run_again(f: &Fixture) -> Result {
    require_empty(f)?;
    let objects = create_objects(f)?;
    let stop = |_: &Progress| ControlFlow::Break(());
    let first = f.runtime.maintain(&f.backend.scheme, &Maintenance::Scrub, stop)?;
    ensure!(first.bytes_total > 0, "the scrub found nothing to verify: {first:?}");
    verify(f, &objects)?;
    run_to_end(f, &Maintenance::Scrub)?;
    verify(f, &objects)
}

/// No byte is written twice, so a later write cannot hide one that the scrub undid.
fn writes_during_a_scrub_survive(f: &Fixture) -> Result {
    const PIECE: usize = BLOCK + 1;
    const PIECES: usize = 32;
    require_empty(f)?;
    let mut objects = create_objects(f)?;
    let (target, bytes) = &mut objects[0];
    bytes[..PIECES * PIECE].copy_from_slice(&f.random_bytes(PIECES * PIECE));
    let write = |n: usize| f.write(target, n * PIECE, &bytes[n * PIECE..][..PIECE]);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..PIECES).try_for_each(write));
        loop {
            run_to_end(f, &Maintenance::Scrub)?;
            if writer.is_finished() {
                return join(writer);
            }
        }
    })?;
    verify(f, &objects)
}
