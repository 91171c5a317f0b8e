//! The records on a drive. `docs/reference/formats/erasure.md` describes them for readers of the files.
//!
//! Labels and headers are stored in an envelope that no later version may change: 8 bytes of magic,
//! then, little-endian, the version (4 bytes), the body's length (4) and its XXH3-64 seeded with
//! the version (8). That distinguishes damage, which is repaired, from a newer version, which is
//! refused. Bodies are in Borsh, so the order of the fields here is the format: little-endian, and
//! a list after its 4-byte count.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};
use tutti_sdk::{Code, Result};
use twox_hash::XxHash3_64;

use crate::geometry::{Geometry, SECTOR_BYTES};

pub(crate) const VERSION: u32 = 1;
/// The id of the object that holds the names of the others.
pub(crate) const CATALOG: u64 = 0;

type Envelope = ([u8; 8], u32, u32, u64);

pub(crate) trait Checksummed: BorshSerialize + BorshDeserialize {
    const MAGIC: [u8; 8];

    fn encode(&self) -> Vec<u8> {
        with_envelope(Self::MAGIC, VERSION, to_borsh(self))
    }

    /// `None` if the bytes are damaged, or are something else.
    fn decode(mut bytes: &[u8]) -> Result<Option<Self>> {
        let Ok((magic, version, length, sum)) = Envelope::deserialize(&mut bytes) else {
            return Ok(None);
        };
        let body = bytes.get(..length as usize).filter(|body| {
            magic == Self::MAGIC && XxHash3_64::oneshot_with_seed(version.into(), body) == sum
        });
        if body.is_some() && version != VERSION {
            return Err(Code::Unsupported.error(format!(
                "it has erasure format version {version}, and this plugin knows only {VERSION}; \
                 use a newer plugin"
            )));
        }
        Ok(body.and_then(|body| borsh::from_slice(body).ok()))
    }
}

pub(crate) fn with_envelope(magic: [u8; 8], version: u32, body: Vec<u8>) -> Vec<u8> {
    let sum = XxHash3_64::oneshot_with_seed(version.into(), &body);
    [to_borsh::<Envelope>(&(magic, version, body.len() as u32, sum)), body].concat()
}

pub(crate) fn to_borsh<T: BorshSerialize + ?Sized>(value: &T) -> Vec<u8> {
    borsh::to_vec(value).expect("writing to memory cannot fail")
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Scheme {
    pub(crate) data: u16,
    pub(crate) parity: u16,
    pub(crate) stripe_unit: u32,
    /// K rows of N.
    pub(crate) coefficients: Vec<u8>,
}

/// Says which drive of which set a directory is.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Label {
    pub(crate) set: u64,
    pub(crate) index: u8,
    /// False while the set is being created. If no label is complete, the set holds nothing.
    pub(crate) complete: bool,
    pub(crate) scheme: Scheme,
    /// A random id for the drive at each index, this one included.
    pub(crate) drive_ids: Vec<u64>,
    /// The ids of replaced drives, which never count as members again. With two drives for one
    /// index, two groups of N drives could fail to overlap, and commits rely on that overlap.
    pub(crate) retired: BTreeSet<u64>,
}

impl Label {
    /// The label file holds two copies that share no sector, as parity does not cover it.
    pub(crate) fn to_file(&self) -> Vec<u8> {
        let mut copy = self.encode();
        copy.resize(copy.len().next_multiple_of(SECTOR_BYTES), 0);
        copy.repeat(2)
    }

    pub(crate) fn from_file(bytes: &[u8]) -> Result<Option<Self>> {
        Ok(Self::decode(bytes)?.or(Self::decode(&bytes[bytes.len() / 2..])?))
    }
}

impl Checksummed for Label {
    const MAGIC: [u8; 8] = *b"TUTTI-EL";
}

/// Either of the first two sectors of a shard's meta file.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Header {
    pub(crate) set: u64,
    pub(crate) object: u64,
    pub(crate) index: u8,
    /// The highest epoch that a writer has claimed on this drive. A new writer must exceed it.
    pub(crate) promised: u64,
    pub(crate) root: Root,
}

impl Header {
    /// Whether a writer could have produced this header. Its numbers index the map and the log, so
    /// an impossible one is treated as damaged even though its checksum is right.
    pub(crate) fn is_possible(&self, geometry: &Geometry) -> bool {
        let Root { epoch, size, mapped_size, log_rows, .. } = self.root;
        let is_inside = size <= mapped_size && mapped_size <= geometry.size_max();
        is_inside && log_rows <= geometry.log_rows && epoch <= self.promised
    }
}

impl Checksummed for Header {
    const MAGIC: [u8; 8] = *b"TUTTI-EH";
}

/// One version of a whole object.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Root {
    /// Identifies the writer. Roots are ordered by epoch and then by `sequence`, the commit count.
    pub(crate) epoch: u64,
    pub(crate) sequence: u64,
    /// The writer ended its epoch with this root, so no later root has the same epoch.
    pub(crate) closed: bool,
    pub(crate) size: u64,
    /// The map has only holes from this byte on. It exceeds `size` while a shrink is unfinished.
    pub(crate) mapped_size: u64,
    /// The drives that may have missed writes, and need a rebuild.
    pub(crate) stale: BTreeSet<u8>,
    /// The stale drives that are being rebuilt. They are complete below row `rebuilt_rows`.
    pub(crate) rebuilding: BTreeSet<u8>,
    pub(crate) rebuilt_rows: u64,
    /// How many slots of the log are taken.
    pub(crate) log_rows: u64,
    /// The top of the map, without trailing holes.
    pub(crate) top: Vec<MapEntry>,
    /// Bytes that are committed atomically with the object. The catalog keeps its bounds here.
    pub(crate) user_data: Vec<u8>,
}

impl Root {
    pub(crate) fn version(&self) -> (u64, u64) {
        (self.epoch, self.sequence)
    }
}

/// A sector's checksum and location: 48 bits of its XXH3-64 above a 16-bit location. An entry of 0
/// is a *hole*, which is not stored and reads as zeros.
///
/// A CRC would not do. Many formats end each page with its own CRC, and the CRC of such a page is a
/// constant, so it could not distinguish the page from a stale version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct MapEntry(pub(crate) u64);

impl MapEntry {
    pub(crate) const HOLE: Self = Self(0);

    pub(crate) fn of(sector: &[u8], location: u16) -> Self {
        Self((XxHash3_64::oneshot(sector) >> 16).max(1) << 16 | u64::from(location))
    }

    pub(crate) fn is_hole(self) -> bool {
        self == Self::HOLE
    }

    pub(crate) fn location(self) -> u16 {
        self.0 as u16
    }

    /// For an entry of a leaf: whether its sector is in the log and not at home.
    pub(crate) fn is_logged(self) -> bool {
        self.location() != 0
    }

    pub(crate) fn moved_to(self, location: u16) -> Self {
        Self(self.0 >> 16 << 16 | u64::from(location))
    }

    pub(crate) fn matches(self, sector: &[u8]) -> bool {
        #[cfg(test)]
        if crate::storage::SABOTAGE.get() == Some(crate::storage::Sabotage::NoChecksum) {
            return true;
        }
        Self::of(sector, self.location()) == self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header() -> Header {
        Header { set: 1, object: 2, index: 3, promised: 4, root: Root::default() }
    }

    #[test]
    fn any_flipped_bit_or_cut_is_damage() {
        let encoded = header().encode();
        assert_eq!(Header::decode(&encoded), Ok(Some(header())));
        assert_eq!(Label::decode(&encoded), Ok(None));
        for bit in 0..encoded.len() * 8 {
            let mut flipped = encoded.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Header::decode(&flipped), Ok(None), "bit {bit}");
            assert_eq!(Header::decode(&encoded[..bit / 8]), Ok(None));
        }
    }

    #[test]
    fn another_version_is_refused() {
        let error = Header::decode(&with_envelope(Header::MAGIC, 2, vec![7])).unwrap_err();
        assert_eq!(error.code(), Code::Unsupported);
        assert!(error.message().contains("version 2"), "{error}");
    }

    #[test]
    fn the_fullest_header_fits_a_sector() {
        let geometry = Geometry::new(129, 127, 4096);
        let mut header = header();
        header.root.stale = (0..=255).collect();
        header.root.rebuilding = (0..=255).collect();
        header.root.top = vec![MapEntry(1); geometry.top_slots()];
        header.root.user_data = vec![0; 64];
        assert!(header.encode().len() <= geometry.sector);
    }
}
