//! CRC32C: of memory that a request has moved, and of two ranges from their own checksums.
#![allow(unsafe_code)]

use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};
use tutti_sdk::abi::copy_shared;

/// Polynomials are reflected, as CRC32C has them: the top bit is the constant term.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// Entry `n` is x^(8 * 2^n), which moves a remainder past 2^n bytes.
const SHIFTS: [u32; usize::BITS as usize] = {
    let mut shifts = [1 << (31 - 8); _];
    let mut n = 1;
    while n < shifts.len() {
        shifts[n] = multiply(shifts[n - 1], shifts[n - 1]);
        n += 1;
    }
    shifts
};

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
        a <<= 1;
    }
    product
}

/// The CRC32C of two ranges end to end, from the [checksum](crate::Outcome::checksum) of each. The
/// library's version squares matrices on each call, which takes longer than a small read.
#[doc(hidden)]
pub fn join_checksums(mut first: u32, second: u32, mut second_bytes: usize) -> u32 {
    while second_bytes != 0 && first != 0 {
        first = multiply(first, SHIFTS[second_bytes.trailing_zeros() as usize]);
        second_bytes &= second_bytes - 1;
    }
    first ^ second
}

/// The CRC32C of a range that overlapping requests may be changing, so no slice may point at it.
///
/// # Safety
///
/// The range must be mapped.
pub(crate) unsafe fn crc32c(address: usize, length: usize) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.2") && is_x86_feature_detected!("pclmulqdq") {
        // SAFETY: the processor has both, and the caller vouches for the range.
        return unsafe { x86::crc32c(address, length) };
    }
    // SAFETY: the caller vouches for the range.
    unsafe { by_copying(address, length) }
}

/// The library needs a slice, so this feeds it copies that fit the first-level cache.
unsafe fn by_copying(address: usize, length: usize) -> u32 {
    let (mut window, mut digest) = ([0; 16 << 10], Digest::new(Crc32Iscsi));
    for at in (0..length).step_by(window.len()) {
        let bytes = window.len().min(length - at);
        // SAFETY: the caller vouches for the range, and `bytes` fits both sides.
        unsafe { copy_shared((address + at) as *const u8, window.as_mut_ptr(), bytes) };
        digest.update(&window[..bytes]);
    }
    digest.finalize() as u32
}

/// Reads the bytes in place, which is twice as fast as copying when a drive just wrote them.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{_mm_clmulepi64_si128, _mm_crc32_u64};
    use std::arch::x86_64::{_mm_cvtsi64_si128, _mm_cvtsi128_si64};

    /// The instruction takes three cycles and one can start each cycle, so lanes run side by side.
    const LANES: usize = 4;
    /// The lengths of lanes, each with the factor that moves a remainder past one.
    const STEPS: [(usize, u32); 3] = [step(16 << 10), step(1 << 10), step(64)];

    /// The factor is x^(8 * bytes - 33), reflected: [`shift`] adds the other 33.
    const fn step(bytes: usize) -> (usize, u32) {
        let (mut factor, mut power) = (1_u32 << 31, 33);
        while power < 8 * bytes {
            (factor, power) = ((factor >> 1) ^ (super::POLYNOMIAL * (factor & 1)), power + 1);
        }
        (bytes, factor)
    }

    #[target_feature(enable = "sse4.2,pclmulqdq")]
    fn shift(crc: u64, factor: u32) -> u64 {
        let [crc, factor] = [_mm_cvtsi64_si128(crc as i64), _mm_cvtsi64_si128(factor.into())];
        _mm_crc32_u64(0, _mm_cvtsi128_si64(_mm_clmulepi64_si128::<0>(crc, factor)) as u64)
    }

    /// Adds the operand at `$address` to `$crc`. Unlike Rust, assembly may race with a writer.
    macro_rules! feed {
        ($instruction:literal, $crc:expr, $address:expr) => {
            asm!($instruction, inout(reg) $crc, in(reg) $address, options(nostack, readonly, preserves_flags))
        };
    }

    #[target_feature(enable = "sse4.2,pclmulqdq")]
    pub(super) unsafe fn crc32c(mut at: usize, length: usize) -> u32 {
        let (end, mut crc) = (at + length, u64::from(u32::MAX));
        for (bytes, factor) in STEPS {
            while end - at >= LANES * bytes {
                let mut lanes = [0; LANES];
                lanes[0] = crc;
                for word in (at..at + bytes).step_by(8) {
                    for (lane, crc) in lanes.iter_mut().enumerate() {
                        // SAFETY: the lanes end at or before `end`, and the caller vouches for that.
                        unsafe { feed!("crc32 {}, qword ptr [{}]", *crc, word + lane * bytes) };
                    }
                }
                crc = lanes[1..].iter().fold(lanes[0], |crc, next| shift(crc, factor) ^ next);
                at += LANES * bytes;
            }
        }
        let words_end = end - (end - at) % 8;
        for word in (at..words_end).step_by(8) {
            // SAFETY: the word ends at or before `end`.
            unsafe { feed!("crc32 {}, qword ptr [{}]", crc, word) };
        }
        for byte in words_end..end {
            // SAFETY: the byte is before `end`.
            unsafe { feed!("crc32 {}, byte ptr [{}]", crc, byte) };
        }
        !crc as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(length: u32) -> Vec<u8> {
        (0..length).map(|n| (n.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect()
    }

    #[test]
    fn joining_equals_one_pass() {
        let of = crc_fast::crc32_iscsi;
        let bytes = sample(70_000);
        for cut in [0, 1, 4096, 4464, 69_999, 70_000] {
            let (first, second) = bytes.split_at(cut);
            assert_eq!(join_checksums(of(first), of(second), second.len()), of(&bytes), "{cut}");
        }
    }

    #[test]
    fn both_implementations_agree_with_the_library_at_every_kind_of_length() {
        let bytes = sample(140_000);
        let lengths = (0..600).chain([4095, 4096, 4361, 65_535, 65_536, 70_001, 139_990]);
        for length in lengths {
            let some = &bytes[length % 9..][..length];
            let address = some.as_ptr() as usize;
            // SAFETY: this is the range of `some`.
            let found = unsafe { [crc32c(address, length), by_copying(address, length)] };
            assert_eq!(found, [crc_fast::crc32_iscsi(some); 2], "{length}");
        }
    }
}
