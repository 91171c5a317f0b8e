//! Tests on the kernel's NVMe driver. They format drives, so they run only in the guests of
//! `scripts/test_nvme.sh`, and only on the drives that it has given their serial numbers.

mod daemon;
mod machine;
mod model;
mod passthrough;
mod polling;
mod power_cut;
mod raw;
mod remote;
#[path = "../local_support/mod.rs"]
mod support;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use machine::Skipped;

macro_rules! named {
    ($($module:ident::$test:ident),* $(,)?) => {
        [$((concat!(stringify!($module), "::", stringify!($test)), $module::$test as fn())),*]
    };
}

fn main() -> ExitCode {
    let first_boot = named![
        daemon::finds_mounts_and_serves_drives_for_passthrough,
        passthrough::commands_of_every_length_stay_inside_a_partition,
        passthrough::a_fragmented_file_verifies,
        passthrough::an_encrypted_file_is_refused,
        passthrough::xfs_works_and_its_shared_extents_are_refused,
        passthrough::files_without_plain_extents_are_refused,
        passthrough::a_moved_extent_stops_writes,
        passthrough::another_writer_and_another_runtime,
        passthrough::a_stale_mapped_page_is_never_written_back,
        passthrough::a_read_only_xfs_file_opens_twice,
        passthrough::the_wrong_device_is_refused,
        passthrough::evicted_descriptors_come_back,
        passthrough::names_change_with_one_descriptor_to_spare,
        polling::small_commands_are_polled_where_the_driver_allows,
        polling::a_drive_that_loses_its_poll_queues_still_works,
        power_cut::a_fetched_file_survives,
        raw::drives_in_use_are_refused_until_claimed,
        raw::targets_alone_and_striped_verify_on_every_engine,
        raw::blocks_may_straddle_pages_of_registered_memory,
        raw::a_discard_keeps_writes_beside_it,
        raw::a_read_only_drive_is_only_read,
        raw::an_error_status_fails_its_own_request,
        raw::benchmarks_have_a_row_per_drive,
        raw::a_removed_drive_fails_striping_and_not_erasure,
        remote::benchmarks_name_their_topology,
        remote::one_drive_under_two_names_is_refused,
        remote::erasure_outlives_a_target,
        raw::reboot_before,
    ];
    let second_boot = named![raw::reboot_after];
    let boot = std::env::var("TUTTI_GUEST_BOOT").ok();
    let tests = match boot.as_deref() {
        Some("1") => first_boot.to_vec(),
        Some("2") => second_boot.to_vec(),
        _ => [&first_boot[..], &second_boot].concat(),
    };
    let in_guest = boot.is_some();
    let trial = |(name, test): (&str, fn())| {
        Trial::ignorable_test(name, move || {
            if !in_guest {
                return Ok(Completion::ignored_with("needs a guest: run scripts/test_nvme.sh"));
            }
            machine::unmount_all();
            match std::panic::catch_unwind(test).map_err(|panic| panic.downcast::<Skipped>()) {
                Ok(()) => Ok(Completion::Completed),
                Err(Ok(skipped)) => Ok(Completion::ignored_with(skipped.0)),
                Err(Err(panic)) => std::panic::resume_unwind(panic),
            }
        })
    };
    libtest_mimic::run(&Arguments::from_args(), tests.into_iter().map(trial).collect()).exit_code()
}
