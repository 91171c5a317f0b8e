//! One line of the report. A problem cannot be made without its remedy.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// The runtime works, but slower than it could or without something.
    Warning,
    /// What was named cannot run.
    Failure,
    Skipped,
}

#[derive(Serialize)]
pub(super) struct Finding {
    check: &'static str,
    pub(super) status: Status,
    finding: String,
    remedy: Option<String>,
}

/// The name of a check, from which its findings are made.
#[derive(Clone, Copy)]
pub(super) struct Check(pub(super) &'static str);

impl Check {
    pub(super) fn ok(self, text: impl Display) -> Finding {
        Finding { check: self.0, status: Status::Ok, finding: text.to_string(), remedy: None }
    }

    pub(super) fn warn(self, text: impl Display, remedy: impl Display) -> Finding {
        Finding { status: Status::Warning, remedy: Some(remedy.to_string()), ..self.ok(text) }
    }

    pub(super) fn fail(self, text: impl Display, remedy: impl Display) -> Finding {
        Finding { status: Status::Failure, ..self.warn(text, remedy) }
    }

    pub(super) fn skip(self, text: impl Display, remedy: impl Display) -> Finding {
        Finding { status: Status::Skipped, ..self.warn(text, remedy) }
    }

    pub(super) fn unreadable(self, file: &str) -> Finding {
        self.skip(format!("/{file} does not say"), "mount /proc and /sys, or fix --root")
    }

    /// A failure from one of the project's messages, which end with their remedy.
    pub(super) fn error(self, message: &str) -> Finding {
        let (cause, remedy) = message.rsplit_once("; ").unwrap_or((message, "fix that, and retry"));
        self.fail(cause, remedy)
    }
}

impl Finding {
    /// Makes a failure a warning, if nothing that the user named depends on it.
    pub(super) fn unless_needed(mut self, needed: bool) -> Self {
        if self.status == Status::Failure && !needed {
            self.status = Status::Warning;
        }
        self
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        let label = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warn",
            Status::Failure => "FAIL",
            Status::Skipped => "skip",
        };
        let remedy = self
            .remedy
            .iter()
            .map(|remedy| vec![String::new(), String::new(), format!("-> {remedy}")]);
        std::iter::once(vec![label.into(), self.check.into(), self.finding.clone()]).chain(remedy)
    }
}
