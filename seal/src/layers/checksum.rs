//! Checksums that take no space and need no extra read.
//!
//! A label has two spare bits. Those of a page's last 16 labels are set so that the page's CRC32C
//! comes out as a value that depends only on the batch and the page's number. So a reader needs only
//! the CRC that the runtime computes while it reads, and a page from another place or batch fails too.

use std::sync::LazyLock;

use crc_fast::crc32_iscsi;
use tutti_porep::{NODE_BYTES, Node};

use super::layout::PAGE_LABELS_MIN;

/// For each bit of a CRC, the spare bits that flip it and no other. A CRC is linear, and these 32
/// bits' effects happen to be independent, so this is the inverse of a matrix.
static CORRECTIONS: LazyLock<[u32; 32]> = LazyLock::new(|| {
    let crc_with = |spare_bits| {
        let mut labels = [[0; NODE_BYTES]; PAGE_LABELS_MIN];
        set_spare_bits(&mut labels, spare_bits);
        crc32_iscsi(labels.as_flattened())
    };
    let mut rows: [_; 32] = std::array::from_fn(|bit| (crc_with(1 << bit) ^ crc_with(0), 1 << bit));
    for bit in 0..32 {
        let has_bit = |row: &(u32, u32)| row.0 >> bit & 1 == 1;
        let found = rows[bit..].iter().position(has_bit).expect("the matrix has full rank");
        rows.swap(bit, bit + found);
        let pivot = rows[bit];
        for row in rows.iter_mut().filter(|row| has_bit(row) && **row != pivot) {
            *row = (row.0 ^ pivot.0, row.1 ^ pivot.1);
        }
    }
    rows.map(|(_, spare_bits)| spare_bits)
});

fn set_spare_bits(page: &mut [Node], bits: u32) {
    let first = page.len() - PAGE_LABELS_MIN;
    for (index, label) in page[first..].iter_mut().enumerate() {
        label[NODE_BYTES - 1] |= ((bits >> (2 * index)) as u8) << 6;
    }
}

#[derive(Clone, Copy)]
pub(super) struct PageChecksums {
    salt: u64,
}

impl PageChecksums {
    pub(super) fn new(fingerprint: &[u8; 32]) -> Self {
        Self { salt: u64::from_le_bytes(fingerprint.as_chunks().0[0]) }
    }

    /// The CRC32C that this page has when it is intact.
    pub(super) fn expected(self, page: u64) -> u32 {
        (self.salt.wrapping_add(page).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }

    /// Sets the spare bits of `labels`, which must be clear.
    pub(super) fn stamp(self, page: u64, labels: &mut [Node]) {
        let wrong = crc32_iscsi(labels.as_flattened()) ^ self.expected(page);
        let flips = CORRECTIONS.iter().enumerate().map(|(bit, flips)| flips * (wrong >> bit & 1));
        set_spare_bits(labels, flips.fold(0, |all, flips| all ^ flips));
    }
}
