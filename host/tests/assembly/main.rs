//! The order in which a runtime of two backends is built and taken down, with a fault at each step.

mod probe;

use std::time::{Duration, Instant};
use std::{fs, thread};

use libtest_mimic::{Arguments, Trial};
use probe::{Fault, inject, steps};
use tutti::{Code, Result, Spec, State, StorageRuntime};

const CONFIG: &str = "\
storage:
  resources: [{id: a, type: probe, name: a}, {id: b, type: probe, name: b}]
  resolvers: [{id: a, type: probe, scheme: probe+a}, {id: b, type: probe, scheme: probe+b}]
  datapaths: [{id: a, type: probe}, {id: b, type: probe}]
  backends:
    - {id: a, contract: probe, resource: a, resolver: a, datapath: a}
    - {id: b, contract: probe, resource: b, resolver: b, datapath: b}
";

/// Each step of starting, with the entry that its failure is reported at.
const START: [(&str, &str); 16] = [
    ("make resource a", "resources[0]"),
    ("make resource b", "resources[1]"),
    ("resolver-view resource a", "resources[0]"),
    ("make resolver a", "resolvers[0]"),
    ("datapath-view resource a", "resources[0]"),
    ("make datapath a", "datapaths[0]"),
    ("describe resolver a", "resolvers[0]"),
    ("describe datapath a", "datapaths[0]"),
    ("resolver-view resource b", "resources[1]"),
    ("make resolver b", "resolvers[1]"),
    ("datapath-view resource b", "resources[1]"),
    ("make datapath b", "datapaths[1]"),
    ("describe resolver b", "resolvers[1]"),
    ("describe datapath b", "datapaths[1]"),
    ("make queue a", "backends[0]"),
    ("make queue b", "backends[1]"),
];

const STOP: [&str; 11] = [
    "drop queue b",
    "drop queue a",
    "drop target a",
    "drop resolver b",
    "drop resolver a",
    "drop datapath b",
    "drop datapath a",
    "release resource b",
    "drop resource b",
    "release resource a",
    "drop resource a",
];

fn main() {
    let tests: [(&str, fn()); 5] = [
        ("shutdown_runs_in_order_and_once", shutdown_runs_in_order_and_once),
        ("dropping_shuts_down", dropping_shuts_down),
        ("a_fault_at_any_step_is_rolled_back", a_fault_at_any_step_is_rolled_back),
        ("a_failing_rollback_keeps_the_cause", a_failing_rollback_keeps_the_cause),
        ("shutdown_outlasts_every_fault", shutdown_outlasts_every_fault),
    ];
    let trials = tests.map(|(name, test)| {
        Trial::test(name, move || {
            inject(&[], Fault::Error);
            steps();
            leaves_nothing(name, test);
            Ok(())
        })
    });
    // Threads and descriptors are counted for the whole process.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.into()).exit();
}

fn start() -> Result<StorageRuntime> {
    StorageRuntime::new(&Spec::from_yaml(CONFIG)?)
}

/// What stopping does when `done` are the steps that succeeded.
fn undoing(done: &[&str]) -> Vec<&'static str> {
    let was_made =
        |step: &&str| done.contains(&&*format!("make {}", step.split_once(' ').unwrap().1));
    STOP.into_iter().filter(was_made).collect()
}

fn leaves_nothing(case: &str, run: impl FnOnce()) {
    let count =
        || ["task", "fd"].map(|dir| fs::read_dir(format!("/proc/self/{dir}")).unwrap().count());
    let before = count();
    run();
    // The kernel lists a thread for a moment after it has been joined.
    let deadline = Instant::now() + Duration::from_secs(10);
    while count() != before && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(count(), before, "threads and descriptors after {case}");
}

fn shutdown_runs_in_order_and_once() {
    let runtime = start().unwrap();
    assert_eq!(steps(), START.map(|(step, _)| step));
    let resources = runtime.resources().into_iter().map(|info| info.id + " " + &info.type_name);
    assert_eq!(resources.collect::<Vec<_>>(), ["a probe", "b probe"]);
    let target = runtime.open("probe+a://x").unwrap();
    assert_eq!(steps(), ["make target a"]);

    runtime.shutdown(Duration::MAX).unwrap();
    assert_eq!(steps(), STOP);
    assert_eq!((runtime.state(), runtime.resources()), (State::Stopped, vec![]));
    runtime.shutdown(Duration::ZERO).unwrap();
    drop((runtime, target));
    assert_eq!(steps(), [""; 0]);
}

fn dropping_shuts_down() {
    let runtime = start().unwrap();
    let _target = runtime.open("probe+a://x").unwrap();
    steps();
    drop(runtime);
    assert_eq!(steps(), STOP);
}

fn a_fault_at_any_step_is_rolled_back() {
    let order = START.map(|(step, _)| step);
    for (index, (step, place)) in START.into_iter().enumerate() {
        for (fault, code) in [(Fault::Error, Code::NotReady), (Fault::Panic, Code::Internal)] {
            // The hooks behind a description return no `Result`.
            if step.starts_with("describe") && code != Code::Internal {
                continue;
            }
            inject(&[step], fault);
            leaves_nothing(&format!("{fault:?} in {step}"), || {
                let error = start().unwrap_err();
                assert_eq!(error.code(), code, "{error}");
                assert!(error.message().starts_with(&format!("storage.{place}: ")), "{error}");
                assert!(error.message().contains(step), "{error}");
            });
            assert_eq!(steps(), [&order[..=index], &undoing(&order[..index])].concat());
        }
    }
}

fn a_failing_rollback_keeps_the_cause() {
    let order = START.map(|(step, _)| step);
    for (index, step) in order.into_iter().enumerate() {
        inject(&[&[step][..], &STOP].concat(), Fault::Panic);
        let error = start().unwrap_err();
        assert!(error.message().contains(step), "{error}");
        assert_eq!(steps()[index + 1..], undoing(&order[..index]));
    }
}

fn shutdown_outlasts_every_fault() {
    for (fault, code) in [(Fault::Error, Code::NotReady), (Fault::Panic, Code::Internal)] {
        inject(&STOP, fault);
        let runtime = start().unwrap();
        let _target = runtime.open("probe+a://x").unwrap();
        steps();
        let error = runtime.shutdown(Duration::MAX).unwrap_err();
        assert_eq!(error.code(), code);
        assert!(error.message().starts_with("storage.resources[1]: "), "{error}");
        assert_eq!(steps(), STOP);
        assert_eq!(runtime.state(), State::Stopped);
    }
}
