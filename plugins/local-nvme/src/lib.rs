//! One file per object, on one drive.

/// The plugin's factories and contract.
pub fn plugin() -> tutti_sdk::Plugin {
    tutti_sdk::Plugin::new("local-nvme", env!("CARGO_PKG_VERSION"))
}
