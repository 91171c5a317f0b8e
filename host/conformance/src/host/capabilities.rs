//! A declared capability works, and an undeclared one is refused.

use tutti::{Capability, Code, MemoryKind, Request};

use crate::assert::{Result, Stop, refused, skip};
use crate::case::cases;
use crate::fixture::{BLOCK, Fixture};

cases!(&[]; those_on_names_are_true, those_on_whole_objects_are_true, those_on_objects_are_true);

#[track_caller]
fn as_declared<T>(f: &Fixture, capability: Capability, result: tutti::Result<T>) -> Result {
    match result {
        _ if !f.supports(capability) => {
            refused(&format!("the undeclared `{capability}`"), result, Code::Unsupported)
        }
        Ok(_) => Ok(()),
        Err(error) => Err(Stop::failed(format!("`{capability}` is declared, but gave: {error}"))),
    }
}

fn those_on_names_are_true(f: &Fixture) -> Result {
    let (first, second) = (f.uri("first"), f.uri("second"));
    as_declared(f, Capability::CREATE, f.runtime.create(&first, 1))?;
    as_declared(f, Capability::LIST, f.runtime.list(&first))?;
    let renamed = f.runtime.rename(&first, &second);
    let last = if renamed.is_ok() { &second } else { &first };
    if f.supports(Capability::RENAME) && !f.supports(Capability::CREATE) {
        refused("renaming a missing object", renamed, Code::NotFound)?;
    } else {
        as_declared(f, Capability::RENAME, renamed)?;
    }
    if f.supports(Capability::WHOLE_OBJECTS) && !f.supports(Capability::CREATE) {
        return Ok(());
    }
    as_declared(f, Capability::CREATE, f.runtime.remove(last))
}

fn those_on_whole_objects_are_true(f: &Fixture) -> Result {
    let (uri, whole) = (f.uri("object"), Capability::WHOLE_OBJECTS);
    as_declared(f, whole, f.runtime.write_object_from(&uri, None, |_| Ok(0)))?;
    as_declared(f, whole, f.runtime.write_object(&uri, b"bytes"))?;
    as_declared(f, whole, f.runtime.read_object(&uri, 0, &mut [0]))?;
    if f.supports(whole) { as_declared(f, whole, f.runtime.remove(&uri)) } else { Ok(()) }
}

fn those_on_objects_are_true(f: &Fixture) -> Result {
    let target = if f.supports(Capability::CREATE) {
        f.create("object", BLOCK)?
    } else if f.supports(Capability::WHOLE_OBJECTS) {
        f.runtime.write_object(&f.uri("object"), &[0; BLOCK])?;
        f.runtime.open(&f.uri("object"))?
    } else {
        return skip("the backend does not declare `create`");
    };
    let memory = f.runtime.allocate(BLOCK, MemoryKind::Host)?;
    let run = |request| f.runtime.run(&[request]).and_then(|outcome| outcome.status());
    as_declared(f, Capability::WRITE, run(Request::write(&target, 0, &memory, ..)))?;
    as_declared(f, Capability::READ, run(Request::read(&target, 0, &memory, ..)))?;
    as_declared(f, Capability::DISCARD, target.discard(0, 1))?;
    as_declared(f, Capability::RESIZE, target.resize(1))?;
    Ok(target.flush()?)
}
