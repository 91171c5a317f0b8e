//! `tutti store`, on stores that this process makes. While it keeps one open, it is that store's owner.

mod clear;
mod drives;
mod manual;
mod stat;
mod verify_and_resize;

use std::fs;
use std::sync::Arc;

use tutti::MemoryKind;
use tutti_store::{Location, Options, Span, Store};

use crate::sandbox::Sandbox;

tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);
tutti_sdk::link_plugin!(tutti_erasure::plugin);

const CAPACITY_BYTES: u64 = 64 << 20;

/// Each kind of location, as arguments. All keep their files in `data/`.
const DIRECTORY: &str = "data/a";
const LIST: &str = "data/a data/b data/c";
const STRIPE: &str = "striped.yaml";
const ERASURE: &str = "ec.yaml";
const LOCATIONS: [&str; 4] = [DIRECTORY, LIST, STRIPE, ERASURE];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(STRIPE, include_str!("../../../../config/striped.yaml"));
    sandbox.write(ERASURE, include_str!("../../../../config/erasure.yaml"));
    fs::create_dir(sandbox.path("data")).unwrap();
    sandbox
}

/// The options of a store with vLLM's name.
fn options(namespace: &str) -> Options {
    Options::new(CAPACITY_BYTES).keep_capacity(true).name("vllm").namespace(namespace)
}

fn open_with(sandbox: &Sandbox, location: &str, options: &Options) -> Store {
    let paths: Vec<_> = location.split(' ').map(|path| sandbox.path(path)).collect();
    Store::open_at(&Location::parse(&paths).unwrap(), options).unwrap()
}

fn open(sandbox: &Sandbox, location: &str, namespace: &str) -> Store {
    open_with(sandbox, location, &options(namespace))
}

/// `text` again and again, so that a search of the files finds any piece of the value.
fn value(text: &str, bytes: usize) -> Vec<u8> {
    let unit = format!("<{text}>");
    unit.repeat(bytes.div_ceil(unit.len())).as_bytes()[..bytes].to_vec()
}

#[track_caller]
fn put(store: &Store, key: &str, bytes: &[u8]) {
    let mut memory = store.runtime().allocate(bytes.len(), MemoryKind::Host).unwrap();
    memory.bytes_mut().unwrap()[..bytes.len()].copy_from_slice(bytes);
    let span = Span::new(&Arc::new(memory), 0..bytes.len());
    store.put(&[key], vec![span.into()]).unwrap().remove(0).unwrap();
}

#[track_caller]
fn get(store: &Store, key: &str, bytes: usize) -> Option<Vec<u8>> {
    let memory = Arc::new(store.runtime().allocate(bytes, MemoryKind::Host).unwrap());
    let hits = store.get(&[key], vec![Span::new(&memory, 0..bytes).into()], ..);
    hits.unwrap().remove(0).unwrap().then(|| memory.bytes().unwrap()[..bytes].to_vec())
}

const BLOCK_BYTES: usize = 64 << 10;

/// Puts values whose keys are `0` to `count - 1`.
fn fill(store: &Store, count: usize) {
    for key in (0..count).map(|key| key.to_string()) {
        put(store, &key, &value(&format!("block {key}"), BLOCK_BYTES));
    }
}

/// How many of the values of [`fill`] hit. Each hit must have the right bytes.
fn count_hits(store: &Store, count: usize) -> usize {
    let hits = |key: &usize| {
        let found = get(store, &key.to_string(), BLOCK_BYTES);
        found.inspect(|it| assert!(*it == value(&format!("block {key}"), BLOCK_BYTES))).is_some()
    };
    (0..count).filter(hits).count()
}

/// The metrics of an empty store.
pub(crate) fn prometheus_text() -> String {
    let sandbox = sandbox();
    open(&sandbox, DIRECTORY, "").prometheus().unwrap()
}

/// The files that have a piece of a [`value`] of `text`.
fn files_with(sandbox: &Sandbox, text: &str) -> Vec<String> {
    let script = format!("LC_ALL=C grep -rlaF '<{text}>' data; [ $? -le 1 ]");
    sandbox.shell(&script, 0, "").lines().map(Into::into).collect()
}
