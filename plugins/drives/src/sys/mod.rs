//! Calls into the kernel and into cuFile that no library wraps safely. The files are independent.

pub(crate) mod cufile;
pub(crate) mod fs;
pub(crate) mod lease;
pub(crate) mod nvme;

use std::io;

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
