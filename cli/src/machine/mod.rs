//! Reads the machine's hardware from sysfs and procfs. Start with `sysroot.rs`, through which every
//! file is found.

pub(crate) mod huge_pages;
pub(crate) mod memory;
pub(crate) mod pci;
pub(crate) mod requirements;
pub(crate) mod sysroot;
pub(crate) mod topology;
