//! Real mounts of ext4 on a loop device, which a made-up sysfs presents as an NVMe namespace.
//!
//! Each test has a mount namespace of its own, so no mount outlives it.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::process::Signal;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tutti::Code::NotReady;

use crate::MaySkip;
use crate::sandbox::{Sandbox, assert_refused, require_root, run_tool, wait_until};

const CONFIG: &str = "
grpc: {endpoint: 'unix:sock'}
accelerators: [{accel_id: -1, view_root: host}]
unmount_retry: {interval_ms: 50, max: 100000}
nvmes: [{device_id: 0, pci_addr: '0000:C1:00.0', backing_mount_path: mnt}]
";

struct LoopDevice(String);

impl Drop for LoopDevice {
    fn drop(&mut self) {
        _ = run_tool(Command::new("losetup").args(["--detach", &self.0]));
    }
}

fn with_drive(test: fn(&Sandbox, &str) -> MaySkip) -> MaySkip {
    require_root()?;
    let sandbox = Sandbox::new(CONFIG);
    File::create(sandbox.path("image")).unwrap().set_len(64 << 20).unwrap();
    run_tool(sandbox.command("mkfs.ext4").args(["-q", "-b", "4096", "image"]))?;
    let attach = ["--find", "--show", "--sector-size", "4096", "image"];
    let device = LoopDevice(run_tool(sandbox.command("losetup").args(attach))?);
    let number = fs::metadata(&device.0).map_err(|error| format!("{}: {error}", device.0))?.rdev();
    let number = format!("{}:{}", rustix::fs::major(number), rustix::fs::minor(number));
    for (name, text) in [
        ("resource", "0x1000 0x4fff 0x0"),
        ("nvme/c/state", "live"),
        ("nvme/c/sqsize", "1023"),
        ("nvme/c/queue_count", "9"),
        // The daemon only looks at the controller's node, so any character device will do.
        ("nvme/c/dev", "1:5"),
        ("nvme/c/uevent", "DEVNAME=zero"),
        ("nvme/c/n/nsid", "1"),
        ("nvme/c/n/dev", &number),
        ("nvme/c/n/uevent", &device.0.replace("/dev/", "DEVNAME=")),
        ("nvme/c/n/queue/logical_block_size", "4096"),
        ("nvme/c/n/queue/max_hw_sectors_kb", "128"),
    ] {
        sandbox.write(&format!("sys/bus/pci/devices/0000:c1:00.0/{name}"), text);
    }
    let isolated = || {
        // SAFETY: only `FILES` is unsafe to unshare. This gives the thread, and the processes that
        // it starts, their own mounts.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
            .map_err(|error| format!("cannot make a mount namespace: {error}"))?;
        run_tool(sandbox.command("mount").args(["--make-rprivate", "/"]))?;
        run_tool(sandbox.command("mount").args(["--no-mtab", "--bind", "sys", "/sys"]))?;
        test(&sandbox, &device.0)
    };
    let outcome = std::thread::scope(|scope| scope.spawn(isolated).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn is_mounted(sandbox: &Sandbox) -> bool {
    let [inner, outer] = ["mnt", ""].map(|name| sandbox.path(name).metadata().unwrap().dev());
    inner != outer
}

pub(crate) fn a_drive_is_mounted_used_and_unmounted() -> MaySkip {
    with_drive(|sandbox, device| {
        let daemon = sandbox.daemon();
        assert!(is_mounted(sandbox), "{}", daemon.process.stderr());
        let report = sandbox.run("devices --endpoint unix:sock", 0, "");
        let fields = format!("kind=pci pci_bdf=0000:c1:00.0 chrdev=/dev/zero block={device} ");
        assert!(report.contains(&fields) && report.contains("io=verified"), "{report}");
        sandbox.client_config("unix:sock", &[0], 4);
        sandbox.run("put -c client.yaml daemon.yaml file://kept", 0, "");
        daemon.stop();
        assert!(!is_mounted(sandbox) && !sandbox.path("host/zero/kept").exists());

        let daemon = sandbox.daemon();
        assert_eq!(sandbox.run("get -c client.yaml file://kept -", 0, ""), CONFIG);
        // Unmounted behind the daemon's back, the bare mount point must not be granted.
        run_tool(sandbox.command("umount").arg("mnt")).unwrap();
        fs::create_dir(sandbox.path("mnt/ACCEL-1")).unwrap();
        assert_refused(daemon.lease(-1, &[0], 1), NotReady, "no longer leads to");
        assert_eq!(daemon.reserved_queues(), [0]);
        Ok(())
    })
}

pub(crate) fn a_stock_python_client_reads_the_pci_fields() -> MaySkip {
    with_drive(|sandbox, device| {
        let daemon = sandbox.daemon();
        sandbox.python("pci_fields.py", &[&daemon.endpoint, device])?;
        assert_eq!(daemon.reserved_queues(), [0]);
        Ok(())
    })
}

pub(crate) fn a_busy_mount_names_its_holders_and_is_inherited() -> MaySkip {
    with_drive(|sandbox, _| {
        let daemon = sandbox.daemon();
        let file = File::create(sandbox.path("mnt/held")).unwrap();
        let reader = sandbox.spawn(sandbox.command("sleep").arg("600").stdin(file));
        let in_directory =
            sandbox.spawn(sandbox.command("sleep").arg("600").current_dir(sandbox.path("mnt")));
        daemon.process.signal(Signal::TERM);
        wait_until(|| daemon.process.stderr().contains("attempt 2 of"));
        let log = daemon.process.stderr();
        for holder in [
            format!("PID {} (sleep) has {:?} open", reader.id(), sandbox.path("mnt/held")),
            format!("PID {} (sleep) has its working directory in", in_directory.id()),
        ] {
            assert!(log.contains(&holder), "{log}");
        }
        daemon.process.signal(Signal::INT);
        daemon.process.exits(0, "stays mounted");
        assert!(is_mounted(sandbox));

        let daemon = sandbox.daemon();
        daemon.process.signal(Signal::TERM);
        wait_until(|| daemon.process.stderr().contains("is busy"));
        drop((reader, in_directory));
        daemon.process.exits(0, "");
        assert!(!is_mounted(sandbox));
        Ok(())
    })
}

pub(crate) fn a_mount_of_another_device_is_refused() -> MaySkip {
    with_drive(|sandbox, device| {
        fs::create_dir(sandbox.path("mnt")).unwrap();
        run_tool(sandbox.command("mount").args(["--no-mtab", "-t", "tmpfs", "none", "mnt"]))?;
        let daemon = sandbox.daemon();
        let cause = format!("mounted, not {device}");
        assert_refused(daemon.lease(-1, &[0], 1), NotReady, &cause);
        daemon.stop();
        assert!(is_mounted(sandbox) && fs::read_dir(sandbox.path("mnt")).unwrap().count() == 0);
        Ok(())
    })
}
