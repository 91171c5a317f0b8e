//! Reads and validates the config file. Each error starts with the YAML path of the bad value.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tutti_daemon_protocol::Endpoint;
use tutti_sdk::config::parse_directory;
use tutti_sdk::{Code, Error, Result};

use super::schema::{CANONICAL, KeyNames, LEGACY, Nvme, Root};
use super::{Config, DRIVES_MAX, DriveConfig, Source};

const STATE_FILE_DEFAULT: &str = ".tutti-leases";
const ACCELERATORS_MAX: usize = 256;
/// The most I/O queues that an NVMe controller can have.
const QUEUE_CAPACITY_MAX: u32 = 65_535;

impl Config {
    /// Reads a YAML file. Its relative paths start at the file's directory or, for a pipe, at the
    /// working directory. Every failure is [`Code::InvalidArgument`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (document, dir) = tutti_yaml::read_file(path.as_ref())?;
        // Canonical, because a restart matches drives by path, however the config file was named.
        let dir = Path::new(".").join(dir.unwrap_or(".".as_ref())).canonicalize().map_err(|e| {
            Code::InvalidArgument
                .error(Error::io("cannot find the config's directory", &e).message())
        })?;
        validate(tutti_sdk::config::parse("", &document)?, &dir)
    }
}

/// An error about `field`, a YAML path such as `nvmes[0].pci_addr`.
fn invalid<T>(field: impl Display, fault: impl Display) -> Result<T> {
    Err(Code::InvalidArgument.error(format!("{field}: {fault}")))
}

fn positive(field: &str, value: Option<u32>, default: u32) -> Result<u32> {
    match value.unwrap_or(default) {
        0 => invalid(field, format!("must be above 0; raise it, or remove it to get {default}")),
        value => Ok(value),
    }
}

struct Validator<'a> {
    dir: &'a Path,
    keys: KeyNames,
    /// Each path and PCI address seen so far, with its YAML path, to refuse repeats.
    taken: HashMap<PathBuf, String>,
    view_roots: BTreeMap<i32, PathBuf>,
    notes: Vec<String>,
}

pub(super) fn validate(root: Root, dir: &Path) -> Result<Config> {
    let mut notes = Vec::new();
    let (keys, accelerators): (_, Vec<_>) = match (root.accelerators, root.gpus) {
        (Some(list), None) => {
            (CANONICAL, list.into_iter().map(|one| (one.accel_id, one.view_root)).collect())
        }
        (None, Some(list)) => {
            notes.push("gpus: this spelling is deprecated; move to `accelerators`".into());
            (LEGACY, list.into_iter().map(|one| (one.id, one.mount_path)).collect())
        }
        (None, None) => return invalid("root", "missing key `accelerators`; add it"),
        _ => return invalid("root", "has both `accelerators` and the legacy `gpus`; keep one"),
    };
    let mut validator =
        Validator { dir, keys, taken: HashMap::new(), view_roots: BTreeMap::new(), notes };
    validator.accelerators(&accelerators)?;
    let drives = validator.drives(root.nvmes)?;

    let pool = root.queue_pool.unwrap_or_default();
    let queues_default = positive("queue_pool.default_per_client", pool.default_per_client, 4)?;
    let queues_max = positive("queue_pool.max_per_client", pool.max_per_client, 32)?;
    if queues_default > queues_max {
        let fault = format!("{queues_default} is above `max_per_client`, {queues_max}; lower it");
        return invalid("queue_pool.default_per_client", fault);
    }
    let lease = root.lease.unwrap_or_default();
    let interval = positive("lease.heartbeat_interval_sec", lease.heartbeat_interval_sec, 10)?;
    let timeout_sec = positive("lease.timeout_sec", lease.timeout_sec, 30)?;
    if interval >= timeout_sec {
        let fault = format!("{interval} is not below `timeout_sec`, {timeout_sec}; lower it");
        return invalid("lease.heartbeat_interval_sec", fault);
    }
    let state_file = match lease.state_file {
        Some(path) => validator.path("lease.state_file", &path)?,
        None => validator.view_roots[&accelerators[0].0].join(STATE_FILE_DEFAULT),
    };
    // The state file is read before anything is mounted, and written after everything is unmounted.
    let mut mounts = drives.values().filter(|drive| matches!(drive.source, Source::Pci { .. }));
    if mounts.any(|drive| state_file.starts_with(&drive.backing)) {
        let fault =
            format!("{} is on one of the drives; name a place off them", state_file.display());
        return invalid("lease.state_file", fault);
    }
    let (grpc, retry) = (root.grpc.unwrap_or_default(), root.unmount_retry.unwrap_or_default());
    let endpoint = grpc.endpoint.map(|text| text.parse::<Endpoint>()).transpose();
    let endpoint = match endpoint.map_err(|e| e.context("grpc.endpoint"))?.unwrap_or_default() {
        Endpoint::Unix(path) => Endpoint::Unix(validator.path("grpc.endpoint", path)?),
        tcp => tcp,
    };
    let interval_ms = positive("unmount_retry.interval_ms", retry.interval_ms, 1000)?;
    Ok(Config {
        endpoint,
        allow_remote: grpc.allow_remote.unwrap_or(false),
        view_roots: validator.view_roots,
        drives,
        queues_default,
        queues_max,
        heartbeat_interval_sec: interval,
        timeout_sec,
        state_file,
        unmount_interval: Duration::from_millis(interval_ms.into()),
        unmount_attempts: positive("unmount_retry.max", retry.max, 30)?,
        notes: validator.notes,
    })
}

fn check_count(field: &str, count: usize, max: usize) -> Result<()> {
    if (1..=max).contains(&count) {
        return Ok(());
    }
    invalid(field, format!("has {count} entries; list from 1 to {max}"))
}

impl Validator<'_> {
    fn check_unique(&mut self, field: &str, what: &Path) -> Result<()> {
        self.taken.insert(what.into(), field.into()).map_or(Ok(()), |first| {
            invalid(field, format!("{} is also {first}; give each its own", what.display()))
        })
    }

    fn path(&mut self, field: &str, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path =
            parse_directory(path.as_ref(), self.dir).or_else(|fault| invalid(field, fault))?;
        let path: PathBuf = std::path::absolute(self.dir.join(path))
            .or_else(|error| invalid(field, format!("{error}; write an absolute path")))?
            .components()
            .collect();
        if path.to_str().is_none_or(|text| text.contains('\0')) {
            return invalid(field, format!("{path:?} is not plain UTF-8; use another directory"));
        }
        self.check_unique(field, &path).map(|()| path)
    }

    fn accelerators(&mut self, list: &[(i32, String)]) -> Result<()> {
        let KeyNames { list: name, id: id_key, view_root: root_key, .. } = self.keys;
        check_count(name, list.len(), ACCELERATORS_MAX)?;
        for (index, &(id, ref view_root)) in list.iter().enumerate() {
            let field = format!("{name}[{index}].{id_key}");
            if id < -1 {
                return invalid(field, format!("found {id}; write 0 or more, or -1 for HOST"));
            }
            let path = self.path(&format!("{name}[{index}].{root_key}"), view_root)?;
            if self.view_roots.insert(id, path).is_some() {
                return invalid(field, format!("{id} is repeated; give each entry its own id"));
            }
        }
        Ok(())
    }

    fn drives(&mut self, list: Vec<Nvme>) -> Result<BTreeMap<i32, DriveConfig>> {
        check_count("nvmes", list.len(), DRIVES_MAX)?;
        let mut drives = BTreeMap::new();
        for (index, entry) in list.into_iter().enumerate() {
            let field = format!("nvmes[{index}]");
            self.check_key_names(&field, &entry)?;
            let id = match entry.device_id {
                None if self.keys.list == LEGACY.list => index as i32,
                None => return invalid(field, "missing key `device_id`; add it"),
                Some(id) => id,
            };
            if id < 0 || drives.contains_key(&id) {
                let fault = format!("found {id}; give each entry its own id, from 0");
                return invalid(format!("{field}.device_id"), fault);
            }
            drives.insert(id, self.drive(&field, entry)?);
        }
        Ok(drives)
    }

    fn check_key_names(&self, field: &str, entry: &Nvme) -> Result<()> {
        let KeyNames { list, backing, allowed, .. } = self.keys;
        let keys = [
            (CANONICAL.list, "device_id", entry.device_id.is_some(), ""),
            (CANONICAL.list, CANONICAL.backing, entry.backing_mount_path.is_some(), backing),
            (CANONICAL.list, CANONICAL.allowed, entry.allowed_accel_ids.is_some(), allowed),
            (LEGACY.list, LEGACY.backing, entry.mount_path.is_some(), backing),
            (LEGACY.list, LEGACY.allowed, entry.allowed_gpus.is_some(), allowed),
        ];
        let foreign = keys.into_iter().find(|&(owner, _, present, _)| present && owner != list);
        foreign.map_or(Ok(()), |(owner, key, _, ours)| {
            let remedy = if ours.is_empty() { "remove it".into() } else { format!("use `{ours}`") };
            invalid(field, format!("`{key}` goes with `{owner}`, not with `{list}`; {remedy}"))
        })
    }

    fn drive(&mut self, field: &str, entry: Nvme) -> Result<DriveConfig> {
        let KeyNames { list, backing: backing_key, allowed: allowed_key, .. } = self.keys;
        let source = self.source(field, &entry)?;
        let Some(backing) = entry.backing_mount_path.or(entry.mount_path) else {
            return invalid(field, format!("missing key `{backing_key}`; add it"));
        };
        let backing = self.path(&format!("{field}.{backing_key}"), backing)?;
        let mut allowed = entry.allowed_accel_ids.or(entry.allowed_gpus).unwrap_or_default();
        for (index, id) in allowed.iter().enumerate() {
            let field = format!("{field}.{allowed_key}[{index}]");
            if !self.view_roots.contains_key(id) {
                return invalid(field, format!("{id} is not in `{list}`; add it, or remove this"));
            } else if allowed[..index].contains(id) {
                return invalid(field, format!("{id} is repeated; keep only one"));
            }
        }
        if allowed.is_empty() {
            allowed.extend(self.view_roots.keys());
        }
        allowed.sort_unstable();
        let queue_capacity = entry.queue_capacity.unwrap_or(128);
        if !(1..=QUEUE_CAPACITY_MAX).contains(&queue_capacity) {
            let fault = format!("found {queue_capacity}; write from 1 to {QUEUE_CAPACITY_MAX}");
            return invalid(format!("{field}.queue_capacity"), fault);
        }
        Ok(DriveConfig { source, backing, allowed, queue_capacity })
    }

    fn source(&mut self, field: &str, entry: &Nvme) -> Result<Source> {
        let Some(text) = &entry.pci_addr else {
            // These keys suggest a forgotten `pci_addr`, which would put data on the wrong disk.
            let pci_keys = [
                ("namespace_id", entry.namespace_id.is_some()),
                ("kernel_ioq_cap", entry.kernel_ioq_cap.is_some()),
                ("auto_mount", entry.auto_mount == Some(true)),
            ];
            if let Some((key, _)) = pci_keys.into_iter().find(|&(_, present)| present) {
                let fault = "has no meaning for a plain directory; add `pci_addr`, or remove it";
                return invalid(format!("{field}.{key}"), fault);
            }
            return Ok(Source::Directory { create: entry.create.unwrap_or(false) });
        };
        let at = format!("{field}.pci_addr");
        let Some(address) = tutti_os::sysfs::pci_address(text.trim()) else {
            let remedy = "write it as `lspci -D` does, such as `0000:3b:00.0`";
            return invalid(at, format!("`{text}` is not a PCI address; {remedy}"));
        };
        self.check_unique(&at, address.as_ref())?;
        if entry.create.is_some() {
            return invalid(format!("{field}.create"), "is for plain directories; remove it");
        }
        if entry.kernel_ioq_cap.is_some_and(|cap| cap != 0) {
            self.notes.push(format!(
                "{field}.kernel_ioq_cap: has no effect on the stock NVMe driver; `queue_capacity` \
                 sets the budget"
            ));
        }
        let (namespace_id, auto_mount) = (entry.namespace_id, entry.auto_mount);
        Ok(Source::Pci {
            address,
            namespace_id: namespace_id.unwrap_or(1),
            auto_mount: auto_mount.unwrap_or(true),
        })
    }
}
