//! Names, and their confinement to the granted drives.

use std::fs;
use std::os::unix::fs::symlink;

use tutti::Code;
use tutti_tests::Store;

use crate::support::*;
use crate::{UNIT, file, files, long_uri, start};

#[test]
fn long_names_reach_other_directories_of_the_drives() {
    let (store, runtime) = start(2);
    let shared: Vec<_> = store.drives.iter().map(|drive| drive.join("shared")).collect();
    put(&runtime, &long_uri("a", &store.drives, "&rot=1"), b"bytes");
    let uri = long_uri("x/b", &shared, "&rot=1");
    runtime.rename("striped://a", &uri).unwrap();
    let target = runtime.open(&long_uri("x//./b", &shared, "")).unwrap();
    assert_eq!(target.long_uri(), uri);
    assert!(fs::read(shared[1].join("striped/x/b.shard1")).unwrap().starts_with(b"bytes"));
    assert_eq!(runtime.list(&long_uri("", &shared, "")).unwrap()[0].uri, uri);
    assert_eq!(runtime.list("striped://").unwrap().len(), 0);
}

#[test]
fn nothing_outside_the_drives_is_reached() {
    let (store, runtime) = start(2);
    let [first, second] = [0, 1].map(|drive| store.drives[drive].clone());
    let outside = first.with_file_name("outside");
    fs::create_dir(&outside).unwrap();
    put(&runtime, "striped://inside", b"inside");
    symlink("../../outside", file(&store, 1, "link")).unwrap();
    let before = files(&store);
    for uri in [
        store.uri("../../outside/a"),
        store.uri("link/a"),
        long_uri("a", &[first.clone(), outside.clone()], ""),
        long_uri("a", &[first.clone(), second.join("../outside")], ""),
        long_uri("a", &[second, first], ""),
    ] {
        refused(runtime.open(&uri), Code::InvalidArgument, "outside");
        refused(runtime.create(&uri, 1), Code::InvalidArgument, "outside");
        refused(runtime.remove(&uri), Code::InvalidArgument, "outside");
        refused(runtime.rename("striped://inside", &uri), Code::InvalidArgument, "outside");
    }
    refused(runtime.list("striped://../../"), Code::InvalidArgument, "outside");
    assert_eq!((files(&store), outside.read_dir().unwrap().count()), (before, 0));
}

#[test]
fn bad_names_are_refused_with_their_cause() {
    let (store, runtime) = start(2);
    for (uri, cause) in [
        (store.uri(""), "is empty"),
        (store.uri("a/"), "a directory's"),
        (store.uri("a\0"), "NUL"),
        (store.uri("a.shard1/b"), "named like an object's files"),
        (store.uri("a?b"), "`b` is not a key"),
        (long_uri("", &store.drives, ""), "is empty"),
        (long_uri("a", &store.drives[..1], ""), "has 2 drives"),
    ] {
        refused(runtime.create(&uri, 1), Code::InvalidArgument, cause);
    }
    assert_eq!(files(&store), [""; 0]);
}

#[test]
fn names_like_an_objects_files_are_objects_of_their_own() {
    let (store, runtime) = start(2);
    let names = [".lock", "a", "a.intent", "a.shard0", "a.stripe", "a/b"];
    names.iter().for_each(|name| drop(put(&runtime, &store.uri(name), name.as_bytes())));
    for name in names {
        assert_eq!(get(&runtime, &store.uri(name)).unwrap(), name.as_bytes());
    }
    let list = |prefix| runtime.list(prefix).unwrap().into_iter().map(|object| object.uri);
    assert!(list("striped://").eq(names.map(|name| store.uri(name))));
    assert!(list("striped://a.st").eq(["striped://a.stripe"]));
}

#[test]
fn a_rename_onto_an_alias_of_the_name_loses_nothing() {
    let (store, runtime) = start(2);
    put(&runtime, "striped://a", b"kept");
    let links: Vec<_> = store.drives.iter().map(|drive| drive.join("link")).collect();
    links.iter().for_each(|link| symlink(".", link).unwrap());
    runtime.rename("striped://a", &long_uri("a", &links, "")).unwrap();
    assert_eq!(get(&runtime, "striped://a").unwrap(), b"kept");
}

#[test]
fn opens_race_with_another_runtimes_resizes_and_crossed_renames() {
    let store = Store::striped(3, UNIT);
    let runtimes = [store.start(), store.start(), store.start()];
    let target = put(&runtimes[0], "striped://a", b"kept");
    let ok_or_not_found = |result: tutti::Result<()>| {
        assert!(result.as_ref().err().is_none_or(|e| e.code() == Code::NotFound), "{result:?}")
    };
    let changes = |next_round: &dyn Fn()| {
        std::thread::scope(|scope| {
            for (from, to) in [("striped://a", "striped://b"), ("striped://b", "striped://a")] {
                let runtime = &runtimes[0];
                scope
                    .spawn(move || (0..10).for_each(|_| ok_or_not_found(runtime.rename(from, to))));
            }
            for n in 0..20 {
                next_round();
                target.resize(4 + n % 2 * 99_999).unwrap();
            }
        });
    };
    beside(changes, || {
        for uri in ["striped://a", "striped://b"] {
            let check = |target| same(&read(&runtimes[1], &target, 0, 4).unwrap(), b"kept");
            ok_or_not_found(runtimes[1].open(uri).map(check));
        }
    });
    assert_eq!((runtimes[2].list("striped://").unwrap().len(), files(&store).len()), (1, 6));
}
