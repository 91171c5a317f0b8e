//! Arguments that many commands take. Paths are parsed by the same rules as those in a config.

use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser};
use tutti::{ByteSize, Result, StorageRuntime};
use tutti_sdk::config::{parse_directories, parse_directory, parse_path};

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

/// The value of a flag such as `--directory`, which may be a comma-separated list.
#[derive(Clone)]
pub(crate) struct DirectoryList(Vec<PathBuf>);

pub(crate) fn file() -> ValueParser {
    PathBufValueParser::new().try_map(|text| parse_path(&text, Path::new(""))).into()
}

pub(crate) fn directory() -> ValueParser {
    PathBufValueParser::new().try_map(|text| parse_directory(&text, Path::new(""))).into()
}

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
