//! `ls`, `stat` and `rm`, and what they share with `put` and `get`.

use std::path::PathBuf;

use serde_json::json;
use tutti::{BackendInfo, ByteSize, Capability, Code, Memory, MemoryKind, Result, StorageRuntime};

use crate::failure::Outcome;
use crate::output::{Format, remark, table};
use crate::paths;
use crate::temporary::is_temporary;

/// The most that `put` and `get` move in one batch. Two are in memory at a time.
const CHUNK_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Config {
    /// The YAML config
    #[arg(short, long, value_parser = paths::file())]
    config: PathBuf,
}

impl Config {
    pub(crate) fn start(&self) -> Result<StorageRuntime> {
        StorageRuntime::from_file(&self.config)
    }
}

/// One of the two buffers for moving `size` bytes, if that is known.
pub(crate) fn transfer_buffer(runtime: &StorageRuntime, size: Option<u64>) -> Result<Memory> {
    runtime.allocate(size.unwrap_or(CHUNK_BYTES).clamp(1, CHUNK_BYTES) as usize, MemoryKind::Host)
}

pub(crate) fn backend_of<'a>(runtime: &'a StorageRuntime, uri: &str) -> Result<&'a BackendInfo> {
    let scheme = uri.split_once("://").unwrap_or_default().0;
    runtime.backends().find(|backend| backend.scheme.eq_ignore_ascii_case(scheme)).ok_or_else(
        || {
            // The runtime's own refusal suggests the nearest scheme.
            let unknown =
                || Code::NotFound.error(format!("{uri}: unknown scheme; check the config"));
            runtime.open(uri).err().unwrap_or_else(unknown)
        },
    )
}

#[derive(clap::Args)]
pub(crate) struct Ls {
    #[command(flatten)]
    config: Config,
    /// List only URIs that start with this, such as file://models/ [default: every backend]
    prefix: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Ls {
    pub(crate) fn run(self) -> Outcome {
        let runtime = self.config.start()?;
        let mut prefixes = Vec::from_iter(self.prefix);
        if prefixes.is_empty() {
            let any = runtime.backends().any(|backend| backend.supports(Capability::LIST));
            for backend in runtime.backends() {
                if any && !backend.supports(Capability::LIST) {
                    remark(
                        "note",
                        &format!("the backend `{}` cannot list its objects", backend.id),
                    );
                } else {
                    prefixes.push(format!("{}://", backend.scheme));
                }
            }
        }
        let mut objects = Vec::new();
        for prefix in prefixes {
            objects.extend(runtime.list(&prefix)?.into_iter().filter(|o| !is_temporary(&o.uri)));
        }
        Ok(self.format.print(&objects, || {
            let rows = objects.iter().map(|o| vec![o.size.to_string(), o.uri.clone()]);
            table(&rows.collect::<Vec<_>>(), &[0])
        })?)
    }
}

#[derive(clap::Args)]
pub(crate) struct Stat {
    #[command(flatten)]
    config: Config,
    /// The object, such as file://models/a.bin
    uri: String,
    #[command(flatten)]
    format: Format,
}

impl Stat {
    pub(crate) fn run(self) -> Outcome {
        let runtime = self.config.start()?;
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

#[derive(clap::Args)]
pub(crate) struct Rm {
    #[command(flatten)]
    config: Config,
    /// The objects. One that cannot be removed does not stop the others
    #[arg(value_name = "URI", required = true)]
    uris: Vec<String>,
}

impl Rm {
    pub(crate) fn run(self) -> Outcome {
        let runtime = self.config.start()?;
        let mut errors: Vec<_> = self.uris.iter().filter_map(|u| runtime.remove(u).err()).collect();
        let last = errors.pop();
        errors.iter().for_each(|error| remark("error", &error.to_string()));
        last.map_or(Ok(()), |error| Err(error.into()))
    }
}
