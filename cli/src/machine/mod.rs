//! Reads the machine's hardware from sysfs and procfs. Every file is found through a `SysRoot`.

pub(crate) mod huge_pages;
pub(crate) mod pci;
pub(crate) mod poll_queues;
pub(crate) mod requirements;

pub(crate) use tutti_cli_common::{memory, sysroot, topology};
