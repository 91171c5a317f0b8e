//! `tutti store stat`, and how every store command finds its store.

use serde_json::json;

use super::*;

#[test]
fn it_describes_a_live_store_and_changes_nothing_of_a_closed_one() {
    for (location, drives) in LOCATIONS.into_iter().zip([1, 3, 4, 6]) {
        let (sandbox, stat) = (sandbox(), format!("store stat {location}"));
        let store = open(&sandbox, location, "llama\n\x1b[2J");
        fill(&store, 3);
        assert_eq!(count_hits(&store, 4), 3);
        let live = sandbox.json(&stat);
        assert_eq!((&live["name"], &live["keys"]), (&json!("vllm"), &json!(3)), "{live}");
        assert_eq!((&live["hit_rate"], &live["healthy"]), (&json!(0.75), &json!(true)), "{live}");
        assert_eq!(live["drives"].as_array().unwrap().len(), drives, "{live}");
        assert_eq!(live["processes"][0]["pid"], std::process::id());
        let namespace = json!({"name": "llama\n\x1b[2J", "keys": 3, "bytes": 3 * BLOCK_BYTES});
        assert_eq!(live["namespaces"], json!([namespace]));
        let text = sandbox.succeeds(&stat);
        for part in ["75.0% (hits: 3, misses: 1)", "192 KiB  llama\\n\\u{1b}[2J\n", "  owner  "] {
            assert!(text.contains(part), "{text}");
        }

        store.close().unwrap();
        let files = || sandbox.shell("find data -printf '%p %s %m %T@ %C@\n' | sort", 0, "");
        let (before, closed) = (files(), sandbox.json(&stat));
        assert_eq!(files(), before, "{location}");
        for field in ["id", "keys", "bytes", "capacity_bytes", "namespaces", "healthy"] {
            assert_eq!(closed[field], live[field], "{location}: {field}");
        }
        assert_eq!((&closed["processes"], &closed["hit_rate"]), (&json!([]), &json!(null)));

        sandbox.shell("chmod -R a-w data", 0, "");
        let output = sandbox.tutti(&stat).output().unwrap();
        sandbox.shell("chmod -R u+w data", 0, "");
        assert!(crate::sandbox::exited(output, 0, "").contains("no process has the store open"));
    }
}

#[test]
fn the_only_store_is_found_and_several_are_listed() {
    for location in [DIRECTORY, ERASURE] {
        let sandbox = sandbox();
        fill(&open(&sandbox, location, ""), 1);
        fill(&open_with(&sandbox, location, &options("").name("lmcache")), 2);
        let several = "add `--name lmcache` or `--name vllm`";
        sandbox.fails(&format!("store clear {location}"), 2, several);
        sandbox.fails(&format!("store stat {location} --name kv"), 1, "use `--name lmcache` or");
        assert_eq!(sandbox.json(&format!("store stat {location} --name lmcache"))["keys"], 2);
    }
}

#[test]
fn the_backend_of_a_config_is_found_or_named() {
    let sandbox = sandbox();
    sandbox.write("two.yaml", include_str!("../../../../config/two-backends.yaml"));
    fill(&open(&sandbox, "data/two-backends", ""), 2);
    assert_eq!(sandbox.json("store stat two.yaml")["keys"], 2);
    assert_eq!(sandbox.json("store stat two.yaml --scheme file")["keys"], 2);
    sandbox.fails("store stat two.yaml --scheme memfs", 1, "there is no store in two.yaml");
    sandbox.fails("store stat two.yaml --scheme flie", 1, "flie");
    sandbox.fails("store stat data/two-backends --scheme file", 2, "PATH is no config");
}

#[test]
fn no_command_makes_a_store_or_a_directory() {
    let sandbox = sandbox();
    for command in ["stat", "verify", "clear", "resize --capacity 1GiB", "rebuild"] {
        sandbox.fails(&format!("store {command} data"), 1, "there is no store in data;");
        sandbox.fails(&format!("store {command} data/a data/b"), 1, "cannot read data/a");
        sandbox.fails(&format!("store {command} {ERASURE}"), 1, "ec0");
    }
    assert_eq!(sandbox.names("data"), [""; 0]);
}
