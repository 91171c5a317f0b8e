//! Batches that the GPU starts by itself: prepared, in graphs, and listed by kernels.
#![allow(unsafe_code)]

use tutti::MemoryKind::{Device, Host, Pinned};
use tutti::{Code, Direction, ListEntry, Memory, Prepared};

use super::app::AppStream;
use crate::assert::{Result, Stop, equal, refused, same_bytes};
use crate::case::{IO, cases};
use crate::fixture::{BLOCK, FOREVER, Fixture, MIB, join};
use crate::model::{Model, Op, contents};

cases!(IO;
    each_launch_of_a_prepared_batch_runs_it,
    each_replay_of_a_graph_stores_and_loads_new_bytes,
    a_graph_outlives_its_batch_and_its_runtime,
    launches_at_the_same_time_succeed_or_are_busy,
    a_kernel_writes_the_requests_and_bad_ones_fail_alone,
    a_submission_cannot_be_captured,
    memory_comes_and_goes_beside_a_capture,
);

const SIZE: usize = 2 * MIB;

fn memory_comes_and_goes_beside_a_capture(f: &Fixture) -> Result {
    let (model, app) = (Model::new(f, &[], &[(Device, SIZE); 2])?, AppStream::new(f)?);
    let churn = || {
        drop(f.runtime.allocate(SIZE, Pinned)?);
        f.runtime.allocate(SIZE, Device)?.copy_to(0, &mut [1; BLOCK])
    };
    let graph = app.capture(|| {
        app.copy(&model.memories[0], &model.memories[1])?;
        Ok(std::thread::scope(|scope| join(scope.spawn(churn)))?)
    })?;
    app.replay(&graph)?;
    app.stream.synchronize()?;
    same_bytes("the graph's copy", &contents(&model.memories[1])?, &model.memory_bytes[0])
}

fn each_launch_of_a_prepared_batch_runs_it(f: &Fixture) -> Result {
    let (mut model, app) = (Model::pair(f, Device, SIZE)?, AppStream::new(f)?);
    let ops = [Op::read(3, 5, MIB).with_checksum(), Op::read(SIZE - BLOCK, SIZE - BLOCK, BLOCK)];
    let prepared = f.runtime.prepare(&model.requests(&ops))?;
    for run in 0..3 {
        model.object_bytes[0] = f.random_bytes(SIZE);
        f.write(&model.targets[0], 0, &model.object_bytes[0])?;
        prepared.launch(&app.stream)?;
        model.apply_outcome(&ops, &prepared.wait(run, FOREVER)?)?;
    }
    equal("the number of runs", prepared.runs(), 3)?;
    refused("a run that has not begun", prepared.wait(3, Default::default()), Code::Timeout)?;
    // This launch is still waiting behind the slow kernel when the batch is closed.
    model.memory_bytes[0] = app.fill(&model.memories[0], 1)?;
    app.stall()?;
    prepared.launch(&app.stream)?;
    prepared.close(FOREVER)?;
    ops.iter().for_each(|op| _ = model.apply(op));
    model.verify()
}

fn each_replay_of_a_graph_stores_and_loads_new_bytes(f: &Fixture) -> Result {
    const REPLAYS: u64 = 20;
    let (mut model, app) = (Model::new(f, &[SIZE], &[(Device, SIZE); 4])?, AppStream::new(f)?);
    let [input, stored, loaded, output] = &model.memories[..] else { unreachable!() };
    let store = f.runtime.prepare(&[model.request(&Op::write(0, 0, SIZE).memory(1))])?;
    let load = f.runtime.prepare(&[model.request(&Op::read(0, 0, SIZE).memory(2))])?;
    let graph = app.capture(|| {
        app.copy(input, stored)?;
        store.launch(&app.stream).and_then(|()| load.launch(&app.stream))?;
        app.copy(loaded, output)
    })?;
    equal("runs made by the capture", store.runs(), 0)?;
    let mut bytes = Vec::new();
    for replay in 0..REPLAYS {
        bytes = app.fill(input, replay)?;
        app.replay(&graph)?;
        // Check only every fourth replay, so that the others run back to back with no host wait.
        if replay % 4 == 3 {
            app.stream.synchronize()?;
            same_bytes(format_args!("the output of replay {replay}"), &contents(output)?, &bytes)?;
        }
    }
    for batch in [store, load] {
        (0..REPLAYS).try_for_each(|run| batch.wait(run, FOREVER)?.status())?;
        batch.close(FOREVER)?;
    }
    model.memory_bytes.fill(bytes.clone());
    model.object_bytes.fill(bytes);
    model.verify()
}

fn a_graph_outlives_its_batch_and_its_runtime(f: &Fixture) -> Result {
    let (mut model, app) = (Model::pair(f, Device, SIZE)?, AppStream::new(f)?);
    let statuses = f.runtime.allocate(16, Device)?;
    let read = model.request(&Op::read(0, 0, SIZE));
    let (closed, kept) = (f.runtime.prepare(&[read])?, f.runtime.prepare(&[read])?);
    let graph = app.capture(|| {
        for (at, batch) in [(0, &closed), (8, &kept)] {
            batch.launch(&app.stream)?;
            let (from, to) = (batch.device_status().cast(), statuses.as_ptr().wrapping_add(at));
            // SAFETY: the graph keeps the two statuses, and `statuses` outlives every replay.
            unsafe { app.kernels.copy(&app.stream, from, to, 8) }?;
        }
        Ok(())
    })?;
    let replay = || {
        app.replay(&graph)?;
        app.read_words(&statuses, 4)
    };
    equal("the statuses", replay()?, vec![0; 4])?;
    let gone = Code::NotReady as u32;
    closed.close(FOREVER)?;
    equal("the statuses after one was closed", replay()?, vec![gone, gone, 0, 0])?;
    f.runtime.shutdown(FOREVER)?;
    refused("a launch after the shutdown", kept.launch(&app.stream), Code::NotReady)?;
    drop(kept);
    model.randomize_memory()?;
    equal("the statuses after the shutdown", replay()?, vec![gone; 4])?;
    same_bytes("the memory", &contents(&model.memories[0])?, &model.memory_bytes[0])
}

fn launches_at_the_same_time_succeed_or_are_busy(f: &Fixture) -> Result {
    const LAUNCHES: u64 = 40;
    let (mut model, apps) =
        (Model::pair(f, Device, 4 * SIZE)?, [AppStream::new(f)?, AppStream::new(f)?]);
    let read = [Op::read(0, 0, 4 * SIZE)];
    let prepared = f.runtime.prepare(&model.requests(&read))?;
    (0..LAUNCHES).try_for_each(|run| prepared.launch(&apps[run as usize % 2].stream))?;
    for run in 0..LAUNCHES {
        if let refusal @ Err(_) = prepared.wait(run, FOREVER)?.status() {
            refused("a run beside another", refusal, Code::Busy)?;
        }
    }
    apps.iter().try_for_each(|app| app.stream.synchronize())?;
    model.memory_bytes[0] = apps[0].fill(&model.memories[0], 1)?;
    prepared.launch(&apps[0].stream)?;
    model.apply_outcome(&read, &prepared.wait(LAUNCHES, FOREVER)?)?;
    prepared.close(FOREVER)?;
    model.verify()
}

fn list_entry(op: &Op) -> ListEntry {
    ListEntry {
        offset: op.offset as u64,
        at: op.at as u64,
        length: op.length as u64,
        target: op.object as u32,
        memory: op.memory as u16,
        write: (op.direction == Direction::Write).into(),
    }
}

/// Copies a request list to `source`, from which a kernel copies it to the prepared list.
fn upload_list(source: &mut Memory, count: usize, entries: &[ListEntry]) -> Result {
    let words = entries.iter().flat_map(|entry| {
        let rest =
            u64::from(entry.target) | u64::from(entry.memory) << 32 | u64::from(entry.write) << 48;
        [entry.offset, entry.at, entry.length, rest]
    });
    let bytes: Vec<_> =
        [count as u64].into_iter().chain(words).flat_map(u64::to_le_bytes).collect();
    Ok(source.copy_from(0, &bytes)?)
}

fn a_kernel_writes_the_requests_and_bad_ones_fail_alone(f: &Fixture) -> Result {
    const CAPACITY: usize = 300;
    let mut model = Model::new(f, &[SIZE, SIZE / 4], &[(Device, SIZE), (Host, SIZE)])?;
    let (app, mut rng) = (AppStream::new(f)?, f.rng());
    let mut source = f.runtime.allocate(8 + CAPACITY * size_of::<ListEntry>(), Device)?;
    let statuses = f.runtime.allocate(4 * (1 + CAPACITY), Device)?;
    let (targets, memories) = (Vec::from_iter(&model.targets), Vec::from_iter(&model.memories));
    let list: Prepared = f.runtime.prepare_list(&targets, &memories, CAPACITY)?;
    let address = list.device_list().ok_or_else(|| Stop::failed("a list has no address"))?;
    let graph = app.capture(|| {
        // SAFETY: the graph keeps the list and its statuses, and both memories outlive its replays.
        unsafe {
            app.kernels.copy(&app.stream, source.as_ptr(), address.cast(), source.len())?;
            list.launch(&app.stream)?;
            let from = list.device_status().cast();
            Ok(app.kernels.copy(&app.stream, from, statuses.as_ptr(), statuses.len())?)
        }
    })?;
    let good = list_entry(&Op::write(0, 0, BLOCK));
    let bad = [
        (ListEntry { offset: SIZE as u64 - 1, ..good }, Code::OutOfRange as u32),
        (ListEntry { at: u64::MAX - 5, ..good }, Code::OutOfRange as u32),
        (ListEntry { length: 1 << 40, ..good }, Code::OutOfRange as u32),
        (ListEntry { target: 2, ..good }, Code::InvalidArgument as u32),
        (ListEntry { memory: 2, ..good }, Code::InvalidArgument as u32),
        (ListEntry { write: 2, ..good }, Code::InvalidArgument as u32),
        (ListEntry { length: 0, target: 9, ..good }, 0),
    ];
    for run in 0..5 {
        let op = |number: usize| {
            let direction = if rng.bool() { Direction::Read } else { Direction::Write };
            let (start, skew) = (number * 2048, rng.usize(..2) * rng.usize(..40));
            let op = Op::new(direction, start, 2 * start + skew, rng.usize(1..=2048));
            op.object(rng.usize(..2)).memory(rng.usize(..2))
        };
        let ops: Vec<_> = (0..50 * run).map(op).collect();
        let entries: Vec<_> =
            bad.iter().map(|bad| bad.0).chain(ops.iter().map(list_entry)).collect();
        upload_list(&mut source, entries.len(), &entries)?;
        app.replay(&graph)?;
        let mut expected = vec![bad[0].1];
        expected.extend(bad.iter().map(|bad| bad.1).chain(ops.iter().map(|_| 0)));
        equal("the statuses", app.read_words(&statuses, expected.len())?, expected)?;
        let outcome = list.wait(run as u64, FOREVER)?;
        equal("the number of results", outcome.results().len(), entries.len())?;
        equal("the number of failures", outcome.failures().len(), 6)?;
        ops.iter().for_each(|op| _ = model.apply(op));
    }
    upload_list(&mut source, CAPACITY + 1, &[good])?;
    app.replay(&graph)?;
    refused("a count past the capacity", list.wait(5, FOREVER)?.status(), Code::OutOfRange)?;
    app.stream.synchronize()?;
    list.close(FOREVER)?;
    model.verify()
}

fn a_submission_cannot_be_captured(f: &Fixture) -> Result {
    let (model, app) = (Model::pair(f, Device, BLOCK)?, AppStream::new(f)?);
    let read = model.requests(&[Op::read(0, 0, BLOCK)]);
    app.capture(|| {
        refused("a submission", f.runtime.submit_on(&app.stream, &read), Code::Unsupported)
    })?;
    model.verify()
}
