//! The commands on stores that have lost drives.

use std::thread;

use super::*;

/// Leaves an empty directory in a drive's place.
fn swap_for_empty(sandbox: &Sandbox, drive: &str) {
    fs::remove_dir_all(sandbox.path(drive)).unwrap();
    fs::create_dir(sandbox.path(drive)).unwrap();
}

#[test]
fn a_lost_drive_of_a_list_is_reported_and_replaced() {
    let sandbox = sandbox();
    fill(&open(&sandbox, LIST, "a"), 9);
    swap_for_empty(&sandbox, "data/b");
    let status = sandbox.json(&format!("store stat {LIST}"));
    assert_eq!((&status["healthy"], &status["keys"]), (&false.into(), &6.into()), "{status}");
    assert!(status["drives"][1]["problem"].is_string(), "{status}");
    assert!(sandbox.run(&format!("store verify {LIST}"), 1, "").contains("  not checked: "));
    assert!(sandbox.run(&format!("store rebuild {LIST}"), 1, "").contains("`--replace`"));
    sandbox.fails(&format!("store rebuild {LIST} --replace out"), 1, "is not a drive of the store");
    assert_eq!(sandbox.names("data/b"), [""; 0]);

    assert_eq!(sandbox.json(&format!("store rebuild {LIST} --replace data/b"))["healthy"], true);
    let store = open(&sandbox, LIST, "a");
    assert_eq!(count_hits(&store, 9), 6);
    fill(&store, 9);
    assert!(store.drives().unwrap()[1].keys > Some(0));
}

#[test]
fn naming_only_some_drives_of_a_closed_store_loses_nothing_unless_it_is_forced() {
    let sandbox = sandbox();
    fill(&open(&sandbox, LIST, "kept"), 9);
    fill(&open(&sandbox, LIST, "cleared"), 3);
    sandbox.run("store stat data/a", 0, "also has 2 drives not named here");
    for command in ["verify", "clear --namespace cleared", "resize --capacity 8MiB", "rebuild"] {
        sandbox.fails(&format!("store {command} data/a"), 2, "also has 2 drives not named here");
        sandbox.fails(&format!("store {command} data/c data/a"), 2, "add --force");
    }
    let server = open(&sandbox, LIST, "kept");
    assert_eq!((server.statistics().unwrap().keys, count_hits(&server, 9)), (12, 9));
    assert_eq!(sandbox.json("store clear data/b --namespace cleared")["cleared_keys"], 3);
    assert_eq!(count_hits(&server, 9), 9);
    server.close().unwrap();

    sandbox.succeeds("store clear data/a data/b --namespace kept --force");
    assert_eq!(count_hits(&open(&sandbox, LIST, "kept"), 9), 0);
}

#[test]
fn a_drive_is_added_by_a_rolling_restart() {
    let sandbox = sandbox();
    let server = open(&sandbox, DIRECTORY, "a");
    fill(&server, 9);
    let successor = open(&sandbox, LIST, "a");
    server.close().unwrap();
    sandbox.succeeds(&format!("store resize {LIST} --capacity 1GiB"));
    assert_eq!(sandbox.json(&format!("store stat {LIST}"))["listed_drives"], 3);
    assert_eq!(count_hits(&successor, 9), 9);
}

#[test]
fn a_drive_that_is_replaced_under_a_live_list_joins_at_the_restart() {
    let sandbox = sandbox();
    let server = open(&sandbox, LIST, "a");
    fill(&server, 9);
    swap_for_empty(&sandbox, "data/b");
    sandbox.run(&format!("store rebuild {LIST} --replace data/b"), 1, "restart them one at a time");
    let successor = open(&sandbox, LIST, "a");
    server.close().unwrap();
    assert!(successor.status().unwrap().healthy);
    assert_eq!(count_hits(&successor, 9), 6);
}

#[test]
fn an_empty_drive_of_a_closed_store_is_given_its_remedy() {
    let sandbox = sandbox();
    open(&sandbox, LIST, "a").close().unwrap();
    swap_for_empty(&sandbox, "data/b");
    sandbox.run(&format!("store stat {LIST}"), 0, "is not the directory that it was; mount");
}

#[test]
fn an_erasure_set_is_rebuilt_while_it_serves() {
    const OLD_VALUES: usize = 40;
    /// Few enough that nothing is evicted.
    const PUTS_MAX: usize = 500;
    let sandbox = sandbox();
    let server = open(&sandbox, ERASURE, "a");
    fill(&server, OLD_VALUES);
    let (mut puts, new_value) = (0, |round: usize| value(&format!("{round}"), 20_000));
    let operate = || {
        sandbox.succeeds("status -c ec.yaml");
        assert_eq!(sandbox.json("scrub -c ec.yaml")[0]["failed_objects"]["count"], 0);
        for (rebuild, drive) in [("rebuild -c", "data/ec1"), ("store rebuild", "data/ec4")] {
            // A rename takes the drive away in one step, while the server is making files there.
            fs::rename(sandbox.path(drive), sandbox.path("out/lost")).unwrap();
            crate::sandbox::wait_until(|| fs::remove_dir_all(sandbox.path("out/lost")).is_ok());
            fs::create_dir(sandbox.path(drive)).unwrap();
            assert!(sandbox.run("status -c ec.yaml", 1, "").starts_with("safe: degraded"));
            assert_eq!(sandbox.json("store stat ec.yaml")["healthy"], false);
            sandbox.succeeds(&format!("{rebuild} ec.yaml --replace {drive}"));
            sandbox.succeeds("status -c ec.yaml");
        }
    };
    thread::scope(|scope| {
        let operator = scope.spawn(operate);
        while !operator.is_finished() {
            if puts < PUTS_MAX {
                put(&server, &format!("new {puts}"), &new_value(puts));
                puts += 1;
            }
            assert_eq!(count_hits(&server, 2), 2);
            thread::sleep(std::time::Duration::from_millis(10));
        }
    });
    server.close().unwrap();

    ["data/ec0", "data/ec5"].iter().for_each(|drive| swap_for_empty(&sandbox, drive));
    let store = open(&sandbox, ERASURE, "a");
    assert_eq!(count_hits(&store, OLD_VALUES), OLD_VALUES);
    for round in 0..puts {
        assert!(get(&store, &format!("new {round}"), 20_000) == Some(new_value(round)), "{round}");
    }
}

#[test]
fn a_rebuild_reaches_each_live_store_of_an_erasure_set() {
    let sandbox = sandbox();
    let open_rank = |name| open_with(&sandbox, ERASURE, &options("a").name(name));
    let names = ["vllm-rank0", "vllm-rank1"];
    let ranks = names.map(open_rank);
    ranks.iter().for_each(|store| fill(store, 4));
    swap_for_empty(&sandbox, "data/ec1");
    sandbox.succeeds("rebuild -c ec.yaml --replace data/ec1");
    drop(ranks);
    ["data/ec0", "data/ec5"].iter().for_each(|drive| swap_for_empty(&sandbox, drive));
    assert_eq!(names.map(|name| count_hits(&open_rank(name), 4)), [4, 4]);
}
