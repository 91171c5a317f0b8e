//! Stripes in host memory, coded on the calling thread.

use tutti::Result;
use tutti_ec::{Change, Codec, Engine, SECTOR_BYTES};

use super::case::{Case, POISON, Reference, Stripes, Task};
use crate::commands::ec::codec::{CodecArgs, codec_error};
use crate::failure::CommandResult;

pub(super) struct HostStripes<'a> {
    reference: &'a Reference,
    codecs: Vec<Codec>,
    /// Each stripe followed by its output blocks, beginning at the page-aligned offset `start`.
    memory: Vec<u8>,
    start: usize,
    crcs: Vec<u32>,
}

impl<'a> HostStripes<'a> {
    pub(super) fn new(
        codec_args: &CodecArgs,
        engines: &[Engine],
        reference: &'a Reference,
        stripes: usize,
    ) -> CommandResult<Self> {
        let codec = |&engine| Ok(codec_args.codec()?.with_engine(engine).map_err(codec_error)?);
        let codecs = engines.iter().map(codec).collect::<CommandResult<_>>()?;
        let stride = reference.stripe.len() + reference.output_bytes();
        let memory = vec![0; stripes * stride + SECTOR_BYTES];
        let start = memory.as_ptr().align_offset(SECTOR_BYTES);
        let mut host = Self { reference, codecs, memory, start, crcs: reference.crcs.clone() };
        for stripe in 0..stripes {
            let output = host.output(stripe).start;
            host.memory[output - reference.stripe.len()..output].copy_from_slice(&reference.stripe);
        }
        Ok(host)
    }

    fn output(&self, stripe: usize) -> std::ops::Range<usize> {
        let end = self.start
            + (stripe + 1) * (self.reference.stripe.len() + self.reference.output_bytes());
        end - self.reference.output_bytes()..end
    }
}

impl Stripes for HostStripes<'_> {
    const CALLS_PER_WAIT: usize = 1;

    fn poison(&mut self, count: usize) -> Result<()> {
        for stripe in 0..count {
            let output = self.output(stripe);
            self.memory[output].fill(POISON);
        }
        self.crcs.fill(0);
        Ok(())
    }

    fn call(&mut self, case: &Case, stripe: usize) -> Result<()> {
        let codec = self.codecs.iter().find(|codec| codec.engine().name() == case.engine);
        let codec = codec.expect("each case's engine has a codec");
        let (n, k, output) = (codec.data_blocks(), codec.parity_blocks(), self.output(stripe));
        let all = &mut self.memory[output.start - self.reference.stripe.len()..output.end];
        let mut blocks: Vec<_> = all.chunks_mut(self.reference.block_bytes).collect();
        let (read, written) = blocks.split_at_mut(n + k);
        match case.task {
            Task::Create => codec.create(&read[..n], written),
            Task::CreateWithCrc => codec.create_with_crc(&read[..n], written, &mut self.crcs),
            Task::Update => {
                codec.update(&[Change { index: 0, old: &read[0], new: &read[1] }], written)
            }
            Task::Recover => codec.recover(
                &Vec::from_iter(read.iter().enumerate().skip(k)),
                &mut Vec::from_iter(written.iter_mut().enumerate()),
            ),
            Task::Copy => unreachable!("only a GPU is compared with a copy"),
        }
        .map_err(codec_error)
    }

    fn output_matches(&self, task: Task, stripe: usize, expected: &[u8]) -> Result<bool> {
        let crcs_match = task != Task::CreateWithCrc || self.crcs == self.reference.crcs;
        Ok(crcs_match && self.memory[self.output(stripe)] == *expected)
    }
}
