//! Layers on each kind of backend.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::sandbox::{PROGRAM, Sandbox, failed};
use crate::skip;
use crate::vectors::{ALL, Vector};

tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);

/// Loop devices on files in the sandbox, and `raw.yaml`, which stripes them.
struct RawDrives(Vec<String>);

impl RawDrives {
    fn new(sandbox: &Sandbox, count: usize) -> Self {
        let mut drives = Self(Vec::new());
        for index in 0..count {
            let image = sandbox.path(format!("drive{index}"));
            File::create(&image).unwrap().set_len(8 << 20).unwrap();
            let attached = Command::new("losetup").args(["--find", "--show"]).arg(image).output();
            match attached.ok().filter(|output| output.status.success()) {
                Some(output) => {
                    drives.0.push(String::from_utf8(output.stdout).unwrap().trim().into())
                }
                None => skip("needs root and loop devices"),
            }
        }
        let config = include_str!("../../../config/nvme/raw.yaml").replace("512KiB", "8KiB");
        let examples = "/dev/disk/by-id/nvme-FIRST, /dev/disk/by-id/nvme-SECOND";
        assert!(config.contains(examples));
        sandbox.write("raw.yaml", config.replace(examples, &drives.0.join(", ")));
        drives
    }
}

impl Drop for RawDrives {
    fn drop(&mut self) {
        let _ = Command::new("losetup").arg("--detach").args(&self.0).output();
    }
}

pub(crate) fn raw_drives_hold_two_pipelines() {
    let sandbox = Sandbox::new();
    let _drives = RawDrives::new(&sandbox, 2);
    let vectors = ALL["batches"].as_array().unwrap().iter().map(Vector);
    for vector in vectors.filter(|it| it.proof().sector_bytes() <= 32 << 10) {
        sandbox.write_job(&vector.job(&sandbox, 1));
        let (report, messages) = sandbox.seal_verbosely("-c raw.yaml --batch 2 --cache 4KiB");
        assert!(messages.contains("on 2 pipelines"), "{messages}");
        vector.check(&report);
        fs::remove_dir_all(sandbox.path("out")).unwrap();
    }
    // These drives have room for one batch of 16 such sectors, and none of 64.
    let vector = Vector::named("32KiB-11-layers");
    sandbox.write_job(&vector.job(&sandbox, 64));
    sandbox.fails("-c raw.yaml", "lower --batch");
    sandbox.write_job(&vector.job(&sandbox, 17));
    let (report, messages) = sandbox.seal_verbosely("-c raw.yaml --batch 16");
    assert!(messages.contains("room for one batch"), "{messages}");
    vector.check(&report);
}

pub(crate) fn raw_drives_keep_other_data_and_other_jobs() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("16KiB-11-layers"));
    let drives = RawDrives::new(&sandbox, 1);
    sandbox.write_job(&vector.job(&sandbox, 1));
    // Another program has the drive labelled, and stores something.
    let runtime = tutti::StorageRuntime::from_file(sandbox.path("raw.yaml")).unwrap();
    let (target, memory) =
        (runtime.open("raw://0").unwrap(), runtime.register(vec![7; 4096]).unwrap());
    runtime.run(&[tutti::Request::write(&target, 8192, &memory, ..)]).unwrap().status().unwrap();
    drop((target, runtime));
    let contents = || {
        let mut bytes = vec![0; 8 << 20];
        File::open(&drives.0[0]).unwrap().read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
    };
    let before = contents();
    sandbox.fails("-c raw.yaml", "did not write");
    assert!(contents() == before);

    drop(sandbox.stop_after("-c raw.yaml --overwrite", "layer 11 of 11"));
    sandbox.write_job(&vector.job(&sandbox, 6));
    sandbox.fails("-c raw.yaml", "an unfinished job");
    // A job with nothing left to seal needs no drives.
    for flags in [&[][..], &["-c", "raw.yaml"]] {
        let trial = ["run", "--sectors", "1", "--proof", "StackedDrg2KiBV1", "--out", "other"];
        assert!(
            sandbox.command(PROGRAM).args(trial).args(flags).output().unwrap().status.success()
        );
    }
    sandbox.write_job(&vector.job(&sandbox, 1));
    let (report, messages) = sandbox.seal_verbosely("-c raw.yaml");
    assert!(messages.contains("resuming after layer 11"), "{messages}");
    vector.check(&report);
}

pub(crate) fn striped_erasure_and_memory_backends_hold_layers() {
    let configs = [
        include_str!("../../../config/striped.yaml"),
        include_str!("../../../config/erasure.yaml"),
        include_str!("../../../config/memfs.yaml"),
    ];
    let vector = Vector::named("32KiB");
    for config in configs {
        let sandbox = Sandbox::new();
        sandbox.write_job(&vector.job(&sandbox, 1));
        fs::create_dir(sandbox.path("config")).unwrap();
        sandbox.write("config/tutti.yaml", config);
        vector.check(&sandbox.seal("-c config/tutti.yaml --batch 3 --cache 8KiB"));
        assert!(!sandbox.files("config").keys().any(|path| path.contains("tutti-seal")));
    }
}

fn need_mount_namespace() {
    if !Command::new("unshare").args(["-rm", "true"]).status().is_ok_and(|it| it.success()) {
        skip("needs a mount namespace");
    }
}

pub(crate) fn too_little_space_is_found_before_the_work() {
    let sandbox = Sandbox::new();
    need_mount_namespace();
    // The layers take 17 MiB, the graph 14 MiB and the sector 49 MiB.
    let cases =
        [(16, "", "a batch's layers"), (60, "", "for the sectors"), (72, "small", "for the graph")];
    for (mebibytes, graphs, cause) in cases {
        let script = format!(
            "mkdir -p small && mount -t tmpfs -o size={mebibytes}m none small && \
             \"$0\" run --sectors 1 --out small --graph-cache ./{graphs}; \
             test $? = 1 && test ! -e small/.layers && exit 1; exit 3"
        );
        failed(sandbox.command("unshare").args(["-rm", "sh", "-c", &script, PROGRAM]), cause);
    }
}

pub(crate) fn too_little_space_is_found_before_the_data_is_read() {
    need_mount_namespace();
    let (sandbox, vector) = (Sandbox::new(), Vector::named("32KiB-11-layers"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    // Reading this would fail, as it fills a sector and has no Fr32 padding.
    std::fs::write(sandbox.path("data"), [0xff; 32 << 10]).unwrap();
    let script = "mkdir small && mount -t tmpfs -o size=64k none small && \
                  exec \"$0\" run job.json --out small/out";
    failed(
        sandbox.command("unshare").args(["-rm", "sh", "-c", script, PROGRAM]),
        "for the sectors",
    );
}

pub(crate) fn a_bind_mount_inside_the_output_is_refused() {
    need_mount_namespace();
    let script = "mkdir -p lotus out/sealed && mount --bind lotus out/sealed && \
                  exec \"$0\" run --sectors 1 --out out";
    let sandbox = Sandbox::new();
    failed(sandbox.command("unshare").args(["-rm", "sh", "-c", script, PROGRAM]), "or mount");
}
