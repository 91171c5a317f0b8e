//! Opening, creating, listing, renaming and removing.

use tutti::Code;

use crate::assert::{Result, ensure, equal, refused};
use crate::case::cases;
use crate::fixture::{BLOCK, Fixture};

cases!(&[];
    bad_uris_are_refused,
    a_taken_name_is_refused_and_keeps_its_bytes[CREATE, READ, WRITE],
    both_uris_open_the_same_object[CREATE, READ, WRITE],
    unusual_names_stay_distinct[CREATE, READ, WRITE],
    open_batch_answers_each_uri_in_order[CREATE],
    a_removed_name_is_free_and_starts_as_zeros[CREATE, READ, WRITE],
    a_removed_object_serves_its_open_targets[CREATE, READ, WRITE],
    an_unsynced_removal_frees_the_name_and_serves_open_targets[CREATE, READ, WRITE],
    rename_moves_the_bytes[CREATE, READ, WRITE, RENAME],
    rename_replaces_the_destination[CREATE, READ, WRITE, RENAME],
    a_rename_that_moves_nothing_loses_nothing[CREATE, READ, WRITE, RENAME],
    list_gives_the_names_and_sizes_under_a_prefix[CREATE, LIST],
);

fn bad_uris_are_refused(f: &Fixture) -> Result {
    let missing = f.uri("missing");
    refused("a URI with no scheme", f.runtime.open("no-scheme"), Code::InvalidArgument)?;
    refused("an unknown scheme", f.runtime.open(&format!("no-such-{missing}")), Code::NotFound)?;
    refused("opening a missing object", f.runtime.open(&missing), Code::NotFound)?;
    refused("opening it again", f.runtime.open(&missing), Code::NotFound)
}

fn a_taken_name_is_refused_and_keeps_its_bytes(f: &Fixture) -> Result {
    let bytes = f.random_bytes(BLOCK + 1);
    drop(f.object_with("taken", &bytes)?);
    refused("creating it again", f.runtime.create(&f.uri("taken"), 7), Code::AlreadyExists)?;
    f.verify(&f.runtime.open(&f.uri("taken"))?, &bytes)
}

fn both_uris_open_the_same_object(f: &Fixture) -> Result {
    let mut bytes = f.random_bytes(3 * BLOCK + 5);
    let first = f.object_with("shared", &bytes)?;
    equal("the target's URI", first.uri(), &f.uri("shared"))?;
    for (offset, uri) in [(10, first.uri()), (BLOCK - 2, first.long_uri())] {
        let second = f.runtime.open(uri)?;
        f.verify(&second, &bytes)?;
        f.write(&second, offset, b"changed")?;
        bytes[offset..][..7].copy_from_slice(b"changed");
        drop(second);
        f.verify(&first, &bytes)?;
    }
    Ok(())
}

/// A backend may refuse a name, but must never confuse it with another.
fn unusual_names_stay_distinct(f: &Fixture) -> Result {
    let mut kept = Vec::new();
    for name in ["a", "A", "a b", "a%20b", "a+b", "a.b", "a?b", "a#b", "a'\"$b", "ä-键"] {
        match f.runtime.create(&f.uri(name), name.len() as u64) {
            Err(error) if error.code() == Code::InvalidArgument && name != "a" => continue,
            created => f.write(&created?, 0, name.as_bytes())?,
        }
        kept.push(name);
    }
    kept.iter().try_for_each(|name| f.verify(&f.runtime.open(&f.uri(name))?, name.as_bytes()))
}

fn open_batch_answers_each_uri_in_order(f: &Fixture) -> Result {
    for size in 0..8 {
        f.create(&format!("size-{size}"), size)?;
    }
    // Enough that the opens are spread over threads.
    let uri =
        |index| if index % 10 == 9 { "bad".into() } else { f.uri(&format!("size-{}", index % 10)) };
    let uris: Vec<String> = (0..130).map(uri).collect();
    let opened = f.runtime.open_batch(&uris);
    equal("the number of results", opened.len(), uris.len())?;
    for (index, result) in opened.into_iter().enumerate() {
        match index as u64 % 10 {
            8 => refused("a missing object", result, Code::NotFound)?,
            9 => refused("a bad URI", result, Code::InvalidArgument)?,
            size => equal(&uris[index], result?.size()?, size)?,
        }
    }
    equal("the results for no URIs", f.runtime.open_batch::<&str>(&[]).len(), 0)
}

fn a_removed_name_is_free_and_starts_as_zeros(f: &Fixture) -> Result {
    let uri = f.uri("reused");
    drop(f.object_with("reused", &f.random_bytes(3 * BLOCK))?);
    f.runtime.remove(&uri)?;
    refused("opening a removed object", f.runtime.open(&uri), Code::NotFound)?;
    refused("removing it again", f.runtime.remove(&uri), Code::NotFound)?;
    f.verify(&f.create("reused", 2 * BLOCK + 1)?, &[0; 2 * BLOCK + 1])
}

fn a_removed_object_serves_its_open_targets(f: &Fixture) -> Result {
    let (mut old_bytes, new_bytes) = (f.random_bytes(2 * BLOCK + 9), f.random_bytes(2 * BLOCK + 9));
    let old = f.object_with("name", &old_bytes)?;
    f.runtime.remove(old.uri())?;
    let new = f.object_with("name", &new_bytes)?;
    f.write(&old, BLOCK - 2, b"still")?;
    old_bytes[BLOCK - 2..][..5].copy_from_slice(b"still");
    f.verify(&old, &old_bytes)?;
    drop((old, new));
    f.verify(&f.runtime.open(&f.uri("name"))?, &new_bytes)
}

fn an_unsynced_removal_frees_the_name_and_serves_open_targets(f: &Fixture) -> Result {
    let (mut bytes, uri) = (f.random_bytes(2 * BLOCK + 9), f.uri("name"));
    let old = f.object_with("name", &bytes)?;
    f.runtime.remove_unsynced(&uri)?;
    refused("opening a removed object", f.runtime.open(&uri), Code::NotFound)?;
    refused("removing it again", f.runtime.remove_unsynced(&uri), Code::NotFound)?;
    let new = f.create("name", 2 * BLOCK)?;
    f.write(&old, BLOCK - 2, b"still")?;
    bytes[BLOCK - 2..][..5].copy_from_slice(b"still");
    f.verify(&old, &bytes)?;
    drop((old, new));
    f.verify(&f.runtime.open(&uri)?, &[0; 2 * BLOCK])
}

fn rename_moves_the_bytes(f: &Fixture) -> Result {
    let mut bytes = f.random_bytes(40 * BLOCK + 3);
    let target = f.object_with("from", &bytes)?;
    f.runtime.rename(&f.uri("from"), &f.uri("to"))?;
    refused("opening the old name", f.runtime.open(&f.uri("from")), Code::NotFound)?;
    f.write(&target, 1, b"after")?;
    bytes[1..6].copy_from_slice(b"after");
    f.verify(&f.runtime.open(&f.uri("to"))?, &bytes)
}

fn rename_replaces_the_destination(f: &Fixture) -> Result {
    let (old_bytes, new_bytes) = (f.random_bytes(40 * BLOCK), f.random_bytes(BLOCK + 1));
    let old = f.object_with("to", &old_bytes)?;
    drop(f.object_with("from", &new_bytes)?);
    f.runtime.rename(&f.uri("from"), &f.uri("to"))?;
    f.verify(&f.runtime.open(&f.uri("to"))?, &new_bytes)?;
    f.verify(&old, &old_bytes)
}

fn a_rename_that_moves_nothing_loses_nothing(f: &Fixture) -> Result {
    let (bytes, uri) = (f.random_bytes(BLOCK + 1), f.uri("kept"));
    drop(f.object_with("kept", &bytes)?);
    let renamed = f.runtime.rename(&f.uri("missing"), &uri);
    refused("renaming a missing object", renamed, Code::NotFound)?;
    f.runtime.rename(&uri, &uri)?;
    f.verify(&f.runtime.open(&uri)?, &bytes)
}

fn list_gives_the_names_and_sizes_under_a_prefix(f: &Fixture) -> Result {
    let list = |prefix| -> Result<Vec<_>> {
        let listing = f.runtime.list(&f.uri(prefix))?;
        Ok(listing.into_iter().map(|object| (object.uri, object.size)).collect())
    };
    let entry = |name, size| (f.uri(name), size);
    ensure!(list("")?.is_empty(), "an unused prefix lists objects");
    for (name, size) in [("b", 3 * BLOCK + 1), ("a-2", 0), ("a-1", 5)] {
        f.create(name, size)?;
    }
    let all = [entry("a-1", 5), entry("a-2", 0), entry("b", 3 * BLOCK as u64 + 1)];
    equal("the listing", &list("")?[..], &all)?;
    equal("the listing of a longer prefix", &list("a-")?[..], &all[..2])?;
    equal("the listing of a whole name", &list("b")?[..], &all[2..])?;
    f.runtime.remove(&f.uri("a-1"))?;
    equal("the listing after a removal", &list("")?[..], &all[1..])
}
