//! `tutti conformance`: runs the behaviour suite, and prints a line for each check.

use serde_json::json;
use tutti::{BackendInfo, Capability, Code, Spec, StorageRuntime};
use tutti_conformance::{Report, Suite, Verdict};

use crate::failure::{CommandResult, Failure};
use crate::output::{Format, escape, print};
use crate::runtime::require_gpu;
use crate::{args::ObjectConfigArgs, interrupt};

#[derive(clap::Args)]
pub(crate) struct Conformance {
    #[command(flatten)]
    config: ObjectConfigArgs,
    /// Run only the checks whose names contain this
    filter: Option<String>,
    /// Check only this folder's backend, inside it, such as s3://bucket/scratch. It needs no filter
    /// before it [default: every backend]
    uri: Option<String>,
    /// Run the device checks too, on this GPU
    #[arg(long, value_name = "ID")]
    gpu: Option<u16>,
    /// The seed of the checks' random choices
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    format: Format,
}

impl Conformance {
    pub(crate) fn run(self) -> CommandResult {
        let (filter, uri) = match (self.filter, self.uri) {
            (Some(uri), filter) if uri.contains("://") => (filter, Some(uri)),
            in_order => in_order,
        };
        let mut spec = self.config.spec(uri.as_deref().unwrap_or_default())?;
        if self.gpu.is_some() || spec.validate()?.accel_id() >= 0 {
            spec = require_gpu(spec, self.gpu)?;
        }
        let mut suite = Suite::new(&spec)?.seed(self.seed);
        match &uri {
            Some(uri) => suite = suite.within(uri)?,
            None => check_needs_no_bucket(&spec)?,
        }
        let filter = filter.unwrap_or_default();
        let checks: Vec<_> = suite.checks().iter().filter(|c| c.name.contains(&filter)).collect();
        if checks.is_empty() {
            let cause =
                format!("no check's name contains `{filter}`; leave it out to see them all");
            return Err(Failure::Usage(cause));
        }
        // Let a running check finish after a signal, so that it removes its objects.
        interrupt::defer()?;
        let mut reports = Vec::new();
        let (mut passed, mut failed, mut skipped) = (0, 0, 0);
        for report in checks.into_iter().map(|check| suite.run(check)) {
            match report.verdict {
                Verdict::Passed => passed += 1,
                Verdict::Skipped(_) => skipped += 1,
                _ => failed += 1,
            }
            if !self.format.json {
                print(&line(&report))?;
            }
            reports.push(report);
            interrupt::check()?;
        }
        let summary = json!({"passed": passed, "failed": failed, "skipped": skipped});
        self.format.print(&json!({"checks": reports, "summary": summary}), || {
            format!("\n{passed} passed, {failed} failed, {skipped} skipped\n")
        })?;
        if failed == 0 {
            return Ok(());
        }
        let cause = format!("{failed} checks failed; keep data off this backend until they pass");
        Err(Code::Internal.error(cause).into())
    }
}

/// Otherwise every check of such a backend would fail for the same reason.
fn check_needs_no_bucket(spec: &Spec) -> CommandResult {
    let runtime = StorageRuntime::new(spec)?;
    for backend in runtime.backends().filter(|it| it.supports(Capability::WHOLE_OBJECTS)) {
        let BackendInfo { id, scheme, .. } = backend;
        let opened = runtime.open(&format!("{scheme}://tutti-conformance"));
        if opened.is_err_and(|error| error.code() == Code::InvalidArgument) {
            return Err(Failure::Usage(format!(
                "the backend `{id}` has no bucket to be checked in; add a URI such as \
                 {scheme}://bucket/scratch"
            )));
        }
    }
    Ok(())
}

fn line(report: &Report) -> String {
    let name = format!("{} {}", report.check.backend, report.check.name);
    let text = match &report.verdict {
        Verdict::Passed => format!("pass  {name}"),
        Verdict::Failed(reason) => format!("FAIL  {name}: {reason}"),
        Verdict::Skipped(reason) => format!("skip  {name}: {reason}"),
        other => format!("FAIL  {name}: {other:?}"),
    };
    escape(&text) + "\n"
}
