//! A spec that has passed every rule, with each entry bound to its plugin.

use std::fmt;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value};
use tutti_sdk::abi::message::{Checked, Component};

use super::{placement::Placement, profile::Profile};
use crate::plugins::{Plugin, PluginInfo, RefusedPlugin};
use crate::{Error, Result};

/// A valid [`Spec`](crate::Spec) with its defaults filled in, from which runtimes are built.
///
/// It displays as one `path = value` line per field, and serializes as a map of the same paths and
/// values in the same order.
#[derive(Clone)]
pub struct EffectiveSpec {
    pub(crate) profile: Profile,
    pub(super) accel_id: i32,
    pub(crate) placement: Placement,
    pub(crate) resources: Vec<Plan>,
    pub(crate) backends: Vec<BackendPlan>,
    /// Every setting by its YAML path, in the order in which they are displayed.
    pub(super) fields: Map<String, Value>,
    pub(super) notes: Vec<String>,
    pub(super) plugins: Vec<PluginInfo>,
    pub(crate) refused: Vec<RefusedPlugin>,
}

impl EffectiveSpec {
    /// The index of the accelerator, or -1 for none.
    pub fn accel_id(&self) -> i32 {
        self.accel_id
    }

    /// Remarks for the user, each starting with a YAML path: keys that have no effect, and plugin
    /// files that were refused but not needed.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The plugins that the spec uses, sorted by name.
    pub fn plugins(&self) -> &[PluginInfo] {
        &self.plugins
    }
}

impl fmt::Display for EffectiveSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = self.fields.iter();
        fields.try_for_each(|(path, value)| writeln!(f, "{path} = {}", format_value(value)))
    }
}

impl fmt::Debug for EffectiveSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EffectiveSpec").field(&self.fields).finish()
    }
}

impl Serialize for EffectiveSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.fields.serialize(serializer)
    }
}

/// An entry that its plugin has accepted, with everything needed to build the component.
#[derive(Clone)]
pub(crate) struct Plan {
    /// The entry's YAML path.
    pub(crate) path: String,
    pub(crate) id: String,
    pub(crate) plugin: Arc<Plugin>,
    pub(crate) component: Component,
    pub(crate) checked: Checked,
}

impl Plan {
    /// Puts this entry's YAML path in front of an error from its plugin, unless it is there.
    pub(crate) fn locate(&self, error: Error) -> Error {
        locate(&self.path, error)
    }
}

pub(super) fn locate(path: &str, error: Error) -> Error {
    if error.message().starts_with(path) { error } else { error.context(path) }
}

#[derive(Clone)]
pub(crate) struct BackendPlan {
    /// The backend's own entry.
    pub(crate) contract: Plan,
    pub(crate) tolerates_missing: bool,
    pub(crate) scheme: String,
    /// An index into [`EffectiveSpec::resources`].
    pub(crate) resource: usize,
    pub(crate) resolver: Plan,
    pub(crate) datapath: Plan,
}

/// A field's value as [`EffectiveSpec`] displays it.
fn format_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("\"{}\"", text.chars().map(escape).collect::<String>()),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(format_value).collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

fn escape(character: char) -> String {
    match character {
        '\\' | '"' | '\n' | '\r' | '\t' => character.escape_default().to_string(),
        control if control.is_ascii_control() => format!("\\x{:02x}", u32::from(control)),
        other => other.to_string(),
    }
}
