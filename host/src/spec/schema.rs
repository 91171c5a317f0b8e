//! The YAML keys that the host defines. The rest of each entry belongs to its plugin.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};
use tutti_sdk::abi::message::Kind;
use tutti_sdk::config::{nearest, parse, parse_path};

use super::placement::Placement;
use crate::{Result, plugins::Registry};

const ID_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Root {
    pub(super) accelerator: Option<Accelerator>,
    pub(super) runtime: Option<Runtime>,
    pub(super) placement: Option<Placement>,
    pub(super) plugins: Option<Plugins>,
    pub(super) storage: Storage,
}

impl Root {
    pub(super) fn find_plugins(&self) -> Registry {
        let Plugins { dirs, builtin } = self.plugins.clone().unwrap_or_default();
        let dirs: Vec<_> = dirs.into_iter().flatten().map(|dir| dir.0).collect();
        Registry::discover(&dirs, builtin.unwrap_or(true))
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Accelerator {
    pub(super) profile: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Runtime {
    pub(super) accel_id: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Plugins {
    pub(super) dirs: Option<Vec<Directory>>,
    pub(super) builtin: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
pub(super) struct Directory(pub(super) PathBuf);

impl TryFrom<PathBuf> for Directory {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        parse_path(&path, "".as_ref()).map(Self)
    }
}

/// The entries, unparsed, so that those built in code go through the same parser as YAML.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Storage {
    pub(super) resources: Vec<Value>,
    pub(super) resolvers: Vec<Value>,
    pub(super) datapaths: Vec<Value>,
    pub(super) backends: Vec<Value>,
}

/// What every entry of `storage` has.
pub(super) struct Entry {
    pub(super) kind: Kind,
    /// The entry's YAML path.
    pub(super) path: String,
    pub(super) id: String,
    /// The entry's `type`, or a backend's `contract`.
    pub(super) type_name: String,
    /// The keys that its plugin parses: its `config`, or all of a resource's other keys.
    pub(super) config: Map<String, Value>,
}

/// The parsed form of [`Storage`].
#[derive(Default)]
pub(super) struct Entries {
    pub(super) resources: Vec<Entry>,
    pub(super) resolvers: Vec<Entry>,
    pub(super) datapaths: Vec<Entry>,
    pub(super) backends: Vec<Entry>,
    /// The scheme of each resolver.
    pub(super) schemes: Vec<String>,
    /// The ids of each backend's resource, resolver and datapath.
    pub(super) references: Vec<[String; 3]>,
}

impl Entries {
    pub(super) fn parse(storage: &Storage) -> Result<Self> {
        let entry = |kind, path, Id(id), Text(type_name), config: Option<_>| Entry {
            kind,
            path,
            id,
            type_name,
            config: config.unwrap_or_default(),
        };
        let mut all = Self::default();
        for (path, node) in with_paths("resources", &storage.resources) {
            let (Resource { id, r#type }, config) = parse_resource(&path, node)?;
            all.resources.push(entry(Kind::Resource, path, id, r#type, Some(config)));
        }
        for (path, node) in with_paths("resolvers", &storage.resolvers) {
            let Resolver { id, r#type, scheme, config } = parse(&path, node)?;
            all.resolvers.push(entry(Kind::Resolver, path, id, r#type, config));
            all.schemes.push(scheme.0);
        }
        for (path, node) in with_paths("datapaths", &storage.datapaths) {
            let DataPath { id, r#type, config } = parse(&path, node)?;
            all.datapaths.push(entry(Kind::DataPath, path, id, r#type, config));
        }
        for (path, node) in with_paths("backends", &storage.backends) {
            let Backend { id, contract, resource, resolver, datapath, config } =
                parse(&path, node)?;
            all.backends.push(entry(Kind::Contract, path, id, contract, config));
            all.references.push([resource.0, resolver.0, datapath.0]);
        }
        Ok(all)
    }

    /// The lists that backends refer to, each with the backend's key for it.
    pub(super) fn components(&self) -> [(&str, &[Entry]); 3] {
        [
            ("resource", &self.resources),
            ("resolver", &self.resolvers),
            ("datapath", &self.datapaths),
        ]
    }
}

fn with_paths<'a>(list: &str, nodes: &'a [Value]) -> impl Iterator<Item = (String, &'a Value)> {
    nodes.iter().enumerate().map(move |(index, node)| (format!("storage.{list}[{index}]"), node))
}

/// Splits a resource's entry into the host's keys and the plugin's.
fn parse_resource(path: &str, node: &Value) -> Result<(Resource, Map<String, Value>)> {
    const HOST_KEYS: [&str; 2] = ["id", "type"];
    let keys: Map<String, Value> = parse(path, node)?;
    // If `id` or `type` is absent, keep a likely misspelling of it, so that the error suggests it.
    let absent: Vec<_> = HOST_KEYS.into_iter().filter(|key| !keys.contains_key(*key)).collect();
    let (own, mut settings): (Map<_, _>, Map<_, _>) = keys
        .into_iter()
        .partition(|(key, _)| HOST_KEYS.contains(&key.as_str()) || nearest(key, &absent).is_some());
    if let Some(config @ Value::Null) = settings.get_mut("config") {
        *config = Map::new().into();
    }
    Ok((parse(path, &own.into())?, settings))
}

/// Whether `scheme` is `base`, with or without a suffix such as `+fast`.
pub(super) fn has_scheme(scheme: &str, base: &str) -> bool {
    let suffix = scheme.strip_prefix(base);
    suffix.is_some_and(|rest| rest.is_empty() || (rest.starts_with('+') && rest != "+"))
}

/// A string that is not empty.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Text(String);

impl TryFrom<String> for Text {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() { Err("the text is empty; write a name") } else { Ok(Self(text)) }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Text")]
struct Id(String);

impl TryFrom<Text> for Id {
    type Error = String;

    fn try_from(Text(id): Text) -> Result<Self, String> {
        if id.len() > ID_BYTES_MAX {
            return Err(format!("it has {} bytes; shorten it to {ID_BYTES_MAX}", id.len()));
        }
        Ok(Self(id))
    }
}

#[derive(Deserialize)]
struct Resource {
    id: Id,
    r#type: Text,
}

#[derive(Deserialize)]
struct Resolver {
    id: Id,
    r#type: Text,
    scheme: Text,
    config: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct DataPath {
    id: Id,
    r#type: Text,
    config: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct Backend {
    id: Id,
    contract: Text,
    resource: Text,
    resolver: Text,
    datapath: Text,
    config: Option<Map<String, Value>>,
}
