//! Where drives and GPUs are attached. Everything comes from sysfs, and no device is opened.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

use super::tree::{Tree, entries, numbered, value};

const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
/// How many RAID and device-mapper layers are followed.
const LAYERS_MAX: u32 = 8;

/// A PCI function, as its real directory, whose ancestors are the bridges above it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pci(PathBuf);

/// What lies between two devices, nearest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Distance {
    Switch,
    Node,
    Unknown,
    OtherNode,
}

/// A PCIe link: its lanes, and each one's GT/s.
pub(super) struct Link {
    pub(super) lanes: u32,
    pub(super) rate: f32,
}

fn is_function(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.matches(':').count() == 2 && name.contains('.') && path.join("vendor").exists()
}

impl Pci {
    /// The function that the sysfs entry `path` is, or belongs to.
    pub(super) fn above(path: &Path) -> Option<Self> {
        let real = fs::canonicalize(path).ok()?;
        real.ancestors().find(|path| is_function(path)).map(|path| Self(path.into()))
    }

    pub(super) fn at(tree: &Tree, address: &str) -> Option<Self> {
        Self::above(&tree.path("sys/bus/pci/devices").join(address.to_lowercase()))
    }

    pub(super) fn address(&self) -> String {
        self.0.file_name().unwrap_or_default().display().to_string()
    }

    /// `None` where the firmware does not say.
    pub(super) fn node(&self) -> Option<u32> {
        value(self.0.join("numa_node"))
    }

    /// The link as it is (`current`), or as the device could have it (`max`).
    pub(super) fn link(&self, which: &str) -> Option<Link> {
        let speed: String = value(self.0.join(format!("{which}_link_speed")))?;
        Some(Link {
            lanes: value(self.0.join(format!("{which}_link_width")))?,
            rate: speed.split(' ').next()?.parse().ok()?,
        })
    }

    pub(super) fn distance(&self, other: &Self) -> Distance {
        // A root port has one link, so two devices below the same one have a switch between them.
        let mut bridges = self.0.ancestors().filter(|path| is_function(path));
        match (self.node(), other.node()) {
            _ if bridges.any(|bridge| other.0.starts_with(bridge)) => Distance::Switch,
            (Some(own), Some(theirs)) if own == theirs => Distance::Node,
            (Some(_), Some(_)) => Distance::OtherNode,
            _ => Distance::Unknown,
        }
    }
}

/// The NVMe controllers' directories, by number.
pub(super) fn controllers(tree: &Tree) -> Vec<(u32, PathBuf)> {
    numbered(&tree.path("sys/class/nvme"), "nvme", "")
}

/// The NVIDIA GPUs on the bus, whether or not they have a driver.
pub(super) fn gpus(tree: &Tree) -> Vec<Pci> {
    let starts = |path: PathBuf, text| value(path).is_some_and(|is: String| is.starts_with(text));
    let functions = entries(&tree.path("sys/bus/pci/devices")).into_iter();
    functions
        .filter(|at| starts(at.join("vendor"), NVIDIA) && starts(at.join("class"), DISPLAY_CLASS))
        .filter_map(|at| Pci::above(&at))
        .collect()
}

/// The PCI devices that store a directory or a block device.
pub(super) fn under(tree: &Tree, path: &Path) -> Vec<Pci> {
    let Ok(status) = fs::metadata(path) else { return Vec::new() };
    let number = if status.file_type().is_block_device() { status.rdev() } else { status.dev() };
    let block = tree.path(format!("sys/dev/block/{}:{}", major(number), minor(number)));
    let mut found = backing(&block, LAYERS_MAX);
    found.sort();
    found.dedup();
    found
}

fn backing(block: &Path, layers: u32) -> Vec<Pci> {
    if let Some(function) = Pci::above(block) {
        return vec![function];
    }
    let Some(layers) = layers.checked_sub(1) else { return Vec::new() };
    let disk = if block.join("partition").exists() { block.join("..") } else { block.into() };
    // With NVMe multipath a namespace belongs to a subsystem, which links to its controllers.
    let controllers = numbered(&disk.join("device"), "nvme", "").into_iter().map(|entry| entry.1);
    let below = entries(&disk.join("slaves")).into_iter().chain(controllers);
    below.flat_map(|device| backing(&device, layers)).collect()
}
