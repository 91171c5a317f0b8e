//! `tutti conformance`: runs the behaviour suite, and prints a line for each check.

use std::path::PathBuf;

use serde_json::json;
use tutti::{Code, Spec};
use tutti_conformance::{Report, Suite, Verdict};

use crate::failure::{CommandResult, Failure};
use crate::output::{Format, escape, print};
use crate::runtime::require_gpu;
use crate::{args, interrupt};

#[derive(clap::Args)]
pub(crate) struct Conformance {
    /// The YAML config. All of its backends are checked
    #[arg(short, long, value_parser = args::file())]
    config: PathBuf,
    /// Run only the checks whose names contain this
    filter: Option<String>,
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
        let mut spec = Spec::from_file(&self.config)?;
        if self.gpu.is_some() || spec.validate()?.accel_id() >= 0 {
            spec = require_gpu(spec, self.gpu)?;
        }
        let suite = Suite::new(&spec)?.seed(self.seed);
        let filter = self.filter.unwrap_or_default();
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
