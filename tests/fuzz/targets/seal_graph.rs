//! The file in which `tutti-seal` keeps a graph. However it is damaged, it gives the right parents.
#![no_main]
#![allow(dead_code)]

#[path = "../../../seal/src/graph_cache.rs"]
mod graph_cache;
#[path = "../../../seal/src/progress.rs"]
mod progress;
#[path = "../../../seal/src/record.rs"]
mod record;

mod threads {
    pub(crate) fn cpus() -> usize {
        2
    }
}

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use graph_cache::GraphCache;
use record::RECORD_BYTES;
use tutti::{Code, Result};
use tutti_fuzz::{edit_seeds, edits, write_seeds};
use tutti_porep::{Parents, Proof};

const BLOCKS: u64 = 4;

/// A file's path and bytes, and the parents that it holds.
type GraphFile = (PathBuf, Vec<u8>, Vec<Parents>);

/// The name and the bytes of two graphs' files, and the first one's parents.
static FILES: LazyLock<[GraphFile; 2]> = LazyLock::new(|| {
    [0, 1].map(|id| {
        let directory = tempfile::tempdir().unwrap();
        let parents = read(id, directory.path()).unwrap();
        let path = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        (path.file_name().unwrap().into(), fs::read(path).unwrap(), parents)
    })
});

fn read(id: u8, directory: &Path) -> Result<Vec<Parents>> {
    let proof = Proof::new(32 << 10, 2, [id; 32], "1.1.0".parse()?)?;
    let mut cache = GraphCache::open(&proof, directory)?;
    cache.missing_bytes();
    cache.fill(&progress::Progress::new())?;
    Ok((0..BLOCKS).flat_map(|block| cache.block(block)).collect())
}

libfuzzer_sys::fuzz_target!(init: write_seeds(edit_seeds()), |input: &[u8]| {
    let [(name, intact, parents), (_, foreign, _)] = &*FILES;
    let block_bytes = (intact.len() - RECORD_BYTES) / BLOCKS as usize;
    let block = |number: u8| RECORD_BYTES + usize::from(number) % BLOCKS as usize * block_bytes;
    let (mut bytes, mut length) = (intact.clone(), intact.len());
    for (kind, which, at, value) in edits(input) {
        match kind % 6 {
            0 => bytes[value as usize % intact.len()] = at,
            1 => length = value as usize % (2 * intact.len()),
            2 => bytes.copy_within(block(which)..block(which) + block_bytes, block(at)),
            3 => bytes[block(at)..].copy_from_slice(&foreign[block(at)..]),
            4 => bytes[..RECORD_BYTES].copy_from_slice(&foreign[..RECORD_BYTES]),
            _ => {
                bytes[usize::from(at)] = value as u8;
                let (header, checksum) = bytes[..RECORD_BYTES].split_last_chunk_mut().unwrap();
                *checksum = crc_fast::crc32_iscsi(header).to_le_bytes();
            }
        }
    }
    bytes.resize(length, 0);
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join(name), &bytes).unwrap();
    match read(0, directory.path()) {
        Ok(found) => assert!(found == *parents, "wrong parents"),
        Err(error) => {
            assert_eq!(error.code(), Code::Unsupported);
            assert!(fs::read(directory.path().join(name)).unwrap() == bytes, "it was changed");
        }
    }
});
