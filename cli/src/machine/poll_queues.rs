//! The NVMe driver's poll queues, which end commands with no interrupt.

use std::path::Path;

use tutti_os::sysfs;

use super::sysroot::SysRoot;

/// The driver reads its parameter only when it sets a controller up.
pub(crate) const REMEDY: &str = "boot with `nvme.poll_queues=4`, or one for each I/O thread";

/// How many poll queues the driver asks of each controller, or `None` if it is not loaded.
pub(crate) fn configured(root: &SysRoot) -> Option<u32> {
    root.read("sys/module/nvme/parameters/poll_queues")
}

/// Whether the namespaces of the controller with this sysfs directory can be polled.
pub(crate) fn are_on(controller: &Path) -> bool {
    sysfs::children(controller).iter().any(|disk| sysfs::has_poll_queues(disk))
}
