//! A job file of `tutti-seal`, and the names and sizes that follow from it.
#![no_main]

#[allow(dead_code)]
#[path = "../../../seal/src/job.rs"]
mod job;

use std::collections::HashSet;
use std::io::Write;

use tutti_fuzz::write_seeds;
use tutti_porep::Graph;

fn seeds() -> [String; 2] {
    let hex = "1f".repeat(32);
    let sector = |prover, more| format!(r#"{{"prover_id":"{prover}","ticket":"{hex}",{more}}}"#);
    let sectors =
        [sector("f01234", r#""sector_id":7"#), sector(&hex, r#""sector_id":8,"data":"a""#)];
    let keys = format!(r#""sector_size":2048,"layers":2,"porep_id":"{hex}","api_version":"1.1.0""#);
    [r#""proof":"StackedDrg32GiBV1_1""#, &keys]
        .map(|proof| format!(r#"{{{proof},"sectors":[{}]}}"#, sectors.join(",")))
}

libfuzzer_sys::fuzz_target!(init: write_seeds(seeds()), |input: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input).unwrap();
    let Ok(job) = job::Job::read(file.path()) else { return };
    let names: HashSet<_> = job.sectors.iter().map(job::Sector::name).collect();
    assert_eq!(names.len(), job.sectors.len(), "two sectors share their files");
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    assert!(names.iter().all(|name| name.bytes().all(is_plain)), "a name is a path");
    let last = job.proof.nodes() - 1;
    assert!(Graph::new(&job.proof).parents(last as u32).iter().all(|&it| u64::from(it) <= last));
});
