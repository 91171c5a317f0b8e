//! From a PCI address to its namespace, by following sysfs. The kernel numbers controllers and
//! namespaces in the order that they answer, so no name is ever derived from another.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::fs::{Dev, FileType};

use super::Machine;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) path: PathBuf,
    pub(crate) number: Dev,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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

pub(super) fn find(machine: &dyn Machine, address: &str, nsid: u32) -> Result<Namespace, String> {
    let function = machine.sysfs().join("bus/pci/devices").join(address);
    if !function.exists() {
        return Err(format!("no PCI device is at {address}; check `pci_addr` with `lspci -D`"));
    }
    let Some(controller) = children(&function.join("nvme")).pop() else {
        let link = fs::read_link(function.join("driver")).unwrap_or_default();
        let driver = link.file_name().unwrap_or("none".as_ref()).display();
        return Err(format!(
            "{address} is not run by the kernel's NVMe driver (its driver is {driver}); check \
             `pci_addr`, or bind it to `nvme`"
        ));
    };
    let state: String = read(&controller, "state")?;
    if state != "live" {
        return Err(format!("the controller at {address} is {state}; check the kernel log"));
    }
    let Some(disk) = disk(machine.sysfs(), &controller, nsid) else {
        return Err(format!("{address} has no namespace {nsid}; check `namespace_id`"));
    };
    let partitions = children(&disk).into_iter().filter(|part| part.join("partition").exists());
    Ok(Namespace {
        controller: node(machine, &controller, FileType::CharacterDevice)?,
        block: node(machine, &disk, FileType::BlockDevice)?,
        partitions: partitions.map(|part| number(&part)).collect::<Result<_, _>>()?,
        block_bytes: read(&disk, "queue/logical_block_size")?,
        transfer_bytes_max: u64::from(read::<u32>(&disk, "queue/max_hw_sectors_kb")?) << 10,
        bar0_bytes: parse(&function, "resource", bar0_bytes)?,
        // `sqsize` counts from 0, and `queue_count` includes the admin queue.
        queue_depth: u32::from(read::<u16>(&controller, "sqsize")?) + 1,
        kernel_queues: read::<u32>(&controller, "queue_count")?.saturating_sub(1),
    })
}

/// The block device of a namespace. With native multipath, the controller has only a hidden path
/// to it, and the usable device is under the subsystem that links to the controller.
fn disk(sysfs: &Path, controller: &Path, nsid: u32) -> Option<PathBuf> {
    let real = fs::canonicalize(controller).ok()?;
    let is_ours = |link: &PathBuf| fs::canonicalize(link).is_ok_and(|target| target == real);
    let subsystems = children(&sysfs.join("class/nvme-subsystem"));
    let members = subsystems.iter().map(|subsystem| children(subsystem));
    let siblings = members.filter(|members| members.iter().any(is_ours)).flatten();
    let mut candidates = children(controller).into_iter().chain(siblings);
    candidates.find(|disk| read(disk, "nsid") == Ok(nsid) && read(disk, "hidden") != Ok(1))
}

fn node(machine: &dyn Machine, dir: &Path, kind: FileType) -> Result<Node, String> {
    let path = parse(dir, "uevent", |text| {
        Some(Path::new("/dev").join(text.lines().find_map(|line| line.strip_prefix("DEVNAME="))?))
    })?;
    let number = number(dir)?;
    let fault = match machine.node(&path) {
        Ok(found) if found == (kind, number) => return Ok(Node { path, number }),
        Ok(_) => format!("it is not device {}", spell(number)),
        Err(error) => error.to_string(),
    };
    Err(format!("cannot use {}: {fault}; give the daemon the host's /dev", path.display()))
}

pub(super) fn spell(number: Dev) -> String {
    format!("{}:{}", rustix::fs::major(number), rustix::fs::minor(number))
}

fn number(dir: &Path) -> Result<Dev, String> {
    parse(dir, "dev", |text| {
        let (major, minor) = text.split_once(':')?;
        Some(rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?))
    })
}

/// The first line of `resource` has the first address, the last address and the flags of BAR 0.
fn bar0_bytes(resource: &str) -> Option<u64> {
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let mut words = resource.split_whitespace();
    let (first, last) = (hex(words.next()?)?, hex(words.next()?)?);
    last.checked_sub(first)?.checked_add(1)
}

fn children(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn read<T: FromStr>(dir: &Path, name: &str) -> Result<T, String> {
    parse(dir, name, |text| text.parse().ok())
}

fn parse<T>(dir: &Path, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, String> {
    let path = dir.join(name);
    let text = fs::read_to_string(&path).map_err(|error| error.to_string());
    text.and_then(|text| parse(text.trim()).ok_or("its content is unexpected".into()))
        .map_err(|fault| format!("cannot read {}: {fault}; check the kernel log", path.display()))
}
