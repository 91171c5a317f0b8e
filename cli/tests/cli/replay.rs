//! `tutti store replay`, on generated traces whose answers are known.

use std::ops::Range;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

fn request(ids: impl IntoIterator<Item = u64>) -> String {
    let ids: Vec<_> = ids.into_iter().collect();
    json!({"timestamp": 0, "input_length": 512 * ids.len(), "hash_ids": ids}).to_string() + "\n"
}

/// One request for each ten blocks of `ids`.
fn scan(ids: Range<u64>) -> String {
    ids.step_by(10).map(|first| request(first..first + 10)).collect()
}

/// The blocks that a cache hit, was offered and wrote.
fn counts(cache: &Value) -> [u64; 3] {
    ["hit_blocks", "offered_blocks", "written_blocks"].map(|name| cache[name].as_u64().unwrap())
}

#[test]
fn only_a_prefix_hits_and_only_absent_blocks_are_put() {
    let sandbox = Sandbox::new();
    let requests = [request([1, 2, 3]), request([1, 2, 4]), request([]), request([5, 2, 3, 6])];
    sandbox.write("trace", requests.concat());
    let report = sandbox.json("store replay trace --capacity 1000TiB --block-size 64MiB");
    assert_eq!([&report["requests"], &report["blocks"], &report["unique_blocks"]], [4, 10, 6]);
    assert_eq!(report["unlimited_hit_ratio"], 0.2);
    let row = &report["capacities"][0];
    assert_eq!(row["capacity_blocks"], 1000 << 14);
    assert_eq!(row["held_blocks"], Value::Null);
    for cache in ["gated", "ungated", "lru"] {
        assert_eq!(counts(&row[cache]), [2, 6, 6], "{cache}");
        assert_eq!(row[cache]["hit_ratio"], 0.2);
    }
}

#[test]
fn a_prefix_in_use_outlives_a_scan_and_its_copies_count_as_writes() {
    let sandbox = Sandbox::new();
    let requests = (1..=100).map(|number| request((0..10).chain(10 * number..10 * number + 10)));
    sandbox.write("trace", requests.collect::<String>());
    let report = sandbox.json("store replay trace --capacity 200MiB --block-size 1MiB");
    let row = &report["capacities"][0];
    assert!((160..=200).contains(&row["held_blocks"].as_u64().unwrap()), "{row}");
    assert_eq!(counts(&row["lru"]), [990, 1010, 1010]);
    let [hits, offered, written] = counts(&row["ungated"]);
    assert_eq!([hits, offered], [990, 1010]);
    assert!((1040..=1090).contains(&written), "{row}");
    let ratio = row["ungated"]["writes_per_offered_block"].as_f64().unwrap();
    assert_eq!((ratio * 1010.0).round() as u64, written);
}

#[test]
fn the_gate_saves_writes_on_a_loop_that_is_larger_than_the_store() {
    let sandbox = Sandbox::new();
    // Each round repeats 200 blocks, and then has 200 that never return.
    let rounds = (1..=5).map(|round| scan(0..200) + &scan(200 * round..200 * round + 200));
    sandbox.write("trace", rounds.collect::<String>());
    let report = sandbox.json("store replay trace --capacity 25%");
    let row = &report["capacities"][0];
    assert_eq!(row["capacity_blocks"], 300);
    assert_eq!(counts(&row["lru"]), [0, 2000, 2000]);
    assert_eq!(counts(&row["ungated"]), [0, 2000, 2000]);
    let [hits, _, written] = counts(&row["gated"]);
    assert!(hits >= 200 && written < 1500, "{row}");
}

#[test]
fn it_prints_a_table_and_charts_of_the_default_capacities() {
    let sandbox = Sandbox::new();
    sandbox.write("trace", scan(0..800) + &scan(790..800).repeat(20));
    let text = sandbox.succeeds("store replay trace --block-size 1GiB --html out/page.html");
    let page = sandbox.text("out/page.html");
    for cell in
        ["2% (16 GiB)", "5% (40 GiB)", "10% (80 GiB)", "25% (200 GiB)", "exact LRU", "20.0%"]
    {
        assert!(text.contains(cell) && page.contains(cell), "{cell} is not in {text}");
    }
    assert_eq!(page.matches("class=\"bar\"").count(), 2 * 4 * 3 + 1);
}

#[test]
fn it_reads_a_windows_file_with_any_64_bit_ids_from_a_pipe() {
    let sandbox = Sandbox::new();
    let line = r#"{"hash_ids": [-1, 18446744073709551615]}"#;
    sandbox.write("trace", format!("\u{feff}{line}\r\n\r\n  \n{line}"));
    let script = "cat trace | $TUTTI store replay - --capacity 1GiB --block-size 1MiB --json";
    let report: Value = serde_json::from_str(&sandbox.shell(script, 0, "")).unwrap();
    assert_eq!([&report["requests"], &report["blocks"], &report["unique_blocks"]], [2, 4, 2]);
}

#[test]
fn a_bad_line_is_named() {
    let sandbox = Sandbox::new();
    for (line, message) in [
        (r#"{"input_length": 5}"#.into(), "trace, line 3: missing field `hash_ids` at column 19"),
        (r#"{"hash_ids": [1, "a"]}"#.into(), "trace, line 3: invalid number"),
        (r#"{"hash_ids": [1, 2"#.into(), "trace, line 3: EOF"),
        (request([7, 8, 7]), "trace, line 3: `hash_ids` has 7 twice"),
        (" ".repeat(17 << 20), "trace, line 3: it exceeds 16 MiB"),
    ] {
        sandbox.write("trace", request([1]) + "\n" + &line);
        sandbox.fails("store replay trace", 1, message);
    }
    sandbox.fails("store replay -", 1, "standard input has no blocks");
    sandbox.fails("store replay absent", 1, "cannot read absent");
}

#[test]
fn a_bad_capacity_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("trace", scan(0..100));
    for (flags, message) in [
        ("--capacity 1GiB", "add --block-size"),
        ("--capacity 0%", "above 0 and up to 100"),
        ("--capacity 101%", "above 0 and up to 100"),
        ("--capacity nan%", "above 0 and up to 100"),
        ("--capacity 1GiB --block-size 0", "a size above 0"),
        ("--capacity 50% --capacity 5%", "room for 5 of the trace's 100 unique blocks"),
    ] {
        sandbox.fails(&format!("store replay trace {flags}"), 2, message);
    }
}
