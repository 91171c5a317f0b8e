//! Reads a trace in Mooncake's format: a JSON object on each line, whose `hash_ids` name the blocks
//! of one request's prompt.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;
use tutti::{ByteSize, Code, Result};

use crate::failure::cannot_read;
use crate::machine::memory;

const LINE_BYTES_MAX: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const REMEDY: &str = r#"give uncompressed UTF-8 lines such as {"hash_ids": [0, 1, 2]}"#;
/// The most that reading takes for each block, counting a table that is growing.
const MEMORY_BYTES_PER_BLOCK: u64 = 128;

#[derive(Deserialize)]
#[serde(expecting = "an object with `hash_ids`")]
struct Request {
    /// Wide enough for both signed and unsigned 64-bit hashes.
    hash_ids: Vec<i128>,
}

/// Blocks are numbered from 0, in the order in which they first appear.
#[derive(Default)]
pub(super) struct Trace {
    pub(super) requests: Vec<Vec<usize>>,
    /// The blocks of all requests together.
    pub(super) blocks: u64,
    pub(super) unique_blocks: u64,
    /// The hits of a cache that never evicts.
    pub(super) unlimited_hits: u64,
}

impl Trace {
    pub(super) fn read(path: &Path) -> Result<Self> {
        if path == "-" {
            return Self::parse(&mut io::stdin().lock(), Path::new("standard input"));
        }
        let file = File::open(path).map_err(|error| cannot_read(path, error))?;
        Self::parse(&mut BufReader::new(file), path)
    }

    fn parse(input: &mut dyn BufRead, name: &Path) -> Result<Self> {
        let (mut trace, mut numbers, mut line) = (Self::default(), HashMap::new(), Vec::new());
        let mut checked_items = 0;
        for line_number in 1u64.. {
            let invalid = |problem: String| {
                Code::InvalidArgument
                    .error(format!("{}, line {line_number}: {problem}", name.display()))
            };
            line.clear();
            let read = input.take(LINE_BYTES_MAX + 1).read_until(b'\n', &mut line);
            match read.map_err(|error| cannot_read(name, error))? as u64 {
                0 => break,
                1..=LINE_BYTES_MAX => {}
                _ => {
                    return Err(invalid(format!(
                        "it exceeds {}; {REMEDY}",
                        ByteSize(LINE_BYTES_MAX)
                    )));
                }
            }
            let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii_end();
            if !text.is_empty() {
                trace.add(&parse_request(text).map_err(invalid)?, &mut numbers);
            }
            // A pipe's length is unknown, so check before each doubling that there is room for it.
            let items = trace.blocks + trace.requests.len() as u64;
            if items > 2 * checked_items {
                let bytes = items * MEMORY_BYTES_PER_BLOCK;
                memory::check_available(bytes, "reading the trace", "replay a part of it")?;
                checked_items = items;
            }
        }
        if trace.blocks == 0 {
            let name = name.display();
            return Err(Code::InvalidArgument.error(format!("{name} has no blocks; {REMEDY}")));
        }
        Ok(trace)
    }

    fn add(&mut self, hash_ids: &[i128], numbers: &mut HashMap<i128, usize>) {
        let (known, mut blocks) = (numbers.len(), Vec::with_capacity(hash_ids.len()));
        for &id in hash_ids {
            let next = numbers.len();
            blocks.push(*numbers.entry(id).or_insert(next));
        }
        self.unlimited_hits += blocks.iter().take_while(|&&block| block < known).count() as u64;
        self.blocks += blocks.len() as u64;
        self.unique_blocks = numbers.len() as u64;
        self.requests.push(blocks);
    }
}

/// A line's `hash_ids`, or what is wrong with the line and how to fix it.
fn parse_request(line: &[u8]) -> Result<Vec<i128>, String> {
    let Request { hash_ids } = serde_json::from_slice(line).map_err(|error| {
        // The parser sees one line at a time, so its own line number is always 1.
        format!("{}; {REMEDY}", error.to_string().replace(" at line 1 column ", " at column "))
    })?;
    let mut sorted = hash_ids.clone();
    sorted.sort_unstable();
    match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(hash_ids),
        Some(pair) => Err(format!(
            "`hash_ids` has {} twice; make each id a hash of its block and all blocks before it",
            pair[0]
        )),
    }
}
