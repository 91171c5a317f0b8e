//! Arguments that are paths. They are read as those in a config are.

use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use tutti_sdk::config::{parse_directories, parse_directory, parse_path};

/// The directories of one argument, which may list several.
#[derive(Clone)]
pub(crate) struct Drives(Vec<PathBuf>);

pub(crate) fn file() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|typed| parse_path(&typed, Path::new("")))
}

pub(crate) fn directory() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|typed| parse_directory(&typed, Path::new("")))
}

pub(crate) fn drives() -> impl TypedValueParser<Value = Drives> {
    PathBufValueParser::new().try_map(|typed| parse_directories(&typed).map(Drives))
}

/// The directories of a repeated argument, in order.
pub(crate) fn flatten(arguments: &[Drives]) -> Vec<PathBuf> {
    arguments.iter().flat_map(|drives| drives.0.clone()).collect()
}
