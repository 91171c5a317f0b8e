//! Which engines exist, which of them this processor has, and what they can do.

use std::fmt;

use crate::BLOCKS_MAX;

/// The instructions that do the arithmetic on host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// AVX-512 with GFNI and VPCLMULQDQ: Intel since Ice Lake, AMD since Zen 4.
    Avx512Gfni,
    /// AVX-512 with byte shuffles: Skylake and Cascade Lake.
    Avx512,
    /// AVX2.
    Avx2,
    /// 64-bit Arm's NEON, with the CRC extension.
    Neon,
    /// Plain Rust, for any processor.
    Portable,
}

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// [`Codec::create`](crate::Codec::create).
    Create,
    /// [`Codec::create_with_crc`](crate::Codec::create_with_crc).
    CreateWithCrc,
    /// [`Codec::update`](crate::Codec::update).
    Update,
    /// [`Codec::recover`](crate::Codec::recover).
    Recover,
    /// [`Multiplier::galois_mul`](crate::Multiplier::galois_mul).
    GaloisMul,
}

/// What an engine can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The calls that the engine supports.
    pub tasks: &'static [Task],
    /// The kinds of [`Matrix`](crate::Matrix) that it takes, in lower case.
    pub matrices: &'static [&'static str],
    /// The longest block.
    pub block_bytes_max: usize,
    /// The largest N+K.
    pub blocks_max: usize,
    /// The most sources, and the most products, of one multiplication.
    pub list_length_max: usize,
}

impl Capabilities {
    pub(crate) const HOST: Self = Self {
        tasks: &[Task::Create, Task::CreateWithCrc, Task::Update, Task::Recover, Task::GaloisMul],
        matrices: &["cauchy", "vandermonde", "raw"],
        block_bytes_max: isize::MAX as usize,
        blocks_max: BLOCKS_MAX,
        list_length_max: BLOCKS_MAX,
    };
}

impl Engine {
    /// Every engine, whether this processor has it or not, fastest first.
    pub const ALL: &[Self] =
        &[Self::Avx512Gfni, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The fastest engine of this processor.
    pub fn best() -> Self {
        Self::ALL.iter().copied().find(|engine| engine.is_available()).unwrap_or(Self::Portable)
    }

    /// Whether this processor has the engine's instructions.
    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Gfni => Self::Avx512.is_available() && has!("gfni") && has!("vpclmulqdq"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Self::Avx2.is_available() && has!("avx512f") && has!("avx512bw"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("sse4.2"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => has!("neon") && has!("crc"),
            other => other == Self::Portable,
        }
    }

    /// What the engine can do: `None` if this processor lacks it.
    pub fn capabilities(self) -> Option<Capabilities> {
        self.is_available().then_some(Capabilities::HOST)
    }

    /// Its name, such as `avx512-gfni`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Gfni => "avx512-gfni",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
