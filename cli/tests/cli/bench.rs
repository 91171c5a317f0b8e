use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::sandbox::{Running, Sandbox, exited, wait_until};

const KV: &str = "bench kv --layers 3 --ctx-tokens 1024 --hit-pct 50 --tensor-kb 8";
const IO: &str = "bench io --size 256KiB --seconds 0.03";

/// Checks the fields that every benchmark's JSON has, and returns the summary.
#[track_caller]
fn summary(report: &Value) -> &Value {
    let keys: Vec<_> = report.as_object().unwrap().keys().collect();
    assert_eq!(keys, ["system", "config", "rounds", "summary"]);
    let (system, summary) = (&report["system"], &report["summary"]);
    assert!(system["kernel"].as_str().unwrap().starts_with("Linux"));
    assert!(system["plugins"][0]["origin"].as_str().unwrap().ends_with(".so"));
    assert!(!system["engine"].as_str().unwrap().is_empty() && system["fallbacks"].is_array());
    assert_eq!(report["rounds"].as_array().unwrap().len(), 2);
    assert!(summary["iops"].as_f64().unwrap() > 0.0);
    let latency = ["p50", "p99", "p999"].map(|key| summary["latency_us"][key].as_f64().unwrap());
    assert!(latency.is_sorted() && latency[0] > 0.0, "{latency:?}");
    assert_eq!(summary["verified"], true);
    summary
}

#[test]
fn kv_runs_in_a_scratch_directory_and_removes_it() {
    let sandbox = Sandbox::new();
    let before = sandbox.names(".");
    let report = sandbox.json(KV);
    // Two rounds of two requests, each of four chunks with a K and a V in three layers.
    assert_eq!(summary(&report)["bytes"], 2 * 2 * 4 * 2 * 3 * 8192);
    assert!(report["summary"]["bytes_per_second"].as_f64().unwrap() > 0.0);
    assert!(report["summary"]["cpu_seconds_per_gb"].as_f64().unwrap() > 0.0);
    assert_eq!(report["config"]["backend"]["contract"], "ext4-local-nvme");
    assert!(report["system"]["drives"][0]["filesystem"].is_string());
    let text = sandbox.succeeds(KV);
    for part in ["libtutti_plugin_local_nvme.so", "Throughput", "Verified: every byte"] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(sandbox.names("."), before);
}

#[test]
fn kv_runs_on_memfs_at_any_hit_rate() {
    let sandbox = Sandbox::new();
    let kv = "bench kv -c memfs.yaml --full --layers 1 --chunk-tokens 65536 --tensor-kb 1";
    for hits in [0, 90, 100] {
        let report = sandbox.json(&format!("{kv} --hit-pct {hits} --compute-us 7"));
        assert_eq!(summary(&report)["operations"], 2 * 2 * 2 * 2);
        assert_eq!(report["config"]["parameters"]["compute_us"], 7);
    }
    assert_eq!(sandbox.json(&format!("{kv} --no-verify"))["summary"]["verified"], false);
}

#[test]
fn io_verifies_every_access_pattern_and_spares_the_users_objects() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/io", "mine");
    for access in ["read", "write", "randread", "randwrite"] {
        for mode in ["--threads 2 --depth 5", "--batch --block-size 1536"] {
            let report = sandbox.json(&format!("{IO} -c local.yaml --rw {access} {mode}"));
            summary(&report);
            let directory = report["system"]["drives"][0]["path"].as_str().unwrap();
            assert_eq!(Path::new(directory), sandbox.path("drive"));
        }
    }
    assert_eq!(sandbox.names("drive"), ["io"]);
    assert_eq!(sandbox.read("drive/io"), b"mine");
}

#[test]
fn each_drive_has_its_own_rate() {
    let sandbox = Sandbox::new();
    let report = sandbox.json("bench io --size 2MiB --seconds 0.05 --directory . --directory .");
    let drives = summary(&report)["drives"].as_array().unwrap();
    assert_eq!(drives.len(), 2);
    assert!(drives.iter().all(|drive| drive["bytes_per_second"].as_f64() > Some(0.0)), "{report}");
}

#[test]
fn layers_reads_six_parents_from_its_layer_and_eight_from_the_last() {
    let report = Sandbox::new().json("bench layers --layers 2 --layer-size 3MiB --pipelines 2");
    // With two steps in flight, a layer's third step is the first that can read from that layer.
    let mib_of_a_pipeline = 2 * 3 + 2 * 6 + 3 * 8;
    assert_eq!(summary(&report)["bytes"], (2 * 2 * mib_of_a_pipeline) << 20);
}

#[test]
fn overwrite_uses_only_the_start_of_the_target_that_it_names() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/old", vec![7; 300 << 10]);
    let command = format!("{IO} -c local.yaml --overwrite file://old");
    sandbox.run(&format!("{command} --threads 2"), 1, "make it smaller");
    sandbox.run(&format!("{command} --overwrite file://other --threads 1"), 2, "would go untested");
    summary(&sandbox.json(&command));
    let bytes = sandbox.read("drive/old");
    assert!(bytes[..4096] != [7; 4096] && bytes[256 << 10..] == [7; 44 << 10]);
    assert_eq!(sandbox.names("drive"), ["old"]);
}

#[test]
fn io_fails_below_min_iops() {
    let sandbox = Sandbox::new();
    sandbox.succeeds(&format!("{IO} -c memfs.yaml --min-iops 1"));
    sandbox.run(&format!("{IO} -c memfs.yaml --min-iops 99999999999"), 1, "below --min-iops");
}

#[test]
fn open_is_compared_with_system_calls_where_objects_are_files() {
    let sandbox = Sandbox::new();
    let local = sandbox.json("bench open --objects 5");
    assert!(summary(&local)["bare_ratio"].as_f64().unwrap() > 0.0);
    let memfs = sandbox.json("bench open --objects 70 -c memfs.yaml");
    assert!(summary(&memfs)["speedup"].as_f64().unwrap() > 0.0);
    assert!(memfs["summary"].get("bare_ratio").is_none());
}

/// Overwrites the first bytes of each file whose name ends with `label`, as a bad drive might.
fn corrupt(directory: &Path, label: &str) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.to_str().unwrap().ends_with(label) {
            // The benchmark may have removed it by now.
            let file = OpenOptions::new().write(true).open(path);
            let _ = file.and_then(|file| file.write_all_at(b"corrupt!", 0));
        }
    }
}

#[test]
fn corrupt_data_fails_the_benchmark_and_prints_no_result() {
    let sandbox = Sandbox::new();
    let kv = format!("{KV} --requests 100000");
    let io = "bench io --size 64KiB --seconds 0.5";
    for (arguments, label, origin) in [
        (&kv[..], ".kvlw_1", "K of layer 0 of chunk 1"),
        (&kv, ".kvlw_3", "block 0"),
        (io, ".io", "block 0"),
        (&format!("{io} --batch"), ".io", "block 0"),
    ] {
        let mut bench = sandbox.start(&format!("{arguments} -c local.yaml"));
        wait_until(|| {
            corrupt(&sandbox.path("drive"), label);
            bench.has_ended()
        });
        let output = bench.finish();
        for message in ["verification failed", origin] {
            assert_eq!(exited(output.clone(), 1, message), "");
        }
        assert!(sandbox.names("drive").is_empty());
    }
}

/// Starts a long benchmark, and waits until its scratch directory in `out` has an object.
fn start_long_benchmark(sandbox: &Sandbox, arguments: &str) -> Running {
    let bench = sandbox.start(&format!("{arguments} --directory out"));
    let has_objects = |name: &String| !sandbox.names(&format!("out/{name}")).is_empty();
    wait_until(|| sandbox.names("out").iter().any(has_objects));
    bench
}

#[test]
fn an_interrupted_benchmark_removes_its_scratch_directory() {
    let sandbox = Sandbox::new();
    let (io, kv) = ("bench io --size 64KiB --seconds 9999", format!("{KV} --requests 1000000"));
    for (arguments, signal) in
        [(io, Signal::INT), (&format!("{io} --batch"), Signal::TERM), (&kv, Signal::INT)]
    {
        start_long_benchmark(&sandbox, arguments).kill_with(signal);
        assert!(sandbox.names("out").is_empty());
    }
}

#[test]
fn the_next_benchmark_removes_what_a_killed_one_left() {
    let sandbox = Sandbox::new();
    drop(start_long_benchmark(&sandbox, "bench io --size 64KiB --seconds 9999"));
    assert_eq!(sandbox.names("out").len(), 1);
    sandbox.succeeds(&format!("{IO} --directory out"));
    assert!(sandbox.names("out").is_empty());
}

#[test]
fn bad_input_is_refused_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let before = sandbox.names(".");
    for (arguments, status, message) in [
        ("io --size 15EiB", 1, "is free"),
        ("io --size 15EiB --batch --block-size 512", 1, "is free"),
        ("io --size 1PiB -c local.yaml", 1, "is free"),
        ("io --size 1PiB -c memfs.yaml", 1, "of memory"),
        ("io --directory absent", 1, "absent"),
        ("io -c memfs.yaml --scheme file", 1, "`memfs`"),
        ("io -c memfs.yaml --directory out", 2, "--directory"),
        ("io --size 1KiB", 2, "less than one block"),
        ("io --block-size 100", 2, "multiple of 512"),
        ("io --seconds NaN", 2, "--seconds"),
        ("io --depth 0", 2, "--depth"),
        ("io --batch --depth 4", 2, "--depth"),
        ("io --gpu 0", 2, "--memory device"),
        ("io --memory device --gpu 999", 77, "GPU 999"),
        ("kv --memory device --gpu 999", 77, "GPU 999"),
        ("kv --hit-pct 101", 2, "--hit-pct"),
        ("kv --ctx-tokens 255", 2, "one chunk"),
        ("kv --ctx-tokens 1073741824 --chunk-tokens 1", 2, "fewer layers"),
        ("kv --striped", 2, "at least two"),
        ("kv --single --directory out --directory drive", 2, "once"),
        ("open --objects 0", 2, "--objects"),
    ] {
        sandbox.fails(&format!("bench {arguments}"), status, message);
    }
    assert_eq!(sandbox.names("."), before);
}

#[test]
fn the_html_report_has_charts_and_keeps_names_as_text() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("<script>")).unwrap();
    sandbox.fails(&format!("{IO} --html absent/page.html"), 2, "absent is not a directory");
    sandbox.succeeds(&format!("{IO} --directory <script> --html page.html"));
    let page = String::from_utf8(sandbox.read("page.html")).unwrap();
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("http"));
    assert_eq!(page.matches("class=\"bar\"").count(), 2 + 3);
    sandbox.fails(&format!("{IO} --prepared"), 2, "--memory device");
}

#[test]
fn io_reports_the_rate_of_competing_writes() {
    let sandbox = Sandbox::new();
    for priority in ["background", "foreground"] {
        let report = sandbox.json(&format!("{IO} -c memfs.yaml --beside-writes {priority}"));
        assert!(summary(&report)["rival_bytes_per_second"].is_number());
    }
}
