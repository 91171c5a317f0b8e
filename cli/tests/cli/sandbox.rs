//! A directory with configs in it, and ways to run `tutti` there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const TUTTI: &str = env!("CARGO_BIN_EXE_tutti");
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

/// Holds `local.yaml`, whose objects are the files in `drive/`, `memfs.yaml`, and an empty `out/`.
pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    pub(crate) fn new() -> Self {
        let sandbox = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        sandbox.write("local.yaml", LOCAL);
        sandbox.write("memfs.yaml", MEMFS);
        ["drive", "out"].iter().for_each(|name| fs::create_dir(sandbox.path(name)).unwrap());
        sandbox
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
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

    pub(crate) fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.0.path()).env_remove("TUTTI_PLUGIN_PATH").env("TUTTI", TUTTI);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// A `tutti` command. `arguments` is split at spaces, with no quoting.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(TUTTI);
        command.args(arguments.split(' '));
        command
    }

    /// Runs a script in which `$TUTTI` is the binary.
    pub(crate) fn shell(&self, script: &str) -> Output {
        self.program("sh").args(["-c", script]).output().unwrap()
    }

    #[track_caller]
    pub(crate) fn succeeds(&self, arguments: &str) -> String {
        String::from_utf8(exited(self.command(arguments).output().unwrap(), 0, "").stdout).unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{arguments} --json"))).unwrap()
    }

    /// Expects `status`, `message` on stderr, and nothing on stdout.
    #[track_caller]
    pub(crate) fn fails(&self, arguments: &str, status: i32, message: &str) {
        let output = exited(self.command(arguments).output().unwrap(), status, message);
        assert_eq!(String::from_utf8_lossy(&output.stdout), "", "{arguments}");
    }

    pub(crate) fn start(&self, arguments: &str) -> Running {
        Running(Some(self.command(arguments).stdin(Stdio::piped()).spawn().unwrap()))
    }

    pub(crate) fn start_shell(&self, script: &str, arguments: &[&str]) -> Running {
        let mut shell = self.program("sh");
        Running(Some(shell.args(["-ec", script, "sh"]).args(arguments).spawn().unwrap()))
    }
}

#[track_caller]
pub(crate) fn exited(output: Output, status: i32, message: &str) -> Output {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.contains(message), "`{message}` is not in: {stderr}");
    output
}

/// A running command, which is killed when dropped.
pub(crate) struct Running(Option<Child>);

impl Running {
    pub(crate) fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        kill_process(Pid::from_child(self.child()), signal).unwrap();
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

#[track_caller]
pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(1));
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
