//! A directory with configs in it, and ways to run `tutti` there.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) use crate::common::{Sandbox, TUTTI, wait_until};

/// An unaligned size of more than two of the chunks that `put` and `get` move.
pub(crate) const SEVERAL_CHUNKS: usize = (33 << 20) + 5;

const LOCAL: &str = "
storage:
  resources: [{id: disk, type: nvme, provider: {type: directory, paths: [drive]}}]
  resolvers: [{id: names, type: local-file, scheme: file}]
  datapaths: [{id: io, type: local-nvme}]
  backends: [{id: local, contract: ext4-local-nvme, resource: disk, resolver: names, datapath: io}]
";

pub(crate) const MEMFS: &str = "
storage:
  resources: [{id: ram, type: memory, config: {capacity_bytes: 1GiB}}]
  resolvers: [{id: names, type: memfs, scheme: memfs}]
  datapaths: [{id: copy, type: memfs}]
  backends: [{id: toy, contract: memfs, resource: ram, resolver: names, datapath: copy}]
";

impl Sandbox {
    /// Makes `local.yaml`, whose objects are the files in `drive/`, `memfs.yaml` and an empty `out/`.
    pub(crate) fn new() -> Self {
        let sandbox = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        sandbox.write("local.yaml", LOCAL);
        sandbox.write("memfs.yaml", MEMFS);
        ["drive", "out"].iter().for_each(|name| fs::create_dir(sandbox.path(name)).unwrap());
        sandbox
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The sorted names in a directory.
    pub(crate) fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Runs `tutti`, checks its exit `status` and that stderr has `message`, and returns stdout.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &str, status: i32, message: &str) -> String {
        exited(self.tutti(arguments).output().unwrap(), status, message)
    }

    /// As `run`, for a shell script.
    #[track_caller]
    pub(crate) fn shell(&self, script: &str, status: i32, message: &str) -> String {
        exited(self.command("sh").args(["-c", script]).output().unwrap(), status, message)
    }

    #[track_caller]
    pub(crate) fn succeeds(&self, arguments: &str) -> String {
        self.run(arguments, 0, "")
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{arguments} --json"))).unwrap()
    }

    /// Expects `status`, `message` on stderr, and nothing on stdout.
    #[track_caller]
    pub(crate) fn fails(&self, arguments: &str, status: i32, message: &str) {
        assert_eq!(self.run(arguments, status, message), "", "{arguments}");
    }

    pub(crate) fn start(&self, arguments: &str) -> Running {
        Running(Some(self.tutti(arguments).stdin(Stdio::piped()).spawn().unwrap()))
    }

    pub(crate) fn start_shell(&self, script: &str, arguments: &[&str]) -> Running {
        let mut shell = self.command("sh");
        Running(Some(shell.args(["-ec", script, "sh"]).args(arguments).spawn().unwrap()))
    }
}

/// Checks the exit `status` and that stderr has `message`, and returns stdout.
#[track_caller]
pub(crate) fn exited(output: Output, status: i32, message: &str) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.contains(message), "`{message}` is not in: {stderr}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// A running command, which is killed when dropped.
pub(crate) struct Running(Option<Child>);

impl Running {
    pub(crate) fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    /// Sends `signal`, and expects the command to die of it.
    #[track_caller]
    pub(crate) fn kill_with(mut self, signal: Signal) {
        kill_process(Pid::from_child(self.child()), signal).unwrap();
        wait_until(|| self.has_ended());
        assert_eq!(self.finish().status.signal(), Some(signal.as_raw()));
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child().try_wait().unwrap().is_some()
    }

    pub(crate) fn finish(mut self) -> Output {
        self.0.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Test data in which no two pages are the same.
pub(crate) fn data(length: usize) -> Vec<u8> {
    let mut page = [0; 4096];
    fastrand::Rng::with_seed(length as u64).fill(&mut page);
    let mut bytes = page.repeat(length.div_ceil(page.len()));
    for (number, page) in bytes.chunks_mut(page.len()).enumerate() {
        page[8..16].copy_from_slice(&(number as u64).to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}
