//! Blocking batches of aligned transfers, for backends that compute what they store.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use tutti_sdk::{Code, Direction, Error, Result};

use crate::engine::{Address, DEPTH, Engine, Segment, Transfer};
use crate::monitor::{Counter, Monitor, Tally};
use crate::{File, Pages};

/// One transfer of a batch. Its offset, address and length are multiples of 4096.
pub struct Block<'a> {
    /// The drive that it is counted for.
    pub drive: usize,
    /// The file.
    pub file: &'a Arc<File>,
    /// Where it starts in the file.
    pub offset: u64,
    /// Its bytes in the batch's memory.
    pub bytes: Range<usize>,
}

/// Runs the transfers of one batch at a time, all at once.
pub struct Batcher {
    /// `None` once it has failed.
    engine: Option<Box<dyn Engine>>,
    monitor: Arc<Monitor>,
}

impl Batcher {
    pub(crate) fn new(engine: Box<dyn Engine>, monitor: Arc<Monitor>) -> Self {
        Self { engine: Some(engine), monitor }
    }

    /// Moves each block whole or fails it, and returns when all have ended.
    ///
    /// An outer error is no fault of any drive. It may leave `memory` empty.
    pub fn run(
        &mut self,
        direction: Direction,
        memory: &mut Pages,
        blocks: &[Block<'_>],
    ) -> Result<Vec<Result<()>>> {
        let mut results = Vec::with_capacity(blocks.len());
        for round in blocks.chunks(DEPTH) {
            results.extend(self.round(direction, memory, round)?);
        }
        Ok(results)
    }

    fn round(
        &mut self,
        direction: Direction,
        memory: &mut Pages,
        blocks: &[Block<'_>],
    ) -> Result<Vec<Result<()>>> {
        let broken = || Code::Internal.error("an I/O queue has failed; restart the runtime");
        let engine = self.engine.as_mut().ok_or_else(broken)?;
        assert!(blocks.iter().all(|block| memory.get(block.bytes.clone()).is_some()));
        let base = memory.as_mut_ptr() as usize;
        let segment = |block: &Block<'_>| Segment {
            address: base + block.bytes.start,
            length: block.bytes.len(),
        };
        let mut left: Vec<_> = blocks.iter().map(segment).collect();
        let handles: Vec<_> = blocks.iter().map(|block| block.file.handle()).collect();
        let mut results: Vec<_> = handles.iter().map(|handle| handle.clone().map(drop)).collect();
        let mut unfinished: Vec<_> = (0..blocks.len()).collect();
        let (mut ended, mut tally) = (Vec::new(), Tally::default());
        while !unfinished.is_empty() {
            let mut running = 0;
            for tag in unfinished.drain(..) {
                let Ok(handle) = &handles[tag] else { continue };
                let offset =
                    blocks[tag].offset + (blocks[tag].bytes.len() - left[tag].length) as u64;
                let segments = &left[tag..=tag];
                let address = Address::Offset(offset);
                let transfer = Transfer {
                    direction,
                    handle,
                    through: None,
                    address,
                    segments,
                    region: None,
                    is_in_memory: false,
                };
                // SAFETY: the range is inside `memory`. That, the handles and the segments are left
                // alone until every command is reported, or are leaked. A round has at most `DEPTH`.
                unsafe { engine.start(tag, transfer, &mut tally) };
                running += 1;
            }
            tally.add(Counter::Commands, running);
            while ended.len() < running {
                if let Err(error) = engine.wait(None, &mut ended) {
                    std::mem::forget((std::mem::take(memory), handles, left, self.engine.take()));
                    return Err(Error::io("cannot reach the kernel's I/O queue", &error));
                }
            }
            for (tag, moved) in ended.drain(..) {
                tally.add_traffic(blocks[tag].drive, *moved.as_ref().unwrap_or(&0));
                match advance(&mut left[tag], moved) {
                    Ok(()) => unfinished.extend((left[tag].length > 0).then_some(tag)),
                    Err(error) => {
                        let verb = if direction == Direction::Read { "read" } else { "write" };
                        results[tag] = Err(blocks[tag].file.error(verb, error));
                    }
                }
            }
        }
        self.monitor.publish(&mut tally);
        Ok(results)
    }
}

fn advance(left: &mut Segment, moved: io::Result<usize>) -> io::Result<()> {
    let moved = match moved {
        Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => 0,
        moved => moved?,
    };
    (left.address, left.length) = (left.address + moved, left.length - moved);
    Ok(())
}
