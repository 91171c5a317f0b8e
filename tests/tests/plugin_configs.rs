//! The configs that ship, and the effective spec of each standard backend, through `.so` files.

use std::fs;
use std::path::Path;
use std::time::Duration;

use tutti::{Code, MemoryKind, Request, Spec, StorageRuntime};

#[test]
fn every_shipped_config_validates_and_those_for_the_host_store_an_object() {
    let shipped = Path::new(env!("CARGO_MANIFEST_DIR")).join("../config");
    let paths = fs::read_dir(shipped).unwrap().map(|entry| entry.unwrap().path());
    let mut started = 0;
    for path in paths.filter(|path| path.is_file()) {
        // A copy, so that its data stays out of the repository.
        let dir = tempfile::tempdir().unwrap();
        let copy = dir.path().join(path.file_name().unwrap());
        fs::copy(&path, &copy).unwrap();
        let spec = Spec::from_file(&copy).unwrap().builtin_plugins(false);
        let effective = spec.validate().unwrap_or_else(|error| panic!("{path:?}: {error}"));
        assert_eq!(effective.notes(), [""; 0], "{path:?}");
        assert!(!dir.path().join("data").exists(), "validating {path:?} made a directory");
        // A bucket needs a server, so `python/tests/test_s3_commands.py` runs that config.
        if effective.accel_id() == -1 && !path.ends_with("s3.yaml") {
            store_an_object_in_each_backend(&StorageRuntime::new(&spec).unwrap());
            started += 1;
        }
    }
    assert!(started >= 3, "only {started} configs were found");
}

fn store_an_object_in_each_backend(runtime: &StorageRuntime) {
    for backend in runtime.backends() {
        let target = runtime.create(&format!("{}://a", backend.scheme), 5).unwrap();
        let written = runtime.register(b"hello".into()).unwrap();
        let read = runtime.allocate(5, MemoryKind::Host).unwrap();
        runtime.run(&[Request::write(&target, 0, &written, ..)]).unwrap().status().unwrap();
        runtime.run(&[Request::read(&target, 0, &read, ..)]).unwrap().status().unwrap();
        assert_eq!(&*read.bytes().unwrap(), b"hello");
    }
    runtime.shutdown(Duration::MAX).unwrap();
}

fn dump(text: &str) -> String {
    Spec::from_yaml(text).unwrap().validate().unwrap().to_string()
}

#[test]
fn the_dump_of_memfs() {
    let config = "
        accelerator: {profile: host}
        storage:
          resources: [{id: heap, type: memory, config: {capacity_bytes: 1.5MiB}}]
          resolvers: [{id: table, type: memfs, scheme: memfs, config: {}}]
          datapaths: [{id: cpu, type: memfs}]
          backends: [{id: tmp, contract: memfs, resource: heap, resolver: table, datapath: cpu}]";
    let expected = r#"accelerator.profile = "HOST"
runtime.accel_id = -1
storage.resources[0].id = "heap"
storage.resources[0].type = "memory"
storage.resources[0].config.capacity_bytes = 1572864
storage.resolvers[0].id = "table"
storage.resolvers[0].type = "memfs"
storage.resolvers[0].scheme = "memfs"
storage.datapaths[0].id = "cpu"
storage.datapaths[0].type = "memfs"
storage.backends[0].id = "tmp"
storage.backends[0].contract = "memfs"
storage.backends[0].resolver = "table"
storage.backends[0].datapath = "cpu"
storage.backends[0].resource = "heap"
"#;
    assert_eq!(dump(config), expected);
}

#[test]
fn the_dump_of_one_leased_drive() {
    let config = "
        accelerator: {profile: CUDA}
        runtime: {accel_id: 2}
        storage:
          resources:
            - id: bay
              type: nvme
              allocation: {queues_per_controller: 32, device_ids: [7], selection: explicit}
              provider: {endpoint: 'localhost:7000', type: nvme-service}
          resolvers: [{id: paths, type: local-file, scheme: file}]
          datapaths: [{id: rings, type: local-nvme, config: {handle_cache_capacity: 900}}]
          backends:
            - {id: kv, contract: ext4-local-nvme, resource: bay, resolver: paths, datapath: rings}";
    let expected = r#"accelerator.profile = "CUDA"
runtime.accel_id = 2
storage.resources[0].id = "bay"
storage.resources[0].type = "nvme"
storage.resources[0].provider.type = "nvme-service"
storage.resources[0].provider.endpoint = "localhost:7000"
storage.resources[0].allocation.selection = "explicit"
storage.resources[0].allocation.device_ids = [7]
storage.resources[0].allocation.queues_per_controller = 32
storage.resolvers[0].id = "paths"
storage.resolvers[0].type = "local-file"
storage.resolvers[0].scheme = "file"
storage.datapaths[0].id = "rings"
storage.datapaths[0].type = "local-nvme"
storage.datapaths[0].config.handle_cache_capacity = 900
storage.datapaths[0].config.prp_cache_capacity = 0
storage.datapaths[0].config.handle_cache_l2_capacity = 0
storage.datapaths[0].config.threads_per_block = 16
storage.datapaths[0].config.max_in_flight_operations = 0
storage.datapaths[0].config.max_batch_entries = 0
storage.datapaths[0].config.io_granularity = 0
storage.datapaths[0].config.io_engine = "auto"
storage.backends[0].id = "kv"
storage.backends[0].contract = "ext4-local-nvme"
storage.backends[0].resolver = "paths"
storage.backends[0].datapath = "rings"
storage.backends[0].resource = "bay"
"#;
    assert_eq!(dump(config), expected);
}

#[test]
fn the_standard_backends_refuse_bad_settings_by_path() {
    let config = "
        storage:
          resources:
            - {id: a, type: nvme, provider: {type: nvme-service, endpoint: host},
               allocation: {selection: explicit, device_ids: [1], queues_per_controller: 4}}
            - {id: b, type: memory, config: {capacity_bytes: 9}}
          resolvers: [{id: a, type: local-file, scheme: file}, {id: b, type: memfs, scheme: memfs}]
          datapaths: [{id: a, type: local-nvme, config: {threads_per_block: 2}}, {id: b, type: memfs}]
          backends:
            - {id: a, contract: ext4-local-nvme, resource: a, resolver: a, datapath: a}
            - {id: b, contract: memfs, resource: b, resolver: b, datapath: b}";
    dump(config);
    for (old, new, start) in [
        ("nvme-service", "nvme_service", "resources[0].provider.type: unknown value"),
        (", endpoint: host", "", "resources[0].provider: missing key `endpoint`"),
        ("host", "''", "resources[0].provider.endpoint: `` is not an endpoint"),
        ("selection: explicit, ", "", "resources[0].allocation: missing key `selection`"),
        ("explicit", "any", "resources[0].allocation.selection: unknown value"),
        ("explicit", "allowed", "resources[0].allocation.device_ids: has 1 ids"),
        ("explicit", "striped", "resources[0].allocation.device_ids: has 1 ids"),
        ("[1]", "[]", "resources[0].allocation.device_ids: has 0 ids"),
        ("[1]", "[-1]", "resources[0].allocation.device_ids[0]: is -1"),
        ("[1]", "[1, 1]", "resources[0].allocation.device_ids[1]: repeats"),
        (": 4", ": 0", "resources[0].allocation.queues_per_controller: is 0"),
        (": 4", ": 2147483648", "resources[0].allocation.queues_per_controller: found"),
        (": 9", ": 0", "resources[1].config.capacity_bytes: must be above 0"),
        (": 9", ": 9 furlongs", "resources[1].config.capacity_bytes: found"),
        (", config: {capacity_bytes: 9}", "", "resources[1]: missing key `config`"),
        ("memory", "memory, allocation: {}", "resources[1]: unknown key `allocation`"),
        (": 2", ": 0", "datapaths[0].config.threads_per_block: is 0"),
        (": 2", ": 1025", "datapaths[0].config.threads_per_block: is 1025"),
        ("per_block", "per_blok", "datapaths[0].config: unknown key `threads_per_blok`; did you"),
        ("explicit, device_ids: [1]", "striped, device_ids: [1, 2]", "backends[0].resource: the"),
        ("datapath: a", "datapath: a, config: {stripe_unit: 4096}", "backends[0].config: unknown"),
    ] {
        assert_eq!(config.matches(old).count(), 1, "{old}");
        let error = Spec::from_yaml(&config.replace(old, new)).unwrap().validate().unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.message().starts_with(&format!("storage.{start}")), "{start} in: {error}");
    }
}

#[test]
fn a_striped_backend_as_later_tutti_cpp_writes_it() {
    let dir = tempfile::tempdir().unwrap();
    let config = "
        storage:
          resources: [{id: r, type: nvme, provider: {type: directory, paths: [a, b], create: true}}]
          resolvers: [{id: n, type: local-file, scheme: file, config: {}}]
          datapaths: [{id: d, type: striped-local-nvme}]
          backends:
            - {id: b, contract: striped-local-nvme, resource: r, resolver: n, datapath: d, config: {}}";
    let path = dir.path().join("config.yaml");
    fs::write(&path, config).unwrap();
    store_an_object_in_each_backend(&StorageRuntime::from_file(&path).unwrap());
    assert!(dir.path().join("b/striped/a.shard1").exists());

    assert!(
        dump(config).contains("type = \"striped-file\"\nstorage.resolvers[0].scheme = \"file\"")
    );
    dump(&config.replace("scheme: file", "scheme: file+wide"));
    let other = Spec::from_yaml(&config.replace("scheme: file", "scheme: files")).unwrap();
    assert!(other.validate().unwrap_err().message().contains("needs a `striped-file` resolver"));
}
