use crate::sandbox::{MEMFS, Sandbox};

#[test]
fn check_prints_the_effective_spec() {
    let sandbox = Sandbox::new();
    let text = sandbox.succeeds("check memfs.yaml");
    assert!(text.starts_with("accelerator.profile = \"HOST\"\nruntime.accel_id = -1\n"), "{text}");
    assert_eq!(sandbox.succeeds("check -c memfs.yaml"), text);
    let json = sandbox.json("check memfs.yaml");
    assert_eq!(json["storage.resources[0].config.capacity_bytes"], 1 << 30);
}

#[test]
fn check_names_the_fault() {
    let sandbox = Sandbox::new();
    sandbox.write("bad.yaml", MEMFS.replace("type: memory", "type: memroy"));
    sandbox.fails("check bad.yaml", 1, "storage.resources[0]");
    sandbox.fails("check absent.yaml", 1, "absent.yaml");
    sandbox.fails("check", 2, "CONFIG");
    sandbox.fails("chekc", 2, "check");
}
