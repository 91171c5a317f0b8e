use serde_json::Value;

use super::{POOL, add_gpu, add_nvme, fake_server, mount_on, set, set_limits};
use crate::sandbox::Sandbox;

/// Runs `doctor`, and returns each result as `check status: finding -> remedy`.
#[track_caller]
fn run_doctor(s: &Sandbox, flags: &str, status: i32) -> Vec<String> {
    let report = s.run(&format!("doctor --root m --json{flags}"), status, "");
    let report: Value = serde_json::from_str(&report).unwrap();
    let line = |found: &Value| {
        let [check, status, finding, remedy] =
            ["check", "status", "finding", "remedy"].map(|key| found[key].as_str().unwrap_or(""));
        assert_eq!(remedy.is_empty(), status == "ok", "{found}");
        format!("{check} {status}: {finding} -> {remedy}")
    };
    report["checks"].as_array().unwrap().iter().map(line).collect()
}

/// Requires a finding that has every part of `pattern`, which `*` separates.
#[track_caller]
fn assert_finds(findings: &[String], pattern: &str) {
    let matches = |line: &String| pattern.split('*').all(|part| line.contains(part));
    assert!(findings.iter().any(matches), "no `{pattern}` in {findings:#?}");
}

#[test]
fn a_good_machine_passes_and_nothing_is_left_behind() {
    let s = fake_server();
    add_nvme(&s, 0, "01.1", 0);
    add_nvme(&s, 1, "02.1", 1);
    let idle = add_gpu(&s, "01.1", "c1:00.0", 0);
    set(&s, &format!("{idle}/current_link_speed"), "2.5 GT/s PCIe");
    set(&s, &format!("{POOL}/free_hugepages"), 8);
    set(&s, &format!("{POOL}/resv_hugepages"), 2);
    let findings = run_doctor(&s, " -c local.yaml", 0);
    for pattern in [
        "kernel ok: Linux 6.8.0-45-generic",
        "memlock ok: unlimited",
        "descriptors ok: 65536",
        "huge_pages ok: 6 reserved pages of 2 MiB",
        "cpus ok: 16 cores, 32 threads, 4 L3 groups, 2 NUMA nodes",
        "o_direct *drive: ",
        "pcie ok: nvme1 (Swift 9) at 0000:41:00.0, node 1: 16 GT/s x4",
        "pcie ok: GPU at 0000:c1:00.0",
        "plugins ok: *memfs",
        "config ok",
        "daemon skipped",
    ] {
        assert_finds(&findings, pattern);
    }
    assert!(s.names("drive").is_empty());
    let near = "numa ok: GPU 0000:c1:00.0: 1 drive on its PCIe switch, 1 drive on another node";
    assert_finds(&run_doctor(&s, "", 0), near);
    mount_on(&s, 1);
    assert_finds(&run_doctor(&s, " -c local.yaml", 0), "numa warning: *: 1 drive on another node;");
}

#[test]
fn each_tuning_problem_is_a_warning_with_a_remedy() {
    let s = fake_server();
    set(&s, "proc/sys/kernel/osrelease", "5.15.0");
    set(&s, "proc/sys/kernel/io_uring_disabled", 2);
    set(&s, "sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]");
    set_limits(&s, "1024 524288", "8388608 8388608");
    set(&s, &format!("{}/current_link_width", add_nvme(&s, 0, "01.1", -1)), 2);
    set(&s, &format!("{}/current_link_speed", add_nvme(&s, 1, "02.1", -1)), "8.0 GT/s PCIe");
    set(&s, "sys/class/nvme/nvme2/state", "connecting");
    set(&s, "sys/class/nvme/nvme10/transport", "tcp");
    add_gpu(&s, "03.1", "c1:00.0", 0);
    let findings = run_doctor(&s, " --directory /dev/shm", 0);
    for pattern in [
        "kernel warning: *passthrough -> upgrade",
        "io_uring warning: *-> run `sysctl kernel.io_uring_disabled=0`",
        "memlock warning: 8 MiB*LimitMEMLOCK",
        "descriptors warning: *-> run `ulimit -n 524288`",
        "huge_pages warning: *tutti setup",
        "o_direct warning: *tmpfs",
        "pcie warning: nvme0*runs at 16 GT/s x2, and could at 16 GT/s x4",
        "pcie warning: nvme1*runs at 8 GT/s x4",
        "pcie warning: nvme2*`connecting`",
        "pcie ok: nvme10*remote, by tcp",
    ] {
        assert_finds(&findings, pattern);
    }
    assert_finds(&run_doctor(&s, "", 0), "numa warning: *2 drives on an unknown node");
    let text = s.succeeds("doctor --root m");
    assert!(text.starts_with("warn  kernel") && text.contains("  -> upgrade to Linux"), "{text}");

    set(&s, "proc/self/status", "CapEff:\t0000000000004000");
    assert_finds(&run_doctor(&s, "", 0), "memlock ok: *CAP_IPC_LOCK");
    set(&s, "proc/self/uid_map", "0 100000 65536");
    assert_finds(&run_doctor(&s, "", 0), "memlock warning");
}

#[test]
fn an_unmet_requirement_of_the_config_is_a_failure() {
    let s = fake_server();
    set(&s, "proc/sys/kernel/io_uring_disabled", 2);
    let local = s.text("local.yaml");
    let pinned =
        local.replace("type: local-nvme}", "type: local-nvme, config: {io_engine: io_uring}}");
    let more =
        "accelerator: {profile: CUDA}\nruntime: {accel_id: 99}\nplacement: {io_threads: [30-33]}";
    s.write("unmet.yaml", pinned.replace("[drive]", "[unmounted]") + more);
    let findings = run_doctor(&s, " -c unmet.yaml", 1);
    for pattern in [
        "io_uring failure",
        "cpus failure: *CPUs 32-33",
        "o_direct failure: *unmounted*-> mount the drive",
        "cuda failure",
    ] {
        assert_finds(&findings, pattern);
    }

    let cufile = "type: local-nvme, config: {io_engine: CuFile}}";
    s.write("cufile.yaml", local.replace("type: local-nvme}", cufile));
    let starts = s.tutti("ls -c cufile.yaml file://").output().unwrap().status.success();
    let findings = run_doctor(&s, " -c cufile.yaml", i32::from(!starts));
    assert_finds(&findings, if starts { "cufile ok" } else { "cufile failure*-> install" });

    s.write("create.yaml", local.replace("[drive]", "[later/on], create: true"));
    run_doctor(&s, " -c create.yaml", 0);
    assert!(!s.path("later").exists());

    s.write("out/libtutti_plugin_junk.so", "junk");
    s.write("bad.yaml", local.replace("local-file", "local-fiel") + "plugins: {dirs: [out]}");
    let findings = run_doctor(&s, " -c bad.yaml", 1);
    assert_finds(&findings, "config failure: storage.resolvers[0].type");
    assert_finds(&findings, "plugins warning: *libtutti_plugin_junk.so");
    assert_finds(&run_doctor(&s, " -c absent.yaml", 1), "config failure: cannot read");
}

#[test]
fn poll_queues_are_missed_only_by_a_config_that_would_use_them() {
    let s = fake_server();
    add_nvme(&s, 0, "01.1", 0);
    let second = add_nvme(&s, 1, "02.1", 0);
    assert_finds(&run_doctor(&s, "", 0), "poll_queues ok: none on nvme0, nvme1");
    let raw = include_str!("../../../../config/nvme/raw.yaml");
    let (before, rest) = raw.split_once("provider:").unwrap();
    let after = &rest[rest.find("  resolvers:").unwrap()..];
    let provider = "provider: {type: block, pci_addrs: ['0000:41:00.0']}\n";
    s.write("raw.yaml", [before, provider, after].concat());
    let warning = "poll_queues warning: none on nvme1, so*nvme.poll_queues=4";
    assert_finds(&run_doctor(&s, " -c raw.yaml", 0), warning);
    set(&s, &format!("{second}/nvme/nvme1/nvme1n1/queue/io_poll"), 1);
    assert_finds(&run_doctor(&s, " -c raw.yaml", 0), "poll_queues ok: each");
}

#[test]
fn checks_are_skipped_under_an_empty_root() {
    let s = Sandbox::new();
    let findings = run_doctor(&s, "", 0);
    for check in ["kernel", "memlock", "descriptors", "cpus", "pcie"] {
        assert_finds(&findings, &format!("{check} skipped"));
    }
}
