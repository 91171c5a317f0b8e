//! Arithmetic in GF(2^8) with the polynomial 0x11d, where adding is XOR.

/// The powers of 2. They are every element of the field except 0.
const POWERS: [u8; 255] = {
    let mut powers = [1_u8; 255];
    let mut at = 1;
    while at < 255 {
        powers[at] = powers[at - 1] << 1 ^ ((powers[at - 1] >> 7) * 0x1d);
        at += 1;
    }
    powers
};

static PRODUCTS: [[u8; 256]; 256] = {
    let mut products = [[0; 256]; 256];
    let mut pair = 0;
    while pair < 255 * 255 {
        let (a, b) = (pair / 255, pair % 255);
        products[POWERS[a] as usize][POWERS[b] as usize] = POWERS[(a + b) % 255];
        pair += 1;
    }
    products
};

static INVERSES: [u8; 256] = {
    let mut inverses = [0; 256];
    let mut at = 0;
    while at < 255 {
        inverses[POWERS[at] as usize] = POWERS[(255 - at) % 255];
        at += 1;
    }
    inverses
};

/// The product of `factor` with each byte.
pub(crate) fn multiples(factor: u8) -> &'static [u8; 256] {
    &PRODUCTS[usize::from(factor)]
}

pub(crate) fn mul(a: u8, b: u8) -> u8 {
    multiples(a)[usize::from(b)]
}

/// `a` must not be 0.
pub(crate) fn inverse(a: u8) -> u8 {
    INVERSES[usize::from(a)]
}

pub(crate) fn power_of_two(exponent: usize) -> u8 {
    POWERS[exponent % 255]
}

/// Adds `factor` times `from` to `to`.
pub(crate) fn add_multiple(to: &mut [u8], factor: u8, from: &[u8]) {
    let multiples = multiples(factor);
    for (to, &from) in to.iter_mut().zip(from) {
        *to ^= multiples[usize::from(from)];
    }
}
