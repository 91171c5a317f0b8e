//! Opening a store that exists: with no capacity, only to read, and with other users about.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use tutti::Code;
use tutti_store::Options;
use tutti_tests::scripted::Script;
use tutti_tests::{Store as Backend, code};

use crate::cache::{Cache, KIB, MIB, key};

crate::tests! { fn();
    a_store_remembers_its_capacity,
    with_no_capacity_or_read_only_nothing_is_created,
    a_reader_changes_nothing_even_in_a_damaged_store,
    readers_keep_writers_out_only_where_they_cannot_share,
    the_world_loses_its_access_and_a_chosen_group_keeps_it,
}

/// The mode and the bytes of each file in the first drive.
pub(crate) fn files(backend: &Backend) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let paths = fs::read_dir(&backend.drives[0]).unwrap().map(|entry| entry.unwrap().path());
    let describe = |path: PathBuf| {
        let (mode, bytes) = (path.metadata().unwrap().mode() & 0o777, fs::read(&path));
        (path, (mode, bytes.unwrap_or_default()))
    };
    paths.map(describe).collect()
}

fn set_modes(backend: &Backend, mode: u32) {
    let set = |path| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    files(backend).into_keys().for_each(set);
}

fn a_store_remembers_its_capacity() {
    let script = Script::new();
    for capacity_bytes in [4 * MIB, 8 * MIB] {
        Cache::on(script, capacity_bytes).fill(0..10, 100 * KIB);
        for _ in 0..2 {
            let cache = Cache::open(&script.start().into(), &Options::existing()).unwrap();
            assert_eq!(cache.statistics().unwrap().capacity_bytes, capacity_bytes);
            assert_eq!(cache.hits(0..10, 100 * KIB).len(), 10);
        }
    }
}

fn with_no_capacity_or_read_only_nothing_is_created() {
    let backend = Backend::local("auto");
    for options in [Options::existing(), Options::new(4 * MIB).read_only(true)] {
        assert_eq!(code(Cache::at(&backend, &options)), Some(Code::NotFound));
        assert!(files(&backend).is_empty());
    }
}

fn a_reader_changes_nothing_even_in_a_damaged_store() {
    let backend = Backend::local("auto");
    Cache::at(&backend, &Options::new(8 * MIB)).unwrap().fill(0..40, 100 * KIB);
    let first = backend.drives[0].join("kv.0000000001.segment");
    let mut damaged = fs::read(&first).unwrap();
    damaged[5] ^= 1;
    fs::write(first, damaged).unwrap();
    fs::write(backend.drives[0].join("kv.0000000099.segment"), [0; 8192]).unwrap();
    fs::remove_file(backend.drives[0].join("kv.lock")).unwrap();
    set_modes(&backend, 0o644);
    let before = files(&backend);
    let cache = Cache::at(&backend, &Options::new(MIB).read_only(true)).unwrap();
    assert_eq!(cache.hits(0..40, 100 * KIB), (1..40).collect::<Vec<_>>());
    assert_eq!(cache.set("k", b"new").unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(cache.delete(&[key(1)]).unwrap_err().code(), Code::PermissionDenied);
    cache.flush().and_then(|()| cache.close()).unwrap();
    assert!(files(&backend) == before);
}

fn readers_keep_writers_out_only_where_they_cannot_share() {
    let (backend, reading) = (Backend::erasure(2, 1, 4096), Options::existing().read_only(true));
    let refusal = |options| code(Cache::at(&backend, options));
    let writer = Cache::at(&backend, &Options::new(8 * MIB)).unwrap();
    assert_eq!(refusal(&reading), Some(Code::Busy));
    drop(writer);
    let (_reader, writing) = (Cache::at(&backend, &reading).unwrap(), Options::existing());
    for _ in 0..2 {
        assert_eq!(refusal(&writing), Some(Code::Busy));
        backend.drives.iter().for_each(|drive| _ = fs::remove_file(drive.join("kv.lock")));
    }

    // A reader's own index never outlives a writer, however briefly that has the store.
    let backend = Backend::local("auto");
    let write = |value: u8| Cache::at(&backend, &Options::new(4 * MIB)).unwrap().set("k", &[value]);
    write(0).unwrap();
    let readers = [(); 2].map(|()| Cache::at(&backend, &reading).unwrap());
    for value in 1..10 {
        write(value).unwrap();
        readers.iter().for_each(|reader| assert_eq!(reader.fetch("k"), Some(vec![value])));
    }
}

fn the_world_loses_its_access_and_a_chosen_group_keeps_it() {
    for (directory, expected) in [(0o755, 0o600), (0o2770, 0o660)] {
        let backend = Backend::local("auto");
        fs::set_permissions(&backend.drives[0], Permissions::from_mode(directory)).unwrap();
        let modes = || Vec::from_iter(files(&backend).into_values().map(|(mode, _)| mode));
        Cache::at(&backend, &Options::new(4 * MIB)).unwrap().fill(0..2, 100 * KIB);
        assert_eq!(modes(), [expected; 4]);
        set_modes(&backend, 0o644);
        let _with_socket = Cache::at(&backend, &Options::existing());
        assert_eq!(modes(), [expected; 5]);
    }
}
