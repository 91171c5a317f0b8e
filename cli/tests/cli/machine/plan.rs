use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{add_gpu, add_nvme, fake_server, mount_on, set};
use crate::sandbox::Sandbox;

/// Describes the processor that `fake_server` has.
const MACHINE: &str = "--cores 16 --threads-per-core 2 --cores-per-l3 4";

fn counts(plan: &Value) -> Value {
    json!([plan["threads"], plan["l3_groups"], plan["cores"], plan["fits"]])
}

#[test]
fn batch_plans_match_known_values_on_detected_and_described_machines() {
    let s = fake_server();
    for machine in ["--root m", MACHINE] {
        for (batch, expected) in [
            ("16", json!([8, 2, 6, true])),
            ("32", json!([16, 3, 11, true])),
            ("64", json!([32, 6, 22, false])),
            ("16 --single", json!([16, 3, 11, true])),
            ("1", json!([1, 1, 2, true])),
            // The workers would fit, and leave two cores for I/O.
            ("37", json!([19, 4, 14, false])),
        ] {
            assert_eq!(counts(&s.json(&format!("plan {machine} --batch {batch}"))), expected);
        }
    }
    let bytes = |flags| s.json(&format!("plan {MACHINE} {flags}"))["batch"]["drive_bytes"].clone();
    assert_eq!(bytes("--batch 32"), 22_u64 << 40);
    assert_eq!(bytes("--batch 32 --pipelines 1"), 11_u64 << 40);
}

#[test]
fn the_sealer_gives_workers_more_sectors_until_the_batch_fits() {
    let s = Sandbox::new();
    let sealer = |flags: &str| {
        let plan = s.json(&format!("plan {flags}"));
        let sealer = &plan["sealer"];
        assert!(plan["fits"] == false || sealer["teams"] == plan["teams"], "{plan}");
        let teams = sealer["teams"].as_array().unwrap().len();
        json!([sealer["threads"], sealer["sectors_per_thread"], teams])
    };
    assert_eq!(sealer(&format!("{MACHINE} --batch 32")), json!([16, 2, 3]));
    assert_eq!(sealer(&format!("{MACHINE} --batch 64")), json!([16, 4, 3]));
    assert_eq!(sealer("--cores 16 --batch 128"), json!([8, 16, 1]));
    assert_eq!(sealer("--cores 3 --batch 128"), json!([3, 48, 0]));
    let text = s.run(&format!("plan {MACHINE} --batch 64"), 0, "lower --batch");
    assert!(text.contains("tutti-seal runs 16 workers of 4 sectors"), "{text}");
}

#[test]
fn no_core_has_two_jobs_and_a_team_shares_one_cache() {
    let s = Sandbox::new();
    for (cores, per_core, per_l3, batch) in [(16, 2, 4, 32), (64, 2, 8, 128), (19, 1, 6, 23)] {
        let flags =
            format!("--cores {cores} --threads-per-core {per_core} --cores-per-l3 {per_l3}");
        let plan = s.json(&format!("plan {flags} --batch {batch}"));
        let first_cpu = |core: &Value| -> u32 {
            core.as_str().unwrap().split(',').next().unwrap().parse().unwrap()
        };
        let list = |cores: &Value| cores.as_array().unwrap().iter().map(first_cpu).collect();
        let mut used: Vec<u32> = list(&plan["placement"]["io_threads"]);
        let teams = plan["teams"].as_array().unwrap();
        assert!(!teams.is_empty(), "{plan}");
        for team in teams {
            let (coordinator, workers) = (first_cpu(&team["coordinator"]), list(&team["workers"]));
            assert!(workers.iter().all(|core| core / per_l3 == coordinator / per_l3), "{team}");
            used.extend(workers.into_iter().chain([coordinator]));
        }
        assert_eq!(plan["cores"], used.len() - 4);
        assert_eq!(used.iter().collect::<BTreeSet<_>>().len(), used.len(), "{plan}");
    }
}

#[test]
fn a_plan_that_does_not_fit_has_no_placement() {
    let s = Sandbox::new();
    for (flags, remedy) in [("--batch 64", "lower --batch"), ("--io-threads 17", "--io-threads")] {
        let text = s.run(&format!("plan {MACHINE} {flags}"), 0, remedy);
        assert!(text.trim().lines().all(|line| line.starts_with('#')), "{text}");
    }
    s.fails("plan --cores 8 --cores-per-l3 1 --batch 2", 1, "both a coordinator and a worker");
    s.fails("plan --cores 0", 2, "--cores");
    s.fails("plan --batch 0", 2, "--batch");
    s.fails("plan --cores-per-l3 4", 2, "--cores");
    s.fails("plan --cores 4 --node 1", 1, "NUMA node 1 has no usable core");
    s.fails("plan --root out", 1, "lists no CPU");
}

#[test]
fn threads_go_near_the_drives_and_the_gpu() {
    let s = fake_server();
    let placement = |flags: &str| s.json(&format!("plan --root m{flags}"))["placement"].clone();
    assert_eq!(placement(" --io-threads 3"), json!({"io_threads": ["7,23", "15,31", "3,19"]}));
    add_nvme(&s, 0, "01.1", 1);
    add_gpu(&s, "02.1", "c1:00.0", 0);
    let on_node_1 = json!(["15,31", "11,27", "14,30", "10,26"]);
    assert_eq!(placement(""), json!({"io_threads": on_node_1, "gpu_thread": "7,23"}));
    assert_eq!(placement(" --node 0 --io-threads 1")["io_threads"], json!(["7,23"]));

    // A config's own drive counts, and not the machine's others.
    add_nvme(&s, 1, "03.1", 0);
    mount_on(&s, 0);
    assert_eq!(placement(" -c local.yaml"), json!({"io_threads": on_node_1}));
}

#[test]
fn offline_and_forbidden_cpus_are_left_out_and_caches_may_be_unknown() {
    let s = fake_server();
    set(&s, "sys/devices/system/cpu/online", "0-14,16-30");
    set(&s, "proc/self/status", "Cpus_allowed_list:\t6-15,22");
    for cpu in 8..16 {
        set(&s, &format!("sys/devices/system/cpu/cpu{cpu}/cache/index3/level"), "");
    }
    let expected = json!([
        {"node": 0, "cores": ["6,22", "7"]},
        {"node": 1, "cores": ["8", "9", "10", "11", "12", "13", "14"]},
    ]);
    assert_eq!(s.json("plan --root m")["machine"]["l3_groups"], expected);
}

#[test]
fn the_yaml_can_be_appended_to_a_config_and_run() {
    let s = Sandbox::new();
    let script = "printf %s \"$(cat local.yaml)\" > placed.yaml && $TUTTI plan >> placed.yaml";
    s.shell(script, 0, "");
    let planned = &s.json("plan")["placement"]["io_threads"];
    assert_eq!(&s.json("check placed.yaml")["placement.io_threads"], planned);
    s.write("in", "bytes");
    s.succeeds("put -c placed.yaml in file://a");
    assert_eq!(s.read("drive/a"), b"bytes");

    s.shell(&format!("$TUTTI plan {MACHINE} --batch 16 >> memfs.yaml"), 0, "");
    let expected = json!(["9,25", "7,23", "3,19", "8,24"]);
    assert_eq!(s.json("check memfs.yaml")["placement.io_threads"], expected);
}
