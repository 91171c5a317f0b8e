//! Plugins of other SDK versions, each a few patches away from the frozen 1.0 or the current one.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use tutti::{Code, DriveHealth, Maintenance, MemoryKind, Request, Spec, SpecEntry, StorageRuntime};
use tutti_sdk::VERSION;

use crate::cargo::{self, Patch};

const INTERFACE: &str = "src/interface.rs";

fn variant(name: &str, sdk_version: &str, patches: &[Patch<'_>]) -> PathBuf {
    let (library, version) = (format!("tutti_plugin_{name}"), format!("\"{sdk_version}\""));
    let identity =
        [("Cargo.toml", "tutti_plugin_frozen", &*library), ("Cargo.toml", "\"1.0.0\"", &*version)];
    cargo::build("tests/fixtures/abi-1.0", name, &[&identity, patches].concat())
}

fn frozen() -> PathBuf {
    variant("frozen", "1.0.0", &[])
}

fn fewer_methods() -> PathBuf {
    let declared = "fn diagnostics(&self) -> RawResult<RString> {
        RResult::ROk(\"{}\".into())
    }";
    let last = "unsafe fn enqueue(
        &self,
        _stream: usize,
        _requests: RSlice<'_, RawRequest>,
    ) -> RawResult<EnqueuedBox> {
        unsupported()
    }";
    // Moves the plugin's own body out of the trait.
    let written = "fn diagnostics(&self)";
    let moved = "} impl Part { #[allow(dead_code)] fn diagnostics(&self)";
    variant(
        "fewer",
        "1.0.0",
        &[(INTERFACE, declared, ""), (INTERFACE, last, ""), ("src/lib.rs", written, moved)],
    )
}

/// The example on the next SDK. That is today's plus a method, as a newer SDK never lacks one.
fn one_method_more() -> PathBuf {
    let end_of_queue =
        "}\n\n#[repr(C)]\n#[derive(StableAbi, Clone, Copy, Debug)]\npub struct RawReq";
    let more = format!("fn cancel(&mut self, tag: u64) -> bool {{\n tag == 0\n}}\n{end_of_queue}");
    let version = ("Cargo.toml", &*format!("\"{VERSION}\""), "\"1.99.0\"");
    let sdk =
        cargo::copy("sdk", "next-sdk", &[version, ("src/abi/interface.rs", end_of_queue, &more)]);
    let patches =
        [("Cargo.toml", "../../sdk", sdk.to_str().unwrap()), ("Cargo.toml", "-mirror", "-more")];
    cargo::build("examples/mirror", "more", &patches)
}

fn with_backend(spec: Spec, name: &str, resource: SpecEntry) -> Spec {
    let backend = SpecEntry::new(name, name).set("resource", name);
    spec.resource(resource)
        .resolver(SpecEntry::new(name, name).set("scheme", name))
        .datapath(SpecEntry::new(name, name))
        .backend(backend.set("resolver", name).set("datapath", name))
}

fn with_variant(spec: Spec, name: &str, dir: PathBuf) -> Spec {
    with_backend(spec.plugin_dir(dir), name, SpecEntry::new(name, name))
}

fn current() -> Spec {
    let ram = SpecEntry::new("memfs", "memory").set("config.capacity_bytes", "1MiB");
    with_backend(Spec::new(), "memfs", ram)
}

#[test]
fn older_and_newer_plugins_work_beside_a_current_one() {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let paths = dirs.each_ref().map(|dir| dir.path());
    let spec = with_variant(current(), "frozen", frozen());
    let spec = with_variant(spec, "fewer", fewer_methods()).plugin_dir(one_method_more());
    let resource = SpecEntry::new("mirror", "mirror-dirs").set("dirs", paths);
    let runtime = StorageRuntime::new(&with_backend(spec, "mirror", resource)).unwrap();
    let plugins = runtime.spec().plugins().iter().map(|one| (&*one.name, &*one.sdk_version));
    assert_eq!(
        plugins.collect::<Vec<_>>(),
        [("fewer", "1.0.0"), ("frozen", "1.0.0"), ("memfs", VERSION), ("mirror", "1.99.0")]
    );

    // One batch spans all four, each with a quarter of the memory.
    let schemes = ["memfs", "frozen", "fewer", "mirror"];
    let targets = schemes.map(|scheme| runtime.create(&format!("{scheme}://a"), 6).unwrap());
    let written = runtime.register(b"0123456789abcdef".into()).unwrap();
    let read = runtime.allocate(16, MemoryKind::Host).unwrap();
    let quarters = || targets.iter().zip([0..4, 4..8, 8..12, 12..16]);
    let writes = quarters().map(|(target, range)| Request::write(target, 1, &written, range));
    runtime.submit(&writes.collect::<Vec<_>>()).unwrap().wait().status().unwrap();
    // The example neither discards nor resizes.
    for target in &targets[..3] {
        target.discard(3, 1).and_then(|()| target.resize(9)).unwrap();
    }
    let reads = quarters().map(|(target, range)| Request::read(target, 0, &read, range));
    runtime.submit(&reads.collect::<Vec<_>>()).unwrap().wait().status().unwrap();
    assert_eq!(&*read.bytes().unwrap(), b"\x0001\0\x0045\0\x0089\0\0cde");

    for (scheme, target) in schemes.into_iter().zip(&targets) {
        let [a, b] = ["a", "b"].map(|name| format!("{scheme}://{name}"));
        target.flush().unwrap();
        runtime.rename(&a, &b).unwrap();
        let listed = runtime.list(&b).unwrap().into_iter().map(|object| (object.uri, object.size));
        assert_eq!(
            listed.collect::<Vec<_>>(),
            [(b.clone(), if scheme == "mirror" { 6 } else { 9 })]
        );
        runtime.remove(&b).unwrap();
        assert_eq!(runtime.open(&b).unwrap_err().code(), Code::NotFound);
    }

    // A plugin of SDK 1.0 has no whole objects, and gives no times.
    let refused = runtime.write_object_from("frozen://a", None, |_| Ok(0));
    assert_eq!(refused.unwrap_err().code(), Code::Unsupported);
    runtime.create("frozen://listed", 1).unwrap();
    assert_eq!(runtime.list("frozen://listed").unwrap()[0].modified, None);

    // The method that `fewer` lacks gives its default.
    let statistics = runtime.statistics().unwrap();
    let engines: Vec<_> = statistics.iter().map(|backend| &*backend.engine).collect();
    assert_eq!(engines, ["memcpy", "frozen", "", ""]);

    // Each field of a 1.0 message still arrives.
    assert_eq!(statistics[1].fallbacks, ["slow"]);
    assert_eq!(statistics[1].counters["turns"], 1);
    assert_eq!(statistics[1].drives, [tutti::DriveCounts::new("tape".into(), 2, 3)]);
    assert_eq!(targets[1].long_uri(), "frozen:///a");
    assert_eq!(runtime.spec().notes()[0], r#"["storage.backends[1].config",false]"#);
    let backend = runtime.backends().nth(1).unwrap();
    assert_eq!((backend.queues, backend.batches_in_flight, backend.batch_requests), (3, 5, 7));
    assert_eq!(backend.write_unit_bytes, 512);
    assert!(backend.supports(tutti::Capability::DURABLE));
    assert_maintenance_arrives(&runtime);
    runtime.shutdown(Duration::MAX).unwrap();
}

fn assert_maintenance_arrives(runtime: &StorageRuntime) {
    let health = runtime.health("frozen").unwrap();
    let drives = [DriveHealth::new("a", None), DriveHealth::new("b", Some("gone".into()))];
    assert_eq!((&*health.drives, health.objects, health.degraded_objects), (&drives[..], 3, 2));
    assert_eq!(health.failed_objects.count, 1);
    assert_eq!(health.failed_objects.messages, ["lost"]);
    for (task, message) in [
        (Maintenance::Scrub, r#""scrub""#),
        (Maintenance::Rebuild, r#""rebuild""#),
        (Maintenance::Replace(vec!["/d".into()]), r#"{"replace":["/d"]}"#),
    ] {
        let end = runtime.maintain("frozen", &task, |_| ControlFlow::Continue(())).unwrap();
        assert_eq!((end.bytes_total, end.bytes_done, end.bytes_repaired), (9, 8, 7));
        assert_eq!((&*end.cursor, &end.failed_objects), (message, &health.failed_objects));
    }
}

#[test]
fn a_plugin_of_sdk_1_0_serves_remove_unsynced_with_its_remove() {
    // The plugin's objects are global to its library, so this test loads a copy of its own.
    let dir = variant("unsynced", "1.0.0", &[]);
    let runtime = StorageRuntime::new(&with_variant(Spec::new(), "unsynced", dir)).unwrap();
    let [removed, kept] = ["unsynced://removed", "unsynced://kept"];
    let [target, _] = [removed, kept].map(|uri| runtime.create(uri, 6).unwrap());
    runtime.remove_unsynced(removed).unwrap();
    let listed = runtime.list("unsynced://").unwrap().into_iter().map(|object| object.uri);
    assert_eq!(listed.collect::<Vec<_>>(), [kept]);
    assert_eq!(target.size().unwrap(), 6);
    let error = runtime.remove_unsynced(removed).unwrap_err();
    assert_eq!(error.code(), Code::NotFound);
    assert_eq!(error, runtime.remove(removed).unwrap_err());
}

/// Otherwise a method could change, or ship, with no frozen copy to compare it with.
#[test]
fn the_frozen_copy_has_every_method_of_sdk_1_0() {
    let methods = |file: &str| -> Vec<String> {
        let text = std::fs::read_to_string(cargo::repository().join(file)).unwrap();
        let traits = text.split("#[sabi_trait]").skip(1);
        let bodies = traits.map(|rest| rest.split_once("\n}\n").unwrap().0);
        let signatures = bodies.flat_map(|body| body.split(" fn ").skip(1));
        signatures.map(|signature| signature.split_once('(').unwrap().0.into()).collect()
    };
    let mut current = methods("sdk/src/abi/interface.rs");
    let frozen = methods("tests/fixtures/abi-1.0/src/interface.rs");
    if !VERSION.starts_with("1.0.") {
        current.retain(|method| frozen.contains(method));
    }
    assert_eq!(current, frozen, "a new method needs a new minor version of the SDK");
}

#[track_caller]
fn assert_refused(name: &str, sdk_version: &str, patches: &[Patch<'_>], cause: &str) {
    let dir = variant(name, sdk_version, patches);
    let spec = current().plugin_dir(&dir).plugin_dir(frozen());
    let report = spec.plugins();
    let [refused] = &report.refused[..] else { panic!("{report:?}") };
    assert!(refused.path.ends_with(&format!("libtutti_plugin_{name}.so")), "{refused}");
    let versions =
        format!("built with SDK {sdk_version} and this host with SDK {VERSION}, {cause}");
    assert!(refused.reason.contains(&versions) && refused.reason.len() < 400, "{refused}");
    assert_eq!(report.loaded[0].name, "frozen");
    spec.validate().unwrap();
    let error = with_variant(spec, name, dir).validate().unwrap_err();
    assert!(error.message().contains(&refused.to_string()), "{error}");
}

#[test]
fn another_major_is_refused() {
    assert_refused("major", "2.0.0", &[], "which is another major version");
}

#[test]
fn a_changed_signature_is_refused() {
    let patches =
        [(INTERFACE, "id: u64) ->", "id: u32) ->"), ("src/lib.rs", "_: u64) ->", "_: u32) ->")];
    assert_refused("changed", "1.7.0", &patches, "and their interfaces differ");
}

#[test]
fn a_changed_optional_method_is_refused() {
    let (old, new) = ("fn diagnostics(&self)", "fn diagnostics(&self, _verbose: bool)");
    let patches = [(INTERFACE, old, new), ("src/lib.rs", old, new)];
    assert_refused("optional", "1.7.0", &patches, "and their interfaces differ");
}

#[test]
fn a_grown_request_is_refused() {
    let patch = (INTERFACE, "pub flags: u64,", "pub flags: u64, pub priority: u64,");
    assert_refused("grown", "1.7.0", &[patch], "and their interfaces differ");
}
