//! The result of one check. Every result other than `ok` must come with a remedy.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// The runtime works, but it is slower or lacks a feature.
    Warning,
    /// The config or directory that the user named cannot be used.
    Failure,
    Skipped,
}

#[derive(Serialize)]
pub(super) struct CheckResult {
    check: &'static str,
    pub(super) status: Status,
    finding: String,
    remedy: Option<String>,
}

/// A check's name, with a constructor for each kind of result.
#[derive(Clone, Copy)]
pub(super) struct Check(pub(super) &'static str);

impl Check {
    pub(super) fn ok(self, text: impl Display) -> CheckResult {
        CheckResult { check: self.0, status: Status::Ok, finding: text.to_string(), remedy: None }
    }

    pub(super) fn warn(self, text: impl Display, remedy: impl Display) -> CheckResult {
        CheckResult { status: Status::Warning, remedy: Some(remedy.to_string()), ..self.ok(text) }
    }

    pub(super) fn fail(self, text: impl Display, remedy: impl Display) -> CheckResult {
        CheckResult { status: Status::Failure, ..self.warn(text, remedy) }
    }

    pub(super) fn skip(self, text: impl Display, remedy: impl Display) -> CheckResult {
        CheckResult { status: Status::Skipped, ..self.warn(text, remedy) }
    }

    pub(super) fn unreadable(self, file: &str) -> CheckResult {
        self.skip(format!("/{file} does not say"), "mount /proc and /sys, or fix --root")
    }

    /// Makes a failure from a Tutti error message, which has the form `cause; remedy`.
    pub(super) fn error(self, message: &str) -> CheckResult {
        let (cause, remedy) = message.rsplit_once("; ").unwrap_or((message, "fix that, and retry"));
        self.fail(cause, remedy)
    }
}

impl CheckResult {
    /// Downgrades a failure to a warning, unless the user's config or flags need what failed.
    pub(super) fn fail_only_if(mut self, needed: bool) -> Self {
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
