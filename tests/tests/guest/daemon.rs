//! The daemon on real controllers: one plain, one with namespace 3, one behind native multipath,
//! and one that takes only 64 KiB at once.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::machine::*;

pub(crate) fn finds_mounts_and_serves_drives_for_passthrough() {
    let order = [2, 0, 3, 1];
    let mut nvmes = Vec::new();
    for (id, drive) in order.into_iter().enumerate() {
        sh(format!("echo {drive} >{}/name", mount(&blank(drive), EXT4)));
        nvmes.push(json!({
            "device_id": id,
            "pci_addr": pci_address(drive),
            "namespace_id": if drive == 1 { 3 } else { 1 },
            "backing_mount_path": format!("/mnt/{id}"),
        }));
    }
    unmount_all();
    nvmes.push(json!({"device_id": 4, "pci_addr": "0000:00:00.0", "backing_mount_path": "/mnt/4"}));
    let config = json!({
        "grpc": {"endpoint": "unix:/tmp/socket"},
        "accelerators": [{"accel_id": -1, "view_root": "/tmp/views"}],
        "nvmes": nvmes,
    });
    std::fs::write("/tmp/daemon.yaml", config.to_string()).unwrap();
    let mut daemon = Command::new("tutti");
    let daemon = daemon.args(["daemon", "-c", "/tmp/daemon.yaml"]).stdout(Stdio::piped());
    let mut daemon = daemon.stderr(Stdio::null()).spawn().unwrap();
    let ready = BufReader::new(daemon.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(ready.contains("listening"), "{ready}");

    let served = std::panic::catch_unwind(|| {
        assert_eq!(sh("cat /mnt/[0-3]/name"), "2\n0\n3\n1");
        let views = sh("for view in /tmp/views/nvme*; do cat $view/../name; done | sort");
        assert_eq!(views, "0\n1\n2\n3");
        let report = sh("tutti devices --endpoint unix:/tmp/socket --device 3 --device 0");
        assert!(report.contains("validated_available=true"), "{report}");
        assert!(report.contains("not run by the kernel"), "{report}");
        for (scheme, selection, ids) in
            [("file", "explicit", &[0][..]), ("striped", "striped", &[3, 1, 2])]
        {
            let provider = json!({"type": "nvme-service", "endpoint": "unix:/tmp/socket"});
            let allocation =
                json!({"selection": selection, "device_ids": ids, "queues_per_controller": 4});
            let config = Config::new(scheme, provider, "passthrough");
            let config = config.with("resources", "allocation", allocation);
            let lines = sh(format!("tutti conformance -c {}", config.save()));
            print!("{scheme}: {}; ", lines.lines().last().unwrap());
            let report = config.bench("kv --layers 2 --ctx-tokens 1024 --requests 1");
            assert_eq!(report["system"]["engine"], "passthrough");
            assert_eq!(report["system"]["drives"].as_array().unwrap().len(), ids.len());
        }
    });
    sh(format!("kill {}", daemon.id()));
    assert!(daemon.wait().unwrap().success() && served.is_ok());
    assert_eq!(sh("grep -c ext4 /proc/mounts || true"), "0");
    order.into_iter().for_each(|drive| expect_clean(&device(drive)));
}
