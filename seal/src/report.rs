//! What `run` prints for each sector.

use std::path::PathBuf;

use data_encoding::{BASE32_NOPAD, HEXLOWER};
use serde::Serialize;
use tutti_cli_common::output::table;
use tutti_porep::Node;

use crate::batch::Replica;
use crate::output::Output;

/// The multicodec numbers of each commitment's content type, and of its hash.
const SEALED_CODECS: [u64; 2] = [0xf102, 0xb401];
const UNSEALED_CODECS: [u64; 2] = [0xf101, 0x1012];

#[derive(Serialize)]
pub(crate) struct SealedSector {
    name: String,
    sector_id: u64,
    comm_r: String,
    comm_d: String,
    sealed_cid: String,
    unsealed_cid: String,
    sealed: PathBuf,
    cache: PathBuf,
}

impl SealedSector {
    /// `None` until it has been sealed.
    pub(crate) fn new(replica: &Replica<'_>, output: &Output) -> Option<Self> {
        let (comm_r, paths) = (replica.commitments.get()?.comm_r(), output.paths(replica.sector));
        Some(Self {
            name: replica.sector.name(),
            sector_id: replica.sector.sector_id,
            comm_r: HEXLOWER.encode(&comm_r),
            comm_d: HEXLOWER.encode(&replica.comm_d),
            sealed_cid: cid(SEALED_CODECS, &comm_r),
            unsealed_cid: cid(UNSEALED_CODECS, &replica.comm_d),
            sealed: paths.sealed,
            cache: paths.cache,
        })
    }

    /// A line for the log, so that a batch can be pre-committed before its job ends.
    pub(crate) fn summary(&self) -> String {
        format!("{} {} {}", self.name, self.sealed_cid, self.unsealed_cid)
    }
}

/// A version 1 CID in base 32, which is how a pre-commit names a commitment.
fn cid([content, hash]: [u64; 2], commitment: &Node) -> String {
    let mut bytes = Vec::new();
    for number in [1, content, hash, commitment.len() as u64] {
        leb128::write::unsigned(&mut bytes, number).expect("a vector takes any write");
    }
    bytes.extend(commitment);
    format!("b{}", BASE32_NOPAD.encode(&bytes).to_ascii_lowercase())
}

pub(crate) fn as_table(sectors: &[SealedSector]) -> String {
    let heading = ["SECTOR", "SEALED CID", "UNSEALED CID"].map(String::from).into();
    let row =
        |it: &SealedSector| vec![it.name.clone(), it.sealed_cid.clone(), it.unsealed_cid.clone()];
    table(&[heading].into_iter().chain(sectors.iter().map(row)).collect::<Vec<_>>(), &[])
}
