//! A store that real processes share, on real filesystems. Each case runs in a child process with a
//! temporary directory of its own, and starts the processes that open the store.

#[path = "../faults/child.rs"]
mod child;
mod containers;
mod descriptors;
mod drives;
mod eviction;
mod handle;
mod kills;
mod model;
mod mounts;
mod paths;
mod peer;
#[path = "../faults/sandbox.rs"]
#[allow(dead_code)]
mod sandbox;
mod stops;
mod trap;
mod worker;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};
use rustix::process::Signal;

const MIB: u64 = 1 << 20;
/// How long a case waits for something that should take a few seconds at most.
const PATIENCE: Duration = Duration::from_secs(60);

/// A case is given the directories of the store.
type Case = (String, fn(&[PathBuf]), usize);

macro_rules! named {
    ($($case:path),+ $(,)?) => { [$((stringify!($case), $case as fn(&[PathBuf]))),+] };
}

fn cases() -> Vec<Case> {
    let anywhere = named![
        stops::a_put_that_never_ends_holds_up_no_other_for_good,
        stops::a_stopped_owner_costs_misses_and_keeps_its_lock,
        stops::a_stopped_writer_holds_up_no_other_for_good,
        kills::lose_nothing_flushed,
        kills::leave_no_stale_value_in_a_store_that_evicts,
        stops::a_stopped_writer_keeps_its_space_under_a_new_owner,
        stops::an_owners_forked_child_keeps_nobody_out,
        stops::a_stopped_reader_keeps_no_writer_out,
        containers::share_only_the_directories,
    ];
    let on_a_set = named![
        drives::one_freezes,
        drives::one_is_frozen_at_the_start,
        drives::one_is_frozen_while_an_owner_changes_nothing,
        drives::one_hangs_under_a_get,
        drives::one_fills,
        drives::one_is_full_at_the_start,
        drives::one_turns_read_only,
        drives::one_is_read_only_at_the_start,
        drives::one_is_unmounted,
        drives::one_is_unmounted_above_its_directory,
        drives::one_is_unmounted_at_the_start,
        drives::of_very_different_sizes_are_all_used,
        descriptors::running_out_for_a_moment_loses_nothing,
        descriptors::running_out_at_a_takeover_loses_nothing,
        descriptors::an_attached_writer_keeps_few,
        paths::a_drive_that_rejoined_at_another_keeps_its_values,
        paths::a_bare_mount_point_at_another_is_left_alone,
        paths::maintenance_leaves_a_stray_directory_alone,
    ];
    let mut cases = Vec::from(on_a_set.map(|(name, case)| (name.into(), case, 3)));
    let on_one = named![eviction::keeps_up_with_writers_in_a_small_store];
    cases.extend(on_one.map(|(name, case)| (name.into(), case, 1)));
    for (name, case) in anywhere {
        let sets = [("one_drive", 1), ("three_drives", 3)];
        cases.extend(sets.map(|(prefix, count)| (format!("{prefix}::{name}"), case, count)));
    }
    cases
}

/// This program, to be run in another role.
fn this_program(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(role);
    command
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 20));
    }
}

fn run_case(name: &str) {
    let (_, case, count) = cases().into_iter().find(|case| case.0 == name).unwrap();
    let directory = |number| std::env::temp_dir().join(format!("drive{number}"));
    let directories: Vec<_> = (0..count).map(directory).collect();
    directories.iter().for_each(|directory| std::fs::create_dir(directory).unwrap());
    sandbox::die_if_hung();
    case(&directories);
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let (role, rest) = (arguments.get(1).map_or("", String::as_str), arguments.get(2..));
    if [child::FLAG, peer::FLAG, worker::FLAG].contains(&role) {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    }
    match (role, rest) {
        (child::FLAG, Some([name])) => run_case(name),
        (peer::FLAG, _) => peer::serve(),
        (worker::FLAG, Some([job])) => worker::work(&serde_json::from_str(job).unwrap()),
        _ => {
            let trial =
                |(name, ..): Case| Trial::ignorable_test(name.clone(), move || child::run(&name));
            let mut arguments = Arguments::from_args();
            // Most cases spend their time waiting for one of the store's timeouts.
            arguments.test_threads.get_or_insert(8);
            libtest_mimic::run(&arguments, cases().into_iter().map(trial).collect()).exit();
        }
    }
}
