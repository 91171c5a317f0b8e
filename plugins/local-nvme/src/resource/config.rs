//! The settings of the `nvme` resource. The effective spec prints the fields in this order.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tutti_drives::DRIVES_MAX;
use tutti_os::sysfs;
use tutti_sdk::Result;
use tutti_sdk::config::{Check, Empty};

const QUEUES_DEFAULT: i32 = 16;

#[derive(Serialize, Deserialize)]
pub(crate) struct Config {
    pub(super) provider: Provider,
    pub(super) allocation: Option<Allocation>,
    config: Option<Empty>,
}

/// The keys of all providers. A tagged enum would lose the YAML paths in errors.
#[derive(Serialize, Deserialize)]
pub(super) struct Provider {
    #[serde(rename = "type")]
    pub(super) kind: ProviderType,
    pub(super) endpoint: Option<String>,
    pub(super) paths: Option<Vec<PathBuf>>,
    pub(super) create: Option<bool>,
    pub(super) read_only: Option<bool>,
    pub(super) pci_addrs: Option<Vec<String>>,
    pub(super) namespace_id: Option<u32>,
    pub(super) claim: Option<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum ProviderType {
    Directory,
    Block,
    NvmeService,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Allocation {
    pub(super) selection: Option<Selection>,
    pub(super) device_ids: Option<Vec<i32>>,
    queues_per_controller: Option<i32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Selection {
    Allowed,
    Explicit,
    Striped,
}

fn required<T>(value: Option<T>, check: &Check, parent: &str, key: &str) -> Result<T> {
    value.ok_or_else(|| check.invalid(parent, format!("missing key `{key}`; add it")))
}

/// Fails if `key` is `present`, as it belongs to the provider type `owner`.
fn forbid(present: bool, check: &Check, key: &str, owner: &str) -> Result<()> {
    if !present {
        return Ok(());
    }
    let fault = format!("unknown key `{key}`; remove it, or set `type` to `{owner}`");
    Err(check.invalid("provider", fault))
}

fn check_count(drives: usize, check: &Check, key: &str) -> Result<()> {
    if drives <= DRIVES_MAX as usize {
        return Ok(());
    }
    Err(check.invalid(key, format!("has {drives} drives; list at most {DRIVES_MAX}")))
}

fn check_paths(paths: &mut [PathBuf], what: &str, check: &Check) -> Result<usize> {
    if paths.is_empty() {
        return Err(check.invalid("provider.paths", format!("is empty; list a {what} per drive")));
    }
    check_count(paths.len(), check, "provider.paths")?;
    let mut seen = HashMap::new();
    for (index, path) in paths.iter_mut().enumerate() {
        let key = format!("provider.paths[{index}]");
        if path.as_os_str().is_empty() || path.as_os_str().as_encoded_bytes().contains(&0) {
            return Err(
                check.invalid(&key, format!("is empty or has a NUL; write a {what}'s path"))
            );
        }
        *path = check.absolute(&key, path)?.components().collect();
        if let Some(first) = seen.insert(path.clone(), index) {
            let fault = format!("repeats `paths[{first}]`; give each drive its own {what}");
            return Err(check.invalid(&key, fault));
        }
    }
    Ok(paths.len())
}

fn check_addresses(addresses: &mut [String], check: &Check) -> Result<usize> {
    if addresses.is_empty() {
        return Err(check.invalid("provider.pci_addrs", "is empty; list an address per drive"));
    }
    check_count(addresses.len(), check, "provider.pci_addrs")?;
    let mut seen = HashMap::new();
    for (index, address) in addresses.iter_mut().enumerate() {
        let key = format!("provider.pci_addrs[{index}]");
        *address = sysfs::pci_address(address.trim()).ok_or_else(|| {
            check.invalid(&key, "is no PCI address; write it as `lspci -D` does: 0000:3b:00.0")
        })?;
        if let Some(first) = seen.insert(address.clone(), index) {
            return Err(
                check.invalid(&key, format!("repeats `pci_addrs[{first}]`; list each once"))
            );
        }
    }
    Ok(addresses.len())
}

#[cfg(feature = "daemon")]
fn check_endpoint(text: &mut String, check: &Check) -> Result<()> {
    use tutti_daemon_protocol::Endpoint;
    match text.parse::<Endpoint>() {
        Err(error) => return Err(check.invalid("provider.endpoint", error.message())),
        Ok(Endpoint::Unix(path)) if path.is_relative() => {
            *text = Endpoint::Unix(check.absolute("provider.endpoint", &path)?).to_string();
        }
        Ok(_) => {}
    }
    Ok(())
}

#[cfg(not(feature = "daemon"))]
fn check_endpoint(_: &mut String, check: &Check) -> Result<()> {
    let fault = "this build leaves out the daemon's client; build without `--no-default-features`";
    Err(check.invalid("provider.type", fault))
}

impl Config {
    /// Validates the settings, fills in defaults, and reports the number of drives.
    pub(super) fn check(&mut self, check: &mut Check) -> Result<()> {
        let Provider { kind, pci_addrs, namespace_id, claim, .. } = &self.provider;
        for (key, present) in [
            ("pci_addrs", pci_addrs.is_some()),
            ("namespace_id", namespace_id.is_some()),
            ("claim", claim.is_some()),
        ] {
            forbid(present && *kind != ProviderType::Block, check, key, "block")?;
        }
        let is_read_only = self.provider.read_only.is_some();
        forbid(is_read_only && *kind != ProviderType::Directory, check, "read_only", "directory")?;
        let drives = match self.provider.kind {
            ProviderType::Block => self.check_block(check)?,
            ProviderType::Directory => self.check_directory(check)?,
            ProviderType::NvmeService => self.check_service(check)?,
        };
        check.set_slices(drives as u32);
        if self.queues() < 1 {
            let fault = format!("is {}; write a number from 1 to {}", self.queues(), i32::MAX);
            return Err(check.invalid("allocation.queues_per_controller", fault));
        }
        Ok(())
    }

    pub(super) fn queues(&self) -> i32 {
        let asked = self.allocation.as_ref().and_then(|asked| asked.queues_per_controller);
        asked.unwrap_or(QUEUES_DEFAULT)
    }

    fn check_directory(&mut self, check: &mut Check) -> Result<usize> {
        self.check_unleased(check)?;
        if *self.provider.create.get_or_insert(false)
            & *self.provider.read_only.get_or_insert(false)
        {
            return Err(check.invalid("provider.create", "cannot go with `read_only`; remove one"));
        }
        let paths = required(self.provider.paths.as_mut(), check, "provider", "paths")?;
        check_paths(paths, "directory", check)
    }

    fn check_block(&mut self, check: &mut Check) -> Result<usize> {
        self.check_unleased(check)?;
        let Provider { paths, create, pci_addrs, namespace_id, .. } = &mut self.provider;
        forbid(create.is_some(), check, "create", "directory")?;
        match (paths, pci_addrs, *namespace_id) {
            (Some(paths), None, None) => check_paths(paths, "device", check),
            (Some(_), None, Some(_)) => Err(check
                .invalid("provider.namespace_id", "goes with `pci_addrs`, not `paths`; remove it")),
            (None, Some(_), Some(0)) => {
                Err(check.invalid("provider.namespace_id", "is 0; namespaces count from 1"))
            }
            (None, Some(addresses), _) => {
                namespace_id.get_or_insert(1);
                check_addresses(addresses, check)
            }
            _ => Err(check.invalid("provider", "write exactly one of `paths` and `pci_addrs`")),
        }
    }

    /// The rules that the `directory` and `block` providers share.
    fn check_unleased(&mut self, check: &mut Check) -> Result<()> {
        forbid(self.provider.endpoint.is_some(), check, "endpoint", "nvme-service")?;
        let allocation = self.allocation.get_or_insert_default();
        allocation.queues_per_controller.get_or_insert(QUEUES_DEFAULT);
        for (key, present) in [
            ("allocation.selection", allocation.selection.is_some()),
            ("allocation.device_ids", allocation.device_ids.is_some()),
        ] {
            if present {
                check.note(key, "has no effect, as `provider` lists the drives");
            }
        }
        Ok(())
    }

    fn check_service(&mut self, check: &Check) -> Result<usize> {
        let Provider { endpoint, paths, create, .. } = &mut self.provider;
        forbid(paths.is_some(), check, "paths", "directory")?;
        forbid(create.is_some(), check, "create", "directory")?;
        let text = required(endpoint.as_mut(), check, "provider", "endpoint")?;
        check_endpoint(text, check)?;
        let allocation = required(self.allocation.as_mut(), check, "", "allocation")?;
        if !check.is_from_yaml() {
            allocation.selection.get_or_insert(Selection::Allowed);
        }
        let selection = required(allocation.selection, check, "allocation", "selection")?;
        required(allocation.queues_per_controller, check, "allocation", "queues_per_controller")?;
        let ids = allocation.device_ids.get_or_insert_default();
        check_count(ids.len(), check, "allocation.device_ids")?;
        let mut seen = HashSet::new();
        for (index, &id) in ids.iter().enumerate() {
            let fault = match id {
                ..0 => format!("is {id}; write a device id of 0 or more"),
                _ if !seen.insert(id) => format!("repeats device {id}; list each device once"),
                _ => continue,
            };
            return Err(check.invalid(&format!("allocation.device_ids[{index}]"), fault));
        }
        let rule = match (selection, ids.len()) {
            (Selection::Allowed, 0) | (Selection::Explicit, 1) => return Ok(1),
            (Selection::Striped, drives @ 2..) => return Ok(drives),
            (Selection::Allowed, _) => "`allowed` takes none",
            (Selection::Explicit, _) => "`explicit` takes exactly one",
            (Selection::Striped, _) => "`striped` takes two or more",
        };
        let fault = format!("has {} ids, but {rule}; change the list or `selection`", ids.len());
        Err(check.invalid("allocation.device_ids", fault))
    }
}
