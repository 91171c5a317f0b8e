//! The rules for the `nvme` resource and the datapath's config.

use tempfile::TempDir;
use tutti::{Code, StorageRuntime};

use crate::support::{get, local_yaml, provider, refused, tree, write};

const SERVICE: &str = "provider: {type: nvme-service, endpoint: '127.0.0.1:50051'}";
const DIRECTORY: &str = "provider: {type: directory, paths: [/d0]}";

#[test]
fn the_dump_has_every_key_in_order() {
    let allocation = "allocation: {queues_per_controller: 8, device_ids: [3], selection: explicit}";
    let spec = local_yaml(&format!("{allocation}, {SERVICE}"), "io_granularity: 4KiB");
    let effective = spec.validate().unwrap();
    let dump = effective.to_string();
    let keys = [".provider.", ".allocation.", ".config."];
    let lines = dump.lines().filter(|line| keys.iter().any(|key| line.contains(key)));
    let expected = [
        "provider.type = \"nvme-service\"",
        "provider.endpoint = \"127.0.0.1:50051\"",
        "allocation.selection = \"explicit\"",
        "allocation.device_ids = [3]",
        "allocation.queues_per_controller = 8",
        "config.handle_cache_capacity = 0",
        "config.prp_cache_capacity = 0",
        "config.handle_cache_l2_capacity = 0",
        "config.threads_per_block = 16",
        "config.max_in_flight_operations = 0",
        "config.max_batch_entries = 0",
        "config.io_granularity = 4096",
        "config.io_engine = \"auto\"",
    ];
    assert_eq!(lines.map(|line| line.split_once("].").unwrap().1).collect::<Vec<_>>(), expected);
    assert!(matches!(effective.notes(), [note] if note.contains("io_granularity: has no effect")));
}

#[test]
fn each_broken_resource_rule_names_its_key() {
    let service = |allocation: &str| format!("{SERVICE}, allocation: {{{allocation}}}");
    let ids = |rest: &str| service(&format!("queues_per_controller: 1, selection: {rest}"));
    let directory = |rest: &str| format!("provider: {{type: directory, {rest}}}");
    let block = |rest: &str| format!("provider: {{type: block, {rest}}}");
    let many: Vec<_> = (0..257).map(|n| format!("/d{n}")).collect();
    for (resource, fault) in [
        (SERVICE.into(), "resources[0]: missing key `allocation`"),
        ("provider: {type: nvme-service}".into(), "provider: missing key `endpoint`"),
        ("provider: {type: nvme-service, endpoint: ''}".into(), "provider.endpoint: `` is not"),
        ("provider: {type: directry}".into(), "did you mean `directory`?"),
        (service("selection: allowed"), "allocation: missing key `queues_per_controller`"),
        (service("queues_per_controller: 1"), "allocation: missing key `selection`"),
        (service("selection: allowed, queues_per_controller: 0"), "queues_per_controller: is 0"),
        (ids("allowed, device_ids: [0]"), "device_ids: has 1 ids"),
        (ids("explicit"), "device_ids: has 0 ids"),
        (ids("striped, device_ids: [0]"), "device_ids: has 1 ids"),
        (ids("striped, device_ids: [1, 1]"), "device_ids[1]: repeats"),
        (ids("explicit, device_ids: [-1]"), "device_ids[0]: is -1"),
        (ids("striped, device_ids: [0, 1]"), "backends[0].resource"),
        (directory("create: true"), "provider: missing key `paths`"),
        (directory("paths: [/d], claim: []"), "unknown key `claim`; remove it, or set `type`"),
        (block("claim: []"), "provider: write exactly one of"),
        (block("paths: [/d], pci_addrs: ['0:1:2.3']"), "provider: write exactly one of"),
        (block("paths: [/d], namespace_id: 2"), "namespace_id: goes with `pci_addrs`"),
        (block("pci_addrs: [nvme0]"), "pci_addrs[0]: is no PCI address"),
        (block("pci_addrs: ['0000:3B:00.0', '0:3b:0.0']"), "pci_addrs[1]: repeats"),
        (directory("paths: []"), "provider.paths: is empty"),
        (directory("paths: ['']"), "provider.paths[0]: is empty"),
        (directory("paths: [/a, /a/./]"), "provider.paths[1]: repeats"),
        (directory("paths: [/a], endpoint: x"), "provider: unknown key `endpoint`"),
        (directory(&format!("paths: {many:?}")), "at most 256"),
    ] {
        refused(local_yaml(&resource, "").validate(), Code::InvalidArgument, fault);
    }
}

#[test]
fn each_broken_datapath_rule_names_its_key() {
    for (config, fault) in [
        ("threads_per_block: 0", "config.threads_per_block: is 0"),
        ("threads_per_block: 1025", "config.threads_per_block: is 1025"),
        ("io_engine: iouring", "did you mean `io_uring`?"),
        ("handle_cache_capacity: -1", "config.handle_cache_capacity"),
    ] {
        refused(local_yaml(DIRECTORY, config).validate(), Code::InvalidArgument, fault);
    }
}

#[test]
fn the_grant_and_the_config_set_the_limits() {
    let drive = TempDir::new().unwrap();
    let resource = format!("{}, allocation: {{queues_per_controller: 4}}", provider(drive.path()));
    let start = |config| StorageRuntime::new(&local_yaml(&resource, config));
    let runtime = start("max_in_flight_operations: 3, max_batch_entries: 9").unwrap();
    let info = runtime.backends().next().unwrap();
    assert_eq!((info.queues, info.batches_in_flight, info.batch_requests), (4, 3, 9));
    refused(start("threads_per_block: 16"), Code::InvalidArgument, "grants only 4 queues");
    match start("io_engine: cufile") {
        Ok(runtime) => assert!(runtime.statistics().unwrap()[0].engine.starts_with("cufile")),
        absent => refused(absent, Code::Unsupported, "install libcufile"),
    }
    assert_eq!(start("io_engine: threads").unwrap().statistics().unwrap()[0].engine, "threads");
}

#[test]
fn a_missing_directory_is_made_only_on_request() {
    let root = TempDir::new().unwrap();
    let drive = root.path().join("a/b");
    let start = |create: bool| {
        let resource =
            format!("provider: {{type: directory, paths: [{drive:?}], create: {create}}}");
        StorageRuntime::new(&local_yaml(&resource, ""))
    };
    refused(start(false), Code::NotReady, "provider.create");
    assert!(!root.path().join("a").exists());
    start(true).unwrap();
    assert!(drive.is_dir());
}

#[test]
fn a_read_only_drive_is_read_and_never_changed() {
    let drive = TempDir::new().unwrap();
    std::fs::write(drive.path().join("a"), b"kept").unwrap();
    let paths = [drive.path()];
    let resource = format!("provider: {{type: directory, paths: {paths:?}, read_only: true}}");
    let runtime = StorageRuntime::new(&local_yaml(&resource, "")).unwrap();
    let target = runtime.open("file://a").unwrap();
    assert!(write(&runtime, &target, 0, b"lost").is_err() && target.resize(0).is_err());
    refused(runtime.create("file://b/c", 1), Code::PermissionDenied, "provider.read_only");
    refused(runtime.rename("file://a", "file://b"), Code::PermissionDenied, "provider.read_only");
    refused(runtime.remove("file://a"), Code::PermissionDenied, "provider.read_only");
    assert_eq!(get(&runtime, "file://a").unwrap(), b"kept");
    assert_eq!(tree(drive.path()), ["a"]);
}
