//! The ways a command can fail, and the exit status of each.

use std::process::ExitCode;

use crate::output;

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub(crate) enum Failure {
    Error(tutti::Error),
    /// Arguments that parse, but cannot be used together.
    Usage(String),
    /// The hardware that the command needs is missing.
    Skipped(String),
    /// The report has said what is wrong.
    Reported,
}

impl From<tutti::Error> for Failure {
    fn from(error: tutti::Error) -> Self {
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
        output::remark(label, &message);
        ExitCode::from(status)
    }
}
