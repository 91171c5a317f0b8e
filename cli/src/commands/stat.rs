//! `tutti stat`: describes one object.

use serde_json::json;
use tutti::ByteSize;

use crate::args::ObjectConfigArgs;
use crate::failure::CommandResult;
use crate::output::{Format, table};
use crate::runtime::backend_of;

#[derive(clap::Args)]
pub(crate) struct Stat {
    #[command(flatten)]
    config: ObjectConfigArgs,
    /// The object, such as file://models/a.bin
    uri: String,
    #[command(flatten)]
    format: Format,
}

impl Stat {
    pub(crate) fn run(self) -> CommandResult {
        let runtime = self.config.start(&self.uri)?;
        let target = runtime.open(&self.uri)?;
        let (size, backend) = (target.size()?, backend_of(&runtime, &self.uri)?);
        let report = json!({
            "uri": target.uri(),
            "long_uri": target.long_uri(),
            "size": size,
            "backend": backend.id,
            "contract": backend.contract,
        });
        Ok(self.format.print(&report, || {
            let rows = [
                vec!["uri".into(), target.uri().into()],
                vec!["long uri".into(), target.long_uri().into()],
                vec!["size".into(), format!("{size} ({})", ByteSize(size))],
                vec!["backend".into(), format!("{} ({})", backend.id, backend.contract)],
            ];
            table(&rows, &[])
        })?)
    }
}
