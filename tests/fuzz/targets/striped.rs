//! Descriptors and intents, and then every use of the objects that they describe.
//!
//! Each line of the input is a file: its drive or `*` for both, its object, `s` for a descriptor,
//! `i` for an intent or `h` for the mark of a half-made object, and its JSON.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use tutti::{MemoryKind, Request, Result};
use tutti_fuzz::{Sandbox, record, write_seeds};

const SHARD_BYTES: usize = 8192;

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::default);

fn seeds() -> Vec<String> {
    let descriptor = |unit: u64, size: u64, resizing| {
        let place = r#""id":"1","shard":#,"shards":2,"rotation":1"#;
        format!(r#"{{{place},"unit":{unit},"size":{size},"resizing":{resizing}}}"#)
    };
    let intent = |from, to| {
        format!(r#"{{"id":"2","drive":#,"drives":2,"from":{from},"to":{to},"described":true}}"#)
    };
    let (a, b) = (r#"{"name":"a"}"#, r#"{"name":"b","devs":["@/d0","@/d1"]}"#);
    let (sound, renaming) = (descriptor(4096, 9000, false), intent(a, b));
    vec![
        format!("*as{sound}"),
        format!("*as{sound}\n0as{}", descriptor(4096, 100, true)),
        format!("*as{}\n*bs{}", descriptor(4096, u64::MAX, false), descriptor(u64::MAX, 1, false)),
        format!("1as{sound}\n0ah{sound}"),
        format!("*as{sound}\n*ai{}", intent(a, "null")),
        format!("*as{sound}\n*ai{renaming}\n*bi{renaming}"),
    ]
}

fn store(line: &str) -> Option<()> {
    let (head, json) = line.split_at_checked(3)?;
    let &[drives, object, role] = head.as_bytes() else { return None };
    let name = if object % 2 == 1 { "a" } else { "b" };
    let kind = if role == b'i' { "tutti-intent" } else { "tutti-stripe" };
    let suffix = if role == b's' { "stripe" } else { "intent" };
    for drive in (0..2).filter(|&drive| drives == b'*' || usize::from(drives) % 2 == drive) {
        let stem = SANDBOX.base.join(format!("d{drive}/striped/{name}"));
        fs::write(stem.with_extension(suffix), record(kind, json, drive)).unwrap();
        fs::write(stem.with_extension(format!("shard{drive}")), [0; SHARD_BYTES]).unwrap();
    }
    Some(())
}

fn use_object(uri: &str) -> Result<()> {
    let runtime = &SANDBOX.runtime;
    let target = runtime.open(uri)?;
    let (size, memory) = (target.size()?, runtime.allocate(1, MemoryKind::Host)?);
    assert!(size <= 2 * SHARD_BYTES as u64, "an object is larger than its shards");
    if let Some(last) = size.checked_sub(1) {
        let read = runtime.run(&[Request::read(&target, last, &memory, 0..1)])?.status();
        assert_eq!(read, Ok(()), "an object opens, but its last byte is not there");
    }
    target.discard(size / 2, size / 4)?;
    target.resize(5000)?;
    target.flush()
}

libfuzzer_sys::fuzz_target!(init: write_seeds(seeds()), |input: &[u8]| {
    let Some(text) = SANDBOX.expand(input) else { return };
    SANDBOX.reset();
    text.lines().take(6).for_each(|line| _ = store(line));
    let (runtime, a, b) = (&SANDBOX.runtime, "striped://a", "striped://b");
    let _ = (use_object(a), runtime.list("striped://"), use_object(b));
    let _ = (runtime.rename(a, b), runtime.remove(b), runtime.create(a, 1));
    SANDBOX.expect_confined();
});
