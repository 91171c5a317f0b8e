//! The guest's drives, and configs over them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tutti::{Result, Spec, StorageRuntime};

use crate::support::backend_types;

/// Runs a script that must succeed, and returns what it printed.
#[track_caller]
pub(crate) fn sh(script: impl AsRef<str>) -> String {
    let script = script.as_ref();
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|out| String::from_utf8_lossy(out));
    assert!(output.status.success(), "`{script}` failed:\n{text}{errors}");
    text.trim().to_owned()
}

/// The panic payload that marks a test as skipped, with the reason.
pub(crate) struct Skipped(pub(crate) String);

/// Runs a script, and skips the test if it fails, as the kernel then lacks `feature`.
pub(crate) fn skip_unless(feature: &str, script: impl AsRef<str>) {
    let output = Command::new("sh").args(["-ec", script.as_ref()]).output().unwrap();
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let reason = format!("this kernel lacks {feature}: {}", errors.trim());
        std::panic::resume_unwind(Box::new(Skipped(reason)));
    }
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "waited two minutes");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The entry of a sysfs class whose `attribute` is `value`.
pub(crate) fn find(class: &str, attribute: &str, value: &str) -> Option<PathBuf> {
    let has = |dir: &Path, name: &str| std::fs::read_to_string(dir.join(name)).unwrap_or_default();
    let mut entries = std::fs::read_dir(class).unwrap().map(|entry| entry.unwrap().path());
    entries.find(|dir| has(dir, attribute).trim() == value && has(dir, "hidden").trim() != "1")
}

pub(crate) fn node(dir: &Path) -> Option<String> {
    Some(format!("/dev/{}", dir.file_name()?.display())).filter(|node| Path::new(node).exists())
}

/// The block device of one of the script's drives.
pub(crate) fn device(drive: usize) -> String {
    eventually(|| node(&find("/sys/block", "device/serial", &format!("tutti-{drive}"))?))
}

pub(crate) fn pci_address(drive: usize) -> String {
    let controller = find("/sys/class/nvme", "serial", &format!("tutti-{drive}")).unwrap();
    sh(format!("cat {}/address", controller.display()))
}

/// Erases one of the script's drives, and returns its block device.
pub(crate) fn blank(drive: usize) -> String {
    let device = device(drive);
    sh(format!("blkdiscard {device}; blockdev --rereadpt {device}"));
    device
}

/// Makes and mounts a filesystem, and returns the directory.
pub(crate) fn mount(device: &str, mkfs: &str) -> String {
    let directory = device.replace("/dev/", "/mnt/");
    sh(format!("{mkfs} -q {device}; mkdir -p {directory}; mount {device} {directory}"));
    directory
}

pub(crate) const EXT4: &str = "mkfs.ext4 -F -b 4096 -E lazy_itable_init=1,lazy_journal_init=1";

pub(crate) fn unmount_all() {
    sh(
        "for directory in $(awk '$2 ~ /^.mnt/ {print $2}' /proc/mounts); do umount $directory; done",
    );
}

/// Unmounts every filesystem, and checks this one.
pub(crate) fn expect_clean(device: &str) {
    unmount_all();
    sh(format!("e2fsck -f -n {device}"));
}

pub(crate) fn directories(paths: &[String]) -> Value {
    json!({"type": "directory", "paths": paths})
}

pub(crate) fn block(paths: &[String]) -> Value {
    json!({"type": "block", "paths": paths})
}

/// A config of one backend, named by its scheme.
#[derive(Clone)]
pub(crate) struct Config(Value);

impl Config {
    pub(crate) fn new(scheme: &str, provider: Value, engine: &str) -> Self {
        let [resolver, datapath, contract] = backend_types(scheme);
        Self(json!({"storage": {
            "resources": [{"id": "r", "type": "nvme", "provider": provider}],
            "resolvers": [{"id": "n", "type": resolver, "scheme": scheme}],
            "datapaths": [{"id": "d", "type": datapath, "config": {"io_engine": engine}}],
            "backends": [
                {"id": "b", "contract": contract, "resource": "r", "resolver": "n", "datapath": "d"}
            ],
        }}))
    }

    /// Sets a dotted `key` of the one entry of `group`.
    pub(crate) fn with(mut self, group: &str, key: &str, value: Value) -> Self {
        *key.split('.').fold(&mut self.0["storage"][group][0], |at, step| &mut at[step]) = value;
        self
    }

    /// Writes the config to a file, and returns its path.
    pub(crate) fn save(&self) -> &'static str {
        std::fs::write("/tmp/config.yaml", self.0.to_string()).unwrap();
        "/tmp/config.yaml"
    }

    pub(crate) fn try_start(&self) -> Result<StorageRuntime> {
        StorageRuntime::new(&Spec::from_file(self.save())?.builtin_plugins(false))
    }

    #[track_caller]
    pub(crate) fn start(&self) -> StorageRuntime {
        self.try_start().unwrap()
    }

    /// The status and the text of the last finding of one of `tutti doctor`'s checks.
    pub(crate) fn doctor(&self, check: &str) -> String {
        let report = sh(format!("tutti doctor --json -c {} || true", self.save()));
        let report: Value = serde_json::from_str(&report).unwrap();
        let last = report["checks"].as_array().unwrap().iter().rfind(|one| one["check"] == check);
        ["status", "finding"].map(|key| last.unwrap()[key].as_str().unwrap()).join(" ")
    }

    /// The JSON report of a benchmark, which must have verified its bytes.
    #[track_caller]
    pub(crate) fn bench(&self, arguments: &str) -> Value {
        let report = sh(format!("tutti bench {arguments} --json -c {}", self.save()));
        let report: Value = serde_json::from_str(&report).unwrap();
        assert_eq!(report["summary"]["verified"], true);
        report
    }
}
