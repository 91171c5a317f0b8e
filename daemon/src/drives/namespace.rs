//! Reads from sysfs the device nodes and limits of the NVMe namespace at a PCI address.

use std::path::{Path, PathBuf};

use rustix::fs::{Dev, FileType};
use tutti_os::sysfs::{self, children, device_number, parse, read};

use super::system::System;

pub(crate) struct Node {
    pub(crate) path: PathBuf,
    pub(crate) number: Dev,
}

pub(crate) struct Namespace {
    pub(crate) controller: Node,
    pub(crate) block: Node,
    pub(super) partitions: Vec<Dev>,
    pub(crate) block_bytes: u32,
    pub(crate) transfer_bytes_max: u64,
    pub(crate) bar0_bytes: u64,
    pub(crate) queue_depth: u32,
    pub(crate) kernel_queues: u32,
}

pub(super) fn find(system: &dyn System, address: &str, nsid: u32) -> Result<Namespace, String> {
    let function = system.sysfs().join("bus/pci/devices").join(address);
    let (controller, disk) = sysfs::namespace_at(system.sysfs(), address, nsid)?;
    let partitions = children(&disk).into_iter().filter(|part| part.join("partition").exists());
    Ok(Namespace {
        controller: node(system, &controller, FileType::CharacterDevice)?,
        block: node(system, &disk, FileType::BlockDevice)?,
        partitions: partitions.map(|part| device_number(&part)).collect::<Result<_, _>>()?,
        block_bytes: read(&disk, "queue/logical_block_size")?,
        transfer_bytes_max: u64::from(read::<u32>(&disk, "queue/max_hw_sectors_kb")?) << 10,
        bar0_bytes: parse(&function, "resource", bar0_bytes)?,
        // `sqsize` counts from 0, and `queue_count` includes the admin queue.
        queue_depth: u32::from(read::<u16>(&controller, "sqsize")?) + 1,
        kernel_queues: read::<u32>(&controller, "queue_count")?.saturating_sub(1),
    })
}

fn node(system: &dyn System, dir: &Path, kind: FileType) -> Result<Node, String> {
    let (path, number) = (sysfs::node(dir)?, device_number(dir)?);
    let fault = match system.node(&path) {
        Ok(found) if found == (kind, number) => return Ok(Node { path, number }),
        Ok(_) => format!("it is not device {}", sysfs::format_device_number(number)),
        Err(error) => error.to_string(),
    };
    Err(format!("cannot use {}: {fault}; give the daemon the host's /dev", path.display()))
}

/// The first line of `resource` has the first address, the last address and the flags of BAR 0.
fn bar0_bytes(resource: &str) -> Option<u64> {
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let mut words = resource.split_whitespace();
    let (first, last) = (hex(words.next()?)?, hex(words.next()?)?);
    last.checked_sub(first)?.checked_add(1)
}
