//! Reads a sector's data file as nodes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tutti::{Code, Error, Result};
use tutti_porep::data::{GROUP_BYTES, GROUP_NODES, hash_pairs, pad};
use tutti_porep::{NODE_BYTES, Node, Proof, TreeBuilder, without_spare_bits};

use crate::progress::Phase;

const READ_NODES: u64 = 1 << 15;

/// Either up to 127/128 of a sector, which is followed by zeros and padded, or a whole sector that
/// is padded already.
pub(crate) struct DataFile {
    file: File,
    path: PathBuf,
    bytes: u64,
    is_padded: bool,
}

impl DataFile {
    pub(crate) fn open(path: &Path, proof: &Proof) -> Result<Self> {
        let unreadable = |error| Error::io(format_args!("cannot read {}", path.display()), &error);
        let refuse =
            |cause| Err(Code::InvalidArgument.error(format!("{} {cause}", path.display())));
        // Opening a pipe would block.
        if !fs::metadata(path).map_err(unreadable)?.is_file() {
            return refuse("is not a regular file; name a file, since it is read twice".into());
        }
        let file = File::open(path).map_err(unreadable)?;
        let (bytes, padded) = (file.metadata().map_err(unreadable)?.len(), proof.sector_bytes());
        let room = proof.nodes() / GROUP_NODES as u64 * GROUP_BYTES as u64;
        if bytes > room && bytes != padded {
            return refuse(format!(
                "has {bytes} bytes; give at most {room}, or exactly {padded} with Fr32 padding"
            ));
        }
        Ok(Self { file, path: path.into(), bytes, is_padded: bytes == padded })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Fills `nodes`, which are whole groups, from node `first`.
    pub(crate) fn read(&self, first: u64, nodes: &mut [Node]) -> Result<()> {
        if !self.is_padded {
            let mut bytes = vec![0; nodes.len() / GROUP_NODES * GROUP_BYTES];
            self.read_bytes(first / GROUP_NODES as u64 * GROUP_BYTES as u64, &mut bytes)?;
            pad(&bytes, nodes);
            return Ok(());
        }
        self.read_bytes(first * NODE_BYTES as u64, nodes.as_flattened_mut())?;
        let Some(at) = nodes.iter().position(|&node| node != without_spare_bits(node)) else {
            return Ok(());
        };
        Err(Code::InvalidArgument.error(format!(
            "{} fills a whole sector, but its node {} has no Fr32 padding; give at most 127/128 of \
             a sector, which will be padded",
            self.path.display(),
            first + at as u64
        )))
    }

    /// Leaves alone what lies past the end of the file.
    fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let present = self.bytes.saturating_sub(offset).min(bytes.len() as u64) as usize;
        let read = self.file.read_exact_at(&mut bytes[..present], offset);
        read.map_err(|error| Error::io(format_args!("cannot read {}", self.path.display()), &error))
    }

    /// The root of tree D. PC2 builds the tree again from the bytes that it seals, and compares.
    pub(crate) fn comm_d(&self, proof: &Proof, phase: &Phase) -> Result<Node> {
        let mut tree = TreeBuilder::new(proof.data_tree(), 1);
        let mut nodes = vec![[0; NODE_BYTES]; READ_NODES.min(proof.nodes()) as usize];
        for first in (0..proof.nodes()).step_by(nodes.len()) {
            self.read(first, &mut nodes)?;
            let mut hash = |children: &[Node], parents: &mut [Node]| {
                hash_pairs(children, parents);
                Ok(())
            };
            tree.push(&nodes, &mut hash, &mut |_| Ok(()))?;
            phase.advance(nodes.len() as u64);
        }
        Ok(tree.root(0))
    }
}
