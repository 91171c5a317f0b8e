//! The `block` provider: each drive is a block device with no filesystem.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tutti_drives::{ResolverSlice, SliceKind};
use tutti_os::sysfs;
use tutti_sdk::{Code, Error, Result};

use super::config::Provider;

pub(super) fn slices(provider: &Provider) -> Result<Vec<ResolverSlice>> {
    let mut paths = provider.paths.clone().unwrap_or_default();
    for address in provider.pci_addrs.iter().flatten() {
        let device = device_at_pci_address(address, provider.namespace_id.unwrap_or(1));
        paths.push(device.map_err(|fault| Code::NotReady.error(fault))?);
    }
    let mut seen = HashMap::new();
    let slice = |(index, path): (usize, PathBuf)| {
        let drive = format!("drive {index} ({})", path.display());
        let found = fs::metadata(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Code::NotReady
                .error(format!("{drive} does not exist; connect it, or check `lsblk`")),
            _ => Error::io(format!("cannot reach {drive}"), &error),
        })?;
        if !found.file_type().is_block_device() {
            return Err(Code::InvalidArgument.error(format!(
                "{drive} is not a block device; name one, such as /dev/nvme0n1, or set \
                 `provider.type` to `directory`"
            )));
        }
        if let Some(first) = seen.insert(found.rdev(), index) {
            return Err(Code::InvalidArgument
                .error(format!("{drive} is the same device as drive {first}; list each once")));
        }
        let mut slice = ResolverSlice::directory(path, false);
        (slice.kind, slice.claims) = (SliceKind::Block, provider.claim.clone().unwrap_or_default());
        Ok(slice)
    };
    paths.into_iter().enumerate().map(slice).collect()
}

fn device_at_pci_address(address: &str, nsid: u32) -> Result<PathBuf, String> {
    let (_, disk) = sysfs::namespace_at(Path::new("/sys"), address, nsid)?;
    let (path, number) = (sysfs::node(&disk)?, sysfs::device_number(&disk)?);
    match fs::metadata(&path) {
        Ok(found) if found.rdev() == number => Ok(path),
        _ => Err(format!(
            "{} is not the namespace at {address}; give this process the host's own /dev",
            path.display()
        )),
    }
}
