//! Helpers that the tests of the drive backends share.
#![allow(dead_code, reason = "each test program uses a part")]

use std::fmt::Debug;
use std::path::Path;
use std::sync::mpsc::{self, TrySendError};

use tutti::{Code, Memory, MemoryKind, Request, Result, Spec, StorageRuntime, Target};

pub(crate) const ENGINES: [&str; 2] = ["auto", "threads"];

/// Pseudo-random bytes, which are the same for the same `seed`.
pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn memory(runtime: &StorageRuntime, bytes: &[u8]) -> Memory {
    let mut memory = runtime.allocate(bytes.len(), MemoryKind::Host).unwrap();
    memory.copy_from(0, bytes).unwrap();
    memory
}

/// Runs requests that must all succeed.
#[track_caller]
pub(crate) fn run(runtime: &StorageRuntime, requests: &[Request<'_>]) {
    runtime.run(requests).unwrap().status().unwrap();
}

pub(crate) fn write(
    runtime: &StorageRuntime,
    target: &Target,
    offset: u64,
    bytes: &[u8],
) -> Result<()> {
    runtime.run(&[Request::write(target, offset, &memory(runtime, bytes), ..)])?.status()
}

pub(crate) fn read(
    runtime: &StorageRuntime,
    target: &Target,
    offset: u64,
    length: usize,
) -> Result<Vec<u8>> {
    let memory = memory(runtime, &vec![0xEE; length]);
    runtime.run(&[Request::read(target, offset, &memory, ..)])?.status()?;
    Ok(memory.bytes()?.to_vec())
}

pub(crate) fn put(runtime: &StorageRuntime, uri: &str, bytes: &[u8]) -> Target {
    let target = runtime.create(uri, bytes.len() as u64).unwrap();
    if !bytes.is_empty() {
        write(runtime, &target, 0, bytes).unwrap();
    }
    target
}

/// Makes the objects `file://0`, `file://1` and so on.
pub(crate) fn create_many(runtime: &StorageRuntime, count: usize, size: u64) -> Vec<Target> {
    (0..count).map(|n| runtime.create(&format!("file://{n}"), size).unwrap()).collect()
}

pub(crate) fn get(runtime: &StorageRuntime, uri: &str) -> Result<Vec<u8>> {
    let target = runtime.open(uri)?;
    read(runtime, &target, 0, target.size()? as usize)
}

pub(crate) fn counter(runtime: &StorageRuntime, name: &str) -> u64 {
    runtime.statistics().unwrap()[0].counters[name]
}

/// Checks that `result` failed with `code` and a message that holds `text`.
#[track_caller]
pub(crate) fn refused<T>(result: Result<T>, code: Code, text: &str) {
    let Err(error) = result else { panic!("expected {code} with `{text}`") };
    assert!(error.code() == code && error.message().contains(text), "{error}");
}

/// Compares without printing megabytes.
#[track_caller]
pub(crate) fn same<T: PartialEq + Debug>(found: &[T], expected: &[T]) {
    let first = found.iter().zip(expected).position(|(found, expected)| found != expected);
    assert_eq!((first, found.len()), (None, expected.len()), "first difference, and length");
}

/// Repeats `round` while another thread does `work`. `work` gets a function that waits for the next
/// round to begin, so a whole round runs between two calls, however the threads are scheduled.
pub(crate) fn beside(work: impl FnOnce(&dyn Fn()) + Send, mut round: impl FnMut()) {
    std::thread::scope(|scope| {
        let (begins, begun) = mpsc::sync_channel(0);
        scope.spawn(move || work(&|| begun.recv().expect("a round failed")));
        while begins.try_send(()) != Err(TrySendError::Disconnected(())) {
            round();
        }
    });
}

/// The resolver, datapath and contract of the drive backend with this scheme.
pub(crate) fn backend_types(scheme: &str) -> [&'static str; 3] {
    match scheme {
        "file" => ["local-file", "local-nvme", "ext4-local-nvme"],
        "striped" => ["striped-file", "striped-local-nvme", "striped-local-nvme"],
        "ec" => ["erasure-file", "erasure-nvme", "erasure-nvme"],
        _ => ["raw-block", "raw-nvme", "raw-nvme"],
    }
}

/// One backend, from flow-style YAML: the resource's keys, the datapath's config and its own.
pub(crate) fn yaml_spec(scheme: &str, resource: &str, io_config: &str, config: &str) -> Spec {
    let [resolver, datapath, contract] = backend_types(scheme);
    let yaml = format!(
        "storage:
           resources: [{{id: r, type: nvme, {resource}}}]
           resolvers: [{{id: n, type: {resolver}, scheme: {scheme}}}]
           datapaths: [{{id: d, type: {datapath}, config: {{{io_config}}}}}]
           backends: [{{id: b, contract: {contract}, resource: r, resolver: n, datapath: d,
                        config: {{{config}}}}}]"
    );
    Spec::from_yaml(&yaml).unwrap().builtin_plugins(false)
}

pub(crate) fn local_yaml(resource: &str, io_config: &str) -> Spec {
    yaml_spec("file", resource, io_config, "")
}

pub(crate) fn start_local(drive: &Path, io_config: &str) -> Result<StorageRuntime> {
    StorageRuntime::new(&local_yaml(&provider(drive), io_config))
}

pub(crate) fn provider(directory: &Path) -> String {
    format!("provider: {{type: directory, paths: [{directory:?}]}}")
}

/// The relative paths of all that is under `directory`, except directories, sorted.
pub(crate) fn tree(directory: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in directory.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            paths.extend(tree(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            paths.push(name);
        }
    }
    paths.sort();
    paths
}
