//! Kills a process in mid-write, deletes K drives, and checks that all that it flushed is there.
//!
//! `TUTTI_TEST_KILLS` sets how often (default 25). The set is rebuilt and used again each time.

#[path = "local_support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::ops::{ControlFlow, Range};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use fastrand::Rng;
use libtest_mimic::{Arguments, Trial};
use support::*;
use tutti::{Maintenance, StorageRuntime};
use tutti_tests::{Store, erasure, spec};

const CHILD: &str = "--child";
const URI: &str = "ec://a";
const SIZE: usize = 6 << 20;
const PARITY: usize = 2;
const UNIT: u64 = 16 << 10;

enum Step {
    Write(Range<usize>, u64),
    /// Turns rows into holes, so that later writes to them bypass the log.
    Discard(Range<usize>),
}

impl Step {
    fn apply(&self, bytes: &mut [u8]) {
        match self {
            Self::Write(range, seed) => Rng::with_seed(*seed).fill(&mut bytes[range.clone()]),
            Self::Discard(range) => bytes[range.clone()].fill(0),
        }
    }
}

/// What the child does between one flush and the next.
fn steps(kill: u64, flush: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(kill << 32 | flush);
    let count = rng.u8(1..6);
    let step = |_| {
        let longest = rng.choice([100, 20_000, 2 << 20]).unwrap();
        let start = rng.usize(..SIZE);
        let range = start..SIZE.min(start + rng.usize(1..longest));
        if rng.u8(..5) == 0 { Step::Discard(range) } else { Step::Write(range, rng.u64(..)) }
    };
    (0..count).map(step).collect()
}

/// Prints a line when it is ready, and after each flush.
fn child(kill: u64, drives: &[String]) -> ! {
    let runtime = StorageRuntime::new(&erasure(spec(), drives, PARITY, UNIT)).unwrap();
    let mut target = runtime.open(URI).unwrap();
    for flush in 0.. {
        println!();
        for step in steps(kill, flush) {
            match step {
                Step::Write(at, seed) => {
                    write(&runtime, &target, at.start as u64, &noise(seed, at.len()))
                }
                Step::Discard(at) => target.discard(at.start as u64, at.len() as u64),
            }
            .unwrap();
        }
        target.flush().unwrap();
        if flush % 3 == 2 {
            // Closing empties the log.
            drop(target);
            target = runtime.open(URI).unwrap();
        }
    }
    unreachable!()
}

/// Returns how many flushes the child has reported.
fn kill_a_writer(store: &Store, kill: u64, rng: &mut Rng) -> u64 {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([CHILD, &kill.to_string()]).args(&store.drives).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let awaited = lines.by_ref().take(rng.usize(1..5)).count();
    std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None, "the child failed");
    (awaited + lines.count() - 1) as u64
}

fn flushed_bytes_survive() {
    let kills = std::env::var("TUTTI_TEST_KILLS").map_or(25, |text| text.parse().unwrap());
    let (store, mut rng) = (Store::erasure(4, PARITY, UNIT), Rng::with_seed(1));
    let mut bytes = vec![0; SIZE];
    drop(store.start().create(URI, SIZE as u64).unwrap());
    for kill in 0..kills {
        let flushes = kill_a_writer(&store, kill, &mut rng);
        let lost = rng.choose_multiple(store.drives.iter().cloned(), PARITY);
        lost.iter().for_each(|drive| std::fs::remove_dir_all(drive).unwrap());
        let runtime = store.start();
        let found = get(&runtime, URI).unwrap();

        (0..flushes).flat_map(|flush| steps(kill, flush)).for_each(|step| step.apply(&mut bytes));
        // A byte may also be as any write since the last flush left it.
        let mut unexplained: Vec<_> = (0..SIZE).filter(|&at| found[at] != bytes[at]).collect();
        for step in steps(kill, flushes) {
            step.apply(&mut bytes);
            unexplained.retain(|&at| found[at] != bytes[at]);
        }
        assert_eq!(unexplained.first(), None, "a wrong byte after kill {kill}");
        bytes = found;

        lost.iter().for_each(|drive| std::fs::create_dir(drive).unwrap());
        runtime.maintain("ec", &Maintenance::Replace(lost), |_| ControlFlow::Continue(())).unwrap();
        assert!(runtime.health("ec").unwrap().is_healthy());
    }
}

fn main() -> ExitCode {
    if let [_, flag, kill, drives @ ..] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == CHILD
    {
        child(kill.parse().unwrap(), drives);
    }
    let trial = Trial::test("flushed_bytes_survive_a_kill_and_the_loss_of_k_drives", || {
        flushed_bytes_survive();
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code()
}
