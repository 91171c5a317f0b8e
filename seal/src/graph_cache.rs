//! Keeps a graph's parents in a file, in checksummed blocks.
//!
//! Any block can be computed again, and always to the same bytes. So damage is repaired where it is
//! found, and several processes can fill one file with no lock.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Once;

use data_encoding::HEXLOWER;
use tutti::{Error, Result};
use tutti_cli_common::output::log;
use tutti_os::parallel;
use tutti_porep::{Graph, Parents, Proof};

use crate::progress::Progress;
use crate::record::{RECORD_BYTES, RecordKind};
use crate::threads::cpus;

const HEADER: RecordKind = RecordKind(*b"TUTTIGRF");
pub(crate) const BLOCK_NODES_MAX: u64 = 256;

pub(crate) struct GraphCache {
    pub(crate) graph: Graph,
    proof: Proof,
    id: [u8; 32],
    /// With none, every block is computed when it is needed.
    file: Option<(File, PathBuf)>,
    is_complete: bool,
    damage_warning: Once,
}

impl GraphCache {
    pub(crate) fn without_file(proof: &Proof) -> Self {
        let (graph, id, damage_warning) = (Graph::new(proof), proof.graph_id(), Once::new());
        Self { graph, proof: *proof, id, file: None, is_complete: true, damage_warning }
    }

    /// Opens or creates the proof's file in `directory`. Call [`fill`](Self::fill) next.
    pub(crate) fn open(proof: &Proof, directory: &Path) -> Result<Self> {
        let mut cache = Self::without_file(proof);
        let path = directory.join(format!("graph-{}", HEXLOWER.encode(&cache.id[..8])));
        let place = format!("cannot use the graph cache {}", path.display());
        let mut header = vec![0; RECORD_BYTES];
        let mut open = || {
            fs::create_dir_all(directory)?;
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            read_or_zero(&file, 0, &mut header).map(|()| file)
        };
        let file = open().map_err(|error| Error::io(&place, &error))?;
        HEADER.is_intact(&header).map_err(|error| error.context(&place))?;
        cache.is_complete = header == cache.header(true);
        cache.file = Some((file, path));
        Ok(cache)
    }

    fn header(&self, is_complete: bool) -> Vec<u8> {
        HEADER.encode(&[&self.id, &[is_complete.into()]])
    }

    /// The file, and how much more space `fill` will take there.
    pub(crate) fn missing_bytes(&self) -> Option<(&Path, u64)> {
        let (file, path) = self.file.as_ref().filter(|_| !self.is_complete)?;
        let taken = file.metadata().map_or(0, |metadata| metadata.blocks() * 512);
        Some((path, self.offset(self.blocks()).saturating_sub(taken)))
    }

    pub(crate) fn block_nodes(&self) -> u64 {
        self.proof.nodes().min(BLOCK_NODES_MAX)
    }

    fn blocks(&self) -> u64 {
        self.proof.nodes() / self.block_nodes()
    }

    fn block_bytes(&self) -> usize {
        self.block_nodes() as usize * size_of::<Parents>() + 4
    }

    fn offset(&self, block: u64) -> u64 {
        RECORD_BYTES as u64 + block * self.block_bytes() as u64
    }

    /// Computes the blocks that the file lacks, on every CPU.
    pub(crate) fn fill(&mut self, progress: &Progress) -> Result<()> {
        let Some((file, path)) = self.file.as_ref().filter(|_| !self.is_complete) else {
            return Ok(());
        };
        let phase = progress.phase("computing the graph", self.blocks());
        let share = self.blocks().div_ceil(cpus() as u64);
        let fill_share = |thread: usize| {
            let first = thread as u64 * share;
            for block in first..(first + share).min(self.blocks()) {
                if self.read(file, block).is_none() {
                    file.write_all_at(&self.compute(block), self.offset(block))?;
                }
                phase.advance(1);
            }
            Ok(())
        };
        let fill_all = || {
            file.write_all_at(&self.header(false), 0)?;
            parallel::map(cpus(), cpus(), fill_share).into_iter().collect::<io::Result<()>>()?;
            file.sync_data()?;
            file.write_all_at(&self.header(true), 0)
        };
        fill_all().map_err(|it| Error::io(format_args!("cannot write {}", path.display()), &it))?;
        self.is_complete = true;
        Ok(())
    }

    /// The parents of one block's nodes.
    pub(crate) fn block(&self, block: u64) -> Vec<Parents> {
        let stored = self.file.as_ref().and_then(|(file, _)| self.read(file, block));
        let bytes = stored.unwrap_or_else(|| self.repair(block));
        let nodes = bytes.as_chunks::<{ size_of::<Parents>() }>().0.iter();
        nodes
            .map(|node| std::array::from_fn(|at| u32::from_le_bytes(node.as_chunks().0[at])))
            .collect()
    }

    fn repair(&self, block: u64) -> Vec<u8> {
        let bytes = self.compute(block);
        if let Some((file, path)) = &self.file {
            let warning = || format!("{} is damaged, and is being computed again", path.display());
            self.damage_warning.call_once(|| log("warning", &warning()));
            // If this fails, the block is computed again the next time too.
            let _ = file.write_all_at(&bytes, self.offset(block));
        }
        bytes
    }

    fn read(&self, file: &File, block: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; self.block_bytes()];
        file.read_exact_at(&mut bytes, self.offset(block)).ok()?;
        let (parents, checksum) = bytes.split_last_chunk()?;
        (*checksum == self.checksum(block, parents)).then_some(bytes)
    }

    fn compute(&self, block: u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.block_bytes());
        for node in block * self.block_nodes()..(block + 1) * self.block_nodes() {
            bytes.extend(self.graph.parents(node as u32).map(u32::to_le_bytes).as_flattened());
        }
        bytes.extend(self.checksum(block, &bytes));
        bytes
    }

    fn checksum(&self, block: u64, parents: &[u8]) -> [u8; 4] {
        let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        [&self.id[..], &block.to_le_bytes(), parents].iter().for_each(|part| digest.update(part));
        (digest.finalize() as u32).to_le_bytes()
    }
}

fn read_or_zero(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    match file.read_exact_at(bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            bytes.fill(0);
            Ok(())
        }
        result => result,
    }
}
