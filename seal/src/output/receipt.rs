//! Notes of the sectors that an unfinished job has published.
//!
//! A job runs for many hours, and meanwhile its first sectors may be moved or finalized, and their
//! data deleted. A resumed run knows them by their receipts, which are removed when the job ends.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tutti::Result;
use tutti_porep::{Node, Proof, sha256};

use super::{Commitments, cannot};
use crate::job::Sector;
use crate::record::{PAYLOAD_AT, RECORD_BYTES, RecordKind};

const RECEIPT: RecordKind = RecordKind(*b"TUTTIRCP");

#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    /// The [`data_version`] that was sealed.
    pub(crate) data_version: [u8; 32],
    pub(crate) comm_d: Node,
    pub(crate) commitments: Commitments,
}

/// A digest of the size and the times of the sector's data file, or `None` if that is gone.
pub(crate) fn data_version(sector: &Sector) -> Option<[u8; 32]> {
    let Some(path) = &sector.data else { return Some([0; 32]) };
    let file = fs::metadata(path).ok()?;
    let numbers =
        [file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    Some(sha256(&[numbers.map(i64::to_le_bytes).as_flattened()]))
}

/// A digest of what the job says of a sector, besides its name.
fn description(proof: &Proof, sector: &Sector) -> [u8; 32] {
    let data = sector.data.as_ref().and_then(|path| std::path::absolute(path).ok());
    let data = data.as_ref().map_or(&[][..], |path| path.as_os_str().as_bytes());
    sha256(&[&proof.graph_id(), &proof.layers().to_le_bytes(), &sector.ticket, data])
}

impl Receipt {
    pub(crate) fn path(root: &Path, sector: &Sector) -> PathBuf {
        root.join(format!(".{}.receipt", sector.name()))
    }

    /// `None` if it is absent, damaged or for another sector of that name.
    pub(crate) fn read(root: &Path, proof: &Proof, sector: &Sector) -> Result<Option<Self>> {
        let (path, mut bytes) = (Self::path(root, sector), [0; RECORD_BYTES]);
        let is_read = File::open(&path).and_then(|mut file| file.read_exact(&mut bytes)).is_ok();
        if !is_read || !RECEIPT.is_intact(&bytes).map_err(|it| it.context(path.display()))? {
            return Ok(None);
        }
        let [described, data_version, comm_d, comm_c, comm_r_last] =
            std::array::from_fn(|field| bytes[PAYLOAD_AT..].as_chunks().0[field]);
        let receipt =
            Self { data_version, comm_d, commitments: Commitments { comm_c, comm_r_last } };
        Ok((described == description(proof, sector)).then_some(receipt))
    }

    /// It needs no sync of the directory: without a receipt, a sector is known by its files.
    pub(super) fn write(&self, root: &Path, proof: &Proof, sector: &Sector) -> Result<()> {
        let (path, described) = (Self::path(root, sector), description(proof, sector));
        let fields = [&described[..], &self.data_version, &self.comm_d, &self.commitments.p_aux()];
        let write = |mut file: File| file.write_all(&RECEIPT.encode(&fields)).and(file.sync_data());
        File::create(&path).and_then(write).map_err(cannot("write", &path))
    }
}
