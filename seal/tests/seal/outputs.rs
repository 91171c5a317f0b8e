//! What happens to files that are in the output directory already.

use std::fs;

use crate::sandbox::Sandbox;
use crate::vectors::Vector;

pub(crate) fn a_second_run_reports_the_same_and_changes_nothing() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("4KiB"));
    let mut job = vector.job(&sandbox, 1);
    sandbox.write_job(&job);
    let (report, before) = (sandbox.seal(""), sandbox.files("out"));
    let (again, messages) = sandbox.seal_verbosely("--batch 2");
    assert!(again == report && !messages.contains("layer 1"), "{messages}");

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
    refused("do not agree");
    fs::remove_file(path(1, "sealed")).unwrap();
    refused(&path(1, "cache"));
    fs::remove_dir_all(path(0, "cache")).unwrap();
    refused(&path(0, "sealed"));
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
    let other = Vector::named("2KiB");
    let job = other.job(&sandbox, 1);
    sandbox.write_job(&job);
    let output = sandbox.run("").output().unwrap();
    other.check(&serde_json::from_slice(&output.stdout).unwrap());
    sandbox.write_job(&vector.job(&sandbox, 1));
    drop(first);
    vector.check(&sandbox.seal(""));
}
