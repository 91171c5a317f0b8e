use std::path::Path;

use tutti_sdk::{Code, Result};

use super::*;

const CANONICAL: &str = "
accelerators: [{accel_id: 1, view_root: /v1}, {accel_id: 0, view_root: v0}]
nvmes:
  - {device_id: 7, pci_addr: '0:3B:0.0', backing_mount_path: /m7, allowed_accel_ids: [1, 0]}
  - {device_id: 2, backing_mount_path: m2/}
";

const LEGACY: &str = "
gpus: [{id: 0, mount_path: /v0}, {id: 1, mount_path: /v1}]
nvmes:
  - {pci_addr: '0000:3b:00.0', mount_path: /m0, allowed_gpus: [1], kernel_ioq_cap: 8}
  - {pci_addr: '0000:3c:00.0', mount_path: /m1, allowed_gpus: []}
";

/// Reads `yaml` as if it were a file in `dir`.
pub(crate) fn read(yaml: &str, dir: impl AsRef<Path>) -> Result<Config> {
    let document = tutti_yaml::read(yaml.as_bytes())?;
    load::validate(tutti_sdk::config::parse("", &document)?, dir.as_ref())
}

#[test]
fn defaults_are_filled_in_and_lists_are_sorted() {
    let expected = r#"grpc.endpoint = "127.0.0.1:50051"
grpc.allow_remote = false
accelerators[0].accel_id = 0
accelerators[0].view_root = "/etc/v0"
accelerators[1].accel_id = 1
accelerators[1].view_root = "/v1"
nvmes[0].device_id = 2
nvmes[0].create = false
nvmes[0].backing_mount_path = "/etc/m2"
nvmes[0].allowed_accel_ids = [0, 1]
nvmes[0].queue_capacity = 128
nvmes[1].device_id = 7
nvmes[1].pci_addr = "0000:3b:00.0"
nvmes[1].namespace_id = 1
nvmes[1].auto_mount = true
nvmes[1].backing_mount_path = "/m7"
nvmes[1].allowed_accel_ids = [0, 1]
nvmes[1].queue_capacity = 128
queue_pool.default_per_client = 4
queue_pool.max_per_client = 32
lease.heartbeat_interval_sec = 10
lease.timeout_sec = 30
lease.state_file = "/v1/.tutti-leases"
unmount_retry.interval_ms = 1000
unmount_retry.max = 30
"#;
    assert_eq!(read(CANONICAL, "/etc").unwrap().to_string(), expected);
}

#[test]
fn the_legacy_spelling_numbers_drives_by_position() {
    let config = read(LEGACY, "/etc").unwrap();
    let drives = config.drives.iter().map(|(&id, d)| (id, d.backing.to_str().unwrap(), &d.allowed));
    assert_eq!(Vec::from_iter(drives), [(0, "/m0", &vec![1]), (1, "/m1", &vec![0, 1])]);
    let fields = config.notes().iter().map(|note| note.split_once(": ").unwrap().0);
    assert_eq!(Vec::from_iter(fields), ["gpus", "nvmes[0].kernel_ioq_cap"]);
}

#[track_caller]
fn assert_refused(yaml: &str, start: &str) {
    let error = read(yaml, "/etc").unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().starts_with(start), "`{error}` does not start with `{start}`");
}

#[test]
fn a_bad_entry_is_named_by_its_path() {
    for (old, new, start) in [
        ("accel_id: 0", "accel_id: 1", "accelerators[1].accel_id: 1 is repeated"),
        ("accel_id: 0", "accel_id: -2", "accelerators[1].accel_id: found -2"),
        ("accel_id: 0", "accel_id: 2147483648", "accelerators[1].accel_id: "),
        ("accel_id: 0", "id: 0", "accelerators[1]: "),
        ("view_root: v0", "view_root: ''", "accelerators[1].view_root: "),
        ("view_root: v0", "view_root: $HOME/v0", "accelerators[1].view_root: `$`"),
        ("view_root: v0", "view_root: /v1/", "accelerators[1].view_root: /v1 is also"),
        ("m2/", "/v1", "nvmes[1].backing_mount_path: /v1 is also accelerators[0].view_root"),
        ("/v1", "/m7/v1", "lease.state_file: /m7/v1/.tutti-leases is on one of the drives"),
        ("device_id: 2", "device_id: 7", "nvmes[1].device_id: found 7"),
        ("device_id: 2", "device_id: -1", "nvmes[1].device_id: found -1"),
        ("device_id: 2, ", "", "nvmes[1]: missing key `device_id`"),
        (", backing_mount_path: m2/", "", "nvmes[1]: missing key `backing_mount_path`"),
        ("backing_mount_path: m2", "mount_path: m2", "nvmes[1]: `mount_path` goes with `gpus`"),
        ("allowed_accel_ids", "allowed_gpus", "nvmes[0]: `allowed_gpus` goes with `gpus`"),
        ("[1, 0]", "[1, 5]", "nvmes[0].allowed_accel_ids[1]: 5 is not in"),
        ("[1, 0]", "[1, 1]", "nvmes[0].allowed_accel_ids[1]: 1 is repeated"),
        ("0:3B:0.0", "3b:00.0", "nvmes[0].pci_addr: `3b:00.0` is not"),
        ("0:3B:0.0", "0:3b:20.0", "nvmes[0].pci_addr: "),
        ("0:3B:0.0", "0:3b:0.8", "nvmes[0].pci_addr: "),
        ("0:3B:0.0", "0:+b:0.0", "nvmes[0].pci_addr: "),
        ("m2/", "m2, pci_addr: '0000:3b:00.0'", "nvmes[1].pci_addr: 0000:3b:00.0 is also"),
        ("m2/", "m2, pci_addr: ", "nvmes[1].pci_addr: "),
        ("m2/", "m2, namespace_id: 1", "nvmes[1].namespace_id: has no meaning"),
        ("m2/", "m2, queue_capacity: 0", "nvmes[1].queue_capacity: found 0"),
        ("m2/", "m2, queue_capacty: 9", "nvmes[1]: unknown key `queue_capacty`"),
        ("/m7", "/m7, create: true", "nvmes[0].create: "),
    ] {
        assert_refused(&CANONICAL.replace(old, new), start);
    }
    assert_refused(&LEGACY.replace("/m1", "/m1, device_id: 1"), "nvmes[1]: `device_id` goes with");
}

#[test]
fn a_bad_section_is_named_by_its_path() {
    for (section, start) in [
        ("gpus: []", "root: has both"),
        ("leases: {}", "root: unknown key `leases`"),
        ("grpc: {endpoint: ''}", "grpc.endpoint: "),
        ("grpc: {endpoint: 'a:99999'}", "grpc.endpoint: "),
        ("grpc: {endpoint: 50051}", "grpc.endpoint: "),
        ("queue_pool: {default_per_client: 0}", "queue_pool.default_per_client: must be above"),
        ("queue_pool: {default_per_client: 33}", "queue_pool.default_per_client: 33 is above"),
        ("lease: {timeout_sec: 10}", "lease.heartbeat_interval_sec: 10 is not below"),
        ("lease: {heartbeat_interval_sec: -1}", "lease.heartbeat_interval_sec: "),
        ("unmount_retry: {max: 0}", "unmount_retry.max: "),
        ("unmount_retry: {interval_ms: 0}", "unmount_retry.interval_ms: "),
    ] {
        assert_refused(&format!("{CANONICAL}{section}"), start);
    }
    assert_refused("nvmes: []", "root: missing key `accelerators`");
    assert_refused("{nvmes: [], accelerators: []}", "accelerators: has 0 entries");
    assert_refused("{nvmes: [], gpus: [{id: 0, mount_path: a}]}", "nvmes: has 0 entries");
    let many = "\n  - mount_path: m".repeat(DRIVES_MAX + 1);
    assert_refused(&format!("gpus: [{{id: 0, mount_path: a}}]\nnvmes:{many}"), "nvmes: has 257");
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("daemon.yaml");
    let text = format!("\u{feff}{}", CANONICAL.replace('\n', "\r\n"));
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(Config::from_file(&path).unwrap(), read(CANONICAL, dir.path()).unwrap());
    }
}
