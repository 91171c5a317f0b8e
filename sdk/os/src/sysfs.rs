//! Finds drives in sysfs. The kernel numbers NVMe controllers and namespaces in the order in which
//! they respond, so a name such as `nvme0n1` can change at each boot. These functions therefore
//! follow links, and never choose a drive by name. Each error is a message for the user.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::fs::{Dev, major, makedev, minor};

/// The unit of sizes in sysfs, whatever the drive's block size is.
pub const SECTOR_BYTES: u64 = 512;

/// `text` in the form that sysfs uses, such as `0000:3b:00.0`, if it is a PCI address.
pub fn pci_address(text: &str) -> Option<String> {
    let part = |digits: &str, max| {
        let is_hex = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        u32::from_str_radix(digits, 16).ok().filter(|&value| is_hex && value <= max)
    };
    let (domain, rest) = text.split_once(':')?;
    let (bus, rest) = rest.split_once(':')?;
    let (device, function) = rest.split_once('.')?;
    let (domain, bus) = (part(domain, 0xffff)?, part(bus, 0xff)?);
    Some(format!("{domain:04x}:{bus:02x}:{:02x}.{:x}", part(device, 0x1f)?, part(function, 7)?))
}

/// The sysfs directories of the controller at a PCI `address`, and of its namespace `nsid`.
pub fn namespace_at(sysfs: &Path, address: &str, nsid: u32) -> Result<(PathBuf, PathBuf), String> {
    let function = sysfs.join("bus/pci/devices").join(address);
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
    match namespace_disk(sysfs, &controller, nsid) {
        Some(disk) => Ok((controller, disk)),
        None => Err(format!("{address} has no namespace {nsid}; check `namespace_id`")),
    }
}

/// The block device of a namespace. With native multipath, the controller has only a hidden path
/// to it, and the usable device is under the subsystem that links to the controller.
fn namespace_disk(sysfs: &Path, controller: &Path, nsid: u32) -> Option<PathBuf> {
    let real = fs::canonicalize(controller).ok()?;
    let is_ours = |link: &PathBuf| fs::canonicalize(link).is_ok_and(|target| target == real);
    let subsystems = children(&sysfs.join("class/nvme-subsystem"));
    let members = subsystems.iter().map(|subsystem| children(subsystem));
    let siblings = members.filter(|members| members.iter().any(is_ours)).flatten();
    let mut candidates = children(controller).into_iter().chain(siblings);
    candidates.find(|disk| read(disk, "nsid") == Ok(nsid) && read(disk, "hidden") != Ok(1))
}

/// The sysfs directory of the block device with this device number.
pub fn block_device(number: Dev) -> Option<PathBuf> {
    fs::canonicalize(format!("/sys/dev/block/{}", format_device_number(number))).ok()
}

/// The sysfs directory of the whole disk: `device` itself, or its parent if it is a partition.
pub fn disk_of(device: &Path) -> &Path {
    device.parent().filter(|_| device.join("partition").exists()).unwrap_or(device)
}

/// Whether the driver of the disk with this sysfs directory can end commands with no interrupt.
pub fn has_poll_queues(disk: &Path) -> bool {
    read(disk, "queue/io_poll") == Ok(1)
}

/// The `/dev` path of the device whose sysfs directory is `dir`.
pub fn node(dir: &Path) -> Result<PathBuf, String> {
    parse(dir, "uevent", |text| {
        Some(Path::new("/dev").join(text.lines().find_map(|line| line.strip_prefix("DEVNAME="))?))
    })
}

/// The device number of the device whose sysfs directory is `dir`.
pub fn device_number(dir: &Path) -> Result<Dev, String> {
    parse(dir, "dev", |text| {
        let (major, minor) = text.split_once(':')?;
        Some(makedev(major.parse().ok()?, minor.parse().ok()?))
    })
}

/// Formats a device number as `MAJOR:MINOR`.
pub fn format_device_number(number: Dev) -> String {
    format!("{}:{}", major(number), minor(number))
}

/// The entries of `dir`, or none if it cannot be read.
pub fn children(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Reads the attribute file `name` in `dir`.
pub fn read<T: FromStr>(dir: &Path, name: &str) -> Result<T, String> {
    parse(dir, name, |text| text.parse().ok())
}

/// As [`read`], with a parser of the caller's own.
pub fn parse<T>(dir: &Path, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, String> {
    let path = dir.join(name);
    let text = fs::read_to_string(&path).map_err(|error| error.to_string());
    text.and_then(|text| parse(text.trim()).ok_or("its content is unexpected".into()))
        .map_err(|cause| format!("cannot read {}: {cause}; check the kernel log", path.display()))
}
