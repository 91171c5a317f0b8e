//! Which directories are searched for plugins, and which files in them are plugins.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem::MaybeUninit};

use crate::{Error, Result};

pub(super) const PATH_VARIABLE: &str = "TUTTI_PLUGIN_PATH";

pub(super) struct PluginFile {
    pub(super) path: PathBuf,
    /// The [`canonical_name`] of the plugin, going by the file's name.
    pub(super) name: String,
}

/// The absolute directories to search, in order.
pub(super) fn directories(configured: &[PathBuf]) -> Vec<PathBuf> {
    let variable = env::var_os(PATH_VARIABLE).unwrap_or_default();
    let named = configured.iter().cloned().chain(env::split_paths(&variable));
    // `absolute` fails for an empty entry, so such an entry never means the working directory.
    let named = named.filter_map(|dir| std::path::absolute(dir).ok());
    let program = host_library().or_else(|| env::current_exe().ok());
    let beside = program.as_deref().and_then(Path::parent).into_iter();
    // `deps` is first: Cargo rebuilds a dependency's `.so` there, and may leave a stale copy above.
    let beside = beside.flat_map(|dir| {
        let installed = dir.ends_with("bin").then(|| dir.with_file_name("lib/tutti/plugins"));
        [dir.join("deps"), dir.into()].into_iter().chain(installed)
    });
    named.chain(beside.filter(|dir| dir.is_dir())).collect()
}

/// The files named `libtutti_plugin_*.so` in `dir`, sorted.
pub(super) fn plugin_files(dir: &Path) -> Result<Vec<PluginFile>> {
    let unreadable = |error| Error::io("cannot list the directory", &error);
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if let Some(name) = plugin_name(&entry.file_name().to_string_lossy()) {
            files.push(PluginFile { path: entry.path(), name });
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

fn plugin_name(file_name: &str) -> Option<String> {
    file_name.strip_prefix("libtutti_plugin_")?.strip_suffix(".so").map(canonical_name)
}

/// A plugin's name with each `_` as `-`. The two are equivalent, as Cargo puts `_` in file names.
pub(super) fn canonical_name(name: &str) -> String {
    name.replace('_', "-")
}

/// The shared library that the host is linked into, such as a Python module. In a program, `None`.
fn host_library() -> Option<PathBuf> {
    let object_at = |address: usize| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: the call takes any address, and fills `info` unless it returns 0.
        unsafe { (libc::dladdr(address as _, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    let own = object_at(host_library as *const () as usize)?;
    // SAFETY: the call has no preconditions.
    let program = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as usize)?;
    if own.dli_fbase == program.dli_fbase || own.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the loader keeps this name for as long as the library, which is running this code.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(own.dli_fname) }.to_bytes()));
    // Ignore a relative path, as the working directory may have changed since it was loaded.
    path.is_absolute().then(|| path.into())
}
