//! CRC32C, alone and fused with `create`.

use tutti_ec::{Engine, Matrix, SECTOR_BYTES, crc32c, crc32c_sectors};

use crate::subject::{Block, Subject, contents, poisoned, random};
use crate::tasks::{LENGTHS, stripe};

pub(crate) fn known_answers() {
    // The catalogue's check value, then two from RFC 3720, B.4.
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    assert_eq!(crc32c(&[0; 32]), 0x8a91_36aa);
    let (block, mut crcs) = ([0xff; SECTOR_BYTES + 32], [0; 2]);
    crc32c_sectors(&block, &mut crcs).unwrap();
    assert_eq!(crcs, [crc32c(&block[..SECTOR_BYTES]), 0x62a8_ab43]);
}

pub(crate) fn fused(engine: Engine) {
    let mut rng = fastrand::Rng::with_seed(6);
    let shapes = (1..=7).map(|k| (3, k)).chain([(4, 2), (8, 3), (10, 4), (2, 13)]);
    let cases = shapes.flat_map(|shape| LENGTHS.map(|length| (shape, length)));
    for ((n, k), length) in cases.chain([((250, 6), 4200), ((4, 2), 1 << 20)]) {
        let codec = Subject::Host(engine).codec(n, k, Matrix::Cauchy);
        let expected = stripe(&codec, random(&mut rng, n, length));
        let sectors = expected.iter().flat_map(|block| block.chunks(SECTOR_BYTES));
        let expected_crcs: Vec<_> = sectors.map(crc32c).collect();
        for skew_max in [0, 63] {
            let [data, mut parity] =
                [&expected[..n], &poisoned(k, length)].map(|blocks| -> Vec<_> {
                    blocks.iter().map(|bytes| Block::new(bytes, rng.usize(..=skew_max))).collect()
                });
            let mut crcs = vec![0; expected_crcs.len()];
            codec.create_with_crc(&data, &mut parity, &mut crcs).unwrap();
            assert!(contents(&parity) == expected[n..], "{n}+{k}, {length} bytes");
            assert_eq!(crcs, expected_crcs, "{n}+{k}, {length} bytes");
        }
    }
}
