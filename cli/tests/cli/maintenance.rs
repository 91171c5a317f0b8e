use std::fs;

use crate::sandbox::{Sandbox, data};

/// A sandbox with the example erasure config as `ec.yaml`, and the object `ec://a`.
fn sandbox_with_object() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("ec.yaml", include_str!("../../../config/erasure.yaml"));
    sandbox.write("in", data(3_000_001));
    sandbox.succeeds("put -c ec.yaml in ec://a");
    sandbox
}

fn remove_drives(sandbox: &Sandbox, drives: &[u8]) {
    drives.iter().for_each(|n| fs::remove_dir_all(sandbox.path(&format!("data/ec{n}"))).unwrap());
}

#[test]
fn drives_are_replaced_by_the_documented_procedure() {
    let sandbox = sandbox_with_object();
    assert!(sandbox.succeeds("status -c ec.yaml").starts_with("safe: healthy; objects: 1,"));
    remove_drives(&sandbox, &[1, 4]);
    let status = sandbox.run("status -c ec.yaml", 1, "");
    assert!(status.starts_with("safe: degraded; objects: 1, degraded: 1, failed: 0"), "{status}");
    assert_eq!(status.matches("rebuild -c CONFIG --replace DIR").count(), 2, "{status}");

    sandbox.run("rebuild -c ec.yaml --replace data/ec1", 1, "still degraded");
    sandbox.run("rebuild -c ec.yaml --replace data/ec0", 1, "ec0 is in the set already");
    let rebuilt = sandbox.json("rebuild -c ec.yaml --replace ./data/ec4/");
    assert_eq!(rebuilt[0]["bytes_done"], 3_000_001);
    assert_eq!(sandbox.json("status -c ec.yaml")[0]["healthy"], true);

    remove_drives(&sandbox, &[0, 5]);
    sandbox.succeeds("get -c ec.yaml ec://a out/a");
    assert!(sandbox.read("out/a") == sandbox.read("in"));
    remove_drives(&sandbox, &[2]);
    sandbox.fails("status -c ec.yaml", 1, "DATA_LOSS");
}

#[test]
fn a_scrub_repairs_what_it_can_and_names_the_rest() {
    let sandbox = sandbox_with_object();
    let damage = |drive: u8| {
        let folder = format!("data/ec{drive}/erasure/objects");
        let name = format!("{folder}/{}", sandbox.names(&folder)[2]);
        let mut bytes = sandbox.read(&name);
        bytes[5] ^= 1;
        sandbox.write(&name, bytes);
    };
    (0..2).for_each(damage);
    assert_eq!(sandbox.json("scrub -c ec.yaml")[0]["bytes_repaired"], 2 * 4096);
    assert_eq!(sandbox.json("scrub -c ec.yaml")[0]["bytes_repaired"], 0);
    (0..3).for_each(damage);
    assert!(sandbox.run("scrub -c ec.yaml", 1, "").contains("failed objects: 1\n  a: "));
}

#[test]
fn a_backend_without_redundancy_is_refused() {
    let sandbox = Sandbox::new();
    for command in ["status", "scrub", "rebuild"] {
        sandbox.fails(&format!("{command} -c local.yaml"), 1, "no redundancy is kept by `local`");
    }
}

#[test]
fn running_out_of_descriptors_marks_no_drive_as_failed() {
    let sandbox = sandbox_with_object();
    for limit in (20..44).step_by(2).chain([256]) {
        let put = format!("ulimit -n {limit}; $TUTTI put -c ec.yaml in ec://a");
        let output = sandbox.command("sh").args(["-c", &put]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        let blames_a_drive = stderr.contains("DATA_LOSS") || stderr.contains("no longer");
        assert!(!blames_a_drive, "{limit}: {stderr}");
        assert!(limit < 256 || output.status.success(), "{stderr}");
        sandbox.succeeds("status -c ec.yaml");
    }
}
