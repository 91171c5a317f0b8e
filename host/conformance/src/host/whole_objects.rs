//! Objects that are written whole, and read with or without being opened.

use tutti::{Code, MemoryKind::Host, Request};

use crate::assert::{Result, ensure, equal, refused, same_bytes};
use crate::case::cases;
use crate::fixture::{BLOCK, Fixture, KIB, MIB, in_parallel};

cases!(&[tutti::Capability::WHOLE_OBJECTS];
    a_read_gives_the_size_and_the_bytes_that_exist,
    an_object_is_replaced_and_removed,
    unusual_names_stay_distinct,
    a_large_stream_is_stored_in_order,
    a_stream_that_fails_leaves_the_old_object,
    racing_reads_never_mix_versions,
    many_threads_read_and_write,
    list_takes_any_prefix[LIST],
    a_batch_reads_any_ranges[READ],
    an_open_target_never_gives_a_newer_version[READ],
    objects_outlive_the_runtime[DURABLE],
);

/// Above the sizes at which a backend is likely to split a transfer.
const LARGE: usize = 17 * MIB + 5;
const UNTOUCHED: u8 = 0xa5;

/// Requires that the object has exactly these bytes.
#[track_caller]
fn verify(f: &Fixture, uri: &str, bytes: &[u8]) -> Result {
    let mut found = vec![UNTOUCHED; bytes.len()];
    equal("the size", f.runtime.read_object(uri, 0, &mut found)?, bytes.len() as u64)?;
    same_bytes(uri, &found, bytes)
}

fn stored(f: &Fixture, name: &str, size: usize) -> Result<(String, Vec<u8>)> {
    let (uri, bytes) = (f.uri(name), f.random_bytes(size));
    f.runtime.write_object(&uri, &bytes)?;
    Ok((uri, bytes))
}

/// A source that gives `bytes` in pieces of an odd size, and then `end`.
fn source(
    mut bytes: &[u8],
    end: tutti::Result<usize>,
) -> impl FnMut(&mut [u8]) -> tutti::Result<usize> {
    move |into| {
        let length = into.len().min(bytes.len()).min(MIB - 3);
        into[..length].copy_from_slice(&bytes[..length]);
        bytes = &bytes[length..];
        if length == 0 { end.clone() } else { Ok(length) }
    }
}

fn a_read_gives_the_size_and_the_bytes_that_exist(f: &Fixture) -> Result {
    for size in [0, 1, BLOCK + 1] {
        let (uri, bytes) = stored(f, &format!("size-{size}"), size)?;
        let ends = [(size / 2, size), (size.saturating_sub(1), 9), (size, 1), (size + 7, 1)];
        for (offset, length) in
            [(0, 0), (0, 1), (0, size), (0, LARGE), (usize::MAX, 1)].into_iter().chain(ends)
        {
            let what = format!("{length} bytes at {offset} of {size}");
            let mut found = vec![UNTOUCHED; length];
            equal(&what, f.runtime.read_object(&uri, offset as u64, &mut found)?, size as u64)?;
            let (mut expected, rest) = (vec![UNTOUCHED; length], &bytes[offset.min(size)..]);
            let exist = length.min(rest.len());
            expected[..exist].copy_from_slice(&rest[..exist]);
            same_bytes(what, &found, &expected)?;
        }
    }
    Ok(())
}

fn an_object_is_replaced_and_removed(f: &Fixture) -> Result {
    let uri = f.uri("name");
    refused("reading a missing object", f.runtime.read_object(&uri, 0, &mut [0]), Code::NotFound)?;
    for size in [3 * BLOCK, 5, 0, BLOCK] {
        verify(f, &uri, &stored(f, "name", size)?.1)?;
    }
    f.runtime.remove(&uri)?;
    refused("reading a removed object", f.runtime.read_object(&uri, 0, &mut []), Code::NotFound)?;
    refused("opening a removed object", f.runtime.open(&uri), Code::NotFound)?;
    let again = f.runtime.remove(&uri);
    if again.is_ok() { Ok(()) } else { refused("removing it again", again, Code::NotFound) }
}

/// A backend may refuse a name, but must never confuse it with another.
fn unusual_names_stay_distinct(f: &Fixture) -> Result {
    let mut kept = Vec::new();
    for name in [
        "a", "A", "a b", "a%20b", "a+b", "a?b", "a#b", "a'\"$&<b", "ä-键", "a/", "d/e", "d//e",
        "d/./e",
    ] {
        match f.runtime.write_object(&f.uri(name), name.as_bytes()) {
            Err(error) if error.code() == Code::InvalidArgument && name != "a" => continue,
            written => written?,
        }
        kept.push(name);
    }
    kept.iter().try_for_each(|name| verify(f, &f.uri(name), name.as_bytes()))
}

fn a_large_stream_is_stored_in_order(f: &Fixture) -> Result {
    let uri = f.uri("stream");
    for (size, is_known) in [(0, false), (16 * MIB, false), (LARGE, true)] {
        let bytes = f.random_bytes(size);
        f.runtime.write_object_from(
            &uri,
            is_known.then_some(size as u64),
            source(&bytes, Ok(0)),
        )?;
        verify(f, &uri, &bytes)?;
    }
    Ok(())
}

fn a_stream_that_fails_leaves_the_old_object(f: &Fixture) -> Result {
    let (uri, old) = stored(f, "kept", BLOCK)?;
    for size in [BLOCK, LARGE] {
        let (bytes, end) = (f.random_bytes(size), Err(Code::DataLoss.error("the source failed")));
        let written = f.runtime.write_object_from(&uri, None, source(&bytes, end));
        refused("a stream that fails", written, Code::DataLoss)?;
        verify(f, &uri, &old)?;
    }
    Ok(())
}

/// A read that races with a write may fail, but what it returns must be one version.
fn racing_reads_never_mix_versions(f: &Fixture) -> Result {
    let versions = [0, 1].map(|more| f.random_bytes(9 * MIB + more));
    let uri = f.uri("raced");
    f.runtime.write_object(&uri, &versions[0])?;
    let race = |thread| {
        let mut found = vec![0; 10 * MIB];
        for round in 1..=4 {
            if thread == 0 {
                f.runtime.write_object(&uri, &versions[round % 2])?;
            } else if let Ok(size) = f.runtime.read_object(&uri, 0, &mut found) {
                let found = found.get(..size as usize);
                ensure!(
                    versions.iter().any(|it| Some(&it[..]) == found),
                    "a read mixed two versions"
                );
            }
        }
        Ok(())
    };
    in_parallel(3, race)?;
    verify(f, &uri, &versions[0])
}

fn many_threads_read_and_write(f: &Fixture) -> Result {
    let round_trip = |thread| {
        let (uri, bytes) = stored(f, &format!("thread-{thread}"), BLOCK + thread)?;
        verify(f, &uri, &bytes)
    };
    in_parallel(128, round_trip).map(drop)
}

fn list_takes_any_prefix(f: &Fixture) -> Result {
    let list = |prefix| -> Result<Vec<_>> {
        let listing = f.runtime.list(&format!("{}{prefix}", f.uri("")))?;
        Ok(listing.into_iter().map(|object| (object.uri, object.size as usize)).collect())
    };
    ensure!(list("")?.is_empty(), "an unused prefix lists objects");
    let objects = [("a-1", 5), ("a-2", 0), ("b", BLOCK + 1)];
    for (name, size) in objects {
        stored(f, name, size)?;
    }
    let all = objects.map(|(name, size)| (f.uri(name), size));
    equal("the listing", &list("")?[..], &all)?;
    equal("the listing of a longer prefix", &list("a-")?[..], &all[..2])?;
    equal("the listing of a whole name", &list("b")?[..], &all[2..])?;
    f.runtime.remove(&f.uri("a-1"))?;
    equal("the listing after a removal", &list("")?[..], &all[1..])
}

fn a_batch_reads_any_ranges(f: &Fixture) -> Result {
    let objects = [stored(f, "large", LARGE)?, stored(f, "small", 300 * KIB)?];
    let targets = [f.runtime.open(&objects[0].0)?, f.runtime.open(&objects[1].0)?];
    f.verify(&targets[0], &objects[0].1)?;
    // Each range is an object, an offset and a length. Most continue the one before, in either object.
    let (mut rng, mut ranges, mut offset) =
        (f.rng(), vec![(0, 3, 9 * MIB), (0, 3 + 9 * MIB, 1)], 0);
    for _ in 0..60 {
        offset = if rng.u8(..8) == 0 { rng.usize(..50 * KIB) } else { offset };
        let length = rng.usize(1..BLOCK);
        ranges.push((usize::from(rng.u8(..4) == 0), offset, length));
        offset += length;
    }
    rng.shuffle(&mut ranges);
    let memory = f.runtime.allocate(ranges.iter().map(|range| range.2).sum(), Host)?;
    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for (object, offset, length) in ranges {
        let at = expected.len();
        requests.push(Request::read(&targets[object], offset as u64, &memory, at..at + length));
        expected.extend_from_slice(&objects[object].1[offset..][..length]);
    }
    f.runtime.submit(&requests)?.wait().status()?;
    same_bytes("the memory", &memory.bytes()?, &expected)?;
    let past_end = f.runtime.submit(&[Request::read(&targets[1], 300 * KIB as u64, &memory, ..1)]);
    refused("a read past the end", past_end, Code::OutOfRange)
}

fn an_open_target_never_gives_a_newer_version(f: &Fixture) -> Result {
    let (uri, old) = stored(f, "name", 2 * BLOCK)?;
    let (target, memory) = (f.runtime.open(&uri)?, f.runtime.allocate(BLOCK, Host)?);
    for size in [2 * BLOCK, 1] {
        let (_, new) = stored(f, "name", size)?;
        if f.runtime.run(&[Request::read(&target, BLOCK as u64, &memory, ..)])?.status().is_ok() {
            same_bytes("the replaced object", &memory.bytes()?, &old[BLOCK..])?;
        }
        f.verify(&f.runtime.open(&uri)?, &new)?;
    }
    Ok(())
}

fn objects_outlive_the_runtime(f: &Fixture) -> Result {
    let (uri, bytes) = stored(f, "kept", BLOCK + 1)?;
    verify(&f.restart()?, &uri, &bytes)
}
