//! Loads one plugin file: checks the file, opens it, and checks that its ABI matches the host's.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::fs::{self, File};
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::{
    CheckingGlobals, check_layout_compatibility_with_globals,
};
use abi_stable::library::{AbiHeaderRef, LibHeader};
use abi_stable::type_layout::TypeLayout;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache, ReadRef};
use tutti_sdk::abi::{ENTRY_SYMBOL, PluginBox, RootRef};
use tutti_sdk::{Code, Error, Result, VERSION};

use super::{log::LOGGER, plugin::plugin_result};

const WORLD_WRITABLE: u32 = 0o002;

/// This processor's ELF machine type. For an unlisted one, only the dynamic loader checks it.
const MACHINE: Option<elf::Machine> = cfg_select! {
    target_arch = "x86_64" => Some(elf::EM_X86_64),
    target_arch = "aarch64" => Some(elf::EM_AARCH64),
    target_arch = "powerpc64" => Some(elf::EM_PPC64),
    target_arch = "riscv64" => Some(elf::EM_RISCV),
    _ => None,
};

/// Loads the file at the absolute `path`. It is never unloaded, even if it proves unusable.
pub(super) fn load(path: &Path) -> Result<PluginBox> {
    check_file(path)?;
    // SAFETY: this runs the file's initializers. The operator vouches for them by putting the file
    // on the search path, and `check_file` has verified that its segments lie inside it.
    let opened = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    // The library may own threads, thread-local destructors and vtables, so it is never closed.
    let library = ManuallyDrop::new(opened.map_err(|error| {
        let cause = error.source().map_or(error.to_string(), ToString::to_string);
        refusal(format!("it does not load: {cause}; install what it needs, or rebuild it here"))
    })?);
    // SAFETY: `export_plugin!` gives this name to a static that starts with an `AbiHeader`. An
    // `AbiHeaderRef` is the address of one, valid for ever as the library stays loaded.
    let entry = unsafe { library.get::<AbiHeaderRef>(ENTRY_SYMBOL) }.map_err(|_| {
        refusal(format!(
            "it has no entry point `{ENTRY_SYMBOL}`; use `export_plugin!` in its crate"
        ))
    })?;
    let header = entry.upgrade().map_err(|_| {
        refusal(format!(
            "its entry point is not that of any SDK that this host knows; rebuild it with SDK \
             {VERSION}"
        ))
    })?;
    plugin_result(root_module(header)?.plugin()(LOGGER))
}

/// Refuses a file that any user could have altered, or that would hang or crash the dynamic loader.
fn check_file(path: &Path) -> Result<()> {
    let unreadable = |error| Error::io("cannot read it", &error);
    // Check the file's type first, because opening a FIFO would block for ever.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(refusal("it is not a regular file; replace it with the plugin's library"));
    }
    if metadata.mode() & WORLD_WRITABLE != 0 {
        return Err(refusal("it is world-writable, so anyone can alter it; run `chmod o-w` on it"));
    }
    check_elf(&ReadCache::new(File::open(path).map_err(unreadable)?), metadata.len())
}

fn check_elf(data: &ReadCache<File>, size: u64) -> Result<()> {
    let truncated = || refusal(format!("it is truncated at {size} bytes; install it again"));
    let wrong_processor = || {
        let ours = std::env::consts::ARCH;
        refusal(format!("it was built for another processor; rebuild it for 64-bit {ours}"))
    };
    if data.read_bytes_at(0, 4) != Ok(&elf::ELFMAG) {
        return Err(refusal("it is not an ELF file; replace it with the plugin's library"));
    }
    let header: &FileHeader64<NativeEndian> = data.read_at(0).map_err(|()| truncated())?;
    let endian = header.endian().map_err(|_| wrong_processor())?;
    if !header.is_supported() || MACHINE.is_some_and(|ours| header.e_machine(endian) != ours) {
        return Err(wrong_processor());
    }
    if header.e_type(endian) != elf::ET_DYN {
        return Err(refusal("it is not a shared library; build the plugin as a `cdylib`"));
    }
    // The dynamic loader maps segments unchecked, and touching one past the file's end is SIGBUS.
    for segment in header.program_headers(endian, data).map_err(|_| truncated())? {
        let (offset, length) = segment.file_range(endian);
        if offset.checked_add(length).is_none_or(|end| end > size) {
            return Err(truncated());
        }
    }
    Ok(())
}

/// The plugin's root module, if its SDK has the host's major version and a compatible interface.
fn root_module(header: &LibHeader) -> Result<RootRef> {
    let theirs = header.version_strings().to_string();
    let mismatch = |cause: &str| {
        refusal(format!(
            "it was built with SDK {theirs} and this host with SDK {VERSION}, {cause}; rebuild it \
             with SDK {VERSION}"
        ))
    };
    if theirs.split('.').next() != VERSION.split('.').next() {
        return Err(mismatch("which is another major version"));
    }
    let layout = header.layout().ok_or_else(|| mismatch("and it hides its interface"))?;
    // Only the second layout may have extra methods, and either side may be newer, so try both.
    compare_layouts(RootRef::LAYOUT, layout)
        .or_else(|differences| compare_layouts(layout, RootRef::LAYOUT).map_err(|_| differences))
        .map_err(|differences| mismatch(&format!("and their interfaces differ ({differences})")))?;
    // SAFETY: the two layouts are equal but for appended fields and methods, whose presence
    // abi_stable tests at each use.
    let root = unsafe { header.init_root_module_with_unchecked_layout() };
    root.map_err(|_| mismatch("and it failed to start"))
}

fn compare_layouts(older: &'static TypeLayout, newer: &'static TypeLayout) -> Result<(), String> {
    // Shared globals would remember this plugin's layouts, and require them of the next plugin.
    let globals = CheckingGlobals::new();
    check_layout_compatibility_with_globals(older, newer, &globals).map_err(|errors| {
        // Keep only the first few errors, as the whole report runs to tens of kilobytes.
        let report = errors.to_string();
        let mut differences: Vec<_> =
            report.lines().filter_map(|line| line.trim().strip_prefix("Error:")).collect();
        differences.dedup();
        differences.truncate(4);
        differences.join(", ")
    })
}

/// The error for a file that is not a usable plugin.
fn refusal(cause_and_remedy: impl Into<String>) -> Error {
    Code::InvalidArgument.error(cause_and_remedy)
}
