//! Looking inside a live store, and verifying, clearing and resizing it from another handle.

use std::fs;
use std::ops::ControlFlow::Continue;

use tutti::Code;
use tutti_store::Options;
use tutti_tests::{Store as Backend, code};

use crate::cache::{Cache, KIB, MIB, bytes, key};

crate::tests! { fn();
    the_status_names_namespaces_and_processes_even_after_a_restart,
    verify_drops_what_is_damaged_and_counts_no_hit,
    a_clear_erases_one_namespace_from_blocks_that_another_shares,
    only_a_resize_changes_a_live_capacity,
}

fn open(backend: &Backend, namespace: &str, capacity_mib: u64) -> Cache {
    Cache::at(backend, &Options::new(capacity_mib * MIB).namespace(namespace)).unwrap()
}

fn operator(backend: &Backend) -> Cache {
    Cache::at(backend, &Options::existing().for_maintenance()).unwrap()
}

fn is_on_disk(backend: &Backend, needle: &[u8]) -> bool {
    let files = crate::reopening::files(backend).into_values();
    files.into_iter().any(|(_, bytes)| bytes.windows(needle.len()).any(|window| window == needle))
}

fn the_status_names_namespaces_and_processes_even_after_a_restart() {
    let backend = Backend::local("auto");
    let (first, second) = (open(&backend, "llama", 16), open(&backend, "", 16));
    first.fill(0..3, 10 * KIB);
    second.fill(0..2, KIB);
    assert_eq!(first.hits(0..4, 10 * KIB).len(), 3);
    let status = operator(&backend).status().unwrap();
    let roles = Vec::from_iter(status.processes.iter().map(|process| process.role.as_str()));
    assert_eq!(
        (roles, status.hit_rate, status.healthy),
        (vec!["owner", "writer"], Some(0.75), true)
    );
    assert_eq!(code(operator(&backend).set("k", b"v")), Some(Code::PermissionDenied));
    drop((second, first));
    let status = operator(&backend).status().unwrap();
    let namespaces =
        status.namespaces.iter().map(|it| (it.name.as_deref().unwrap(), it.keys, it.bytes));
    assert_eq!(Vec::from_iter(namespaces), [("llama", 3, 30 << 10), ("", 2, 2 << 10)]);
    assert_eq!((status.statistics.keys, status.bytes), (5, 32 << 10));
}

fn verify_drops_what_is_damaged_and_counts_no_hit() {
    let backend = Backend::local("auto");
    let cache = open(&backend, "", 128);
    cache.fill(0..10, 64 * KIB);
    cache.fill(10..11, 17 << 20);
    let verify = || operator(&backend).verify(|_| Continue(())).unwrap();
    assert!(verify().is_clean());
    for number in [1, 2] {
        let path = backend.drives[0].join(format!("kv.{number:010}.segment"));
        let file = fs::File::options().write(true).open(path).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"damage", 100).unwrap();
    }
    let found = verify();
    assert_eq!((found.keys, found.damaged, found.bytes_done), (11, 2, found.bytes_total));
    assert_eq!((cache.statistics().unwrap().hits, verify().keys), (0, 9));
}

fn a_clear_erases_one_namespace_from_blocks_that_another_shares() {
    let backend = Backend::local("auto");
    let (secret, other) = (open(&backend, "secret", 4), open(&backend, "other", 4));
    secret.set("k", b"a replaced secret").unwrap();
    secret.set("k", b"a small secret").unwrap();
    other.set("k", b"public").unwrap();
    // Eviction copies both values forward, into one block.
    for first in (0..100).step_by(10) {
        assert!(secret.fetch("k").is_some() && other.fetch("k").is_some());
        other.fill(first..first + 10, 50 * KIB);
    }
    secret.set("large", &b"a large secret".repeat(10_000)).unwrap();
    secret.set("large", b"a newer secret").unwrap();
    assert!(secret.statistics().unwrap().rescues > 0 && is_on_disk(&backend, b"small secret"));
    operator(&backend).clear(Some("secret")).unwrap();
    for needle in ["replaced", "small", "large", "newer"] {
        assert!(!is_on_disk(&backend, format!("{needle} secret").as_bytes()), "{needle}");
    }
    assert_eq!((secret.fetch("k"), other.fetch("k")), (None, Some(b"public".into())));
    assert_eq!(other.fetch(&key(99)), Some(bytes(99, 50 * KIB)));
    secret.clear(None).unwrap();
    assert!(!is_on_disk(&backend, b"public") && other.statistics().unwrap().keys == 0);
    other.fill(0..2, KIB);
}

fn only_a_resize_changes_a_live_capacity() {
    let backend = Backend::local("auto");
    let owner = open(&backend, "", 16);
    owner.fill(0..100, 100 * KIB);
    // Even between two owners, a newcomer's capacity does not count.
    let second = open(&backend, "", 2);
    drop(owner);
    let third = open(&backend, "", 2);
    assert_eq!(third.hits(0..100, 100 * KIB).len(), 100);
    assert_eq!(code(second.resize(1)), Some(Code::InvalidArgument));
    operator(&backend).resize(4 * MIB).unwrap();
    let statistics = third.statistics().unwrap();
    assert!(statistics.capacity_bytes == 4 * MIB && statistics.used_bytes <= 4 * MIB);
    assert_eq!(third.hits(80..100, 100 * KIB).len(), 20);
    second.resize(32 * MIB).unwrap();
    third.fill(100..300, 100 * KIB);
    drop((second, third));
    let again = Cache::at(&backend, &Options::existing()).unwrap();
    assert_eq!(again.statistics().unwrap().capacity_bytes, 32 * MIB);
    assert_eq!(again.hits(80..300, 100 * KIB).len(), 220);
}
