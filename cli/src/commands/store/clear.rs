//! `tutti store clear`: deletes values, and erases their bytes.

use clap::builder::NonEmptyStringValueParser;
use serde::Serialize;
use tutti::{ByteSize, Code, Result};
use tutti_store::{Bucket, NamespaceStatus, Status, Store};

use super::open::WritableStoreArgs;
use crate::failure::CommandResult;
use crate::output::{self, Format, escape, plural};

/// A store records only this much of a namespace's name.
const RECORDED_NAME_BYTES: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Clear {
    #[command(flatten)]
    store: WritableStoreArgs,
    /// Clear only the namespace with exactly this name
    #[arg(long, value_name = "N")]
    namespace: Option<String>,
    /// Clear only the namespaces whose names, as `stat` lists them, start with this
    #[arg(long, value_name = "TEXT", conflicts_with = "namespace")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    namespace_prefix: Option<String>,
    /// Clear only this node, and leave the store's bucket to the others
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    format: Format,
}

/// What was in the cleared namespaces when the command began.
#[derive(Serialize)]
struct Report<'a> {
    name: &'a str,
    cleared_keys: u64,
    cleared_bytes: u64,
    namespaces: Vec<&'a NamespaceStatus>,
    /// `None` if the store has no remote level, or it was spared.
    remote: Option<RemoteReport<'a>>,
}

#[derive(Serialize)]
struct RemoteReport<'a> {
    url: &'a str,
    removed_objects: u64,
    removed_bytes: u64,
}

impl Clear {
    pub(crate) fn run(self) -> CommandResult {
        let open = self.store.open()?;
        let namespaces = self.select(&open.status);
        let line = output::status_line();
        line.set_message("Clearing");
        let local = match (&self.namespace, &self.namespace_prefix) {
            (Some(name), _) => {
                if namespaces.is_empty() {
                    tracing::warn!(
                        "`tutti store stat` lists no namespace `{name}`; to clear those whose names \
                         start so, use --namespace-prefix"
                    );
                }
                clear_one(&open.store, name)
            }
            (_, Some(prefix)) if namespaces.is_empty() => {
                let cause = format!("no namespace starts with `{prefix}`; see `tutti store stat`");
                return Err(Code::NotFound.error(cause).into());
            }
            (_, Some(_)) => {
                let names = namespaces.iter().filter_map(|namespace| namespace.name.as_ref());
                let results: Vec<_> = names.map(|name| clear_one(&open.store, name)).collect();
                results.into_iter().collect()
            }
            (None, None) => open.store.clear(None),
        };
        // A drive that is absent fails the command, but must not leave the values to other nodes.
        let local = local.and(open.store.close());
        let url = open.status.remote.as_deref().filter(|_| !self.local);
        let remote = url.map(|url| self.clear_bucket(url, &open.name, &namespaces)).transpose();
        let remote = remote.map_err(|error| match &local {
            Ok(()) => error
                .context("this node is cleared, but not its bucket, which --local leaves alone"),
            Err(local) => error.context(format_args!("{}. The bucket failed too", local.message())),
        })?;
        local?;
        drop(line);
        let report = Report {
            name: &open.name,
            cleared_keys: namespaces.iter().map(|namespace| namespace.keys).sum(),
            cleared_bytes: namespaces.iter().map(|namespace| namespace.bytes).sum(),
            namespaces,
            remote,
        };
        Ok(self.format.print(&report, || report.text())?)
    }

    fn clear_bucket<'a>(
        &self,
        url: &'a str,
        name: &str,
        selected: &[&NamespaceStatus],
    ) -> Result<RemoteReport<'a>> {
        let namespaces = match self.namespace_prefix {
            Some(_) => selected.iter().filter_map(|it| it.name.as_deref()).map(Some).collect(),
            None => vec![self.namespace.as_deref()],
        };
        let mut report = RemoteReport { url, removed_objects: 0, removed_bytes: 0 };
        let bucket = Bucket::open(url, name)?;
        for namespace in namespaces {
            let (objects, bytes) = bucket.clear(namespace)?;
            report.removed_objects += objects;
            report.removed_bytes += bytes;
        }
        Ok(report)
    }

    fn select<'a>(&self, status: &'a Status) -> Vec<&'a NamespaceStatus> {
        let is_selected = |namespace: &&NamespaceStatus| {
            let name = namespace.name.as_deref();
            match (&self.namespace, &self.namespace_prefix) {
                (Some(whole), _) => name == Some(&as_recorded(whole)),
                (_, Some(prefix)) => name.is_some_and(|name| name.starts_with(prefix)),
                (None, None) => true,
            }
        };
        status.namespaces.iter().filter(is_selected).collect()
    }
}

fn as_recorded(name: &str) -> String {
    String::from_utf8_lossy(&name.as_bytes()[..name.len().min(RECORDED_NAME_BYTES)]).into()
}

/// Fails if `name` is only the recorded start of a longer name, as that namespace is then untouched.
fn clear_one(store: &Store, name: &str) -> Result<()> {
    store.clear(Some(name))?;
    let remains = |namespace: &NamespaceStatus| namespace.name.as_deref() == Some(name);
    if name.len() >= RECORDED_NAME_BYTES && store.status()?.namespaces.iter().any(remains) {
        return Err(Code::InvalidArgument.error(format!(
            "`{name}` is only the start of a namespace's name, so that was not cleared; give the \
             whole name with --namespace, or clear the whole store"
        )));
    }
    Ok(())
}

impl Report<'_> {
    fn text(&self) -> String {
        let (values, size) =
            (plural(self.cleared_keys as usize, "value"), ByteSize(self.cleared_bytes));
        let names = self.namespaces.iter().filter_map(|namespace| namespace.name.as_deref());
        let names = names.filter(|name| !name.is_empty());
        let lines: String = names.map(|name| format!("  {}\n", escape(name))).collect();
        let remote = self.remote.as_ref().map_or_else(String::new, |remote| {
            let objects = plural(remote.removed_objects as usize, "object");
            let (url, size) = (escape(remote.url), ByteSize(remote.removed_bytes));
            format!("{url}: removed {objects} ({size}), for every node\n")
        });
        format!("{}: cleared {values} ({size})\n{lines}{remote}", self.name)
    }
}
