//! The `striped-local-nvme` backend: each object is striped over 2 to 256 drives, in the shard files
//! of Tutti C++ v0.1.1. `docs/reference/formats/striped.md` has the layout and the stored records.
//!
//! Start with `resolver.rs`. It turns a name (`uri.rs`) into the object's paths (`paths.rs`), checks
//! that every drive is there (`drives.rs`), and opens the shards (`shards.rs`) as a target
//! (`object.rs`). `intent.rs` makes renames and removals atomic across drives.

mod descriptor;
mod drives;
mod intent;
mod layout;
mod object;
mod paths;
mod resolver;
mod shards;
mod uri;

use tutti_drives::FileDataPath;
use tutti_sdk::Plugin;

/// The plugin's factories and contracts.
pub fn plugin() -> Plugin {
    let plugin = Plugin::new("striped-nvme", env!("CARGO_PKG_VERSION"))
        .resolver::<resolver::StripedResolver>()
        .datapath::<FileDataPath<object::StripedObject>>()
        .contract::<resolver::StripedLocalNvme>();
    // Released versions of `libtutti_plugin_striped_nvme.so` provide the raw backend too, and
    // configs that load only that file rely on it.
    tutti_raw_nvme::add_to(plugin)
}
