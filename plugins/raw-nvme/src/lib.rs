//! The `raw-nvme` backend: block devices with no filesystem, as targets of a fixed size. The drives
//! are either all striped into `raw://0`, or each is its own `raw://N`.
//!
//! Start with `resolver.rs`. At start-up it probes each drive (`probe.rs`), plans the drive's label
//! (`plan.rs`) and writes it (`format.rs`). `target.rs` then maps a target's bytes to the drives.
//! `docs/reference/formats/raw.md` has the label's format.

mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod label;
mod plan;
mod probe;
mod resolver;
mod target;

use tutti_drives::FileDataPath;
use tutti_sdk::Plugin;

/// Adds this backend's factories and contract to `plugin`. The backend has no plugin file of its
/// own: it ships in that of `striped-nvme`.
pub fn add_to(plugin: Plugin) -> Plugin {
    plugin
        .resolver::<resolver::RawResolver>()
        .datapath::<FileDataPath<target::RawTarget>>()
        .contract::<resolver::RawNvme>()
}
