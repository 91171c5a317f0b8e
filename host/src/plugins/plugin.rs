//! One loaded plugin, and the calls into it.

use std::fmt;

use abi_stable::std_types::RString;
use serde::{Serialize, de::DeserializeOwned};
use tutti_sdk::abi::message::{
    Checked, Component, ContractRow, Kind, Manifest, Order, decode, encode,
};
use tutti_sdk::abi::{DataPathBox, PluginBox, RawParcel, RawResult, ResolverBox, ResourceBox};

use crate::Result;

/// Converts a result that has crossed the ABI into an ordinary one.
pub(crate) fn plugin_result<T>(raw: RawResult<T>) -> Result<T> {
    raw.into_result().map_err(Into::into)
}

/// As [`plugin_result`], for a call that returns a JSON message.
pub(crate) fn plugin_message<T: DeserializeOwned>(raw: RawResult<RString>) -> Result<T> {
    decode(&plugin_result(raw)?)
}

pub(crate) struct Plugin {
    raw: PluginBox,
    manifest: Manifest,
    origin: String,
}

impl Plugin {
    pub(super) fn new(raw: PluginBox, origin: &str) -> Result<Self> {
        Ok(Self { manifest: plugin_message(raw.manifest())?, raw, origin: origin.into() })
    }

    pub(super) fn name(&self) -> &str {
        &self.manifest.name
    }

    /// The names of the types or contracts of this `kind` that the plugin offers.
    pub(super) fn names(&self, kind: Kind) -> Vec<&str> {
        let types = match kind {
            Kind::Resource => &self.manifest.resources,
            Kind::Resolver => &self.manifest.resolvers,
            Kind::DataPath => &self.manifest.datapaths,
            Kind::Contract => {
                return self.manifest.contracts.iter().map(|row| &*row.name).collect();
            }
        };
        types.iter().map(String::as_str).collect()
    }

    /// One of the contracts that [`names`](Self::names) lists.
    pub(crate) fn contract(&self, name: &str) -> &ContractRow {
        self.manifest.contracts.iter().find(|row| row.name == name).expect("the plugin offers it")
    }

    pub(crate) fn info(&self) -> PluginInfo {
        PluginInfo {
            name: self.manifest.name.clone(),
            version: self.manifest.version.clone(),
            sdk_version: self.manifest.sdk_version.clone(),
            origin: self.origin.clone(),
            contracts: self.names(Kind::Contract).into_iter().map(Into::into).collect(),
        }
    }

    pub(crate) fn check(&self, component: &Component) -> Result<Checked> {
        plugin_message(self.raw.check(encode(component)?.as_rstr()))
    }

    pub(crate) fn create_resource(&self, order: &Order) -> Result<ResourceBox> {
        plugin_result(self.raw.create_resource(encode(order)?.as_rstr()))
    }

    pub(crate) fn create_resolver(&self, order: &Order, view: RawParcel) -> Result<ResolverBox> {
        plugin_result(self.raw.create_resolver(encode(order)?.as_rstr(), view))
    }

    pub(crate) fn create_datapath(&self, order: &Order, view: RawParcel) -> Result<DataPathBox> {
        plugin_result(self.raw.create_datapath(encode(order)?.as_rstr(), view))
    }
}

impl fmt::Display for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({})", self.name(), self.origin)
    }
}

/// A loaded plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PluginInfo {
    /// The name that the plugin declares.
    pub name: String,
    /// The plugin's own version.
    pub version: String,
    /// The version of the SDK that it was built with.
    pub sdk_version: String,
    /// The absolute path of its file, or `built-in`.
    pub origin: String,
    /// The contracts that it offers.
    pub contracts: Vec<String>,
}
