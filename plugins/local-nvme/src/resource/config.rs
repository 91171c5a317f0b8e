//! The settings of the `nvme` resource. The effective spec prints the fields in this order.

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

/// The earlier entry of `list` that the one at `index` repeats.
fn repeated<T: PartialEq>(list: &[T], index: usize) -> Option<usize> {
    list[..index].iter().position(|earlier| *earlier == list[index])
}

fn check_paths(paths: &mut [PathBuf], what: &str, check: &Check) -> Result<usize> {
    if paths.is_empty() {
        return Err(check.invalid("provider.paths", format!("is empty; list a {what} per drive")));
    }
    check_count(paths.len(), check, "provider.paths")?;
    for index in 0..paths.len() {
        let path = &mut paths[index];
        let key = format!("provider.paths[{index}]");
        if path.as_os_str().is_empty() || path.as_os_str().as_encoded_bytes().contains(&0) {
            let fault = format!("is empty or has a NUL; write a {what}'s path");
            return Err(check.invalid(&key, fault));
        }
        *path = check.absolute(&key, path)?.components().collect();
        if let Some(first) = repeated(paths, index) {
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
    for index in 0..addresses.len() {
        let key = format!("provider.pci_addrs[{index}]");
        addresses[index] = sysfs::pci_address(addresses[index].trim()).ok_or_else(|| {
            check.invalid(&key, "is no PCI address; write it as `lspci -D` does: 0000:3b:00.0")
        })?;
        if let Some(first) = repeated(addresses, index) {
            let fault = format!("repeats `pci_addrs[{first}]`; list each once");
            return Err(check.invalid(&key, fault));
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
        use ProviderType::{Block, Directory, NvmeService};
        let Provider { kind, pci_addrs, namespace_id, claim, read_only, .. } = &self.provider;
        forbid(pci_addrs.is_some() && *kind != Block, check, "pci_addrs", "block")?;
        forbid(namespace_id.is_some() && *kind != Block, check, "namespace_id", "block")?;
        forbid(claim.is_some() && *kind != Block, check, "claim", "block")?;
        forbid(read_only.is_some() && *kind != Directory, check, "read_only", "directory")?;
        let drives = match self.provider.kind {
            Block => self.check_block(check)?,
            Directory => self.check_directory(check)?,
            NvmeService => self.check_service(check)?,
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

        for (index, &id) in ids.iter().enumerate() {
            let fault = match id {
                ..0 => format!("is {id}; write a device id of 0 or more"),
                _ if ids[..index].contains(&id) => {
                    format!("repeats device {id}; list each device once")
                }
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
