//! What the `cli` and `daemon` suites share. Each adds its own methods to `Sandbox`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub(crate) const TUTTI: &str = env!("CARGO_BIN_EXE_tutti");

/// A temporary directory in which programs run.
pub(crate) struct Sandbox(pub(crate) TempDir);

impl Sandbox {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and makes its directories.
    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A command that runs in the sandbox, where `$TUTTI` is the binary.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.0).env("TUTTI", TUTTI);
        command.env_remove("TUTTI_PLUGIN_PATH").env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// A `tutti` command. `arguments` is split at spaces, with no quoting.
    pub(crate) fn tutti(&self, arguments: &str) -> Command {
        let mut command = self.command(TUTTI);
        command.args(arguments.split(' '));
        command
    }
}

#[track_caller]
pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(240), "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
