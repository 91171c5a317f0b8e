use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::sandbox::{MEMFS, Sandbox, TUTTI};

fn named<'a>(plugins: &'a Value, name: &str) -> &'a Value {
    plugins.as_array().unwrap().iter().find(|plugin| plugin["name"] == name).expect(name)
}

#[test]
fn plugins_come_from_shared_objects() {
    let sandbox = Sandbox::new();
    let (plugins, text) = (sandbox.json("plugins"), sandbox.succeeds("plugins"));
    for (name, contracts) in [
        ("memfs", json!(["memfs"])),
        ("local-nvme", json!(["ext4-local-nvme"])),
        ("striped-nvme", json!(["striped-local-nvme", "raw-nvme"])),
        ("erasure", json!(["erasure-nvme"])),
        #[cfg(feature = "s3")]
        ("s3", json!(["s3"])),
    ] {
        let plugin = named(&plugins, name);
        let keys: Vec<_> = plugin.as_object().unwrap().keys().collect();
        assert_eq!(keys, ["name", "version", "sdk_version", "origin", "contracts"]);
        assert_eq!(plugin["contracts"], contracts);
        let origin = plugin["origin"].as_str().unwrap();
        assert!(origin.ends_with(".so") && Path::new(origin).is_file(), "{origin}");
        assert!(text.contains(origin), "{text}");
    }
}

#[test]
fn a_binary_on_its_own_has_the_same_plugins_built_in() {
    let sandbox = Sandbox::new();
    fs::hard_link(TUTTI, sandbox.path("out/tutti")).unwrap();
    let built_in = serde_json::from_str(&sandbox.shell("out/tutti plugins --json", 0, "")).unwrap();
    for name in ["memfs", "local-nvme", "striped-nvme", "erasure"] {
        assert_eq!(named(&built_in, name)["origin"], "built-in");
    }
}

#[test]
fn a_refused_plugin_file_is_reported_and_stops_no_other() {
    let sandbox = Sandbox::new();
    sandbox.write("out/libtutti_plugin_junk.so", "not a library");
    sandbox.write("junk.yaml", format!("plugins: {{dirs: [out]}}{MEMFS}"));
    let plugins = sandbox.run("plugins -c junk.yaml --json", 0, "libtutti_plugin_junk.so");
    named(&serde_json::from_str(&plugins).unwrap(), "memfs");
}
