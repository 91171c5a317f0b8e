//! Runs a case in a child process, with a temporary directory of its own.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use libtest_mimic::{Completion, Failed};

use crate::sandbox::SKIPPED;

/// The child's arguments are this flag and the name of its case.
pub(crate) const FLAG: &str = "--child";

/// What the child prints to its standard output is always shown, and the rest only if it fails.
pub(crate) fn run(name: &str) -> Result<Completion, Failed> {
    let directory = tempfile::tempdir()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o777))?;
    let mut child = Command::new(std::env::current_exe()?);
    child.args([FLAG, name]).env("TMPDIR", directory.path()).stdout(Stdio::inherit());
    let output = child.output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => Ok(Completion::Completed),
        Some(SKIPPED) => Ok(Completion::ignored_with(stderr.trim())),
        _ => Err(format!("{}\n{stderr}", output.status).into()),
    }
}
