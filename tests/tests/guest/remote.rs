//! Drives behind the kernel's NVMe over TCP, with both ends on the guest's loopback.

use serde_json::json;
use tutti::Code;

use crate::machine::*;
use crate::raw::under_load;
use crate::support::{read, refused};

/// One drive, exported on a port of its own and connected.
struct Remote {
    drive: usize,
    device: String,
}

impl Remote {
    fn new(drive: usize) -> Self {
        Self::of(&blank(drive), drive)
    }

    /// Exports `backing`. The number `drive` sets the subsystem's name and the port.
    fn of(backing: &str, drive: usize) -> Self {
        let (name, port) = (Self::name(drive), 4420 + drive);
        sh(format!(
            "cd /sys/kernel/config/nvmet; mkdir subsystems/{name} subsystems/{name}/namespaces/1
             echo 1 >subsystems/{name}/attr_allow_any_host
             printf {backing} >subsystems/{name}/namespaces/1/device_path
             echo 1 >subsystems/{name}/namespaces/1/enable
             mkdir ports/{port}; cd ports/{port}
             echo tcp >addr_trtype; echo ipv4 >addr_adrfam
             echo 127.0.0.1 >addr_traddr; echo {port} >addr_trsvcid
             ln -s /sys/kernel/config/nvmet/subsystems/{name} subsystems/
             echo transport=tcp,traddr=127.0.0.1,trsvcid={port},nqn={name},reconnect_delay=1,\
                  ctrl_loss_tmo=1 >/dev/nvme-fabrics"
        ));
        let device = eventually(|| node(&find("/sys/block", "device/subsysnqn", &name)?));
        Self { drive, device }
    }

    fn name(drive: usize) -> String {
        format!("nqn.2026-01.test:drive{drive}")
    }

    /// Stops the NVMe target while its host is still connected.
    fn stop(&self) {
        sh(format!("rm -f /sys/kernel/config/nvmet/ports/{}/subsystems/*", 4420 + self.drive));
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        unmount_all();
        let name = Self::name(self.drive);
        if let Some(controller) = find("/sys/class/nvme", "subsysnqn", &name) {
            sh(format!("echo 1 >{}/delete_controller", controller.display()));
        }
        self.stop();
        sh(format!(
            "cd /sys/kernel/config/nvmet
             rmdir ports/{} subsystems/{name}/namespaces/1 subsystems/{name}",
            4420 + self.drive
        ));
    }
}

pub(crate) fn benchmarks_name_their_topology() {
    let remotes = [0, 4].map(Remote::new);
    let devices = remotes.each_ref().map(|remote| remote.device.clone());
    let check = |config: Config, flags: &str, topology: &str| {
        let report = config.bench(&format!("io --size 2MiB --seconds 0.2 --depth 8 {flags}"));
        assert_eq!(report["system"]["topology"], topology);
        assert_eq!(report["system"]["drives"][0]["remote"], format!("tcp {}", Remote::name(0)));
    };
    check(Config::new("raw", block(&devices), "passthrough"), "--overwrite raw://0", "multi-end");
    let mounts = devices.map(|device| mount(&device, EXT4));
    for engine in ["io_uring", "passthrough"] {
        check(Config::new("file", directories(&mounts[..1]), engine), "", "end-to-end");
        check(Config::new("striped", directories(&mounts), engine), "--rw write", "multi-end");
    }
}

pub(crate) fn one_drive_under_two_names_is_refused() {
    let backing = blank(0);
    let remotes = [0, 4].map(|name| Remote::of(&backing, name));
    let devices = remotes.each_ref().map(|remote| remote.device.clone());
    for striped in [true, false] {
        let config = Config::new("raw", block(&devices), "auto");
        let config = config.with("backends", "config.striped", json!(striped));
        refused(config.try_start(), Code::InvalidArgument, "is another name of");
    }
}

pub(crate) fn erasure_outlives_a_target() {
    let remotes = [0, 4, 5].map(Remote::new);
    let mounts = remotes.each_ref().map(|remote| mount(&remote.device, EXT4));
    let config = Config::new("ec", directories(&mounts), "auto");
    let config = config.with("backends", "config", json!({"data_shards": 2, "parity_shards": 1}));
    sh(format!(
        "head -c 3000001 /dev/urandom >/tmp/old; tutti put -c {} /tmp/old ec://old",
        config.save()
    ));
    let runtime = config.start();
    let target = runtime.create("ec://busy", 2 << 20).unwrap();
    let last = under_load(&runtime, &target, || remotes[1].stop()).unwrap();
    drop((target, runtime));

    sh(format!("umount {}; echo 3 >/proc/sys/vm/drop_caches", mounts[1]));
    sh(format!("tutti get -c {} ec://old - | cmp - /tmp/old", config.save()));
    let runtime = config.start();
    assert!(read(&runtime, &runtime.open("ec://busy").unwrap(), 0, 2 << 20).unwrap() == last);
}
