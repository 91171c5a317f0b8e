use super::*;

#[test]
fn verify_drops_a_damaged_value_and_fails_once() {
    for (location, is_live) in [(DIRECTORY, false), (LIST, true), (STRIPE, false)] {
        let (sandbox, verify) = (sandbox(), format!("store verify {location}"));
        fill(&open(&sandbox, location, "a"), 6);
        let server = is_live.then(|| open(&sandbox, location, "a"));
        let report = sandbox.json(&verify);
        assert_eq!((&report["clean"], &report["keys"]), (&true.into(), &6.into()), "{report}");
        assert_eq!(report["bytes_done"], 6 * BLOCK_BYTES);

        let file = &files_with(&sandbox, "block 4")[0];
        let found = format!("LC_ALL=C grep -abo -m1 '<block 4>' {file} | head -1 | cut -d: -f1");
        let damage = format!("printf '!' | dd of={file} bs=1 conv=notrunc,fsync seek=$({found})");
        sandbox.shell(&damage, 0, "");
        let text = sandbox.run(&verify, 1, "");
        assert!(text.starts_with("vllm: not clean;") && text.contains("dropped: 1,"), "{text}");
        assert!(sandbox.succeeds(&verify).starts_with("vllm: clean; checked 5 values (320 KiB)"));
        assert_eq!(count_hits(&server.unwrap_or_else(|| open(&sandbox, location, "a")), 6), 5);
    }
}

#[test]
fn resize_evicts_the_oldest_values_and_lasts() {
    const VALUES: usize = 240;
    for (location, is_live) in [(DIRECTORY, true), (LIST, false), (LIST, true), (STRIPE, false)] {
        let (sandbox, resize) = (sandbox(), format!("store resize {location} --capacity"));
        let store = open(&sandbox, location, "a");
        fill(&store, VALUES);
        let server = Some(store).filter(|_| is_live);
        sandbox.fails(&format!("{resize} 4KiB"), 1, "cannot have a capacity of 4096 bytes");
        sandbox.fails(&format!("{resize} 0"), 2, "write a size above 0");
        let grown = sandbox.succeeds(&format!("{resize} 1GiB"));
        assert_eq!(grown, "vllm: resized from 64 MiB to 1 GiB; evicted 0 values, and kept 240\n");

        let report = sandbox.json(&format!("{resize} 12MiB"));
        let number = |field: &str| report[field].as_u64().unwrap() as usize;
        assert!(number("used_bytes") <= 12 << 20 && number("keys") > 0, "{location}: {report}");
        assert_eq!(number("keys") + number("evicted_keys"), VALUES, "{location}: {report}");
        let store = server.unwrap_or_else(|| open(&sandbox, location, "a"));
        assert_eq!(store.contains(&["0", "239"]).unwrap(), [false, true]);
        assert_eq!(count_hits(&store, VALUES), number("keys"));
        store.close().unwrap();
        assert_eq!(sandbox.json(&format!("store stat {location}"))["capacity_bytes"], 12 << 20);
    }
}

#[test]
fn resize_warns_of_the_new_capacity_and_not_the_old() {
    let (sandbox, resize) = (sandbox(), format!("store resize {DIRECTORY} --capacity"));
    open(&sandbox, DIRECTORY, "a").close().unwrap();
    sandbox.run(&format!("{resize} 1PiB"), 0, "the capacity is 1 PiB");
    let output = sandbox.start(&format!("{resize} 8MiB")).finish();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
