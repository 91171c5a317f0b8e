//! The conformance suite passes a correct backend, and fails each that is broken on purpose.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use serde_json::json;
use tutti::{Capability, Code, Direction, Spec};
use tutti_conformance::{Report, Suite, Verdict};
use tutti_sdk::Buffer;
use tutti_tests::scripted::{Hook, Script, serve};

fn suite(script: &Script) -> Suite {
    Suite::new(&script.add_to(Spec::new())).unwrap()
}

fn run(suite: &Suite, name: &str) -> Report {
    suite.run(suite.checks().iter().find(|check| check.name == name).expect("a check's name"))
}

/// Requires that the check `name` fails and cleans up, and gives its reason.
#[track_caller]
fn failure(script: &Script, name: &str) -> String {
    let Verdict::Failed(reason) = run(&suite(script), name).verdict else {
        panic!("{name} let a broken backend through");
    };
    assert!(script.objects().is_empty(), "{name} left objects behind");
    reason
}

#[test]
fn a_correct_backend_passes_and_its_objects_are_untouched() {
    let script = Script::new();
    // The tightest limits, which the standard backends do not exercise.
    script.limit(|limits| {
        (limits.queues, limits.batches_in_flight, limits.batch_requests) = (2, 1, 2);
    });
    script.put("tutti-conformance-mine", b"precious");
    let before = script.objects();
    let mut passed = 0;
    for report in suite(script).run_all() {
        passed += usize::from(matches!(report.verdict, Verdict::Passed));
        match report.verdict {
            Verdict::Passed => assert!(!report.check.needs_gpu, "{report:?}"),
            Verdict::Skipped(_) if report.check.name.starts_with("maintenance::") => {}
            Verdict::Skipped(_) if report.check.name.starts_with("whole_objects::") => {}
            Verdict::Skipped(_) => assert!(report.check.needs_gpu, "{report:?}"),
            _ => panic!("{report:?}"),
        }
        assert_eq!(script.objects(), before);
    }
    assert!(passed > 0);
    assert_eq!(script.calls(Hook::Maintain), 0);
}

fn maintenance_verdicts(script: &Script) -> Vec<Verdict> {
    let suite = suite(script);
    let checks = suite.checks().iter().filter(|check| check.name.starts_with("maintenance::"));
    checks.map(|check| suite.run(check).verdict).collect()
}

#[test]
fn maintenance_runs_only_where_the_backend_is_known_to_be_empty() {
    let script = Script::new();
    assert_eq!(maintenance_verdicts(script)[1..], vec![Verdict::Passed; 6]);
    let calls = script.calls(Hook::Maintain);
    [Capability::HEALTH, Capability::LIST].into_iter().for_each(|gone| script.undeclare(gone));
    let verdicts = maintenance_verdicts(script);
    assert_eq!(verdicts[0], Verdict::Passed);
    assert!(verdicts[1..].iter().all(|verdict| matches!(verdict, Verdict::Skipped(_))));
    assert_eq!(script.calls(Hook::Maintain), calls);
}

#[test]
fn claiming_maintenance_that_it_lacks_fails() {
    for (hook, name) in [
        (Hook::Health, "health_names_its_drives"),
        (Hook::Maintain, "a_scrub_ends_and_changes_no_byte"),
        (Hook::Maintain, "a_rebuild_ends_and_changes_no_byte"),
    ] {
        let script = Script::new();
        script.on(hook, || Err(Code::Unsupported.error("not written")));
        assert!(failure(script, &format!("maintenance::{name}")).contains("not written"));
    }
}

#[test]
fn a_backend_that_cannot_create_skips_the_checks_that_need_it() {
    let script = Script::new();
    let absent = [Capability::CREATE, Capability::WRITE, Capability::SCRUB];
    absent.into_iter().for_each(|gone| script.undeclare(gone));
    let mut passed = Vec::new();
    for report in suite(script).run_all() {
        match &report.verdict {
            Verdict::Passed => passed.push(report.check.name),
            Verdict::Skipped(why) => assert!(report.check.needs_gpu || why.contains("declare")),
            _ => panic!("{report:?}"),
        }
    }
    let expected = [
        "capabilities::those_on_names_are_true",
        "capabilities::those_on_whole_objects_are_true",
        "names::bad_uris_are_refused",
        "lifecycle::a_stopped_runtime_refuses_work",
        "maintenance::what_is_undeclared_is_refused",
        "maintenance::health_names_its_drives",
    ];
    assert_eq!(passed, expected);
}

#[test]
fn any_one_capability_may_be_absent() {
    use Capability as C;
    for absent in [C::READ, C::WRITE, C::RESIZE, C::DISCARD, C::DURABLE, C::RENAME, C::LIST] {
        let script = Script::new();
        script.undeclare(absent);
        let suite = suite(script);
        for name in ["those_on_names_are_true", "those_on_objects_are_true"] {
            assert_eq!(run(&suite, &format!("capabilities::{name}")).verdict, Verdict::Passed);
        }
    }
}

#[test]
fn dropping_one_write_in_a_hundred_fails_with_a_seed_that_replays() {
    let fail = || {
        let (script, writes) = (Script::new(), AtomicUsize::new(1));
        script.serve_with(move |request| {
            let write = request.direction() == Direction::Write;
            if write && writes.fetch_add(1, Relaxed).is_multiple_of(100) {
                return request.complete(Ok(()));
            }
            serve(request);
        });
        let report = run(&suite(script).seed(77), "random::unaligned_batches_match_a_model");
        let Verdict::Failed(reason) = report.verdict else { panic!("{report:?}") };
        let (round, rest) = reason.split_once("scripted+").unwrap();
        // Between the two parts is a scratch name, which is new in each run.
        [round, rest.split_once(' ').unwrap().1].map(String::from)
    };
    let first = fail();
    assert!(first[0].contains("to replay, use the seed 77"), "{first:?}");
    assert!(first[1].starts_with("has wrong bytes"), "{first:?}");
    assert_eq!(fail(), first);
}

#[test]
fn reporting_a_short_read_as_complete_fails() {
    // Short because the object ends, and short because one command moves at most 2 MiB.
    for (limit, name) in [
        (usize::MAX, "sizes::a_read_past_a_shrunk_end_fails_alone"),
        (2 << 20, "bytes::one_request_larger_than_any_command"),
    ] {
        let script = Script::new();
        script.serve_with(move |request| {
            let Buffer::Read(mut into) = request.buffer() else { return serve(request) };
            request.target().with_bytes(|bytes| {
                let rest = bytes.get(request.offset() as usize..).unwrap_or_default();
                into.copy_from(0, &rest[..rest.len().min(into.len()).min(limit)]);
            });
            request.complete(Ok(()));
        });
        failure(script, name);
    }
}

#[test]
fn claiming_a_capability_that_it_lacks_fails() {
    for (hook, capability, group) in [
        (Hook::Resize, "resize", "objects"),
        (Hook::Discard, "discard", "objects"),
        (Hook::Rename, "rename", "names"),
        (Hook::List, "list", "names"),
        (Hook::Create, "create", "names"),
    ] {
        let script = Script::new();
        script.on(hook, || Err(Code::Unsupported.error("not written")));
        let reason = failure(script, &format!("capabilities::those_on_{group}_are_true"));
        assert!(reason.starts_with(&format!("`{capability}` is declared")), "{reason}");
    }
}

#[test]
fn claiming_durability_and_forgetting_fails() {
    let script = Script::new();
    script.on(Hook::Shutdown, || {
        script.wipe();
        Ok(())
    });
    let reason = failure(script, "lifecycle::flushed_objects_outlive_the_runtime");
    assert!(reason.contains("NOT_FOUND"), "{reason}");
}

#[test]
fn rewriting_whole_blocks_without_a_lock_fails() {
    let script = Script::new();
    script.serve_with(|request| {
        let Buffer::Write(from) = request.buffer() else { return serve(request) };
        let mut copy = request.target().with_bytes(|bytes| bytes.clone());
        from.copy_to(0, &mut copy[request.offset() as usize..][..from.len()]);
        std::thread::sleep(Duration::from_micros(200));
        request.target().with_bytes(|bytes| *bytes = copy);
        request.complete(Ok(()));
    });
    failure(script, "threads::writes_to_disjoint_bytes_of_one_block_all_survive");
}

#[test]
fn a_hang_fails_by_timeout_and_still_cleans_up() {
    let script = Script::new();
    script.hold();
    let suite = suite(script).timeout(Duration::from_secs(1));
    let report = run(&suite, "bytes::a_later_write_wins");
    let hung = |reason: &str| reason.starts_with("no answer within 1s");
    assert!(matches!(&report.verdict, Verdict::Failed(reason) if hung(reason)), "{report:?}");
    assert!(script.objects().is_empty());
}

#[test]
fn the_manual_names_only_checks_that_exist() {
    let suite = suite(Script::new());
    let quoted =
        include_str!("../../../docs/reference/conformance.md").split('`').skip(1).step_by(2);
    let names: Vec<_> = quoted.filter(|text| text.contains("::") && !text.contains(' ')).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(suite.checks().iter().any(|check| check.name.starts_with(name)), "{name}");
    }
}

#[test]
fn a_report_is_one_flat_map() {
    let suite = suite(Script::new());
    let (passed, skipped) = ("names::bad_uris_are_refused", "gpu::a_batch_is_one_launch");
    let backend = &suite.checks()[0].backend;
    let reason = "it needs a GPU; pass --gpu, or use the CUDA profile";
    for expected in [
        json!({"backend": backend, "name": passed, "needs_gpu": false, "verdict": "passed"}),
        json!({"backend": backend, "name": skipped, "needs_gpu": true, "verdict": "skipped",
               "reason": reason}),
    ] {
        let mut found = json!(run(&suite, expected["name"].as_str().unwrap()));
        assert!(found.as_object_mut().unwrap().remove("seconds").unwrap().is_f64());
        assert_eq!(found, expected);
    }
    let names: std::collections::BTreeSet<_> = suite.checks().iter().map(|c| &c.name).collect();
    assert_eq!(names.len(), suite.checks().len());
}
