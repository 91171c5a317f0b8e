//! `tutti ls`: lists objects, leaving out unfinished ones.

use tutti::{Capability, Code};

use crate::args::ObjectConfigArgs;
use crate::failure::CommandResult;
use crate::output::{Format, log, table};
use crate::temporary::is_temporary;

#[derive(clap::Args)]
pub(crate) struct Ls {
    #[command(flatten)]
    config: ObjectConfigArgs,
    /// List only URIs that start with this, such as file://models/ [default: every backend]
    prefix: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Ls {
    pub(crate) fn run(self) -> CommandResult {
        let runtime = self.config.start(self.prefix.as_deref().unwrap_or_default())?;
        let mut prefixes = Vec::from_iter(self.prefix);
        if prefixes.is_empty() {
            // If no backend can list, ask them anyway, so that the command fails with their error.
            let any_lists = runtime.backends().any(|backend| backend.supports(Capability::LIST));
            for backend in runtime.backends() {
                if any_lists && !backend.supports(Capability::LIST) {
                    log("note", &format!("the backend `{}` cannot list its objects", backend.id));
                } else {
                    prefixes.push(format!("{}://", backend.scheme));
                }
            }
        }
        let mut objects = Vec::new();
        for prefix in &prefixes {
            match runtime.list(prefix) {
                // A backend that needs a bucket to be named must not hide the others' objects.
                Err(error) if error.code() == Code::InvalidArgument && prefixes.len() > 1 => {
                    log("note", error.message());
                }
                listed => objects.extend(listed?.into_iter().filter(|o| !is_temporary(&o.uri))),
            }
        }
        Ok(self.format.print(&objects, || {
            let rows = objects.iter().map(|o| vec![o.size.to_string(), o.uri.clone()]);
            table(&rows.collect::<Vec<_>>(), &[0])
        })?)
    }
}
