//! `doctor`: examines the machine, and gives each problem's remedy. It changes nothing.

mod drives;
mod finding;
mod kernel;
mod locality;
mod software;

use std::path::PathBuf;

use finding::{Finding, Status};
use serde_json::json;
use tutti::{Code, Spec};

use super::needs::{Drive, Needs};
use super::tree::Tree;
use crate::failure::Outcome;
use crate::output::{Format, table};
use crate::paths::{self, Drives};

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// Also check this config, and the drives, GPU and daemon that it names
    #[arg(short, long, value_parser = paths::file())]
    config: Option<PathBuf>,
    /// Check this directory as a drive; repeat it for several [default: the working directory]
    #[arg(long, value_name = "DIR", value_parser = paths::drives())]
    directory: Vec<Drives>,
    #[command(flatten)]
    tree: Tree,
    #[command(flatten)]
    format: Format,
}

impl Doctor {
    pub(crate) fn run(self) -> Outcome {
        let findings = self.examine();
        let count = |status| findings.iter().filter(|finding| finding.status == status).count();
        let [ok, warnings, failures, skipped] =
            [Status::Ok, Status::Warning, Status::Failure, Status::Skipped].map(count);
        let summary =
            json!({"ok": ok, "warnings": warnings, "failures": failures, "skipped": skipped});
        self.format.print(&json!({"checks": findings, "summary": summary}), || {
            let rows: Vec<_> = findings.iter().flat_map(Finding::rows).collect();
            let totals = format!("{ok} ok, {warnings} to improve, {failures} failed");
            format!("{}\n{totals}, {skipped} skipped\n", table(&rows, &[]))
        })?;
        if failures == 0 {
            return Ok(());
        }
        Err(Code::NotReady.error("the machine is not ready; apply each failure's remedy").into())
    }

    fn examine(&self) -> Vec<Finding> {
        let tree = &self.tree;
        let spec = self.config.as_ref().map(Spec::from_file);
        let effective = spec.clone().map(|spec| spec?.validate());
        let mut needs = effective.iter().flatten().map(Needs::of).next().unwrap_or_default();
        let drive = |path| Drive { path, create: false, passthrough: false };
        needs.drives.extend(paths::flatten(&self.directory).into_iter().map(drive));

        let mut findings = vec![
            kernel::version(tree),
            kernel::io_uring(tree, &needs),
            kernel::memlock(tree),
            kernel::descriptors(tree),
            kernel::huge_pages(tree),
            locality::cpus(tree, &needs),
        ];
        findings.extend(needs.drives.iter().map(drives::direct_io));
        findings.extend(needs.drives.iter().filter_map(drives::passthrough));
        if self.config.is_none() && needs.drives.is_empty() {
            findings.push(drives::direct_io(&drive(".".into())).unless_needed(false));
        }
        findings.extend(locality::devices(tree));
        findings.extend(locality::distances(tree, &needs));
        findings.push(software::cuda(tree, &needs));
        findings.extend(needs.cufile.then(software::cufile));
        findings.extend(software::plugins(&spec.and_then(Result::ok).unwrap_or_default()));
        findings.extend(effective.map(software::config));
        findings.extend(software::daemons(&needs));
        findings
    }
}
