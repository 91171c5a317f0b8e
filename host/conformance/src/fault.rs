//! How a check ends early, and the assertions that end it.

use std::fmt::Display;
use std::panic::Location;

use tutti::{Code, Error};

pub(crate) enum Fault {
    Failed(String),
    Skipped(String),
    /// The work that had to be pending no longer could be. It is a failure only if it recurs.
    Late(String),
}

pub(crate) type Checked<T = ()> = Result<T, Fault>;

impl Fault {
    /// A failure that names the line of the suite, where a plugin's author can see what was asked.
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

impl From<Error> for Fault {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::failed(error)
    }
}

macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::fault::Fault::failed(format_args!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

pub(crate) fn skip<T>(reason: impl Into<String>) -> Checked<T> {
    Err(Fault::Skipped(reason.into()))
}

/// Requires that `action` ended with the error `code`.
#[track_caller]
pub(crate) fn refused<T>(action: &str, result: tutti::Result<T>, code: Code) -> Checked {
    match result {
        Err(error) if error.code() == code => Ok(()),
        Err(error) => Err(Fault::failed(format!("{action} must give {code}, and gave: {error}"))),
        Ok(_) => Err(Fault::failed(format!("{action} must give {code}, and succeeded"))),
    }
}

#[track_caller]
pub(crate) fn equal<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Checked {
    ensure!(found == expected, "{what}: expected {expected:?}, found {found:?}");
    Ok(())
}

#[track_caller]
pub(crate) fn same_bytes(what: impl Display, found: &[u8], expected: &[u8]) -> Checked {
    let length = expected.len();
    ensure!(found.len() == length, "{what} has {} bytes, not {length}", found.len());
    if found == expected {
        return Ok(());
    }
    let differs = |&at: &usize| found[at] != expected[at];
    let first = (0..length).find(differs).unwrap_or_default();
    let last = (0..length).rfind(differs).unwrap_or_default();
    Err(Fault::failed(format!(
        "{what} has wrong bytes between {first} and {last} of {length}: the first is {:#04x}, not \
         {:#04x}",
        found[first], expected[first]
    )))
}
