//! Runs `tutti-seal` as a provider would, and compares its files with the reference's.
//!
//! `vectors.json` was made with filecoin-proofs 19.1.0. With `TUTTI_TEST_SEAL_ALL=1`, every batch of
//! it runs on every engine and device, at every batch size.

mod backends;
mod faults;
mod jobs;
mod known_answers;
mod outputs;
mod sandbox;
mod vectors;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

/// What a test panics with if this machine cannot run it.
pub(crate) struct Skipped(pub(crate) String);

pub(crate) fn skip(reason: impl Into<String>) -> ! {
    std::panic::resume_unwind(Box::new(Skipped(reason.into())))
}

fn trial(name: String, test: impl FnOnce() + Send + std::panic::UnwindSafe + 'static) -> Trial {
    Trial::ignorable_test(name, move || {
        match std::panic::catch_unwind(test).map_err(|panic| panic.downcast::<Skipped>()) {
            Ok(()) => Ok(Completion::Completed),
            Err(Ok(skipped)) => Ok(Completion::ignored_with(skipped.0)),
            Err(Err(panic)) => std::panic::resume_unwind(panic),
        }
    })
}

macro_rules! trials {
    ($($module:ident::$test:ident),* $(,)?) => {
        vec![$(trial(concat!(stringify!($module), "::", stringify!($test)).into(), $module::$test)),*]
    };
}

fn main() -> ExitCode {
    let mut trials = trials![
        known_answers::graphs_have_the_references_parents,
        known_answers::every_kernel_agrees_with_plain_sha256,
        known_answers::the_gpu_agrees_with_the_cpu_on_extreme_inputs,
        known_answers::t_aux_and_cids_are_the_references,
        known_answers::workers_and_coordinators_in_any_number_agree,
        backends::raw_drives_hold_two_pipelines,
        backends::raw_drives_keep_other_data_and_other_jobs,
        backends::striped_erasure_and_memory_backends_hold_layers,
        backends::too_little_space_is_found_before_the_work,
        backends::too_little_space_is_found_before_the_data_is_read,
        backends::a_bind_mount_inside_the_output_is_refused,
        faults::kills_at_random_end_in_the_same_bytes,
        faults::a_damaged_or_misplaced_page_is_an_error_and_then_recomputed,
        faults::a_damaged_graph_is_repaired,
        faults::version_1_of_the_layers_and_the_graph_resumes,
        faults::unknown_versions_are_refused_untouched,
        faults::data_that_changes_is_never_sealed,
        faults::a_run_that_cannot_finish_is_refused_at_once,
        outputs::a_second_run_reports_the_same_and_changes_nothing,
        outputs::another_sectors_files_are_never_replaced,
        outputs::sectors_may_be_moved_and_their_data_deleted_before_the_job_ends,
        outputs::a_kill_between_the_two_renames_is_undone,
        outputs::two_runs_cannot_seal_one_sector,
        jobs::a_providers_spelling_gives_the_same_sector,
        jobs::data_may_be_short_or_already_padded,
        jobs::a_bad_job_is_refused_by_its_cause,
        jobs::the_guides_commands_run,
    ];
    trials.extend(known_answers::cases().map(|(name, case)| trial(name, move || case.run())));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
