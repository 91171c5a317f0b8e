//! Labels and journals that pass their checksums, and that no writer makes.

use std::sync::Arc;

use tutti::{Code, Request, Result, Spec, StorageRuntime};

use super::*;
use crate::{Options, Span, Store};

tutti_sdk::link_plugin!(tutti_memfs::plugin);

fn forged(edit: impl Fn(&mut Label, &mut Segment)) -> Arc<StorageRuntime> {
    let spec = Spec::from_yaml(include_str!("../../../config/memfs.yaml")).unwrap();
    let runtime = StorageRuntime::new(&spec).unwrap();
    let (mut label, mut segments) = valid();
    edit(&mut label, &mut segments[2]);
    for (name, bytes) in objects(&label, &segments) {
        let length = bytes.len();
        let target = runtime.create(&format!("memfs://{name}"), length as u64).unwrap();
        let memory = runtime.register(bytes).unwrap();
        runtime.run(&[Request::write(&target, 0, &memory, 0..length)]).unwrap().status().unwrap();
    }
    runtime.into()
}

fn open(runtime: &Arc<StorageRuntime>) -> Store {
    Store::open(runtime.clone(), &Options::new(4 << 20)).unwrap()
}

fn put(runtime: &Arc<StorageRuntime>, store: &Store, bytes: usize) -> Result<()> {
    let memory = Arc::new(runtime.register(vec![7; bytes])?);
    store.put(&[[0]], vec![Span::new(&memory, 0..bytes).into()])?.remove(0)
}

#[test]
fn a_value_outside_its_segment_is_absent_and_so_is_the_one_before() {
    let edits: [fn(&mut Change); 2] =
        [|change| change.offset = u64::MAX, |change| change.parts[0].bytes = u32::MAX];
    for edit in edits {
        let store = open(&forged(|_, head| edit(&mut head.changes[0])));
        assert_eq!(store.contains(&[[1], [2]]), Ok(vec![false, true]));
    }
}

#[test]
fn a_segment_with_no_sequence_number_left_is_full() {
    let runtime = forged(|_, head| head.changes[0].sequence = u32::MAX);
    let store = open(&runtime);
    put(&runtime, &store, 10).unwrap();
    store.close().unwrap();
    assert_eq!(open(&runtime).part_sizes(&[[0]]), Ok(vec![Some(vec![10])]));
}

#[test]
fn the_last_generation_fails_a_flush() {
    let store = open(&forged(|label, _| label.generation = u64::MAX));
    assert_eq!(store.flush().unwrap_err().code(), Code::DataLoss);
}

#[test]
fn the_last_segment_number_fails_a_put() {
    let runtime = forged(|_, head| head.number = u64::MAX - 1);
    assert_eq!(put(&runtime, &open(&runtime), 200 << 10).unwrap_err().code(), Code::DataLoss);
}
