//! Reed-Solomon erasure coding over GF(2^8) with the polynomial 0x11d: N data blocks give K parity
//! blocks, and any N of the N+K give back the rest. The parity is byte for byte Intel ISA-L's.
//!
//! Start with [`Codec`]. Blocks are numbered from 0, data first. The blocks of one call must have
//! the same length, and any length and alignment will do. Calls on host memory allocate only for
//! the first recovery of each loss pattern. A call that is refused has written nothing.
//!
//! ```
//! use tutti_ec::{Codec, Matrix};
//!
//! let codec = Codec::new(3, 2, Matrix::Cauchy)?;
//! let data = [b"lose", b" any", b" two"];
//! let mut parity = [[0; 4]; 2];
//! codec.create(&data, &mut parity)?;
//!
//! let mut second = [0; 4];
//! codec.recover(&[(2, data[2]), (3, &parity[0]), (4, &parity[1])], &mut [(1, &mut second)])?;
//! assert_eq!(&second, b" any");
//! # Ok::<(), tutti_ec::Error>(())
//! ```

mod blocks;
mod codec;
mod crc;
#[cfg(feature = "cuda")]
pub mod cuda;
mod engine;
mod error;
mod field;
mod matrix;
mod multiplier;
mod recovery;

pub use codec::{Change, Codec};
pub use crc::{SECTOR_BYTES, crc32c, crc32c_sectors};
pub use engine::kind::{Capabilities, Engine, Task};
pub use error::{Error, ErrorKind, Result};
pub use matrix::Matrix;
pub use multiplier::Multiplier;

/// The most blocks in a stripe, data and parity together.
pub const BLOCKS_MAX: usize = 256;
