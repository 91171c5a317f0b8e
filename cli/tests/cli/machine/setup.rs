use std::fs;

use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::{Value, json};

use super::{POOL, fake_server, set};
use crate::sandbox::{Sandbox, exited, wait_until};

fn pages(s: &Sandbox, pool: &str) -> String {
    s.text(&format!("m/{pool}/nr_hugepages")).trim().into()
}

fn pool_sizes(json: &str) -> Value {
    let report: Value = serde_json::from_str(json).unwrap();
    json!([report["before"], report["granted"], report["after"], report["enough"]])
}

#[test]
fn setup_sets_the_pool_of_the_size_and_node_asked_for() {
    let s = fake_server();
    let report = s.json("setup --root m --hugepages 36 --min-pages 30 --page-size 1GiB");
    assert_eq!((&report["granted"], &report["page_bytes"]), (&json!(36), &json!(1 << 30)));
    assert_eq!(report["boot_parameters"], "hugepagesz=1G hugepages=36");
    assert_eq!(pages(&s, "sys/kernel/mm/hugepages/hugepages-1048576kB"), "36");

    let report = s.json("setup --root m --hugepages 100 --node 1");
    assert_eq!(report["nodes"], json!({"0": 4, "1": 100}));
    assert_eq!(report["boot_parameters"], "hugepagesz=2M hugepages=1:100");
    assert_eq!(pages(&s, POOL), "8");
    assert!(s.succeeds("setup --root m --hugepages 0").contains("granted    0 (0 B)"));
    assert_eq!(pages(&s, POOL), "0");
}

#[test]
fn a_dry_run_and_bad_input_change_nothing() {
    let s = fake_server();
    let text = s.succeeds("setup --root m --hugepages 512 --min-pages 256 --dry-run");
    assert!(text.contains(&format!("would write 512 to m/{POOL}/nr_hugepages")), "{text}");
    s.fails("setup --root m --hugepages 4 --min-pages 5", 2, "cannot exceed --hugepages 4");
    s.fails("setup --root m --hugepages 4 --page-size 4MiB", 1, "pass --page-size 2MiB or 1GiB");
    s.fails("setup --root m --hugepages 4 --node 2", 1, "no NUMA node 2");
    s.fails("setup --root out --hugepages 4", 1, "CONFIG_HUGETLBFS");
    assert_eq!(pages(&s, POOL), "8");
}

/// The fake machine has 44 of its 64 GiB available, and `setup` must leave 4 GiB.
#[test]
fn setup_leaves_the_machine_some_memory() {
    let s = fake_server();
    for (flags, status, message, expected) in [
        ("41", 1, "allows 40 of 41 pages", json!([0, null, 0, false])),
        ("41 --dry-run", 0, "allows 40 of 41 pages", json!([0, null, 0, false])),
        ("18446744073709551615 --min-pages 1", 0, "allows 40 of", json!([0, 40, 40, true])),
    ] {
        let command = format!("setup --root m --json --page-size 1GiB --hugepages {flags}");
        assert_eq!(pool_sizes(&s.run(&command, status, message)), expected);
    }
}

/// Simulates a kernel that finds at most 100 pages. It serves `$2` writes through the FIFO `$1`.
///
/// It must be a process. A thread's end of the FIFO would be inherited by any child that another
/// test is spawning, which could then take a reply that is meant for `tutti`.
const KERNEL: &str = r#"
pool=8
for _ in $(seq "$2"); do
    printf %s "$pool" > "$1"
    asked=$(cat "$1")
    pool=$((asked < 100 ? asked : 100))
done
printf %s "$pool" | tee "$1"
"#;

#[test]
fn setup_reports_the_kernels_grant_and_undoes_one_below_the_minimum() {
    for (minimum, writes, status, after) in [(100, "1", 0, 100), (101, "2", 1, 8)] {
        let s = fake_server();
        let file = format!("m/{POOL}/nr_hugepages");
        fs::remove_file(s.path(&file)).unwrap();
        mkfifoat(CWD, s.path(&file), Mode::RWXU).unwrap();
        let kernel = s.start_shell(KERNEL, &[&file, writes]);
        let mut setup =
            s.start(&format!("setup --root m --json --hugepages 512 --min-pages {minimum}"));
        wait_until(|| setup.has_ended());
        let found = pool_sizes(&exited(setup.finish(), status, "found 100 of 512"));
        assert_eq!(found, json!([8, 100, after, status == 0]));
        assert_eq!(exited(kernel.finish(), 0, ""), after.to_string());
    }
}

#[test]
fn setup_tells_of_poll_queues_where_there_is_an_nvme_driver() {
    let (s, command) = (fake_server(), "setup --root m --hugepages 8");
    assert_eq!(s.json(command)["poll_queues"], Value::Null);
    set(&s, "sys/module/nvme/parameters/poll_queues", 0);
    assert!(s.succeeds(command).contains("boot with `nvme.poll_queues=4`"));
    set(&s, "sys/module/nvme/parameters/poll_queues", 2);
    assert_eq!(s.json(command)["poll_queues"], 2);
}

#[test]
fn surplus_pages_are_not_counted_as_kept() {
    let s = fake_server();
    set(&s, &format!("{POOL}/surplus_hugepages"), 3);
    assert_eq!(s.json("setup --root m --hugepages 8 --dry-run")["before"], 5);
}
