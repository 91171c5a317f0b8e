//! `tutti doctor`: checks the machine without changing it. `Doctor::run_checks` lists the checks.

mod check;
mod drives;
mod kernel;
mod locality;
mod software;

use std::path::PathBuf;

use check::{CheckResult, Status};
use serde_json::json;
use tutti::{Code, Spec};

use crate::args::{self, DirectoryList};
use crate::failure::CommandResult;
use crate::machine::requirements::{Drive, Requirements};
use crate::machine::sysroot::SysRoot;
use crate::output::{Format, table};

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// Also check this config, and the drives, GPU and daemon that it names
    #[arg(short, long, value_parser = args::file())]
    config: Option<PathBuf>,
    /// Check this directory as a drive; may be repeated [default: the working directory]
    #[arg(long, value_name = "DIR", value_parser = args::directories())]
    directory: Vec<DirectoryList>,
    #[command(flatten)]
    root: SysRoot,
    #[command(flatten)]
    format: Format,
}

impl Doctor {
    pub(crate) fn run(self) -> CommandResult {
        let results = self.run_checks();
        let count = |status| results.iter().filter(|result| result.status == status).count();
        let [ok, warnings, failures, skipped] =
            [Status::Ok, Status::Warning, Status::Failure, Status::Skipped].map(count);
        let summary =
            json!({"ok": ok, "warnings": warnings, "failures": failures, "skipped": skipped});
        self.format.print(&json!({"checks": results, "summary": summary}), || {
            let rows: Vec<_> = results.iter().flat_map(CheckResult::rows).collect();
            let totals = format!("{ok} ok, {warnings} to improve, {failures} failed");
            format!("{}\n{totals}, {skipped} skipped\n", table(&rows, &[]))
        })?;
        if failures == 0 {
            return Ok(());
        }
        Err(Code::NotReady.error("the machine is not ready; apply each failure's remedy").into())
    }

    fn run_checks(&self) -> Vec<CheckResult> {
        let root = &self.root;
        let spec = self.config.as_ref().map(Spec::from_file);
        let effective = spec.clone().map(|spec| spec?.validate());
        let mut required =
            effective.iter().flatten().map(Requirements::of).next().unwrap_or_default();
        let drive = |path| Drive { path, create: false, passthrough: false };
        required.drives.extend(args::flatten(&self.directory).into_iter().map(drive));

        let mut results = vec![
            kernel::version(root),
            kernel::io_uring(root, &required),
            kernel::memlock(root),
            kernel::descriptors(root),
            kernel::huge_pages(root),
            locality::cpus(root, &required),
        ];
        results.extend(required.drives.iter().map(drives::direct_io));
        results.extend(required.drives.iter().filter_map(drives::passthrough));
        if self.config.is_none() && required.drives.is_empty() {
            results.push(drives::direct_io(&drive(".".into())).fail_only_if(false));
        }
        results.extend(drives::poll_queues(root, &required));
        results.extend(locality::devices(root));
        results.extend(locality::distances(root, &required));
        results.push(software::cuda(root, &required));
        results.extend(required.cufile.then(software::cufile));
        results.extend(software::plugins(&spec.and_then(Result::ok).unwrap_or_default()));
        results.extend(effective.map(software::config));
        #[cfg(feature = "daemon")]
        results.extend(software::daemons(&required));
        results
    }
}
