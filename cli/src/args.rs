//! Arguments that many commands take. Paths are parsed by the same rules as those in a config.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser};
use tutti::{ByteSize, Result, Spec, StorageRuntime};
pub(crate) use tutti_cli_common::paths::{directory, file};
use tutti_sdk::config::parse_directories;

use crate::failure::{CommandResult, Failure};

#[derive(clap::Args)]
pub(crate) struct ConfigArgs {
    /// The YAML config
    #[arg(short, long, value_parser = file())]
    config: PathBuf,
}

impl ConfigArgs {
    pub(crate) fn start(&self) -> Result<StorageRuntime> {
        StorageRuntime::from_file(&self.config)
    }
}

/// The config of a command on objects. A bucket needs none.
#[derive(clap::Args)]
pub(crate) struct ObjectConfigArgs {
    /// The YAML config. It may be left out if the URIs are s3://bucket/key
    #[arg(short, long, value_parser = file())]
    config: Option<PathBuf>,
}

impl ObjectConfigArgs {
    /// The config's spec, or else the one that serves `uri` without a config.
    pub(crate) fn spec(&self, uri: &str) -> CommandResult<Spec> {
        let is_bucket =
            uri.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"));
        match &self.config {
            Some(path) => Ok(Spec::from_file(path)?),
            None if is_bucket => Ok(Spec::from_yaml(include_str!("../../config/s3.yaml"))?),
            None => Err(Failure::Usage(
                "only an s3:// URI needs no config; name one with --config <CONFIG>".into(),
            )),
        }
    }

    pub(crate) fn start(&self, uri: &str) -> CommandResult<StorageRuntime> {
        Ok(StorageRuntime::new(&self.spec(uri)?)?)
    }
}

/// The value of a flag such as `--directory`, which may be a comma-separated list.
#[derive(Clone)]
pub(crate) struct DirectoryList(Vec<PathBuf>);

pub(crate) fn directories() -> ValueParser {
    PathBufValueParser::new().try_map(|text| parse_directories(&text).map(DirectoryList)).into()
}

/// Parses a size above 0.
pub(crate) fn size(text: &str) -> Result<ByteSize, String> {
    match text.parse::<ByteSize>() {
        Ok(ByteSize(0)) => Err("write a size above 0".into()),
        parsed => parsed.map_err(|error| error.message().to_owned()),
    }
}

/// Joins the lists from every use of a repeated flag, in order.
pub(crate) fn flatten(arguments: &[DirectoryList]) -> Vec<PathBuf> {
    arguments.iter().flat_map(|list| list.0.clone()).collect()
}
