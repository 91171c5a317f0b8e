//! Kills a process before each step of each change to a striped object, and checks that the next
//! one finds the objects wholly as they were before the change or after it.

#[allow(dead_code, reason = "only its seccomp filters are used")]
#[path = "../faults/sandbox.rs"]
mod sandbox;
#[path = "../local_support/mod.rs"]
mod support;
mod tracer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::{Arguments, Completion, Trial};

use support::*;
use tempfile::TempDir;
use tutti::{Code, Result, StorageRuntime};
use tutti_tests::{spec, striped};

const CHILD: &str = "--child";
const NAMES: [&str; 3] = ["a", "b", "new/c"];

type Objects = BTreeMap<&'static str, Vec<u8>>;

struct Change {
    name: &'static str,
    /// Runs in the child process.
    apply: fn(&StorageRuntime) -> Result<()>,
    /// Makes the same change to the expected contents.
    model: fn(&mut Objects),
}

const CHANGES: [Change; 7] = [
    Change {
        name: "create",
        apply: |runtime| runtime.create("striped://new/c", 20_000)?.flush(),
        model: |objects| drop(objects.insert("new/c", vec![0; 20_000])),
    },
    Change {
        name: "rename",
        apply: |runtime| runtime.rename("striped://a", "striped://new/c"),
        model: |objects| move_a(objects, "new/c"),
    },
    Change {
        name: "replace",
        apply: |runtime| runtime.rename("striped://a", "striped://b"),
        model: |objects| move_a(objects, "b"),
    },
    Change {
        name: "remove",
        apply: |runtime| runtime.remove("striped://a"),
        model: |objects| drop(objects.remove("a")),
    },
    Change {
        name: "remove_from_full_drives",
        apply: |runtime| {
            sandbox::deny(libc::SYS_pwrite64, &[], libc::ENOSPC);
            runtime.remove("striped://a")
        },
        model: |objects| drop(objects.remove("a")),
    },
    Change {
        name: "grow",
        apply: |runtime| runtime.open("striped://a")?.resize(70_000),
        model: |objects| objects.get_mut("a").unwrap().resize(70_000, 0),
    },
    Change {
        name: "shrink",
        apply: |runtime| runtime.open("striped://a")?.resize(5000),
        model: |objects| objects.get_mut("a").unwrap().truncate(5000),
    },
];

fn move_a(objects: &mut Objects, to: &'static str) {
    let bytes = objects.remove("a").unwrap();
    objects.insert(to, bytes);
}

fn main() {
    if let [_, flag, name, root] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == CHILD
    {
        let runtime = start(Path::new(root), [0, 1, 2]);
        tracer::begin_steps();
        return match CHANGES.iter().find(|change| change.name == name) {
            Some(change) => (change.apply)(&runtime).unwrap(),
            None => drop(runtime.list("striped://").unwrap()),
        };
    }
    let trials = CHANGES.iter().map(|change| {
        Trial::ignorable_test(format!("at_every_step_of_{}", change.name), || {
            Ok(kill_at_every_step(change))
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

fn start(root: &Path, order: [usize; 3]) -> StorageRuntime {
    let drives: [PathBuf; 3] = order.map(|drive| root.join(format!("d{drive}")));
    StorageRuntime::new(&striped(spec(), &drives, 4096)).unwrap()
}

fn run_child(name: &str, root: &Path, steps: usize) -> Option<i32> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    tracer::run(command.args([CHILD, name]).arg(root), steps)
}

/// Opens the names, starting at `first`.
fn objects(runtime: &StorageRuntime, first: usize) -> Objects {
    let names = NAMES.into_iter().cycle().skip(first).take(NAMES.len());
    let found = names.filter_map(|name| match get(runtime, &format!("striped://{name}")) {
        Err(error) if error.code() == Code::NotFound => None,
        bytes => Some((name, bytes.unwrap())),
    });
    found.collect()
}

/// What can happen between a kill and the next open.
const BEFORE_REOPEN: [fn(&Path, usize); 3] = [
    |_, _| (),
    // The process that recovers is killed too, each time a step later.
    |root, step| {
        _ = (step % 3..).step_by(3).find(|&steps| run_child("list", root, steps).is_some())
    },
    // Drives in the wrong order must do no harm.
    |root, step| drop(start(root, [[0, 2, 1], [1, 0, 2]][step % 2]).list("striped://")),
];

fn kill_at_every_step(change: &Change) -> Completion {
    let before = Objects::from([("a", noise(1, 30_001)), ("b", noise(2, 9000))]);
    let mut after = before.clone();
    (change.model)(&mut after);
    for step in 0.. {
        // A kill loses nothing that the kernel has, so memory is as good as a drive, and quicker.
        let root = TempDir::new_in("/dev/shm").unwrap();
        let runtime = start(root.path(), [0, 1, 2]);
        for (name, bytes) in &before {
            put(&runtime, &format!("striped://{name}"), bytes);
        }
        match run_child(change.name, root.path(), step) {
            Some(sandbox::SKIPPED) => return Completion::ignored_with("ptrace is not allowed"),
            Some(status) => {
                assert!(status == 0 && step >= 10, "status {status} after {step} steps");
                assert!(objects(&runtime, 0) == after);
                break;
            }
            None => {}
        }
        for (index, scenario) in BEFORE_REOPEN.iter().enumerate() {
            let copy = TempDir::new_in("/dev/shm").unwrap();
            let mut cp = Command::new("cp");
            assert!(cp.arg("-aT").args([root.path(), copy.path()]).status().unwrap().success());
            scenario(copy.path(), step);
            let runtime = start(copy.path(), [0, 1, 2]);
            let found = objects(&runtime, step + index);
            assert!(found == before || found == after, "step {step}, scenario {index}");
            check_no_leftovers(&runtime, copy.path(), &found, (step, index));
        }
        if change.name == "replace" {
            // With an empty directory in place of a drive, recovery must wait for that drive.
            drop(start(root.path(), [0, 1, 9]).list("striped://"));
            check_reuse(&runtime, &before);
        }
    }
    Completion::Completed
}

/// Checks that no stray file remains, and that growing an object exposes no old bytes.
fn check_no_leftovers(
    runtime: &StorageRuntime,
    root: &Path,
    found: &Objects,
    case: (usize, usize),
) {
    // Drives in the wrong order may keep a stale copy of an intent.
    let is_expected = |path: &str| {
        let is_shared = path.ends_with(".lock") || path.contains("/.drive-");
        is_shared || case.1 == 2 && path.ends_with(".intent")
    };
    let files: Vec<_> = tree(root).into_iter().filter(|path| !is_expected(path)).collect();
    assert_eq!(files.len(), 6 * found.len(), "{case:?}: {files:?}");
    for (name, bytes) in found {
        let target = runtime.open(&format!("striped://{name}")).unwrap();
        target.resize(bytes.len() as u64 + 30_000).unwrap();
        same(&read(runtime, &target, bytes.len() as u64, 30_000).unwrap(), &[0; 30_000]);
    }
}

/// Checks that an intent left at the new name does not move a later object of the old name.
fn check_reuse(runtime: &StorageRuntime, before: &Objects) {
    let was_kept = runtime.remove("striped://a").is_ok();
    put(runtime, "striped://a", b"later");
    same(&get(runtime, "striped://b").unwrap(), &before[if was_kept { "b" } else { "a" }]);
    assert_eq!(get(runtime, "striped://a").unwrap(), b"later");
}
