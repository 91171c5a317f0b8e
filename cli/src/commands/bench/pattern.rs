//! Random data that can be regenerated from any offset, so that verifying it needs no second copy.

use tutti::{Code, Result};

/// Buffers are filled with this before a read, so that a read that does nothing fails verification.
pub(super) const POISON: u8 = 0xa5;
const WORD_BYTES: usize = 8;

/// An endless sequence of random bytes. Offsets and lengths must be multiples of 8.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    /// The index of the pattern's first word in the SplitMix64 sequence, which all patterns share.
    start: u64,
}

impl Pattern {
    pub(super) fn random() -> Self {
        Self { start: fastrand::u64(..) }
    }

    /// The rest of the pattern from byte `offset` on.
    pub(super) fn at(self, offset: u64) -> Self {
        Self { start: self.start.wrapping_add(offset / WORD_BYTES as u64) }
    }

    #[inline(always)]
    fn word(self, index: usize) -> [u8; WORD_BYTES] {
        let mut mixed = self.start.wrapping_add(index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)).to_le_bytes()
    }

    pub(super) fn fill(self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        assert!(rest.is_empty(), "blocks are whole words");
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.word(index);
        }
    }

    /// Fails unless the pattern starts with `bytes`. The error names their `origin`.
    pub(super) fn check(self, bytes: &[u8], origin: impl FnOnce() -> String) -> Result<()> {
        let (words, rest) = bytes.as_chunks();
        assert!(rest.is_empty(), "blocks are whole words");
        let Some(index) = (0..words.len()).find(|&index| words[index] != self.word(index)) else {
            return Ok(());
        };
        let [found, expected] = [words[index], self.word(index)].map(u64::from_be_bytes);
        Err(Code::DataLoss.error(format!(
            "verification failed: {} has {found:016x} at byte {}, not {expected:016x}; check the \
             drive, and run `tutti conformance` on this backend",
            origin(),
            index * WORD_BYTES
        )))
    }
}

/// The numbers below `count`, in random order.
pub(super) fn shuffled(count: usize) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..count).collect();
    fastrand::shuffle(&mut numbers);
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_any_byte_is_found() {
        let (pattern, mut bytes) = (Pattern { start: 7 }, [0; 512]);
        pattern.fill(&mut bytes);
        pattern.check(&bytes, String::new).unwrap();
        for at in 0..bytes.len() {
            let mut changed = bytes;
            changed[at] ^= 1;
            let error = pattern.check(&changed, String::new).unwrap_err();
            assert!(error.message().contains(&format!("at byte {},", at / 8 * 8)), "{error}");
        }
    }

    #[test]
    fn a_block_matches_only_at_its_own_offset() {
        let (pattern, mut bytes) = (Pattern { start: u64::MAX }, [0; 1024]);
        pattern.fill(&mut bytes);
        pattern.at(512).check(&bytes[512..], String::new).unwrap();
        pattern.check(&bytes[512..], String::new).unwrap_err();
    }
}
