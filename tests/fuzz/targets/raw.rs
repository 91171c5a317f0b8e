//! The labels of raw drives, and the targets that they make.
//!
//! The input is a letter for the config, and a line of JSON for each of up to three drives. A line
//! of `=` repeats the one before, and a drive whose line is no label is blank.
#![no_main]

use tutti_fuzz::{record, write_seeds};

fn seeds() -> Vec<String> {
    let label = |number, numbers: usize, shard, shards, unit| {
        let place = format!(r#""number":{number},"numbers":{numbers},"shard":{shard}"#);
        let shape = format!(r#""shards":{shards},"unit":{unit},"bytes":8388608"#);
        format!(r#"{{"id":"{:032}",{place},{shape},"ready":true}}"#, 1)
    };
    vec![
        format!("a{}\n=\nblank", label("#", 2, "0", 1, 0)),
        format!("a{}\nblank", label("#", usize::MAX - 1, "0", 1, 0)),
        format!("s{}\n=\n=", label("0", 1, "#", 3, 4096)),
        format!("l{}\n=", label("0", 1, "#", 2, 4 << 20)),
    ]
}

libfuzzer_sys::fuzz_target!(init: write_seeds(seeds()), |input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let Some((config, lines)) = text.split_at_checked(1) else { return };
    let (mut heads, mut json) = (Vec::new(), "");
    for (drive, line) in lines.split('\n').take(3).enumerate() {
        json = if line == "=" { json } else { line };
        heads.push(record("tutti-raw", json, drive));
    }
    let unit_bytes = match config {
        "s" if heads.len() > 1 => Some(4096),
        "l" if heads.len() > 1 => Some(4 << 20),
        _ => None,
    };
    tutti_raw_nvme::fuzzing::assemble(&heads, unit_bytes);
});
