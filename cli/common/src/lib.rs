//! What the commands `tutti` and `tutti-seal` share: how they read paths, print, and see the machine.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

pub mod batch_plan;
pub mod memory;
pub mod output;
pub mod paths;
pub mod sysroot;
pub mod topology;
