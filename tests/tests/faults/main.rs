//! Backends on a machine that refuses or breaks something. Each case runs in a child process, with a
//! temporary directory of its own, and must end with right bytes or a clear error.

mod access;
mod child;
mod drives;
mod large;
mod local;
mod process;
mod sandbox;
#[path = "../local_support/mod.rs"]
mod support;

use std::path::Path;
use std::sync::Mutex;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use tutti_tests::{Standard, Store};

/// Makes a backend. It is a function, so that a case can restrict its process first.
type MakeStore = fn() -> Store;
type Case = (String, Box<dyn Fn()>);

const BACKENDS: [Standard; 5] = [
    ("memfs", Store::memfs),
    ("local", || Store::local("auto")),
    ("local_threads", || Store::local("threads")),
    ("striped", || Store::striped(3, 64 << 10)),
    ("erasure", || Store::erasure(2, 1, 64 << 10)),
];

macro_rules! named {
    ($kind:ty; $($case:path),+ $(,)?) => { [$((stringify!($case), $case as $kind)),+] };
}

fn cases() -> Vec<Case> {
    let everywhere = named![fn(MakeStore);
        process::signals_interrupt_nothing,
        process::with_64_descriptors,
        process::as_a_user_with_64_kib_of_memlock,
        process::without_io_uring,
        process::without_o_direct,
        process::dropped_with_io_in_flight,
        process::exit_with_io_in_flight,
        large::offsets_beyond_4_gib,
        large::a_3_gib_buffer,
        drives::full,
    ];
    let on_drives = named![fn(MakeStore);
        drives::failing_calls,
        drives::a_device_that_dies,
        drives::truncated_under_a_reader,
        drives::space_is_reserved_without_fallocate,
        drives::cloned_on_xfs,
        drives::with_large_sectors,
        access::new_files_follow_their_directory_and_not_the_umask,
        access::old_files_lose_world_access_unless_they_are_the_users,
        access::a_second_user_needs_the_directorys_group,
        access::group_rights_go_to_no_other_group,
    ];
    let local_only = named![fn(&Path);
        local::a_file_that_xfs_has_cloned_is_still_itself,
        local::without_io_uring_threads_are_used,
        local::without_o_direct_the_page_cache_is_used,
        local::with_little_memlock_buffers_stay_unregistered,
        local::buffers_are_registered_and_released,
        local::without_fallocate_files_still_grow_and_discard,
        local::with_few_descriptors_many_files_work,
        local::a_read_only_file_opens_for_reading,
        local::a_full_drive_leaves_no_file,
        local::a_failed_flush_stays_failed,
        local::a_failed_write_back_outlives_the_descriptor,
        local::a_short_write_is_never_success,
        access::created_directories_follow_their_parent,
    ];
    let mut cases = Vec::<Case>::new();
    for (backend, make) in BACKENDS {
        for &(name, case) in
            everywhere.iter().chain(on_drives.iter().filter(|_| backend != "memfs"))
        {
            cases.push((format!("{backend}::{name}"), Box::new(move || case(make))));
        }
    }
    for (name, case) in local_only {
        cases.push((name.into(), Box::new(move || case(&std::env::temp_dir()))));
    }
    cases
}

fn run_in_child(name: &str) -> Result<Completion, Failed> {
    static ONE_LARGE_CASE: Mutex<()> = Mutex::new(());
    let _guard = name.contains("large::").then(|| ONE_LARGE_CASE.lock());
    child::run(name)
}

fn main() {
    if let [_, flag, name] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == child::FLAG
    {
        sandbox::die_if_hung();
        return cases().iter().find(|case| case.0 == *name).unwrap().1();
    }
    let trial = |(name, _): Case| Trial::ignorable_test(name.clone(), move || run_in_child(&name));
    libtest_mimic::run(&Arguments::from_args(), cases().into_iter().map(trial).collect()).exit();
}
