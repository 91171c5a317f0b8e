//! The drives, GPU, CPUs and I/O engines that a config requires.

use std::path::PathBuf;

use serde_json::{Value, json};
use tutti::EffectiveSpec;

use super::pci::{self, PciDevice};
use super::sysroot::SysRoot;

#[derive(Default)]
pub(crate) struct Requirements {
    pub(crate) drives: Vec<Drive>,
    /// The raw drives that the config names by PCI address.
    pci_addresses: Vec<String>,
    /// The daemons' endpoints.
    pub(crate) daemons: Vec<String>,
    /// The GPU's `accel_id`.
    pub(crate) gpu: Option<usize>,
    /// Whether some datapath's `io_engine` cannot work without io_uring.
    pub(crate) io_uring: bool,
    pub(crate) cufile: bool,
    /// Whether it has raw drives or passthrough, which use poll queues.
    pub(crate) can_poll: bool,
    /// The CPU lists under `placement`.
    pub(crate) cpus: Vec<String>,
}

/// A directory or a block device.
pub(crate) struct Drive {
    pub(crate) path: PathBuf,
    /// Whether the runtime creates the directory if it is missing.
    pub(crate) create: bool,
    pub(crate) passthrough: bool,
}

/// Whether `resource`, a key such as `storage.resources[0]`, is used with the passthrough engine.
fn uses_passthrough(fields: &Value, resource: &str) -> bool {
    let field = |entry: &str, key: &str| &fields[format!("{entry}.{key}")];
    let entries = |group: &'static str| {
        let all = (0..).map(move |index| format!("storage.{group}[{index}]"));
        all.take_while(|entry| !field(entry, "id").is_null())
    };
    let mut datapaths = entries("datapaths");
    entries("backends")
        .find(|backend| field(backend, "resource") == field(resource, "id"))
        .and_then(|backend| datapaths.find(|one| field(one, "id") == field(&backend, "datapath")))
        .is_some_and(|datapath| field(&datapath, "config.io_engine") == "passthrough")
}

impl Requirements {
    pub(crate) fn of(spec: &EffectiveSpec) -> Self {
        let mut required = Self { gpu: spec.accel_id().try_into().ok(), ..Self::default() };
        // The spec serializes as a flat map, with keys such as `storage.resources[0].id`.
        let fields = json!(spec);
        for (key, value) in fields.as_object().into_iter().flatten() {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let mut texts = values.iter().filter_map(Value::as_str);
            if let Some(resource) = key.strip_suffix(".provider.paths") {
                let create = fields[format!("{resource}.provider.create")] == true;
                let passthrough = uses_passthrough(&fields, resource);
                let drive = |path: &str| Drive { path: path.into(), create, passthrough };
                required.drives.extend(texts.map(drive));
            } else if key.ends_with(".provider.pci_addrs") {
                required.pci_addresses.extend(texts.map(String::from));
            } else if key.ends_with(".provider.endpoint") {
                required.daemons.extend(texts.map(String::from));
            } else if key.ends_with(".provider.type") {
                required.can_poll |= value == "block";
            } else if key.ends_with(".config.io_engine") {
                required.can_poll |= value == "passthrough";
                required.io_uring |= texts.any(|name| matches!(name, "io_uring" | "passthrough"));
                required.cufile |= value == "cufile";
            } else if key.starts_with("placement.") {
                required.cpus.extend(texts.map(String::from));
            }
        }
        required.daemons.sort_unstable();
        required.daemons.dedup();
        required
    }

    /// The PCI devices behind the config's drives or, if it names none, every NVMe controller.
    pub(crate) fn drive_devices(&self, root: &SysRoot) -> Vec<PciDevice> {
        let by_address = self.pci_addresses.iter().filter_map(|at| PciDevice::at_address(root, at));
        let by_path = self.drives.iter().flat_map(|one| pci::devices_under_path(root, &one.path));
        let mut devices: Vec<_> = by_address.chain(by_path).collect();
        if self.drives.is_empty() && self.pci_addresses.is_empty() {
            let controllers = pci::nvme_controllers(root);
            devices.extend(controllers.iter().filter_map(|(_, path)| PciDevice::containing(path)));
        }
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    /// The config's GPU. This asks CUDA, since sysfs cannot map an `accel_id` to a PCI address.
    pub(crate) fn gpu_device(&self, root: &SysRoot) -> Option<PciDevice> {
        let id = self.gpu?;
        PciDevice::at_address(root, &tutti::accelerators().ok()?.get(id)?.pci_address)
    }
}
