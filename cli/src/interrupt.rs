//! Turns SIGINT, SIGTERM and SIGHUP into an error, so that a command removes its temporary files.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use indicatif::ProgressBar;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::{flag, low_level};
use tutti::{Code, Error, Result};

use crate::machine::sysroot::SysRoot;

/// The number of the signal that arrived, or 0.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// After this, a signal only makes [`check`] fail, so every long loop or wait must call `check`.
///
/// A second signal does not force an exit, because `timeout` sends each signal twice.
pub(crate) fn defer() -> Result<()> {
    let failed = |error| Error::io("cannot handle signals", &error);
    for signal in [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
        flag::register_usize(signal, CAUGHT.clone(), signal as usize).map_err(failed)?;
    }
    // With a handler, a write past `ulimit -f` returns an error instead of killing the process.
    flag::register(SIGXFSZ, Arc::default()).map(drop).map_err(failed)
}

/// Whether the process inherited `signal` as ignored, as it does SIGHUP under `nohup`.
fn is_ignored(signal: i32) -> bool {
    let mask = SysRoot::default().status_mask("SigIgn:");
    mask.is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}

pub(crate) fn check() -> Result<()> {
    match CAUGHT.load(Relaxed) {
        0 => Ok(()),
        _ => Err(Code::NotReady.error("interrupted by a signal; run the command again")),
    }
}

/// Shows how far a long task has come, and stops the task if a signal has arrived.
pub(crate) fn step(bar: &ProgressBar, bytes_done: u64, bytes_total: u64) -> ControlFlow<()> {
    bar.set_length(bytes_total);
    bar.set_position(bytes_done);
    check().map_or(ControlFlow::Break(()), ControlFlow::Continue)
}

/// If a signal was caught, kills the process with it, so that a calling shell stops its script.
pub(crate) fn reraise_if_caught() {
    if let signal @ 1.. = CAUGHT.load(Relaxed) {
        // If this fails, the caller exits with a failure status instead.
        let _ = low_level::emulate_default_handler(signal as i32);
    }
}
