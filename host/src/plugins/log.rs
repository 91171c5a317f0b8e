//! Brings the log events of `.so` plugins into the host's `tracing`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use abi_stable::std_types::RStr;
use tracing::Level;
use tutti_sdk::abi::Logger;

pub(super) const LOGGER: Logger = Logger { enabled, log };

/// `tracing` fixes targets at compile time, so the plugin's target goes into the field `source`.
const TARGET: &str = "tutti::plugin";

/// Calls a `tracing` macro, which needs its level as a constant.
macro_rules! at_level {
    ($level:expr, $call:ident $(, $($field:tt)+)?) => {
        match $level {
            0 | 1 => tracing::$call!(target: TARGET, Level::ERROR $(, $($field)+)?),
            2 => tracing::$call!(target: TARGET, Level::WARN $(, $($field)+)?),
            3 => tracing::$call!(target: TARGET, Level::INFO $(, $($field)+)?),
            4 => tracing::$call!(target: TARGET, Level::DEBUG $(, $($field)+)?),
            _ => tracing::$call!(target: TARGET, Level::TRACE $(, $($field)+)?),
        }
    };
}

extern "C" fn enabled(level: u8) -> bool {
    ignoring_panics(|| at_level!(level, event_enabled))
}

extern "C" fn log(level: u8, target: RStr<'_>, message: RStr<'_>) {
    ignoring_panics(|| at_level!(level, event, source = target.as_str(), "{message}"));
}

/// Drops the event if the subscriber panics, as unwinding into the plugin would end the process.
fn ignoring_panics<T: Default>(call: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
        // Dropping the payload could panic again.
        std::mem::forget(payload);
        T::default()
    })
}
