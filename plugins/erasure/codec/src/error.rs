//! Why a call was refused.

use std::fmt;

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What was wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This machine lacks the engine, or the matrix is too large to be proven safe.
    Unsupported,
    /// The numbers of blocks or coefficients are out of range or do not fit together.
    Geometry,
    /// Some loss of K blocks could not be recovered with this matrix.
    UnsafeMatrix,
    /// The blocks differ in length, or the list of checksums does not fit them.
    BlockLength,
    /// A block's number is out of range or was given twice.
    BlockIndex,
    /// Fewer than N blocks are present.
    TooManyMissing,
    /// The GPU or its driver failed.
    Device,
}

/// An error, which prints as its cause and remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl ErrorKind {
    #[cold]
    pub(crate) fn error(self, message: String) -> Error {
        Error { kind: self, message }
    }
}

impl Error {
    /// What was wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
