//! An object of the remote level: a header, an index, and then its values' bytes with no gaps.

use borsh::{BorshDeserialize, BorshSerialize};
use tutti::{Code, Error, Result};

use super::entry::{PARTS_MAX, Part};
use super::{Stamp, crc32c, take};
use crate::expiry::Expiry;

const MAGIC: [u8; 8] = *b"TUTTI-OB";
/// It is also part of every object's name, so releases with different formats never meet.
pub(crate) const VERSION: u32 = 1;
/// `magic, version: u32, index bytes: u32, crc of the version, that length and the index: u32`.
pub(crate) const HEADER_BYTES: usize = 20;
/// The most values of one object.
pub(crate) const VALUES_MAX: usize = 64;
/// Room for that many values with the longest keys and the most parts, and a long namespace.
const INDEX_BYTES_MAX: usize = 4 << 20;

#[derive(Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct ObjectIndex {
    pub(crate) namespace: String,
    /// A time at which all its values were current on the node that wrote it.
    pub(crate) stamp: Stamp,
    pub(crate) values: Vec<IndexedValue>,
}

#[derive(Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct IndexedValue {
    pub(crate) key: Vec<u8>,
    pub(crate) expiry: Expiry,
    pub(crate) parts: Vec<Part>,
}

pub(crate) fn damaged() -> Error {
    Code::DataLoss.error("the object is damaged or cut short; check the object store")
}

/// The size of the header and the index of the object that starts with `bytes`.
pub(crate) fn head_bytes(bytes: &[u8]) -> Result<usize> {
    let mut rest = bytes.strip_prefix(&MAGIC).ok_or_else(damaged)?;
    let mut next = || take(&mut rest).map(u32::from_le_bytes).ok_or_else(damaged);
    match (next()?, next()? as usize) {
        (VERSION, index_bytes @ ..=INDEX_BYTES_MAX) => Ok(HEADER_BYTES + index_bytes),
        (VERSION, _) => Err(damaged()),
        (version, _) => Err(Code::Unsupported.error(format!(
            "the object has format {version}, and this release knows {VERSION}; upgrade, or use \
             another prefix"
        ))),
    }
}

pub(crate) fn with_header(index: &[u8]) -> Vec<u8> {
    let (version, length) = (VERSION.to_le_bytes(), (index.len() as u32).to_le_bytes());
    let crc = crc32c(&[&version, &length, index]).to_le_bytes();
    [&MAGIC[..], &version, &length, &crc, index].concat()
}

impl ObjectIndex {
    /// The header and the index. Their size does not depend on the checksums.
    pub(crate) fn encode(&self) -> Vec<u8> {
        with_header(&borsh::to_vec(self).expect("a vector takes any write"))
    }

    /// `bytes` are the start of an object of `object_bytes`, up to [`head_bytes`] at least.
    pub(crate) fn decode(bytes: &[u8], object_bytes: u64) -> Result<Self> {
        let head = bytes.get(..head_bytes(bytes)?).ok_or_else(damaged)?;
        let (fields, crc, index) = (&head[8..16], &head[16..HEADER_BYTES], &head[HEADER_BYTES..]);
        if crc32c(&[fields, index]).to_le_bytes() != crc {
            return Err(damaged());
        }
        let index: Self = borsh::from_slice(index).map_err(|_| damaged())?;
        let value_bytes: u64 = index.values.iter().map(IndexedValue::bytes).sum();
        let is_possible = |value: &IndexedValue| (1..=PARTS_MAX).contains(&value.parts.len());
        let is_whole = head.len() as u64 + value_bytes == object_bytes;
        (is_whole && index.values.iter().all(is_possible)).then_some(index).ok_or_else(damaged)
    }
}

impl IndexedValue {
    pub(crate) fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.bytes)).sum()
    }

    /// The CRC32C of each part of the value that starts at `bytes`.
    pub(crate) fn checksums(&self, mut bytes: &[u8]) -> impl Iterator<Item = u32> {
        self.parts.iter().map(move |part| {
            crc_fast::crc32_iscsi(bytes.split_off(..part.bytes as usize).unwrap_or_default())
        })
    }

    pub(crate) fn is_intact(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 >= self.bytes()
            && self.checksums(bytes).eq(self.parts.iter().map(|part| part.crc))
    }
}

#[test]
fn every_flipped_bit_and_every_cut_is_noticed() {
    let parts = [&b"ab"[..], b"cde"].map(|it| Part { bytes: it.len() as u32, crc: crc32c(&[it]) });
    let value = IndexedValue { key: b"key".into(), expiry: Expiry(7), parts: parts.into() };
    let index = ObjectIndex { namespace: "model".into(), stamp: Stamp(9), values: vec![value] };
    let object = [index.encode(), b"abcde".into()].concat();
    let read = |object: &[u8]| {
        let index = ObjectIndex::decode(object, object.len() as u64).ok()?;
        index.values[0].is_intact(&object[head_bytes(object).ok()?..]).then_some(index)
    };
    assert_eq!(read(&object), Some(index));
    for bit in 0..8 * object.len() {
        let mut flipped = object.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert_eq!((read(&flipped), read(&object[..bit / 8])), (None, None), "{bit}");
    }
}

#[test]
fn version_1_is_read() {
    let object = b"TUTTI-OB\x01\0\0\0\x38\x00\x00\x00\xc9\x48\x4f\xa6\
        \x05\0\0\0model\x09\0\0\0\0\0\0\0\x01\0\0\0\
        \x03\0\0\0key\x07\0\0\0\0\0\0\0\x02\0\0\0\
        \x02\0\0\0\x36\x29\xa2\xe2\x03\0\0\0\x60\xdb\x4a\x36abcde";
    let index = ObjectIndex::decode(object, object.len() as u64).unwrap();
    let [value] = &index.values[..] else { panic!("it has one value") };
    assert!(index.namespace == "model" && index.stamp == Stamp(9));
    assert!(value.key == b"key" && value.expiry.0 == 7);
    assert!(value.is_intact(&object[head_bytes(object).unwrap()..]));
}
