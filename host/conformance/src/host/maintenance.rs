//! Health, scrubbing and rebuilding.
//!
//! `health` changes nothing, so it is asked of any backend. A scrub or a rebuild may rewrite every
//! object, so they run only on a healthy backend that holds none but the check's own. No drive is
//! ever replaced.

use std::ops::ControlFlow;

use tutti::{Capability, Code, Maintenance, Progress, Target};

use crate::case::cases;
use crate::fault::{Checked, ensure, equal, refused, skip};
use crate::fixture::{BLOCK, Fixture, MIB};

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

fn objects(f: &Fixture) -> Checked<Objects> {
    let make = |size: usize| {
        let bytes = f.noise(size);
        let target = f.object_with(&size.to_string(), &bytes)?;
        target.flush()?;
        Ok((target, bytes))
    };
    SIZES.into_iter().map(make).collect()
}

fn verify(f: &Fixture, objects: &Objects) -> Checked {
    objects.iter().try_for_each(|(target, bytes)| f.expect(target, bytes))
}

/// Skips the check unless maintenance would find nothing of anyone else's to change.
fn require_empty(f: &Fixture) -> Checked {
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
fn complete(f: &Fixture, task: &Maintenance) -> Checked {
    let (mut done, mut sound) = (0, Ok(()));
    let mut step = |progress: &Progress| {
        ensure!(progress.bytes_done >= done, "progress went back from {done}: {progress:?}");
        done = progress.bytes_done;
        Ok(())
    };
    let end = f.runtime.maintain(&f.backend.scheme, task, |progress| {
        sound = step(progress);
        if sound.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    sound?;
    equal("the objects that failed", end.failed_objects, Default::default())?;
    equal("the bytes repaired on healthy drives", end.bytes_repaired, 0)?;
    equal("the bytes done at the end", end.bytes_done, end.bytes_total)
}

fn what_is_undeclared_is_refused(f: &Fixture) -> Checked {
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

fn health_names_its_drives(f: &Fixture) -> Checked {
    let health = f.runtime.health(&f.backend.scheme)?;
    for (index, drive) in health.drives.iter().enumerate() {
        let repeated = health.drives[..index].iter().any(|other| other.name == drive.name);
        ensure!(!drive.name.is_empty() && !repeated, "drive {index} has no name of its own");
    }
    ensure!(health.degraded_objects <= health.objects, "too many are degraded: {health:?}");
    Ok(())
}

fn health_counts_new_objects_as_whole(f: &Fixture) -> Checked {
    let before = f.runtime.health(&f.backend.scheme)?;
    let objects = objects(f)?;
    let after = f.runtime.health(&f.backend.scheme)?;
    // Other programs may be making and removing objects too.
    ensure!(after.objects >= SIZES.len() as u64, "new objects are not counted: {after:?}");
    ensure!(after.is_healthy() || !before.is_healthy(), "new objects are not whole: {after:?}");
    verify(f, &objects)
}

fn changes_no_byte(f: &Fixture, task: &Maintenance) -> Checked {
    require_empty(f)?;
    complete(f, task).map_err(|fault| fault.during("with no objects"))?;
    let objects = objects(f)?;
    complete(f, task)?;
    verify(f, &objects)
}

fn a_scrub_ends_and_changes_no_byte(f: &Fixture) -> Checked {
    changes_no_byte(f, &Maintenance::Scrub)
}

fn a_rebuild_ends_and_changes_no_byte(f: &Fixture) -> Checked {
    changes_no_byte(f, &Maintenance::Rebuild)
}

fn a_stopped_scrub_can_run_again(f: &Fixture) -> Checked {
    require_empty(f)?;
    let objects = objects(f)?;
    let stop = |_: &Progress| ControlFlow::Break(());
    let first = f.runtime.maintain(&f.backend.scheme, &Maintenance::Scrub, stop)?;
    ensure!(first.bytes_total > 0, "the scrub found nothing to verify: {first:?}");
    verify(f, &objects)?;
    complete(f, &Maintenance::Scrub)?;
    verify(f, &objects)
}

/// No byte is written twice, so a write that the scrub undoes stays lost.
fn writes_during_a_scrub_survive(f: &Fixture) -> Checked {
    const PIECE: usize = BLOCK + 1;
    const PIECES: usize = 32;
    require_empty(f)?;
    let mut objects = objects(f)?;
    let (target, bytes) = &mut objects[0];
    bytes[..PIECES * PIECE].copy_from_slice(&f.noise(PIECES * PIECE));
    let write = |n: usize| f.write(target, n * PIECE, &bytes[n * PIECE..][..PIECE]);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..PIECES).try_for_each(write));
        loop {
            complete(f, &Maintenance::Scrub)?;
            if writer.is_finished() {
                return writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        }
    })?;
    verify(f, &objects)
}
