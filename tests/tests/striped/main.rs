//! Tests of what only the striped backend does. The conformance suite covers the rest.

mod drives;
mod faults;
mod layout;
mod names;
#[path = "../local_support/mod.rs"]
mod support;

use std::path::PathBuf;

use tutti::{StorageRuntime, Target};
use tutti_tests::{Store, spec, striped};

const UNIT: u64 = 8192;

/// The long URI of `name` in `devs`, with `rest` after the unit.
fn long_uri(name: &str, devs: &[PathBuf], rest: &str) -> String {
    let devs: Vec<_> = devs.iter().map(|dev| dev.to_str().unwrap()).collect();
    format!("striped://{name}?devs={}&unit={UNIT}{rest}", devs.join(","))
}

fn rotation(target: &Target) -> usize {
    target.long_uri().rsplit_once("&rot=").unwrap().1.parse().unwrap()
}

fn start(drives: usize) -> (Store, StorageRuntime) {
    let store = Store::striped(drives, UNIT);
    let runtime = store.start();
    (store, runtime)
}

fn start_on(drives: &[PathBuf], unit: u64) -> StorageRuntime {
    StorageRuntime::new(&striped(spec(), drives, unit)).unwrap()
}

fn file(store: &Store, drive: usize, name: &str) -> PathBuf {
    store.drives[drive].join("striped").join(name)
}

/// Every file on the drives but the lock file and the drives' labels.
fn files(store: &Store) -> Vec<String> {
    let all = support::tree(store.drives[0].parent().unwrap());
    all.into_iter().filter(|path| !path.ends_with("/.lock") && !path.contains("/.drive-")).collect()
}
