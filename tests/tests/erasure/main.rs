//! The erasure backend on real files. The conformance suite and the crate's simulation cover the
//! rest.

mod damage;
mod drives;
mod sharing;
#[path = "../local_support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use support::*;
use tutti::{Maintenance, Progress, StorageRuntime};
use tutti_tests::Store;

const UNIT: u64 = 8192;
const SIZE: usize = 300_007;

/// A 3+2 set that holds `ec://a`, and that object's bytes.
fn set_with_one_object() -> (Store, Vec<u8>) {
    let (store, bytes) = (Store::erasure(3, 2, UNIT), noise(1, SIZE));
    put(&store.start(), "ec://a", &bytes).flush().unwrap();
    (store, bytes)
}

/// The data or meta file of a drive's only object, not counting the catalog.
fn shard(store: &Store, drive: usize, extension: &str) -> PathBuf {
    let folder = store.drives[drive].join("erasure/objects");
    let mut names = tree(&folder);
    names.retain(|name| name.ends_with(extension) && !name.starts_with("0000"));
    assert_eq!(names.len(), 1, "{names:?}");
    folder.join(&names[0])
}

fn contents(store: &Store) -> BTreeMap<String, Vec<u8>> {
    let root = store.drives[0].parent().unwrap();
    tree(root).into_iter().map(|name| (name.clone(), fs::read(root.join(name)).unwrap())).collect()
}

/// Takes drives away, or brings back those that are away.
fn toggle_drives(store: &Store, drives: &[usize]) {
    for here in drives.iter().map(|&drive| &store.drives[drive]) {
        let away = here.with_extension("away");
        if away.exists() { fs::rename(away, here) } else { fs::rename(here, away) }.unwrap();
    }
}

fn swap(a: &Path, b: &Path) {
    let cwd = rustix::fs::CWD;
    rustix::fs::renameat_with(cwd, a, cwd, b, rustix::fs::RenameFlags::EXCHANGE).unwrap();
}

fn maintain(runtime: &StorageRuntime, task: &Maintenance) -> Progress {
    let progress = runtime.maintain("ec", task, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!(progress.failed_objects.messages, [""; 0]);
    progress
}

fn drives_with_problems(runtime: &StorageRuntime) -> Vec<usize> {
    let drives = runtime.health("ec").unwrap().drives;
    (0..drives.len()).filter(|&drive| drives[drive].problem.is_some()).collect()
}

/// Checks that the set is healthy, and that `ec://a` reads back without any two of its drives.
#[track_caller]
fn assert_fully_redundant(store: &Store, bytes: &[u8]) {
    assert!(store.start().health("ec").unwrap().is_healthy());
    for pair in (0..5).flat_map(|a| (0..a).map(move |b| [a, b])) {
        toggle_drives(store, &pair);
        same(&get(&store.start(), "ec://a").unwrap(), bytes);
        toggle_drives(store, &pair);
    }
}
