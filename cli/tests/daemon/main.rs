//! The real daemon, with real clients. Each test has its own daemon, on its own socket or port.

mod commands;
#[path = "../common/mod.rs"]
mod common;
mod leases;
mod mounts;
mod runtimes;
mod sandbox;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

/// The result of a test that may be unable to run here. The error is the reason for skipping it.
type MaySkip = Result<(), String>;

macro_rules! trials {
    ($($test:path),*; may_skip: $($skippable:path),*) => {
        vec![
            $(Trial::test(stringify!($test), || {
                $test();
                Ok(())
            }),)*
            $(Trial::ignorable_test(stringify!($skippable), || {
                Ok($skippable().map_or_else(Completion::ignored_with, |()| Completion::Completed))
            }),)*
        ]
    };
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Most of these tests are waiting for a timeout, and use no processor.
    arguments.test_threads.get_or_insert(4);
    let trials = trials![
        commands::devices_lists_tests_and_releases,
        commands::devices_reports_refusals_and_bad_usage,
        commands::a_daemon_that_cannot_start_says_why,
        commands::the_config_is_looked_for_in_the_usual_places,
        commands::a_signal_stops_the_daemon_and_notifies_systemd,
        commands::the_shipped_configs_work,
        commands::doctor_asks_the_daemon_that_the_config_names,
        leases::the_queue_budget_is_shared_and_grants_are_all_or_nothing,
        leases::a_killed_client_is_reaped,
        leases::a_stopped_client_is_reaped_and_notified,
        leases::a_stopped_daemon_revokes_nothing,
        leases::a_pid_with_another_start_time_loses_its_lease,
        leases::a_new_config_revokes_only_the_leases_it_breaks,
        runtimes::refusals_keep_their_code_and_cause,
        runtimes::an_unreachable_daemon_is_not_ready,
        runtimes::a_runtime_uses_no_more_queues_than_granted,
        runtimes::a_missing_drive_keeps_its_position,
        runtimes::a_revoked_lease_stops_new_work_only,
        runtimes::io_goes_on_while_the_daemon_is_killed_and_restarted,
        runtimes::two_processes_share_one_drive;
        may_skip:
        commands::a_stock_python_client_drives_every_rpc,
        leases::a_reused_pid_keeps_no_lease_alive,
        leases::only_its_user_or_root_releases_a_lease,
        mounts::a_drive_is_mounted_used_and_unmounted,
        mounts::a_stock_python_client_reads_the_pci_fields,
        mounts::a_busy_mount_names_its_holders_and_is_inherited,
        mounts::a_mount_of_another_device_is_refused
    ];
    libtest_mimic::run(&arguments, trials).exit_code()
}
