//! Blocking batches of aligned transfers, for backends that compute what they store, such as
//! parity.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use tutti_sdk::{Code, Direction, Error, Result};

use crate::config::QUEUE_DEPTH;
use crate::engine::{Address, Engine, IoVec, Medium, Transfer};
use crate::file::File;
use crate::pages::Pages;
use crate::stats::{Counter, LocalCounts, Stats};

/// One transfer of a batch. Its offset, address and length are multiples of 4096.
pub struct BlockTransfer<'a, F = Arc<File>> {
    /// The drive whose statistics count the transfer.
    pub drive: usize,
    /// The file to read or write.
    pub file: &'a F,
    /// Where the transfer starts in the file.
    pub offset: u64,
    /// The range of the batch's memory to read into or write from.
    pub bytes: Range<usize>,
}

/// Runs one batch at a time, with the batch's transfers in flight together.
pub struct BlockingQueue {
    /// `None` once the engine has failed.
    engine: Option<Box<dyn Engine>>,
    stats: Arc<Stats>,
}

impl BlockingQueue {
    pub(crate) fn new(engine: Box<dyn Engine>, stats: Arc<Stats>) -> Self {
        Self { engine: Some(engine), stats }
    }

    /// Transfers every block in full, and returns a result for each when all have ended.
    ///
    /// The outer error means that the engine failed, not a drive. The kernel may then still be
    /// using `memory`, so its pages are leaked and it is left empty.
    pub fn run(
        &mut self,
        direction: Direction,
        memory: &mut Pages,
        blocks: &[BlockTransfer<'_>],
    ) -> Result<Vec<Result<()>>> {
        let mut results = Vec::with_capacity(blocks.len());
        for round in blocks.chunks(QUEUE_DEPTH) {
            results.extend(self.round(direction, memory, round)?);
        }
        Ok(results)
    }

    fn round(
        &mut self,
        direction: Direction,
        memory: &mut Pages,
        blocks: &[BlockTransfer<'_>],
    ) -> Result<Vec<Result<()>>> {
        let broken = || Code::Internal.error("an I/O queue has failed; restart the runtime");
        let engine = self.engine.as_mut().ok_or_else(broken)?;
        assert!(blocks.iter().all(|block| memory.get(block.bytes.clone()).is_some()));
        let base = memory.as_mut_ptr() as usize;
        let segment = |block: &BlockTransfer<'_>| IoVec {
            address: base + block.bytes.start,
            length: block.bytes.len(),
        };
        let mut left: Vec<_> = blocks.iter().map(segment).collect();
        let handles: Vec<_> = blocks.iter().map(|block| block.file.handle()).collect();
        let mut results: Vec<_> = handles.iter().map(|handle| handle.clone().map(drop)).collect();
        let mut unfinished: Vec<_> = (0..blocks.len()).collect();
        let (mut completions, mut counts) = (Vec::new(), LocalCounts::default());
        while !unfinished.is_empty() {
            let mut running = 0;
            for tag in unfinished.drain(..) {
                let Ok(handle) = &handles[tag] else { continue };
                let offset =
                    blocks[tag].offset + (blocks[tag].bytes.len() - left[tag].length) as u64;
                let transfer = Transfer {
                    direction,
                    fd: handle.as_fd(),
                    fixed_file: Some(&handle.fixed_file),
                    address: Address::Offset(offset),
                    segments: &left[tag..=tag],
                    region: None,
                    medium: Medium::Drive,
                };
                // SAFETY: the range is inside `memory`. That, the handles and the segments are not
                // touched until every command is reported, or else are leaked. A round has at most
                // `QUEUE_DEPTH` blocks.
                unsafe { engine.start(tag, transfer, &mut counts) };
                running += 1;
            }
            counts.add(Counter::Commands, running);
            while completions.len() < running {
                if let Err(error) = engine.wait(None, &mut completions) {
                    std::mem::forget((std::mem::take(memory), handles, left, self.engine.take()));
                    return Err(Error::io("cannot reach the kernel's I/O queue", &error));
                }
            }
            for (tag, moved) in completions.drain(..) {
                counts.add_traffic(blocks[tag].drive, *moved.as_ref().unwrap_or(&0));
                match advance(&mut left[tag], moved) {
                    Ok(()) => unfinished.extend((left[tag].length > 0).then_some(tag)),
                    Err(error) => {
                        let verb = if direction == Direction::Read { "read" } else { "write" };
                        results[tag] = Err(blocks[tag].file.error(verb, error));
                    }
                }
            }
        }
        self.stats.publish(&mut counts);
        Ok(results)
    }
}

fn advance(left: &mut IoVec, moved: io::Result<usize>) -> io::Result<()> {
    let moved = match moved {
        Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => 0,
        moved => moved?,
    };
    (left.address, left.length) = (left.address + moved, left.length - moved);
    Ok(())
}
