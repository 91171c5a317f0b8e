//! Runs blocking work, such as a sync, on all drives at once.

use tutti_os::parallel;
use tutti_sdk::{Error, Result};

const THREADS_MAX: usize = 32;

/// Runs `work` for every drive at once, and returns the error of the first drive that failed.
pub fn for_each_drive(drives: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    let results = parallel::map(drives, THREADS_MAX, |drive| work(drive).map_err(on_drive(drive)));
    results.into_iter().collect()
}

/// Puts the drive's number in front of an error.
pub fn on_drive(drive: usize) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("drive {drive}"))
}
