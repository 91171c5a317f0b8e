//! Who can use the files of a backend, besides the user who made them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::process::{Gid, Uid, umask};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tutti::{Spec, StorageRuntime};
use tutti_tests::Store;

use crate::MakeStore;
use crate::sandbox::{require_root, skip};
use crate::support::{get, put, write, yaml_spec};

const TEAM: u32 = 61_000;

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

/// Every file and directory below these.
fn descendants(directories: &[PathBuf]) -> Vec<PathBuf> {
    let children = directories.iter().flat_map(|directory| directory.read_dir().unwrap());
    let mut all: Vec<_> = children.map(|child| child.unwrap().path()).collect();
    let inner: Vec<_> = all.iter().filter(|path| path.is_dir()).cloned().collect();
    all.extend(inner.chunks(1).flat_map(descendants));
    all
}

#[track_caller]
fn expect_modes(paths: &[PathBuf], file: u32, directory: u32) {
    assert!(!paths.is_empty());
    for path in paths {
        let expected = if path.is_dir() { directory } else { file };
        assert!(mode(path) == expected, "{path:?} has {:o}, not {expected:o}", mode(path));
    }
}

fn fill(store: &Store) {
    let runtime = store.start();
    put(&runtime, &store.uri("folder/old"), b"secret").flush().unwrap();
    runtime.rename(&store.uri("folder/old"), &store.uri("other/a")).unwrap();
}

pub(crate) fn new_files_follow_their_directory_and_not_the_umask(make: MakeStore) {
    for (drive_mode, mask, file, directory) in [
        (0o755, 0o022, 0o600, 0o700),
        (0o1777, 0o000, 0o600, 0o700),
        (0o750, 0o077, 0o640, 0o750),
        (0o2777, 0o022, 0o660, 0o2770),
    ] {
        umask(mask.into());
        let store = make();
        store.drives.iter().for_each(|drive| set_mode(drive, drive_mode));
        fill(&store);
        expect_modes(&descendants(&store.drives), file, directory);
        expect_modes(&store.drives, 0, drive_mode);
    }
}

pub(crate) fn old_files_lose_world_access_unless_they_are_the_users(make: MakeStore) {
    let store = make();
    store.drives.iter().for_each(|drive| set_mode(drive, 0o755));
    fill(&store);
    let all = descendants(&store.drives);
    all.iter().for_each(|path| set_mode(path, if path.is_dir() { 0o755 } else { 0o644 }));
    let read = |runtime: StorageRuntime| get(&runtime, &store.uri("other/a")).unwrap();
    assert_eq!(read(StorageRuntime::new(&read_only(&store)).unwrap()), b"secret");
    expect_modes(&all, 0o644, 0o755);
    assert_eq!(read(store.start()), b"secret");
    match store.scheme {
        "file" => expect_modes(&all, 0o644, 0o755),
        _ => expect_modes(&all, 0o600, 0o700),
    }
}

fn read_only(store: &Store) -> Spec {
    let config = match store.scheme {
        "file" => "",
        "striped" => "stripe_unit: 64K",
        _ => "data_shards: 2, parity_shards: 1",
    };
    let paths = &store.drives;
    let resource = format!("provider: {{type: directory, paths: {paths:?}, read_only: true}}");
    yaml_spec(store.scheme, &resource, "", config)
}

/// Runs `work` on a thread of a user whose own group has the same number, and who is in `groups`.
fn as_user(user: u32, groups: &[u32], work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let groups: Vec<_> = groups.iter().map(|&group| Gid::from_raw(group)).collect();
            set_thread_groups(&groups)
                .and_then(|()| set_thread_gid(Gid::from_raw(user)))
                .and_then(|()| set_thread_uid(Uid::from_raw(user)))
                .unwrap_or_else(|error| skip(format!("cannot become another user: {error}")));
            work();
        });
    });
}

fn group_owned_store(make: MakeStore, drive_mode: u32) -> Store {
    require_root("acting as several users");
    let store = make();
    // Load the plugins first, as the other users may be unable to read the build directory.
    store.spec.validate().unwrap();
    set_mode(store.drives[0].parent().unwrap(), 0o755);
    for drive in &store.drives {
        chown(drive, Some(60_001), Some(TEAM)).unwrap_or_else(|error| skip(error));
        set_mode(drive, drive_mode);
    }
    store
}

fn expect_none_opens(paths: &[PathBuf]) {
    assert!(!paths.is_empty());
    paths.iter().for_each(|path| assert!(fs::File::open(path).is_err(), "{path:?} opens"));
}

pub(crate) fn a_second_user_needs_the_directorys_group(make: MakeStore) {
    umask(0o022.into());
    for drive_mode in [0o2777, 0o775] {
        let store = group_owned_store(make, drive_mode);
        as_user(60_001, &[TEAM], || fill(&store));
        as_user(60_002, &[TEAM], || {
            let (runtime, uri) = (store.start(), store.uri("other/a"));
            write(&runtime, &runtime.open(&uri).unwrap(), 0, b"S").unwrap();
            runtime.rename(&uri, &store.uri("folder/b")).unwrap();
            put(&runtime, &uri, b"second").flush().unwrap();
        });
        as_user(60_001, &[TEAM], || {
            let runtime = store.start();
            assert_eq!(get(&runtime, &store.uri("folder/b")).unwrap(), b"Secret");
            assert_eq!(get(&runtime, &store.uri("other/a")).unwrap(), b"second");
        });
        let all = descendants(&store.drives);
        as_user(60_003, &[60_001, 60_002], || expect_none_opens(&all));
    }
}

pub(crate) fn group_rights_go_to_no_other_group(make: MakeStore) {
    let store = group_owned_store(make, 0o775);
    as_user(60_001, &[], || fill(&store));
    expect_modes(&descendants(&store.drives), 0o600, 0o700);
}

pub(crate) fn created_directories_follow_their_parent(parent: &Path) {
    for (drive_mode, expected) in [(0o755, 0o700), (0o2775, 0o2770)] {
        let root = tempfile::tempdir_in(parent).unwrap();
        set_mode(root.path(), drive_mode);
        let spec = tutti_tests::local(tutti_tests::spec(), &root.path().join("a/b"), "auto");
        drop(StorageRuntime::new(&spec).unwrap());
        expect_modes(&descendants(&[root.path().into()]), 0, expected);
    }
}
