//! The flags and value parsers that several workloads share.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{RangedU64ValueParser, ValueParser};
use serde::Serializer;
use tutti::ByteSize;

use super::block_pool::MemoryType;
use crate::args::{self, DirectoryList};
use crate::report::OutputArgs;

pub(super) const BLOCK_BYTES_MAX: u64 = 1 << 30;
const SECONDS_MAX: f64 = 86_400.0;
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct StorageArgs {
    /// Run on this config's backend, with temporary objects [default: a scratch directory]
    #[arg(short, long, conflicts_with = "directories", value_parser = args::file())]
    pub(super) config: Option<PathBuf>,
    /// Which of the config's backends to use [default: the first]
    #[arg(long, requires = "config")]
    pub(super) scheme: Option<String>,
    /// Where to make the scratch directory; repeat it to stripe [default: .]
    #[arg(long = "directory", value_name = "DIRECTORY", value_parser = args::directories())]
    directories: Vec<DirectoryList>,
    #[command(flatten)]
    pub(super) outputs: OutputArgs,
}

impl StorageArgs {
    pub(super) fn directories(&self) -> Vec<PathBuf> {
        args::flatten(&self.directories)
    }
}

#[derive(clap::Args, serde::Serialize)]
pub(super) struct MemoryArgs {
    /// The kind of memory that holds the blocks
    #[arg(long, value_enum, default_value = "host")]
    pub(super) memory: MemoryType,
    /// The GPU for --memory device [default: the config's, or 0]
    #[arg(long, value_name = "ID")]
    #[serde(skip)]
    pub(super) gpu: Option<u16>,
}

#[derive(clap::Args, serde::Serialize)]
#[group(skip)]
pub(super) struct OverwriteArgs {
    /// Run on this existing target, such as raw://0, and destroy its contents; may be repeated
    #[arg(long, value_name = "URI", requires = "config", conflicts_with = "scheme")]
    pub(super) overwrite: Vec<String>,
}

/// Parses a count from 1 to `max`.
pub(super) fn up_to(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

/// Parses a size that is a positive multiple of `unit`, such as `1MiB`, and at most `max_bytes`.
pub(super) fn multiple_of(unit: &'static str, max_bytes: u64) -> ValueParser {
    let unit_bytes = unit.parse::<ByteSize>().expect("the units are constants").0;
    ValueParser::new(move |text: &str| match text.parse::<ByteSize>() {
        Err(error) => Err(error.message().to_owned()),
        Ok(size @ ByteSize(1..)) if size.0 <= max_bytes && size.0 % unit_bytes == 0 => Ok(size),
        _ => Err(format!("write a multiple of {unit}, up to {}", ByteSize(max_bytes))),
    })
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds @ 0.001..=SECONDS_MAX) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("write a number from 0.001 to {SECONDS_MAX}")),
    }
}

pub(super) fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}
