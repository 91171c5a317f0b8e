//! Parsing and checking a component's settings. Start at [`Check`].
//!
//! Each factory names a `Config` type that derives serde's `Serialize` and `Deserialize`. The SDK
//! parses the entry's YAML into it, and reports errors by YAML path. With no attributes on the
//! type:
//!
//! - unknown keys are refused, and the nearest known one is suggested;
//! - numbers and booleans may be quoted, and enum values may be in any case;
//! - an integer or a boolean is accepted where text is expected.
//!
//! `#[serde(flatten)]` and untagged or internally tagged enums bypass these rules, so avoid them.
//! `tutti check` prints what the type serializes, in field order.

mod check;
mod deserializer;
mod error;
mod home;
mod path;
mod size;

pub use check::Check;
pub use error::{nearest, suggest};
#[doc(hidden)]
pub use path::{parse_directories, parse_directory, parse_path};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use size::ByteSize;

use crate::error::Result;

/// The `Config` of a component that has no settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Empty {}

/// Reads `value`, which is at the YAML path `path` (empty for the root), by the rules above.
#[doc(hidden)]
pub fn parse<T: DeserializeOwned>(path: &str, value: &serde_json::Value) -> Result<T> {
    T::deserialize(deserializer::Node(value)).map_err(|error| error.into_error(path))
}

#[cfg(test)]
mod tests;
