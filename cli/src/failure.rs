//! The ways in which a command can fail, and the exit status of each.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use tutti::Error;

use crate::output;

pub(crate) type CommandResult<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub(crate) enum Failure {
    Error(Error),
    /// Arguments that parse, but cannot be used together.
    Usage(String),
    /// The hardware that the command needs is missing.
    Skipped(String),
    /// The command's report has already described the problem, so print nothing more.
    Reported,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Failure {
    pub(crate) fn report(self) -> ExitCode {
        let (label, message, status) = match self {
            Self::Error(error) => ("error", error.to_string(), 1),
            Self::Usage(message) => ("error", message, 2),
            Self::Skipped(message) => ("skipped", message, 77),
            Self::Reported => return ExitCode::FAILURE,
        };
        output::log(label, &message);
        ExitCode::from(status)
    }
}

pub(crate) fn cannot_read(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("cannot read {}", path.display()), &error)
}

pub(crate) fn cannot_write(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), &error)
}
