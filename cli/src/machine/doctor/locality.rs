//! Where the CPUs, drives and GPUs are, and how far apart.

use std::collections::BTreeMap;
use std::path::Path;

use tutti::CpuList;

use super::finding::{Check, Finding};
use crate::machine::devices::{self, Distance, Link, Pci};
use crate::machine::needs::Needs;
use crate::machine::topology::{Topology, count};
use crate::machine::tree::{Tree, value};

const PCIE: Check = Check("pcie");
const NUMA: Check = Check("numa");

pub(super) fn cpus(tree: &Tree, needs: &Needs) -> Finding {
    let (check, file) = (Check("cpus"), "sys/devices/system/cpu/online");
    let (Ok(machine), Some(online)) = (Topology::read(tree), value::<CpuList>(tree.path(file)))
    else {
        return check.unreadable(file);
    };
    let placed: CpuList = needs.cpus.join(",").parse().unwrap_or_default();
    let absent: CpuList = placed.iter().filter(|&cpu| !online.contains(cpu)).collect();
    if absent.is_empty() {
        return check.ok(machine.summary());
    }
    let cause = format!("`placement` names CPUs {absent}, and only {online} are online");
    check.fail(cause, "replace it with what `tutti plan` prints here")
}

/// A finding for each NVMe controller and each GPU.
pub(super) fn devices(tree: &Tree) -> Vec<Finding> {
    let controllers = devices::controllers(tree);
    let mut findings: Vec<_> = controllers.iter().map(|(n, path)| controller(*n, path)).collect();
    if findings.is_empty() {
        let remedy = "if one is fitted, bind it to the kernel's `nvme` driver";
        findings.push(PCIE.skip("there is no NVMe controller", remedy));
    }
    // An idle GPU slows its link to save power, so only its width means anything.
    findings.extend(devices::gpus(tree).iter().map(|gpu| attachment("GPU", gpu, false)));
    findings
}

fn controller(number: u32, path: &Path) -> Finding {
    let text = |name| value::<String>(path.join(name));
    let name = format!("nvme{number} ({})", text("model").unwrap_or("unknown model".into()));
    match (text("state"), Pci::above(path)) {
        (Some(state), _) if state != "live" => PCIE.warn(
            format!("{name} is in the state `{state}`"),
            "look for its errors in `dmesg`, and check its cable or network",
        ),
        (_, Some(device)) => attachment(&name, &device, true),
        (_, None) => {
            PCIE.ok(format!("{name} is remote, by {}", text("transport").unwrap_or_default()))
        }
    }
}

fn attachment(name: &str, device: &Pci, judge_rate: bool) -> Finding {
    let node = device.node().map(|node| format!(", node {node}")).unwrap_or_default();
    let place = format!("{name} at {}{node}", device.address());
    let show = |Link { lanes, rate }| format!("{rate} GT/s x{lanes}");
    match device.link("current").zip(device.link("max")) {
        None => PCIE.ok(place),
        Some((now, best)) if now.lanes < best.lanes || (judge_rate && now.rate < best.rate) => PCIE
            .warn(
                format!("{place}: its link runs at {}, and could at {}", show(now), show(best)),
                "reseat it, move it to a faster slot, or check the slot's bifurcation in the BIOS",
            ),
        Some((now, _)) => PCIE.ok(format!("{place}: {}", show(now))),
    }
}

/// How far the drives are from the config's GPU or, failing that, from each GPU.
pub(super) fn distances(tree: &Tree, needs: &Needs) -> Vec<Finding> {
    let drives = needs.drive_devices(tree);
    let gpus = needs.gpu_device(tree).map_or_else(|| devices::gpus(tree), |gpu| vec![gpu]);
    let nodes = tree.nodes().len().max(1);
    if drives.is_empty() || gpus.is_empty() {
        let known = drives.iter().filter_map(Pci::node).collect::<std::collections::BTreeSet<_>>();
        let homes = known.iter().map(|node| format!("; node {node} has drives"));
        return vec![NUMA.ok(count(nodes, "node") + &homes.collect::<String>())];
    }
    let judge = |gpu: &Pci| {
        let mut tally = BTreeMap::new();
        for drive in &drives {
            let distance = match gpu.distance(drive) {
                Distance::Unknown if nodes == 1 => Distance::Node,
                distance => distance,
            };
            *tally.entry(distance).or_insert(0) += 1;
        }
        let parts = tally.iter().map(|(distance, &drives)| {
            let place = match distance {
                Distance::Switch => "on its PCIe switch",
                Distance::Node => "on its node",
                Distance::Unknown => "on an unknown node",
                Distance::OtherNode => "on another node",
            };
            format!("{} {place}", count(drives, "drive"))
        });
        let text = format!("GPU {}: {}", gpu.address(), parts.collect::<Vec<_>>().join(", "));
        // Drives that were named are all used. Of the machine's, the nearest can be chosen.
        let used = if needs.drives.is_empty() { tally.keys().min() } else { tally.keys().max() };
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
    gpus.iter().map(judge).collect()
}
