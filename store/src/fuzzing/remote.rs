//! For `tests/fuzz/targets/remote.rs`: an object of the remote level, with any index under valid checksums.

use crate::expiry::Expiry;
use crate::format::entry::Part;
use crate::format::object::{HEADER_BYTES, IndexedValue, ObjectIndex, with_header};
use crate::format::{Stamp, crc32c};

/// Every byte of every value.
pub const VALUE_BYTE: u8 = 7;
/// The values of an object take no more.
pub const VALUE_BYTES_MAX: u64 = 300 << 10;

/// The indexes of objects with the one-byte keys from 0, in the default namespace.
pub fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let value = |key: u8| IndexedValue {
        key: vec![key],
        expiry: Expiry::NEVER,
        parts: vec![Part { bytes: 30_000, crc: 0 }; usize::from(key) % 2 + 1],
    };
    [1, 4].into_iter().map(move |keys| {
        let values = (0..keys).map(value).collect();
        let index = ObjectIndex { namespace: String::new(), stamp: Stamp(1 << 62), values };
        index.encode().split_off(HEADER_BYTES)
    })
}

/// If `index` can be decoded and describes few enough bytes, the object has its values too.
pub fn forge(index: &[u8]) -> Vec<u8> {
    let bytes = |index: &ObjectIndex| index.values.iter().map(IndexedValue::bytes).sum::<u64>();
    let decoded = borsh::from_slice(index).ok().filter(|it| bytes(it) <= VALUE_BYTES_MAX);
    let Some(mut index) = decoded else { return with_header(index) };
    let values = vec![VALUE_BYTE; bytes(&index) as usize];
    for part in index.values.iter_mut().flat_map(|value| &mut value.parts) {
        part.crc = crc32c(&[&values[..part.bytes as usize]]);
    }
    [index.encode(), values].concat()
}
