//! Kills a process before each step of each change to a striped object, and checks that the next
//! one finds the objects wholly as they were before the change or after it.

#[path = "../local_support/mod.rs"]
mod support;
mod tracer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::{Arguments, Completion, Trial};
use seccompiler::SeccompAction;
use support::*;
use tempfile::TempDir;
use tutti::{Code, Result, StorageRuntime};
use tutti_tests::{spec, striped};

const CHILD: &str = "--child";
const NAMES: [&str; 3] = ["a", "b", "new/c"];

type Objects = BTreeMap<&'static str, Vec<u8>>;

struct Change {
    name: &'static str,
    make: fn(&StorageRuntime) -> Result<()>,
    model: fn(&mut Objects),
}

const CHANGES: [Change; 7] = [
    Change {
        name: "create",
        make: |runtime| runtime.create("striped://new/c", 20_000)?.flush(),
        model: |objects| drop(objects.insert("new/c", vec![0; 20_000])),
    },
    Change {
        name: "rename",
        make: |runtime| runtime.rename("striped://a", "striped://new/c"),
        model: |objects| move_a(objects, "new/c"),
    },
    Change {
        name: "replace",
        make: |runtime| runtime.rename("striped://a", "striped://b"),
        model: |objects| move_a(objects, "b"),
    },
    Change {
        name: "remove",
        make: |runtime| runtime.remove("striped://a"),
        model: |objects| drop(objects.remove("a")),
    },
    Change {
        name: "remove_from_full_drives",
        make: |runtime| {
            let full = SeccompAction::Errno(libc::ENOSPC as u32);
            tracer::filter(vec![(libc::SYS_pwrite64, Vec::new())], full);
            runtime.remove("striped://a")
        },
        model: |objects| drop(objects.remove("a")),
    },
    Change {
        name: "grow",
        make: |runtime| runtime.open("striped://a")?.resize(70_000),
        model: |objects| objects.get_mut("a").unwrap().resize(70_000, 0),
    },
    Change {
        name: "shrink",
        make: |runtime| runtime.open("striped://a")?.resize(5000),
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
            Some(change) => (change.make)(&runtime).unwrap(),
            None => drop(runtime.list("striped://").unwrap()),
        };
    }
    let trials = CHANGES.iter().map(|change| {
        Trial::ignorable_test(format!("at_every_step_of_{}", change.name), || Ok(kill(change)))
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

fn start(root: &Path, order: [usize; 3]) -> StorageRuntime {
    let drives: [PathBuf; 3] = order.map(|drive| root.join(format!("d{drive}")));
    StorageRuntime::new(&striped(spec(), &drives, 4096)).unwrap()
}

fn child(name: &str, root: &Path, steps: usize) -> Option<i32> {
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
const AFTERMATHS: [fn(&Path, usize); 3] = [
    |_, _| (),
    // The process that ends the change is killed too, each time a step later.
    |root, step| _ = (step % 3..).step_by(3).find(|&steps| child("list", root, steps).is_some()),
    // Drives in the wrong order must do no harm.
    |root, step| drop(start(root, [[0, 2, 1], [1, 0, 2]][step % 2]).list("striped://")),
];

fn kill(change: &Change) -> Completion {
    let before = Objects::from([("a", noise(1, 30_001)), ("b", noise(2, 9000))]);
    let mut after = before.clone();
    (change.model)(&mut after);
    for step in 0.. {
        // A kill loses nothing that the kernel has, so memory is as good as a drive, and quicker.
        let root = TempDir::new_in("/dev/shm").unwrap();
        let runtime = start(root.path(), [0, 1, 2]);
        before
            .iter()
            .for_each(|(name, bytes)| drop(put(&runtime, &format!("striped://{name}"), bytes)));
        match child(change.name, root.path(), step) {
            Some(tracer::NO_PTRACE) => return Completion::ignored_with("ptrace is not allowed"),
            Some(status) => {
                assert!(status == 0 && step >= 10, "status {status} after {step} steps");
                assert!(objects(&runtime, 0) == after);
                break;
            }
            None => {}
        }
        for (index, aftermath) in AFTERMATHS.iter().enumerate() {
            let copy = TempDir::new_in("/dev/shm").unwrap();
            let mut cp = Command::new("cp");
            assert!(cp.arg("-aT").args([root.path(), copy.path()]).status().unwrap().success());
            aftermath(copy.path(), step);
            let runtime = start(copy.path(), [0, 1, 2]);
            let found = objects(&runtime, step + index);
            assert!(found == before || found == after, "step {step}, aftermath {index}");
            check_rest(&runtime, copy.path(), &found, (step, index));
        }
        if change.name == "replace" {
            // With an empty directory in the place of a drive, the change has to wait.
            drop(start(root.path(), [0, 1, 9]).list("striped://"));
            check_reuse(&runtime, &before);
        }
    }
    Completion::Completed
}

/// No file is left over, and no byte from past an object's end.
fn check_rest(runtime: &StorageRuntime, root: &Path, found: &Objects, case: (usize, usize)) {
    // Drives in the wrong order may keep a copy of a record that is no longer in force.
    let is_spare = |path: &str| {
        let is_shared = path.ends_with(".lock") || path.contains("/.drive-");
        is_shared || case.1 == 2 && path.ends_with(".intent")
    };
    let files: Vec<_> = tree(root).into_iter().filter(|path| !is_spare(path)).collect();
    assert_eq!(files.len(), 6 * found.len(), "{case:?}: {files:?}");
    for (name, bytes) in found {
        let target = runtime.open(&format!("striped://{name}")).unwrap();
        target.resize(bytes.len() as u64 + 30_000).unwrap();
        same(&read(runtime, &target, bytes.len() as u64, 30_000).unwrap(), &[0; 30_000]);
    }
}

/// The record left at the new name must not move a later object of the old name.
fn check_reuse(runtime: &StorageRuntime, before: &Objects) {
    let was_kept = runtime.remove("striped://a").is_ok();
    put(runtime, "striped://a", b"later");
    same(&get(runtime, "striped://b").unwrap(), &before[if was_kept { "b" } else { "a" }]);
    assert_eq!(get(runtime, "striped://a").unwrap(), b"later");
}
