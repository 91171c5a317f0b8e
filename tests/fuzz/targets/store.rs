//! A store's label and segments, and then gets, puts, deletes and eviction on what was opened.
#![no_main]

use std::sync::{Arc, LazyLock};

use tutti::{MemoryKind, Request, Result};
use tutti_fuzz::{Sandbox, edit_seeds, edits, write_seeds};
use tutti_store::fuzzing::{KEYS, SEGMENT_BYTES_MAX, forge};
use tutti_store::{Options, Span, Store, Value};

/// Room for four segments, so that a few values of [`LARGE_BYTES`] evict.
const CAPACITY_BYTES: u64 = 600 << 10;
const LARGE_BYTES: usize = 100 << 10;

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::default);

fn write_object(name: &str, bytes: Vec<u8>) -> Result<()> {
    let (runtime, length) = (&SANDBOX.runtime, bytes.len());
    let target = runtime.create(&format!("memfs://{name}"), length as u64)?;
    runtime.run(&[Request::write(&target, 0, &runtime.register(bytes)?, 0..length)])?.status()
}

fn open() -> Result<Store> {
    Store::open(SANDBOX.runtime.clone(), &Options::new(CAPACITY_BYTES).scheme("memfs"))
}

/// Sizes its buffer as a caller would, by asking the store.
fn get(store: &Store, key: u8) -> Option<Vec<u8>> {
    let bytes: u64 = store.part_sizes(&[[key]]).unwrap().remove(0)?.iter().sum();
    assert!(bytes <= SEGMENT_BYTES_MAX, "a value is larger than its segment");
    let bytes = bytes as usize;
    let memory = Arc::new(SANDBOX.runtime.allocate(bytes.max(1), MemoryKind::Host).unwrap());
    let hit = store.get(&[[key]], vec![Span::new(&memory, 0..bytes).into()], ..).ok()?.remove(0);
    hit.ok()?.then(|| memory.bytes().unwrap()[..bytes].to_vec())
}

fn put(store: &Store, key: u8, bytes: usize) -> bool {
    let memory = Arc::new(SANDBOX.runtime.register(vec![7; bytes]).unwrap());
    let put = store.put(&[[key]], vec![Value::from(Span::new(&memory, 0..bytes))]);
    let is_stored = put.is_ok_and(|results| results[0].is_ok());
    assert!(!is_stored || get(store, key) == Some(vec![7; bytes]), "a put reads back wrong");
    is_stored
}

fn use_store() -> Result<()> {
    let store = open()?;
    (0..KEYS).for_each(|key| drop(get(&store, key)));
    let is_replaced = put(&store, 0, 10);
    store.delete(&[[1]])?;
    store.close()?;

    let store = open()?;
    assert!(!is_replaced || get(&store, 0).is_none_or(|value| value == [7; 10]), "a stale value");
    assert!(get(&store, 1).is_none(), "a deleted value is back");
    (2..KEYS).for_each(|key| drop(get(&store, key)));
    (KEYS..KEYS + 3).for_each(|key| _ = put(&store, key, LARGE_BYTES));
    assert!(store.statistics()?.used_bytes <= CAPACITY_BYTES);
    store.close()
}

libfuzzer_sys::fuzz_target!(init: write_seeds(edit_seeds()), |input: &[u8]| {
    SANDBOX.reset_memfs();
    forge(edits(input)).into_iter().for_each(|(name, bytes)| drop(write_object(&name, bytes)));
    let _ = use_store();
});
