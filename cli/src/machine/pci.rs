//! Where drives and GPUs are attached. Everything comes from sysfs, and no device is opened.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};
use tutti_os::sysfs;

use super::sysroot::{SysRoot, numbered_entries};

const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
/// How many RAID and device-mapper layers are followed.
const LAYERS_MAX: u32 = 8;

/// A PCI function's canonical sysfs directory. Its ancestors are the bridges above the function.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PciDevice(PathBuf);

/// How close two devices are, nearest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Distance {
    SameSwitch,
    SameNode,
    Unknown,
    OtherNode,
}

/// A PCIe link's width, and the speed of each lane in GT/s.
pub(crate) struct Link {
    pub(crate) lanes: u32,
    pub(crate) speed: f32,
}

fn is_function(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.matches(':').count() == 2 && name.contains('.') && path.join("vendor").exists()
}

impl PciDevice {
    /// The function that the sysfs entry `path` is, or belongs to.
    pub(crate) fn containing(path: &Path) -> Option<Self> {
        let real = fs::canonicalize(path).ok()?;
        real.ancestors().find(|path| is_function(path)).map(|path| Self(path.into()))
    }

    pub(crate) fn at_address(root: &SysRoot, address: &str) -> Option<Self> {
        Self::containing(&root.path("sys/bus/pci/devices").join(address.to_lowercase()))
    }

    pub(crate) fn address(&self) -> String {
        self.0.file_name().unwrap_or_default().display().to_string()
    }

    /// The device's NUMA node, if the firmware reports one.
    pub(crate) fn node(&self) -> Option<u32> {
        sysfs::read(&self.0, "numa_node").ok()
    }

    /// The negotiated link if `which` is `current`, or the device's best if it is `max`.
    pub(crate) fn link(&self, which: &str) -> Option<Link> {
        let text: String = sysfs::read(&self.0, &format!("{which}_link_speed")).ok()?;
        Some(Link {
            lanes: sysfs::read(&self.0, &format!("{which}_link_width")).ok()?,
            speed: text.split(' ').next()?.parse().ok()?,
        })
    }

    pub(crate) fn distance(&self, other: &Self) -> Distance {
        // A root port has one link, so two devices below the same one have a switch between them.
        let mut bridges = self.0.ancestors().filter(|path| is_function(path));
        match (self.node(), other.node()) {
            _ if bridges.any(|bridge| other.0.starts_with(bridge)) => Distance::SameSwitch,
            (Some(own), Some(theirs)) if own == theirs => Distance::SameNode,
            (Some(_), Some(_)) => Distance::OtherNode,
            _ => Distance::Unknown,
        }
    }
}

/// The number and sysfs directory of each NVMe controller.
pub(crate) fn nvme_controllers(root: &SysRoot) -> Vec<(u32, PathBuf)> {
    numbered_entries(&root.path("sys/class/nvme"), "nvme", "")
}

/// The NVIDIA GPUs on the bus, whether or not they have a driver.
pub(crate) fn gpus(root: &SysRoot) -> Vec<PciDevice> {
    let is_gpu = |function: &&PathBuf| {
        let read = |name| sysfs::read::<String>(function, name).unwrap_or_default();
        read("vendor").starts_with(NVIDIA) && read("class").starts_with(DISPLAY_CLASS)
    };
    let mut functions = sysfs::children(&root.path("sys/bus/pci/devices"));
    functions.sort_unstable();
    functions.iter().filter(is_gpu).filter_map(|path| PciDevice::containing(path)).collect()
}

/// The PCI devices behind a directory or a block device. One may be listed more than once.
pub(crate) fn devices_under_path(root: &SysRoot, path: &Path) -> Vec<PciDevice> {
    let Ok(file) = fs::metadata(path) else { return Vec::new() };
    let number = if file.file_type().is_block_device() { file.rdev() } else { file.dev() };
    let block = root.path(format!("sys/dev/block/{}:{}", major(number), minor(number)));
    devices_under_block(&block, LAYERS_MAX)
}

/// Follows partitions, RAID and device-mapper down to the PCI devices.
fn devices_under_block(block: &Path, layers: u32) -> Vec<PciDevice> {
    if let Some(function) = PciDevice::containing(block) {
        return vec![function];
    }
    let Some(layers) = layers.checked_sub(1) else { return Vec::new() };
    let disk = if block.join("partition").exists() { block.join("..") } else { block.into() };
    // With NVMe multipath a namespace belongs to a subsystem, which links to its controllers.
    let controllers = numbered_entries(&disk.join("device"), "nvme", "").into_iter();
    let below = controllers.map(|(_, path)| path).chain(sysfs::children(&disk.join("slaves")));
    below.flat_map(|device| devices_under_block(&device, layers)).collect()
}
