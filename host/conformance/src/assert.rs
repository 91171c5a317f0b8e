//! How a check ends early, and the assertions that end it.

use std::fmt::Display;
use std::panic::Location;

use tutti::{Code, Error};

/// Why a check ended before it passed.
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
    /// A stall kernel ended before the assertions that need it to be running. The suite retries.
    Late(String),
}

pub(crate) type Result<T = (), E = Stop> = std::result::Result<T, E>;

impl Stop {
    /// A failure that names the check's line, so that a plugin's author can see what was tested.
    #[track_caller]
    pub(crate) fn failed(reason: impl Display) -> Self {
        let at = Location::caller();
        Self::Failed(format!("{reason} ({}:{})", at.file(), at.line()))
    }

    pub(crate) fn during(self, step: impl Display) -> Self {
        match self {
            Self::Failed(reason) => Self::Failed(format!("{step}: {reason}")),
            other => other,
        }
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::failed(error)
    }
}

macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::assert::Stop::failed(format_args!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

pub(crate) fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Stop::Skipped(reason.into()))
}

/// Requires that `action` failed with the error `code`.
#[track_caller]
pub(crate) fn refused<T>(action: &str, result: tutti::Result<T>, code: Code) -> Result {
    match result {
        Err(error) if error.code() == code => Ok(()),
        Err(error) => Err(Stop::failed(format!("{action} must give {code}, and gave: {error}"))),
        Ok(_) => Err(Stop::failed(format!("{action} must give {code}, and succeeded"))),
    }
}

#[track_caller]
pub(crate) fn equal<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Result {
    ensure!(found == expected, "{what}: expected {expected:?}, found {found:?}");
    Ok(())
}

#[track_caller]
pub(crate) fn same_bytes(what: impl Display, found: &[u8], expected: &[u8]) -> Result {
    let length = expected.len();
    ensure!(found.len() == length, "{what} has {} bytes, not {length}", found.len());
    if found == expected {
        return Ok(());
    }
    let differs = |&at: &usize| found[at] != expected[at];
    let first = (0..length).find(differs).unwrap_or_default();
    let last = (0..length).rfind(differs).unwrap_or_default();
    Err(Stop::failed(format!(
        "{what} has wrong bytes between {first} and {last} of {length}: the first is {:#04x}, not \
         {:#04x}",
        found[first], expected[first]
    )))
}
