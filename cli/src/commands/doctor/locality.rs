//! Checks the CPUs, the PCIe links of drives and GPUs, and the NUMA distance between them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use tutti::CpuList;
use tutti_os::sysfs;

use super::check::{Check, CheckResult};
use crate::machine::pci::{self, Distance, Link, PciDevice};
use crate::machine::requirements::Requirements;
use crate::machine::sysroot::SysRoot;
use crate::machine::topology::Topology;
use crate::output::plural;

const PCIE: Check = Check("pcie");
const NUMA: Check = Check("numa");

pub(super) fn cpus(root: &SysRoot, required: &Requirements) -> CheckResult {
    let (check, file) = (Check("cpus"), "sys/devices/system/cpu/online");
    let (Ok(machine), Some(online)) = (Topology::read(root), root.read::<CpuList>(file)) else {
        return check.unreadable(file);
    };
    let placed: CpuList = required.cpus.join(",").parse().unwrap_or_default();
    let absent: CpuList = placed.iter().filter(|&cpu| !online.contains(cpu)).collect();
    if absent.is_empty() {
        return check.ok(machine.summary());
    }
    let cause = format!("`placement` names CPUs {absent}, and only {online} are online");
    check.fail(cause, "replace it with what `tutti plan` prints here")
}

/// Checks the link of each NVMe controller and each GPU.
pub(super) fn devices(root: &SysRoot) -> Vec<CheckResult> {
    let controllers = pci::nvme_controllers(root);
    let mut results: Vec<_> = controllers.iter().map(|(n, path)| controller(*n, path)).collect();
    if results.is_empty() {
        let remedy = "if one is fitted, bind it to the kernel's `nvme` driver";
        results.push(PCIE.skip("there is no NVMe controller", remedy));
    }
    // An idle GPU slows its link to save power, so check only the link's width.
    results.extend(pci::gpus(root).iter().map(|gpu| link("GPU", gpu, false)));
    results
}

fn controller(number: u32, path: &Path) -> CheckResult {
    let text = |name| sysfs::read::<String>(path, name).ok();
    let name = format!("nvme{number} ({})", text("model").unwrap_or("unknown model".into()));
    match (text("state"), PciDevice::containing(path)) {
        (Some(state), _) if state != "live" => PCIE.warn(
            format!("{name} is in the state `{state}`"),
            "look for its errors in `dmesg`, and check its cable or network",
        ),
        (_, Some(device)) => link(&name, &device, true),
        (_, None) => {
            PCIE.ok(format!("{name} is remote, by {}", text("transport").unwrap_or_default()))
        }
    }
}

fn link(name: &str, device: &PciDevice, check_speed: bool) -> CheckResult {
    let node = device.node().map(|node| format!(", node {node}")).unwrap_or_default();
    let location = format!("{name} at {}{node}", device.address());
    let show = |Link { lanes, speed }| format!("{speed} GT/s x{lanes}");
    let Some((current, max)) = device.link("current").zip(device.link("max")) else {
        return PCIE.ok(location);
    };
    if current.lanes < max.lanes || (check_speed && current.speed < max.speed) {
        return PCIE.warn(
            format!("{location}: its link runs at {}, and could at {}", show(current), show(max)),
            "reseat it, move it to a faster slot, or check the slot's bifurcation in the BIOS",
        );
    }
    PCIE.ok(format!("{location}: {}", show(current)))
}

/// Checks how far the drives are from the config's GPU or, if that is unknown, from each GPU.
pub(super) fn distances(root: &SysRoot, required: &Requirements) -> Vec<CheckResult> {
    let drives = required.drive_devices(root);
    let gpus = required.gpu_device(root).map_or_else(|| pci::gpus(root), |gpu| vec![gpu]);
    let nodes = root.nodes().len().max(1);
    if drives.is_empty() || gpus.is_empty() {
        let known = drives.iter().filter_map(PciDevice::node).collect::<BTreeSet<_>>();
        let with_drives = known.iter().map(|node| format!("; node {node} has drives"));
        return vec![NUMA.ok(plural(nodes, "node") + &with_drives.collect::<String>())];
    }
    let check_gpu = |gpu: &PciDevice| {
        let mut counts = BTreeMap::new();
        for drive in &drives {
            let distance = match gpu.distance(drive) {
                Distance::Unknown if nodes == 1 => Distance::SameNode,
                distance => distance,
            };
            *counts.entry(distance).or_insert(0) += 1;
        }
        let parts = counts.iter().map(|(distance, &drives)| {
            let location = match distance {
                Distance::SameSwitch => "on its PCIe switch",
                Distance::SameNode => "on its node",
                Distance::Unknown => "on an unknown node",
                Distance::OtherNode => "on another node",
            };
            format!("{} {location}", plural(drives, "drive"))
        });
        let text = format!("GPU {}: {}", gpu.address(), parts.collect::<Vec<_>>().join(", "));
        // All named drives are used, so the farthest counts. With none named, the nearest does.
        let used =
            if required.drives.is_empty() { counts.keys().min() } else { counts.keys().max() };
        match used {
            Some(Distance::OtherNode) => NUMA.warn(
                text + "; bytes cross the link between nodes",
                "use a GPU and drives of one node, or move a card",
            ),
            Some(Distance::Unknown) => {
                NUMA.warn(text, "update the firmware, or give the virtual machine a NUMA layout")
            }
            _ => NUMA.ok(text),
        }
    };
    gpus.iter().map(check_gpu).collect()
}
