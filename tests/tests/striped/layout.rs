//! Compares the shard files' bytes with those of `shards.py`, an independent implementation.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use tutti::{Code, Request};
use tutti_tests::Store;

use crate::support::*;
use crate::{UNIT, file, files, long_uri, rotation, start, start_on};

fn run_script(store: &Store, action: &str, name: &str, rotation: usize, input: &[u8]) -> Vec<u8> {
    let python = std::env::var_os("TUTTI_TEST_PYTHON").unwrap_or("python3".into());
    let mut child = Command::new(python)
        .args(["-c", include_str!("shards.py"), action, name])
        .args([UNIT.to_string(), rotation.to_string()])
        .args(&store.drives)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{action} {name}");
    output.stdout
}

#[test]
fn our_shards_follow_the_formula() {
    for drives in [2, 3, 5] {
        let (store, runtime) = start(drives);
        for size in [0, 1, 2 * UNIT as usize * drives, 100_001] {
            let (name, bytes) = (size.to_string(), noise(1, size));
            let target = put(&runtime, &store.uri(&name), &bytes);
            target.flush().unwrap();
            same(&run_script(&store, "read", &name, rotation(&target), &[]), &bytes);
        }
    }
}

#[test]
fn resized_shards_follow_the_formula() {
    let store = Store::striped(3, UNIT);
    let (runtime, bytes) = (store.start(), noise(2, 100_000));
    let target = put(&runtime, "striped://a", &bytes[..60_000]);
    for size in [25_001, 100_000] {
        target.resize(size as u64).unwrap();
        write(&runtime, &target, 0, &bytes[..size]).unwrap();
        target.flush().unwrap();
        same(&run_script(&store, "read", "a", rotation(&target), &[]), &bytes[..size]);
    }
}

#[test]
fn another_programs_shards_read_back() {
    for (drives, rotation) in [(2, 1), (3, 2), (4, 0), (4, 3)] {
        let store = Store::striped(drives, UNIT);
        let (runtime, mut bytes) = (store.start(), noise(3, 100_001));
        run_script(&store, "described", "described", rotation, &bytes);
        run_script(&store, "bare", "bare", rotation, &bytes);
        same(&get(&runtime, "striped://described").unwrap(), &bytes);

        bytes.resize(bytes.len().next_multiple_of(drives * UNIT as usize), 0);
        // The rotation is cut to 32 bits, and then taken modulo the count.
        let uri =
            long_uri("bare", &store.drives, &format!("&rot={}", (1 << 32) + drives + rotation));
        same(&get(&runtime, &uri).unwrap(), &bytes);
        assert!(!file(&store, 0, ".lock").exists(), "reading changes nothing");
    }
}

#[test]
fn bare_shards_need_long_names_and_take_their_size_from_the_shortest() {
    let store = Store::striped(2, UNIT);
    let (runtime, bytes) = (store.start(), noise(4, 6 * UNIT as usize));
    run_script(&store, "bare", "a", 0, &bytes);
    let [a, b] = ["a", "b"].map(|name| long_uri(name, &store.drives, ""));
    refused(runtime.open("striped://a"), Code::NotFound, "add `?devs=");
    refused(runtime.remove("striped://a"), Code::NotFound, "add `?devs=");
    refused(runtime.create("striped://a", 1), Code::AlreadyExists, "taken");
    refused(runtime.rename(&a, "striped://b"), Code::InvalidArgument, "only long names");
    refused(runtime.open(&a).unwrap().resize(1), Code::Unsupported, "no descriptors");
    assert_eq!(runtime.list("striped://").unwrap().len(), 0);

    put(&runtime, "striped://b", b"replaced");
    runtime.rename(&a, &b).unwrap();
    assert_eq!(files(&store), ["d0/striped/b.shard0", "d1/striped/b.shard1"]);
    let shard = fs::File::options().write(true).open(file(&store, 1, "b.shard1")).unwrap();
    shard.set_len(3 * UNIT - 1).unwrap();
    same(&get(&runtime, &b).unwrap(), &bytes[..4 * UNIT as usize]);

    fs::remove_file(file(&store, 1, "b.shard1")).unwrap();
    refused(runtime.open(&b), Code::NotFound, "drive 1");
    runtime.remove(&b).unwrap();
    assert_eq!(files(&store), [""; 0]);
}

#[test]
fn new_objects_start_on_each_drive_in_turn() {
    let (store, runtime) = start(3);
    let mut starts = [0; 3];
    for name in 0..9 {
        let drive = rotation(&put(&runtime, &format!("striped://{name}"), b"first"));
        let shard = fs::read(file(&store, drive, &format!("{name}.shard{drive}"))).unwrap();
        assert!(shard.starts_with(b"first"));
        starts[drive] += 1;
    }
    assert_eq!(starts, [3; 3]);
}

#[test]
fn a_long_request_is_one_command_for_each_drive() {
    let store = Store::striped(4, 2 * UNIT);
    let runtime = store.start();
    let target = runtime.create("striped://a", 1 << 20).unwrap();
    let (mut queue, mut done) = (runtime.queue("striped").unwrap(), Vec::new());
    let into = memory(&runtime, &vec![1; 1 << 20]);
    queue.push(Request::read(&target, 0, &into, ..), 0).unwrap();
    while done.is_empty() {
        queue.poll(None, &mut done).unwrap();
    }
    done.remove(0).result.unwrap();
    assert_eq!((counter(&runtime, "commands"), counter(&runtime, "bounced_bytes")), (4, 0));
}

#[test]
fn requests_past_another_runtimes_shrink_are_refused() {
    let store = Store::striped(2, UNIT);
    let (first, second) = (store.start(), store.start());
    let stale = put(&first, "striped://a", &[1; 9000]);
    let target = second.open("striped://a").unwrap();
    // Both requests are inside the padding.
    target.resize(5000).unwrap();
    refused(read(&first, &stale, 6000, 100), Code::OutOfRange, "shrunk");
    target.resize(10).unwrap();
    refused(write(&first, &stale, 100, &[2; 100]), Code::OutOfRange, "shrunk");
    assert_eq!(stale.size().unwrap(), 10);
    target.resize(9000).unwrap();
    same(&read(&first, &stale, 10, 8990).unwrap(), &[0; 8990]);
}

#[test]
fn the_most_drives_work_and_a_single_drive_is_refused() {
    // Syncing each of them is quickest in memory.
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let drives: Vec<_> = (0..256).map(|n| root.path().join(n.to_string())).collect();
    let (runtime, bytes) = (start_on(&drives, 4096), noise(5, (1 << 20) + 5000));
    drop(put(&runtime, "striped://a", &bytes));
    runtime.rename("striped://a", "striped://b").unwrap();
    same(&get(&runtime, "striped://b").unwrap(), &bytes);

    let check = |drives, unit| tutti_tests::striped(tutti_tests::spec(), drives, unit).validate();
    refused(check(&drives[..1], 4096), Code::InvalidArgument, "backends[0].resource");
    refused(check(&drives, 0), Code::InvalidArgument, "config.stripe_unit: is 0");
    refused(check(&drives, 6144), Code::InvalidArgument, "config.stripe_unit: is 6144");
}
