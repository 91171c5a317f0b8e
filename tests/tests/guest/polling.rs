//! Polled completion, with the driver's poll queues turned on and off.

use serde_json::json;
use tutti::StorageRuntime;

use crate::machine::*;
use crate::model::exercise;
use crate::support::{read, write};

const PARAMETER: &str = "/sys/module/nvme/parameters/poll_queues";
const DRIVE: usize = 4;
const MIB: usize = 1 << 20;

/// Gives [`DRIVE`] the poll queues that the guest booted with when it is dropped.
struct PollQueues(String);

impl PollQueues {
    fn new() -> Self {
        Self(sh(format!("cat {PARAMETER}")))
    }

    /// A reset keeps the drive open for those that use it.
    fn reset_with(&self, count: &str) {
        let controller = find("/sys/class/nvme", "serial", &format!("tutti-{DRIVE}")).unwrap();
        sh(format!("echo {count} >{PARAMETER}; echo 1 >{}/reset_controller", controller.display()));
    }

    fn rebind_with(&self, count: &str) {
        let (address, driver) = (pci_address(DRIVE), "/sys/bus/pci/drivers/nvme");
        sh(format!("echo {count} >{PARAMETER}; echo {address} >{driver}/unbind"));
        sh(format!("echo {address} >{driver}/bind"));
        device(DRIVE);
    }
}

impl Drop for PollQueues {
    fn drop(&mut self) {
        unmount_all();
        self.rebind_with(&self.0);
    }
}

fn polled(runtime: &StorageRuntime) -> u64 {
    runtime.statistics().unwrap()[0].counters["polled_commands"]
}

fn interrupts() -> u64 {
    let count = "awk '/nvme[0-9]+q[1-9]/ {sum += $2} END {print sum}' /proc/interrupts";
    sh(count).parse().unwrap()
}

pub(crate) fn small_commands_are_polled_where_the_driver_allows() {
    let queues = PollQueues::new();
    for count in ["1", "0"] {
        unmount_all();
        queues.rebind_with(count);
        for (scheme, engine, poll) in [
            ("raw", "auto", true),
            ("raw", "auto", false),
            ("raw", "passthrough", true),
            ("file", "passthrough", true),
        ] {
            let provider = match scheme {
                "raw" => block(&[blank(DRIVE)]),
                _ => directories(&[mount(&blank(DRIVE), EXT4)]),
            };
            let config = Config::new(scheme, provider, engine);
            let (runtime, uri) = (
                config.clone().with("datapaths", "config.poll", json!(poll)).start(),
                format!("{scheme}://0"),
            );
            let target = runtime.open(&uri).or_else(|_| runtime.create(&uri, 1 << 20)).unwrap();
            write(&runtime, &target, 0, &[1; 64 << 10]).unwrap();
            assert_eq!(polled(&runtime), 0, "a large command is polled");

            let (is_polled, before) = (poll && count == "1", interrupts());
            (0..40).for_each(|_| assert_eq!(read(&runtime, &target, 0, 512).unwrap(), [1; 512]));
            let seen = (polled(&runtime), interrupts() - before < 20);
            assert_eq!(seen, (40 * u64::from(is_polled), is_polled), "{count} {scheme} {engine}");
            if (scheme, engine, poll) == ("raw", "auto", true) {
                let status = if count == "1" { "ok" } else { "warning" };
                assert!(config.doctor("poll_queues").starts_with(status));
            }
        }
    }
}

pub(crate) fn a_drive_that_loses_its_poll_queues_still_works() {
    let queues = PollQueues::new();
    for engine in ["io_uring", "passthrough"] {
        queues.rebind_with("1");
        let runtime = Config::new("raw", block(&[blank(DRIVE)]), engine).start();
        let target = runtime.open("raw://0").unwrap();
        write(&runtime, &target, 0, b"polled").unwrap();
        assert!(polled(&runtime) > 0);
        queues.reset_with("0");
        exercise(&runtime, &target, 2 * MIB);
    }
}
