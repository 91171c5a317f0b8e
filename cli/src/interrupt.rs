//! Turns SIGINT, SIGTERM and SIGHUP into an error, so that temporaries are removed on the way out.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::{flag, low_level};
use tutti::{Code, Error, Result};

/// The number of the signal that arrived, or 0.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From here on a signal only makes [`check`] fail, so nothing may block for long without it.
///
/// A second signal is no more urgent than the first, since `timeout` sends each one twice.
pub(crate) fn defer() -> Result<()> {
    let failed = |error| Error::io("cannot handle signals", &error);
    for signal in [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
        flag::register_usize(signal, CAUGHT.clone(), signal as usize).map_err(failed)?;
    }
    // With a handler, passing `ulimit -f` fails the write and does not end the process.
    flag::register(SIGXFSZ, Arc::default()).map(drop).map_err(failed)
}

/// As `nohup` leaves SIGHUP.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}

pub(crate) fn check() -> Result<()> {
    match CAUGHT.load(Relaxed) {
        0 => Ok(()),
        _ => Err(Code::NotReady.error("interrupted by a signal; run the command again")),
    }
}

/// Ends the process by the signal that it caught, which is how a shell knows to stop its script.
pub(crate) fn die_if_caught() {
    if let signal @ 1.. = CAUGHT.load(Relaxed) {
        // If this fails, the caller goes on to exit with a failure.
        let _ = low_level::emulate_default_handler(signal as i32);
    }
}
