//! Batches that the GPU starts by itself: prepared, in graphs, and listed by kernels.
#![allow(unsafe_code)]

use tutti::MemoryKind::{Device, Host, Pinned};
use tutti::{Code, Direction, ListEntry, Memory, Prepared};

use super::device::Lane;
use crate::case::{IO, cases};
use crate::fault::{Checked, Fault, equal, refused, same_bytes};
use crate::fixture::{BLOCK, FOREVER, Fixture, MIB};
use crate::model::{Model, Move};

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

fn memory_comes_and_goes_beside_a_capture(f: &Fixture) -> Checked {
    let (model, lane) = (Model::new(f, &[], &[(Device, SIZE); 2])?, Lane::new(f)?);
    let churn = || {
        drop(f.runtime.allocate(SIZE, Pinned)?);
        f.runtime.allocate(SIZE, Device)?.copy_to(0, &mut [1; BLOCK])
    };
    let graph = lane.capture(|| {
        lane.copy(&model.memories[0], &model.memories[1])?;
        Ok(std::thread::scope(|scope| scope.spawn(churn).join().expect("it does not panic"))?)
    })?;
    lane.replay(&graph)?;
    let mut seen = vec![0; SIZE];
    lane.stream.synchronize().and_then(|()| model.memories[1].copy_to(0, &mut seen))?;
    same_bytes("the graph's copy", &seen, &model.images[0])
}

fn each_launch_of_a_prepared_batch_runs_it(f: &Fixture) -> Checked {
    let (mut model, lane) = (Model::pair(f, Device, SIZE)?, Lane::new(f)?);
    let moves =
        [Move::read(3, 5, MIB).with_checksum(), Move::read(SIZE - BLOCK, SIZE - BLOCK, BLOCK)];
    let prepared = f.runtime.prepare(&model.requests(&moves))?;
    for run in 0..3 {
        model.objects[0] = f.noise(SIZE);
        f.write(&model.targets[0], 0, &model.objects[0])?;
        prepared.launch(&lane.stream)?;
        model.settle(&moves, &prepared.wait(run, FOREVER)?)?;
    }
    equal("the number of runs", prepared.runs(), 3)?;
    refused("a run that has not begun", prepared.wait(3, Default::default()), Code::Timeout)?;
    // This one is still behind the slow kernel when the batch is closed.
    model.images[0] = lane.fill(&model.memories[0], 1)?;
    lane.stall()?;
    prepared.launch(&lane.stream)?;
    prepared.close(FOREVER)?;
    moves.iter().for_each(|step| _ = model.apply(step));
    model.verify()
}

fn each_replay_of_a_graph_stores_and_loads_new_bytes(f: &Fixture) -> Checked {
    const REPLAYS: u64 = 20;
    let (mut model, lane) = (Model::new(f, &[SIZE], &[(Device, SIZE); 4])?, Lane::new(f)?);
    let [input, stored, loaded, output] = &model.memories[..] else { unreachable!() };
    let store = f.runtime.prepare(&[model.request(&Move::write(0, 0, SIZE).memory(1))])?;
    let load = f.runtime.prepare(&[model.request(&Move::read(0, 0, SIZE).memory(2))])?;
    let graph = lane.capture(|| {
        lane.copy(input, stored)?;
        store.launch(&lane.stream).and_then(|()| load.launch(&lane.stream))?;
        lane.copy(loaded, output)
    })?;
    equal("runs made by the capture", store.runs(), 0)?;
    let (mut bytes, mut seen) = (Vec::new(), vec![0; SIZE]);
    for replay in 0..REPLAYS {
        bytes = lane.fill(input, replay)?;
        lane.replay(&graph)?;
        // The others follow one another with no host wait.
        if replay % 4 == 3 {
            lane.stream.synchronize()?;
            output.copy_to(0, &mut seen)?;
            same_bytes(format_args!("the output of replay {replay}"), &seen, &bytes)?;
        }
    }
    for batch in [store, load] {
        (0..REPLAYS).try_for_each(|run| batch.wait(run, FOREVER)?.status())?;
        batch.close(FOREVER)?;
    }
    model.images.iter_mut().chain(&mut model.objects).for_each(|image| image.clone_from(&bytes));
    model.verify()
}

fn a_graph_outlives_its_batch_and_its_runtime(f: &Fixture) -> Checked {
    let (mut model, lane) = (Model::pair(f, Device, SIZE)?, Lane::new(f)?);
    let statuses = f.runtime.allocate(16, Device)?;
    let read = model.request(&Move::read(0, 0, SIZE));
    let (closed, kept) = (f.runtime.prepare(&[read])?, f.runtime.prepare(&[read])?);
    let graph = lane.capture(|| {
        for (at, batch) in [(0, &closed), (8, &kept)] {
            batch.launch(&lane.stream)?;
            // SAFETY: the graph keeps the two statuses, and `statuses` outlives every replay.
            unsafe {
                lane.kernels.copy(
                    &lane.stream,
                    batch.device_status().cast(),
                    statuses.as_ptr().add(at),
                    8,
                )
            }?;
        }
        Ok(())
    })?;
    let replay = || {
        lane.replay(&graph)?;
        lane.words(&statuses, 4)
    };
    equal("the statuses", replay()?, vec![0; 4])?;
    let gone = Code::NotReady as u32;
    closed.close(FOREVER)?;
    equal("the statuses after one was closed", replay()?, vec![gone, gone, 0, 0])?;
    f.runtime.shutdown(FOREVER)?;
    refused("a launch after the shutdown", kept.launch(&lane.stream), Code::NotReady)?;
    drop(kept);
    model.scramble()?;
    equal("the statuses after the shutdown", replay()?, vec![gone; 4])?;
    let mut found = vec![0; SIZE];
    model.memories[0].copy_to(0, &mut found)?;
    same_bytes("the memory", &found, &model.images[0])
}

fn launches_at_the_same_time_succeed_or_are_busy(f: &Fixture) -> Checked {
    const LAUNCHES: u64 = 40;
    let (mut model, lanes) = (Model::pair(f, Device, 4 * SIZE)?, [Lane::new(f)?, Lane::new(f)?]);
    let read = [Move::read(0, 0, 4 * SIZE)];
    let prepared = f.runtime.prepare(&model.requests(&read))?;
    (0..LAUNCHES).try_for_each(|run| prepared.launch(&lanes[run as usize % 2].stream))?;
    for run in 0..LAUNCHES {
        if let refusal @ Err(_) = prepared.wait(run, FOREVER)?.status() {
            refused("a run beside another", refusal, Code::Busy)?;
        }
    }
    lanes.iter().try_for_each(|lane| lane.stream.synchronize())?;
    model.images[0] = lanes[0].fill(&model.memories[0], 1)?;
    prepared.launch(&lanes[0].stream)?;
    model.settle(&read, &prepared.wait(LAUNCHES, FOREVER)?)?;
    prepared.close(FOREVER)?;
    model.verify()
}

fn entry(step: &Move) -> ListEntry {
    ListEntry {
        offset: step.offset as u64,
        at: step.at as u64,
        length: step.length as u64,
        target: step.object as u32,
        memory: step.memory as u16,
        write: (step.direction == Direction::Write).into(),
    }
}

/// Puts a list where a kernel will take it from.
fn stage(source: &mut Memory, count: usize, entries: &[ListEntry]) -> Checked {
    let words = entries.iter().flat_map(|entry| {
        let rest =
            u64::from(entry.target) | u64::from(entry.memory) << 32 | u64::from(entry.write) << 48;
        [entry.offset, entry.at, entry.length, rest]
    });
    let bytes: Vec<_> =
        [count as u64].into_iter().chain(words).flat_map(u64::to_le_bytes).collect();
    Ok(source.copy_from(0, &bytes)?)
}

fn a_kernel_writes_the_requests_and_bad_ones_fail_alone(f: &Fixture) -> Checked {
    const CAPACITY: usize = 300;
    let mut model = Model::new(f, &[SIZE, SIZE / 4], &[(Device, SIZE), (Host, SIZE)])?;
    let (lane, mut rng) = (Lane::new(f)?, f.rng());
    let mut source = f.runtime.allocate(8 + CAPACITY * size_of::<ListEntry>(), Device)?;
    let statuses = f.runtime.allocate(4 * (1 + CAPACITY), Device)?;
    let (targets, memories) = (Vec::from_iter(&model.targets), Vec::from_iter(&model.memories));
    let list: Prepared = f.runtime.prepare_list(&targets, &memories, CAPACITY)?;
    let address = list.device_list().ok_or_else(|| Fault::failed("a list has no address"))?;
    let graph = lane.capture(|| {
        // SAFETY: the graph keeps the list and its statuses, and both memories outlive its replays.
        unsafe {
            lane.kernels.copy(&lane.stream, source.as_ptr(), address.cast(), source.len())?;
            list.launch(&lane.stream)?;
            let from = list.device_status().cast();
            Ok(lane.kernels.copy(&lane.stream, from, statuses.as_ptr(), statuses.len())?)
        }
    })?;
    let good = entry(&Move::write(0, 0, BLOCK));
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
        let step = |number: usize| {
            let direction = if rng.bool() { Direction::Read } else { Direction::Write };
            let (start, skew) = (number * 2048, rng.usize(..2) * rng.usize(..40));
            let step = Move::new(direction, start, 2 * start + skew, rng.usize(1..=2048));
            step.object(rng.usize(..2)).memory(rng.usize(..2))
        };
        let moves: Vec<_> = (0..50 * run).map(step).collect();
        let entries: Vec<_> = bad.iter().map(|bad| bad.0).chain(moves.iter().map(entry)).collect();
        stage(&mut source, entries.len(), &entries)?;
        lane.replay(&graph)?;
        let mut expected = vec![bad[0].1];
        expected.extend(bad.iter().map(|bad| bad.1).chain(moves.iter().map(|_| 0)));
        equal("the statuses", lane.words(&statuses, expected.len())?, expected)?;
        let outcome = list.wait(run as u64, FOREVER)?;
        equal(
            "results and failures",
            (outcome.results().len(), outcome.failures().len()),
            (entries.len(), 6),
        )?;
        moves.iter().for_each(|step| _ = model.apply(step));
    }
    stage(&mut source, CAPACITY + 1, &[good])?;
    lane.replay(&graph)?;
    refused("a count past the capacity", list.wait(5, FOREVER)?.status(), Code::OutOfRange)?;
    lane.stream.synchronize()?;
    list.close(FOREVER)?;
    model.verify()
}

fn a_submission_cannot_be_captured(f: &Fixture) -> Checked {
    let (model, lane) = (Model::pair(f, Device, BLOCK)?, Lane::new(f)?);
    let read = model.requests(&[Move::read(0, 0, BLOCK)]);
    lane.capture(|| {
        refused("a submission", f.runtime.submit_on(&lane.stream, &read), Code::Unsupported)
    })?;
    model.verify()
}
