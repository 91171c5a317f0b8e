//! A directory with a daemon's config in it, and ways to run the daemon and its clients there.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tutti::{Spec, StorageRuntime};
use tutti_daemon_protocol::wire::{AcquireNvmeSlicesRequest, ReleaseRequest, ReleaseResponse};
use tutti_daemon_protocol::{Client, Lease};

use crate::MaySkip;
pub(crate) use crate::common::{Sandbox, wait_until};

/// HOST clients may not use device 2. The timeout is so long that no lease expires during a test.
pub(crate) const CONFIG: &str = "
grpc: {endpoint: 'unix:sock'}
accelerators: [{accel_id: -1, view_root: host}, {accel_id: 0, view_root: gpu0}]
lease: {heartbeat_interval_sec: 1, timeout_sec: 600, state_file: state}
nvmes:
  - {device_id: 0, backing_mount_path: d0, create: true, queue_capacity: 16}
  - {device_id: 1, backing_mount_path: d1, create: true, queue_capacity: 16}
  - {device_id: 2, backing_mount_path: d2, create: true, allowed_accel_ids: [0]}
";

impl Sandbox {
    pub(crate) fn new(config: &str) -> Self {
        // Not under the target directory, whose path may be too long for a socket.
        let sandbox = Self(tempfile::tempdir().unwrap());
        sandbox.write("daemon.yaml", config);
        sandbox
    }

    pub(crate) fn spawn(&self, command: &mut Command) -> Process {
        let output = tempfile::tempdir().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let child = command.stdout(file("out")).stderr(file("err")).spawn().unwrap();
        Process { child, output }
    }

    /// Runs `tutti`, checks its exit `status` and that stderr has `message`, and returns stdout.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &str, status: i32, message: &str) -> String {
        self.spawn(&mut self.tutti(arguments)).exits(status, message)
    }

    pub(crate) fn daemon(&self) -> Daemon {
        self.daemon_from(&mut self.tutti("daemon --config daemon.yaml"))
    }

    pub(crate) fn daemon_from(&self, command: &mut Command) -> Daemon {
        let mut process = self.spawn(command);
        let ready = process.wait_for_line("tutti_daemon listening on ");
        let endpoint = ready.split(' ').next().unwrap().to_owned();
        Daemon { process, client: Client::new(&endpoint.parse().unwrap()).unwrap(), endpoint }
    }

    /// Runs a script of `python/` with the packages of `tests/requirements.txt`.
    pub(crate) fn python(&self, script: &str, arguments: &[&str]) -> MaySkip {
        let python = std::env::var("TUTTI_TEST_PYTHON")
            .map_err(|_| "TUTTI_TEST_PYTHON is not set; use tests/run")?;
        let script = format!("{}/tests/daemon/python/{script}", env!("CARGO_MANIFEST_DIR"));
        self.spawn(self.command(python).arg(script).args(arguments)).exits(0, "");
        Ok(())
    }

    /// Starts a process that holds a lease. Returns it and the lease's id.
    pub(crate) fn start_holder(&self, daemon: &Daemon, flags: &str) -> (Process, String) {
        let endpoint = &daemon.endpoint;
        let arguments = format!("devices --endpoint {endpoint} --hold 600 --skip-io {flags}");
        let mut process = self.spawn(&mut self.tutti(&arguments));
        process.wait_for_line("hold_seconds=");
        let id = process.wait_for_line("allocation_id=");
        (process, id)
    }

    /// Writes `client.yaml`: striped for several devices, and otherwise local.
    pub(crate) fn client_config(&self, endpoint: &str, devices: &[i32], queues: u32) -> PathBuf {
        let selection = ["allowed", "explicit", "striped"][devices.len().min(2)];
        let [resolver, scheme, datapath, contract] = match devices.len() {
            0 | 1 => ["local-file", "file", "local-nvme", "ext4-local-nvme"],
            _ => ["striped-file", "striped", "striped-local-nvme", "striped-local-nvme"],
        };
        let config = format!(
            "storage:
              resources:
                - id: r
                  type: nvme
                  provider: {{type: nvme-service, endpoint: '{endpoint}'}}
                  allocation:
                    {{selection: {selection}, device_ids: {devices:?}, queues_per_controller: {queues}}}
              resolvers: [{{id: n, type: {resolver}, scheme: {scheme}}}]
              datapaths: [{{id: d, type: {datapath}}}]
              backends: [{{id: b, contract: {contract}, resource: r, resolver: n, datapath: d}}]"
        );
        self.write("client.yaml", config);
        self.path("client.yaml")
    }

    /// A runtime in this process, with its plugins from their `.so` files.
    pub(crate) fn runtime(&self, devices: &[i32], queues: u32) -> tutti::Result<StorageRuntime> {
        StorageRuntime::new(&Spec::from_file(self.client_config("unix:sock", devices, queues))?)
    }
}

/// A running program, which is killed when dropped.
pub(crate) struct Process {
    child: Child,
    output: TempDir,
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(self.output.path().join("err")).unwrap()
    }

    /// Waits for a line of stdout that begins with `start`, and returns the rest of it.
    #[track_caller]
    fn wait_for_line(&mut self, start: &str) -> String {
        let mut found = None;
        wait_until(|| {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let stdout = BufReader::new(File::open(self.output.path().join("out")).unwrap());
            found = stdout.lines().find_map(|line| Some(line.ok()?.strip_prefix(start)?.into()));
            assert!(found.is_some() || !has_ended, "{}", self.stderr());
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits for the exit, checks `status` and that stderr has `message`, and returns stdout.
    #[track_caller]
    pub(crate) fn exits(mut self, status: i32, message: &str) -> String {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        let stdout = fs::read_to_string(self.output.path().join("out")).unwrap();
        let stderr = self.stderr();
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{stdout}{stderr}");
        assert!(stderr.contains(message), "`{message}` is not in: {stderr}");
        stdout
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A running daemon and a client of it. Dropping it kills the daemon with SIGKILL.
pub(crate) struct Daemon {
    pub(crate) process: Process,
    pub(crate) endpoint: String,
    pub(crate) client: Client,
}

impl Daemon {
    /// How many queues are reserved on each device.
    pub(crate) fn reserved_queues(&self) -> Vec<u32> {
        let drives = self.client.resources().unwrap();
        for drive in &drives {
            let total = drive.reserved_queues + drive.available_queues;
            assert_eq!(total, drive.controller_queue_capacity);
        }
        drives.iter().map(|drive| drive.reserved_queues).collect()
    }

    pub(crate) fn lease(&self, accel_id: i32, ids: &[i32], queues: i32) -> tutti::Result<Lease> {
        self.client.lease(request(accel_id, ids, queues), drop)
    }

    pub(crate) fn release(&self, id: &str) -> ReleaseResponse {
        let request = ReleaseRequest { allocation_id: id.into() };
        self.client.call(|mut stub| async move { stub.release(request).await }).unwrap()
    }

    #[track_caller]
    pub(crate) fn stop(self) {
        self.process.signal(Signal::TERM);
        self.process.exits(0, "");
    }
}

pub(crate) fn request(accel_id: i32, ids: &[i32], queues: i32) -> AcquireNvmeSlicesRequest {
    AcquireNvmeSlicesRequest {
        accel_id,
        selection: ids.len().min(2) as i32,
        device_ids: ids.into(),
        queues_per_controller: queues,
        ..AcquireNvmeSlicesRequest::default()
    }
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: tutti::Result<T>, code: tutti::Code, cause: &str) {
    let error = result.err().expect("it was not refused");
    assert!(error.code() == code && error.message().contains(cause), "{error}");
}

/// Runs a system tool and returns its stdout. The error is a reason to skip the test.
pub(crate) fn run_tool(command: &mut Command) -> Result<String, String> {
    let name = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("cannot run {name}: {error}"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
    if !output.status.success() {
        return Err(format!("{name} is not usable here: {}", stderr.trim()));
    }
    Ok(stdout.trim().into())
}

pub(crate) fn require_root() -> MaySkip {
    rustix::process::geteuid().is_root().then_some(()).ok_or("needs root".into())
}
