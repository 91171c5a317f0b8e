//! The JSON messages of calls that are off the I/O path. A reader ignores unknown fields and
//! defaults missing ones, so that older and newer SDKs understand each other.
#![allow(missing_docs)]

use std::path::PathBuf;

use abi_stable::std_types::RString;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::capability::Limits;
use crate::error::{Code, Error, Result};

pub fn encode(message: &impl Serialize) -> Result<RString> {
    let text = serde_json::to_string(message);
    text.map(Into::into).map_err(|error| Code::Internal.error(format!("cannot encode: {error}")))
}

pub fn decode<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(malformed)
}

fn malformed(error: serde_json::Error) -> Error {
    let message = format!("malformed message between host and plugin: {error}; rebuild the plugin");
    Code::Internal.error(message)
}

/// What a plugin offers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub name: String,
    pub version: String,
    pub sdk_version: String,
    pub resources: Vec<String>,
    pub resolvers: Vec<String>,
    pub datapaths: Vec<String>,
    pub contracts: Vec<ContractRow>,
}

/// The constants of a [`Contract`](crate::Contract).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ContractRow {
    pub name: String,
    pub resource: String,
    pub min_slices: u32,
    pub max_slices: u32,
    pub resolver: String,
    pub scheme: String,
    pub datapath: String,
    pub tolerates_missing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Resource,
    Resolver,
    DataPath,
    Contract,
}

/// One entry of a spec, as its factory sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Component {
    pub kind: Kind,
    /// The entry's `type` or `contract`.
    pub name: String,
    /// The YAML path of `config`: the entry itself for a resource, otherwise its `config` key.
    pub path: String,
    /// A resource's entry without `id` and `type`; otherwise the entry's `config`, or `{}`.
    pub config: Value,
    /// The absolute directory of the config file; `None` for a spec built in code.
    pub base_dir: Option<PathBuf>,
    /// For a contract, the resource's slice count.
    pub slices: u32,
}

/// The result of a factory's `check` hook on a valid [`Component`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checked {
    /// The config with defaults filled in, in the order of the effective-spec dump.
    pub effective: Value,
    /// Remarks for the user, each starting with a YAML path.
    pub notes: Vec<String>,
    /// For a resource, its slice count.
    pub slices: u32,
}

/// A request to build a component.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    pub component: Component,
    pub accel_id: i32,
    pub allow_missing: bool,
    pub contract: String,
    /// [`Checked::effective`] of the backend's entry.
    pub backend_config: Value,
}

/// What a resolver or a datapath declares. The host ignores a resolver's `limits`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub capabilities: Vec<String>,
    pub limits: Limits,
}
