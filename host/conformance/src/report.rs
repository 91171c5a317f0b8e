//! What the suite tells its caller.

use serde::Serialize;

/// One behaviour of one backend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The backend's `id` in the spec.
    pub backend: String,
    /// A group and a behaviour, such as `names::rename_replaces_the_destination`.
    pub name: String,
    /// Whether it runs only with the CUDA profile.
    pub needs_gpu: bool,
}

/// How a check ended. It serializes as a `verdict` in lower case and, unless it passed, a `reason`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "verdict", content = "reason", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// The backend behaved.
    Passed,
    /// It did not, for this reason.
    Failed(String),
    /// The check cannot run on this backend or machine, for this reason.
    Skipped(String),
}

/// A check that was run. It serializes as one flat map.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Report {
    /// What was run.
    #[serde(flatten)]
    pub check: Check,
    /// How it ended.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// How long it took, with the start and the shutdown of its runtime.
    pub seconds: f64,
}
