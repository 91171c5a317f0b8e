//! A directory to run the command in.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_tutti-seal");

pub(crate) struct Sandbox(TempDir);

/// A run that SIGSTOP has stopped. Dropping it kills it.
pub(crate) struct Stopped(Child);

impl Sandbox {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn write_job(&self, job: &Value) {
        self.write("job.json", job.to_string());
    }

    /// The names in a directory, sorted.
    pub(crate) fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Every file under a directory, with its bytes.
    pub(crate) fn files(&self, directory: &str) -> BTreeMap<String, Vec<u8>> {
        let entry = |name| match format!("{directory}/{name}") {
            path if self.path(&path).is_dir() => self.files(&path),
            path => [(path.clone(), fs::read(self.path(path)).unwrap())].into(),
        };
        self.names(directory).into_iter().flat_map(entry).collect()
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env("XDG_CACHE_HOME", self.path("home"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `tutti-seal run job.json --out out --json`, with more flags.
    pub(crate) fn run(&self, flags: &str) -> Command {
        let mut command = self.command(PROGRAM);
        command.args(["run", "job.json", "--out", "out", "--json"]).args(flags.split_whitespace());
        command
    }

    /// The report and the messages of a run that succeeds, and leaves nothing but sectors.
    #[track_caller]
    pub(crate) fn seal_verbosely(&self, flags: &str) -> (Value, String) {
        let output = self.run(flags).output().unwrap();
        let messages = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{flags}: {messages}");
        assert_eq!(self.names("out"), ["cache", "sealed"]);
        (serde_json::from_slice(&output.stdout).unwrap(), messages)
    }

    #[track_caller]
    pub(crate) fn seal(&self, flags: &str) -> Value {
        self.seal_verbosely(flags).0
    }

    #[track_caller]
    pub(crate) fn fails(&self, flags: &str, cause: &str) {
        failed(&mut self.run(flags), cause);
    }

    /// Starts a run, and stops it just after it prints `line`, before any sector is published.
    pub(crate) fn stop_after(&self, flags: &str, line: &str) -> Stopped {
        for _ in 0..20 {
            let mut run = Stopped(self.run(flags).spawn().unwrap());
            let mut lines =
                BufReader::new(run.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
            assert!(lines.any(|it| it.contains(line)), "the run ended without `{line}`");
            let pid = Pid::from_child(&run.0);
            kill_process(pid, Signal::STOP).unwrap();
            let status = waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1;
            if status.stopped() && self.names("out/cache").is_empty() {
                return run;
            }
            // This thread was too slow. Let the run free its layers, and start again.
            match status.stopped() {
                true => drop(run.resume()),
                false => std::mem::forget(run),
            }
            fs::remove_dir_all(self.path("out")).unwrap();
        }
        panic!("every run got too far");
    }
}

impl Stopped {
    /// Lets it finish, and returns whether it succeeded and its last messages.
    pub(crate) fn resume(mut self) -> (bool, String) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
        let messages = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        (self.0.wait().unwrap().success(), messages)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[track_caller]
pub(crate) fn failed(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    let error = messages.split_once("error: ").unwrap_or_default().1;
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {messages}");
    assert!(error.contains(cause) && output.stdout.is_empty(), "no `{cause}` in: {messages}");
}
