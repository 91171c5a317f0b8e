//! Finds, mounts and publishes the drives at start-up, and undoes that at the end. A drive that fails
//! is reported with its reason and stops no other. Start with [`Drives::bring_up`].

mod holders;
mod namespace;
pub(crate) mod system;
mod view;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use namespace::Namespace;
use rustix_futex_sync::Mutex;
use system::System;
use view::{View, failed};

use crate::config::{Config, DriveConfig, Source};

/// The block size reported for a plain directory. The runtime aligns its I/O to this.
pub(crate) const BLOCK_BYTES_DEFAULT: u32 = 4096;
const GIVE_UP_POLL: Duration = Duration::from_millis(20);

pub(crate) struct Drives {
    system: Box<dyn System>,
    namespaces: BTreeMap<i32, Namespace>,
    /// By device and accelerator, for every pair that the config allows.
    views: BTreeMap<(i32, i32), Result<View, String>>,
    /// The mounts that the daemon made, and so unmounts at the end.
    owned_mounts: Mutex<Vec<PathBuf>>,
}

impl Drives {
    /// `inherited` are the mounts that the previous run made and could not undo.
    pub(crate) fn bring_up(
        config: &Config,
        system: Box<dyn System>,
        inherited: &[PathBuf],
    ) -> Self {
        let (namespaces, views, owned_mounts) = Default::default();
        let mut this = Self { system, namespaces, views, owned_mounts };
        let mut faults = this.discover(config);
        let mut directories = HashMap::new();
        for (&id, drive) in &config.drives {
            let ready = faults.remove(&id).map_or(Ok(()), Err).and_then(|()| {
                this.attach(id, drive, inherited)?;
                let found =
                    drive.backing.metadata().map_err(|e| failed("use", &drive.backing, e))?;
                match *directories.entry((found.dev(), found.ino())).or_insert(id) {
                    first if first == id => Ok(()),
                    first => Err(format!("it is the directory of device {first}; give it its own")),
                }
            });
            let node = this.namespace(id).and_then(|found| found.controller.path.file_name());
            let name = node.map_or(format!("dir{id}").into(), PathBuf::from);
            let mut reported = BTreeSet::new();
            for &accel_id in &drive.allowed {
                let link = config.view_roots[&accel_id].join(&name);
                let view =
                    ready.clone().and_then(|()| View::publish(&drive.backing, accel_id, link));
                if let Err(fault) = &view
                    && reported.insert(fault.clone())
                {
                    tracing::warn!("device {id}: {fault}");
                }
                this.views.insert((id, accel_id), view);
            }
        }
        this
    }

    /// Finds the PCI drives, and returns the errors by device id.
    fn discover(&mut self, config: &Config) -> BTreeMap<i32, String> {
        let mut faults = BTreeMap::new();
        for (&id, drive) in &config.drives {
            let Source::Pci { address, namespace_id, .. } = &drive.source else { continue };
            match namespace::find(&*self.system, address, *namespace_id) {
                Ok(namespace) => _ = self.namespaces.insert(id, namespace),
                Err(fault) => _ = faults.insert(id, fault),
            }
        }
        let sizes: BTreeSet<_> = self.namespaces.values().map(|found| found.block_bytes).collect();
        if sizes.len() > 1 {
            let fault = format!("the drives mix the block sizes {sizes:?}; format them alike");
            faults.extend(self.namespaces.keys().map(|&id| (id, fault.clone())));
        } else if let Some(size) = sizes.first().filter(|&&size| size != BLOCK_BYTES_DEFAULT) {
            tracing::warn!("the drives have {size}-byte blocks; {BLOCK_BYTES_DEFAULT} suits best");
        }
        faults
    }

    /// Makes sure that the backing path is on the drive, mounting or creating it if the config allows.
    fn attach(&self, id: i32, drive: &DriveConfig, inherited: &[PathBuf]) -> Result<(), String> {
        let (path, shown) = (&drive.backing, drive.backing.display());
        let create = || fs::create_dir_all(path).map_err(|error| failed("create", path, error));
        let auto_mount = match drive.source {
            Source::Pci { auto_mount, .. } => auto_mount,
            Source::Directory { .. } if path.is_dir() => return Ok(()),
            Source::Directory { create: true } => return create(),
            Source::Directory { create: false } => {
                return Err(format!(
                    "{shown} is not a directory; mount the drive, or set `create: true`"
                ));
            }
        };
        let Namespace { block, partitions, .. } = &self.namespaces[&id];
        let device = block.path.display();
        let mounted = match self.system.mounted(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => other.map_err(|error| failed("use", path, error))?,
        };
        let is_owned = match mounted {
            Some(found) if found == block.number || partitions.contains(&found) => {
                inherited.contains(path)
            }
            Some(found) => {
                return Err(format!(
                    "{shown} has device {} mounted, not {device}; unmount it, or fix `pci_addr`",
                    tutti_os::sysfs::format_device_number(found)
                ));
            }
            None if auto_mount => {
                create()?;
                self.system.mount(&block.path, path).map_err(|error| {
                    format!(
                        "cannot mount {device} on {shown}: {error}; check that it holds ext4, and \
                         that the daemon runs as root"
                    )
                })?;
                true
            }
            None => return Err(format!("{device} is not mounted on {shown}; mount it there")),
        };
        self.owned_mounts.lock().extend(is_owned.then(|| path.clone()));
        Ok(())
    }

    pub(crate) fn namespace(&self, device: i32) -> Option<&Namespace> {
        self.namespaces.get(&device)
    }

    pub(crate) fn block_size(&self) -> u32 {
        self.namespaces.values().next().map_or(BLOCK_BYTES_DEFAULT, |found| found.block_bytes)
    }

    pub(crate) fn owned_mounts(&self) -> Vec<PathBuf> {
        self.owned_mounts.lock().clone()
    }

    /// A view's link as published at start-up, without checking that it still works.
    pub(crate) fn link(&self, device: i32, accel_id: i32) -> Option<&Path> {
        Some(&self.views.get(&(device, accel_id))?.as_ref().ok()?.link)
    }

    /// A view's link if it works now, or why the accelerator cannot use the drive.
    pub(crate) fn view(&self, device: i32, accel_id: i32) -> Result<&Path, String> {
        let view = self.views.get(&(device, accel_id)).ok_or("it has no such view")?.as_ref()?;
        view.check().map(|()| view.link.as_path())
    }

    pub(crate) fn take_down(
        &self,
        config: &Config,
        is_leased: &dyn Fn(i32, i32) -> bool,
        give_up: &mut dyn FnMut() -> bool,
    ) {
        for (&(device, accel_id), view) in &self.views {
            view.iter().for_each(|view| view.unpublish(is_leased(device, accel_id)));
        }
        // All the mounts share the attempts, so the wait does not grow with their number.
        let mut busy = self.owned_mounts();
        busy.reverse();
        for attempt in 1..=config.unmount_attempts {
            let progress = format!("attempt {attempt} of {}", config.unmount_attempts);
            busy.retain(|path| self.unmount_is_busy(path, &progress));
            let is_last = busy.is_empty() || attempt == config.unmount_attempts;
            if is_last || gives_up_within(config.unmount_interval, give_up) {
                break;
            }
        }
        busy.iter().for_each(|path| tracing::warn!("{} stays mounted", path.display()));
    }

    /// Tries to unmount `path`, and returns whether it is busy, so that a retry could help.
    fn unmount_is_busy(&self, path: &Path, progress: &str) -> bool {
        match self.system.unmount(path) {
            Ok(()) => self.owned_mounts.lock().retain(|owned| owned != path),
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                let holders = holders::holders(path).join(", ");
                let holders = if holders.is_empty() { "no holder is visible" } else { &holders };
                tracing::warn!("{} is busy ({progress}): {holders}", path.display());
                return true;
            }
            Err(error) => tracing::warn!("{}", failed("unmount", path, error)),
        }
        false
    }
}

/// Sleeps for `wait`, but returns true as soon as `give_up` does.
fn gives_up_within(wait: Duration, give_up: &mut dyn FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !give_up() {
        match wait.checked_sub(start.elapsed()) {
            Some(rest) => thread::sleep(rest.min(GIVE_UP_POLL)),
            None => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests;
