//! Home directories, for paths that start with `~`.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const RECORD_BYTES_MAX: usize = 16 << 10;

/// The home of `user`, or of this process's user if that is empty.
pub(super) fn home_of(user: &[u8]) -> Option<PathBuf> {
    if user.is_empty() {
        return std::env::home_dir();
    }
    let (name, mut strings) = (CString::new(user).ok()?, vec![0; RECORD_BYTES_MAX]);
    let (mut record, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: each pointer is valid for the call, and `strings` for the length given. Afterwards
    // `found` is null, or points to `record`, whose strings are terminated and lie in `strings`.
    let home = unsafe {
        let (record, length) = (record.as_mut_ptr(), strings.len());
        libc::getpwnam_r(name.as_ptr(), record, strings.as_mut_ptr(), length, &mut found);
        CStr::from_ptr(found.as_ref()?.pw_dir.as_ref()?)
    };
    Some(OsStr::from_bytes(home.to_bytes()).into())
}
