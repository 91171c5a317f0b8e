//! What happens to files that are in the output directory already.

use std::fs;

use crate::sandbox::{PROGRAM, Sandbox, failed};
use crate::vectors::Vector;

pub(crate) fn a_second_run_reports_the_same_and_changes_nothing() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("4KiB"));
    let mut job = vector.job(&sandbox, 1);
    sandbox.write_job(&job);
    let (report, before) = (sandbox.seal(""), sandbox.files("out"));
    let (again, messages) = sandbox.seal_verbosely("--batch 2");
    assert!(again == report && !messages.contains("layer 1"), "{messages}");

    for path in before.keys().filter(|path| path.contains("/cache/")) {
        if ["layer", "tree-d", "tree-c"].iter().any(|dropped| path.contains(dropped)) {
            fs::remove_file(sandbox.path(path)).unwrap();
        }
    }
    assert_eq!(sandbox.seal(""), report, "finalized sectors are known too");
    before.iter().for_each(|(path, bytes)| sandbox.write(path, bytes));

    let added = serde_json::json!({"prover_id": "f01", "sector_id": 1, "ticket": "00".repeat(32)});
    job["sectors"].as_array_mut().unwrap().insert(1, added);
    sandbox.write_job(&job);
    let (report, messages) = sandbox.seal_verbosely("");
    assert!(report[1]["name"] == "s-t01-1" && messages.contains("sealed 1 sector;"), "{messages}");
    vector.check(&report);
    let after = sandbox.files("out");
    assert!(before.iter().all(|(path, bytes)| after[path] == *bytes));
}

pub(crate) fn another_sectors_files_are_never_replaced() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("2KiB"));
    let job = vector.job(&sandbox, 1);
    sandbox.write_job(&job);
    let report = sandbox.seal("");
    let refused = |cause: &str| {
        let before = sandbox.files("out");
        sandbox.fails("", cause);
        assert!(sandbox.files("out") == before);
    };
    let other = serde_json::json!("01".repeat(32));
    let changes = [
        ("/sectors/3/ticket", other.clone(), "another ticket"),
        ("/sectors/0/data", "data".into(), "other data"),
        ("/porep_id", other, "another proof"),
        ("/api_version", "1.0.0".into(), "another proof"),
        ("/sector_size", 4096.into(), "another size"),
        ("/layers", 11.into(), "layer-3"),
    ];
    for (pointer, value, cause) in changes {
        let mut changed = job.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        sandbox.write_job(&changed);
        refused(cause);
    }
    sandbox.write_job(&job);
    let path = |index: usize, key: &str| report[index][key].as_str().unwrap().to_owned();
    fs::copy(path(8, "sealed"), path(2, "sealed")).unwrap();
    refused("other data");
    fs::write(path(2, "cache") + "/p_aux", [0; 64]).unwrap();
    fs::copy(path(1, "cache") + "/sc-02-data-layer-2.dat", path(2, "sealed")).unwrap();
    refused("other data");
    fs::copy(path(2, "cache") + "/sc-02-data-layer-2.dat", path(2, "sealed")).unwrap();
    refused("do not agree");
    fs::remove_file(path(1, "sealed")).unwrap();
    refused(&path(1, "cache"));
    fs::remove_dir_all(path(0, "cache")).unwrap();
    refused(&path(0, "sealed"));
}

pub(crate) fn sectors_may_be_moved_and_their_data_deleted_before_the_job_ends() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("4KiB"));
    let mut job = vector.job(&sandbox, 1);
    job["sectors"].as_array_mut().unwrap().reverse();
    sandbox.write_job(&job);
    let report = sandbox.seal("");
    let path = |index: usize, key: &str| report[index][key].as_str().unwrap().to_owned();
    fs::remove_dir_all(sandbox.path("out")).unwrap();
    // A run that cannot print its report has not ended.
    let full = fs::File::create("/dev/full").unwrap();
    let messages = sandbox.run("--batch 2").stdout(full).output().unwrap().stderr;
    assert!(
        String::from_utf8(messages).unwrap().contains(report[4]["sealed_cid"].as_str().unwrap())
    );

    fs::remove_file(path(0, "sealed")).unwrap();
    fs::remove_dir_all(path(0, "cache")).unwrap();
    fs::remove_file(sandbox.path("data")).unwrap();
    let (again, messages) = sandbox.seal_verbosely("--batch 2");
    assert!(again == report && messages.contains("moved since") && !messages.contains("plan:"));
}

pub(crate) fn a_kill_between_the_two_renames_is_undone() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("4KiB"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    let sector = &sandbox.seal("")[2];
    let staging = sandbox.path(format!("out/.{}.partial", sector["name"].as_str().unwrap()));
    fs::create_dir(&staging).unwrap();
    let mut staged = fs::read(sector["sealed"].as_str().unwrap()).unwrap();
    staged[100] ^= 1;
    fs::write(staging.join("sealed"), staged).unwrap();
    fs::remove_file(sector["sealed"].as_str().unwrap()).unwrap();
    vector.check(&sandbox.seal(""));
}

pub(crate) fn two_runs_cannot_seal_one_sector() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("16KiB-11-layers"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    let first = sandbox.stop_after("", "plan: ");
    sandbox.fails("", "another run is sealing");
    let mut elsewhere = sandbox.command(PROGRAM);
    elsewhere.args(["run", "job.json", "--out", "elsewhere", "--scratch", "out/.layers"]);
    failed(&mut elsewhere, "another run has this job's layers");
    let other = Vector::named("2KiB");
    let job = other.job(&sandbox, 1);
    sandbox.write_job(&job);
    let output = sandbox.run("").output().unwrap();
    other.check(&serde_json::from_slice(&output.stdout).unwrap());
    sandbox.write_job(&vector.job(&sandbox, 1));
    drop(first);
    vector.check(&sandbox.seal(""));
}
