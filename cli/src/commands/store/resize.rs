//! `tutti store resize`: changes a store's capacity.

use serde_json::json;
use tutti::ByteSize;

use super::open::WritableStoreArgs;
use crate::args;
use crate::failure::CommandResult;
use crate::output::{self, Format, plural};

#[derive(clap::Args)]
pub(crate) struct Resize {
    #[command(flatten)]
    store: WritableStoreArgs,
    /// The most that the store may take of all its drives together, such as 2TiB
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    capacity: ByteSize,
    #[command(flatten)]
    format: Format,
}

impl Resize {
    pub(crate) fn run(self) -> CommandResult {
        let open = self.store.open()?;
        let line = output::status_line();
        line.set_message("Resizing");
        open.store.resize(self.capacity.0)?;
        drop(line);
        let (before, after) = (&open.status.statistics, open.finish()?.statistics);
        let evicted = after.evictions.saturating_sub(before.evictions);
        let report = json!({
            "name": open.name,
            "previous_capacity_bytes": before.capacity_bytes,
            "capacity_bytes": after.capacity_bytes,
            "used_bytes": after.used_bytes,
            "keys": after.keys,
            "evicted_keys": evicted,
        });
        Ok(self.format.print(&report, || {
            format!(
                "{}: resized from {} to {}; evicted {}, and kept {}\n",
                open.name,
                ByteSize(before.capacity_bytes),
                ByteSize(after.capacity_bytes),
                plural(evicted as usize, "value"),
                after.keys
            )
        })?)
    }
}
