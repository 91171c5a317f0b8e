//! Checks on a plugin file that must come before the dynamic loader sees it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache, ReadRef};

use super::refusal;
use crate::{Error, Result};

const WORLD_WRITABLE: u32 = 0o002;

/// On a processor that is not listed, the loader's own check has to do.
const MACHINE: Option<elf::Machine> = cfg_select! {
    target_arch = "x86_64" => Some(elf::EM_X86_64),
    target_arch = "aarch64" => Some(elf::EM_AARCH64),
    target_arch = "powerpc64" => Some(elf::EM_PPC64),
    target_arch = "riscv64" => Some(elf::EM_RISCV),
    _ => None,
};

/// Refuses a file that anyone could have altered, or that would hang or crash the loader.
pub(super) fn inspect(path: &Path) -> Result<()> {
    let unreadable = |error| Error::io("cannot read it", &error);
    // Asked before opening, which would wait for ever on a FIFO.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(refusal("it is not a regular file; replace it with the plugin's library"));
    }
    if metadata.mode() & WORLD_WRITABLE != 0 {
        return Err(refusal("it is world-writable, so anyone can alter it; run `chmod o-w` on it"));
    }
    inspect_elf(&ReadCache::new(File::open(path).map_err(unreadable)?), metadata.len())
}

fn inspect_elf(data: &ReadCache<File>, size: u64) -> Result<()> {
    let truncated = || refusal(format!("it is truncated at {size} bytes; install it again"));
    let foreign = || {
        let ours = std::env::consts::ARCH;
        refusal(format!("it was built for another processor; rebuild it for 64-bit {ours}"))
    };
    if data.read_bytes_at(0, 4) != Ok(&elf::ELFMAG) {
        return Err(refusal("it is not an ELF file; replace it with the plugin's library"));
    }
    let header: &FileHeader64<NativeEndian> = data.read_at(0).map_err(|()| truncated())?;
    let endian = header.endian().map_err(|_| foreign())?;
    if !header.is_supported() || MACHINE.is_some_and(|ours| header.e_machine(endian) != ours) {
        return Err(foreign());
    }
    if header.e_type(endian) != elf::ET_DYN {
        return Err(refusal("it is not a shared library; build the plugin as a `cdylib`"));
    }
    // The loader maps segments unchecked, and touching one past the end of the file is SIGBUS.
    for segment in header.program_headers(endian, data).map_err(|_| truncated())? {
        let (offset, length) = segment.file_range(endian);
        if offset.checked_add(length).is_none_or(|end| end > size) {
            return Err(truncated());
        }
    }
    Ok(())
}
