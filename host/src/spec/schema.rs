//! The keys that the host owns. Plugins own what is left of each entry.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};
use tutti_sdk::config::{nearest, parse, parse_path};

use super::Placement;
use crate::Result;

const ID_BYTES_MAX: usize = 255;

#[derive(Deserialize)]
pub(super) struct Root {
    pub(super) accelerator: Option<Accelerator>,
    pub(super) runtime: Option<Runtime>,
    pub(super) placement: Option<Placement>,
    pub(super) plugins: Option<Plugins>,
    pub(super) storage: Storage,
}

#[derive(Deserialize)]
pub(super) struct Accelerator {
    pub(super) profile: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Runtime {
    pub(super) accel_id: Option<i32>,
}

#[derive(Default, Deserialize)]
pub(super) struct Plugins {
    pub(super) dirs: Option<Vec<Directory>>,
    pub(super) builtin: Option<bool>,
}

#[derive(Deserialize)]
#[serde(try_from = "PathBuf")]
pub(super) struct Directory(pub(super) PathBuf);

impl TryFrom<PathBuf> for Directory {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        parse_path(&path, "".as_ref()).map(Self)
    }
}

/// The entries as they were written, so that those built in code pass the same parser.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Storage {
    pub(super) resources: Vec<Value>,
    pub(super) resolvers: Vec<Value>,
    pub(super) datapaths: Vec<Value>,
    pub(super) backends: Vec<Value>,
}

/// A string that is not empty.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Text(pub(super) String);

impl TryFrom<String> for Text {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() { Err("the text is empty; write a name") } else { Ok(Self(text)) }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Text")]
pub(super) struct Id(pub(super) String);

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
pub(super) struct Resource {
    pub(super) id: Id,
    pub(super) r#type: Text,
    /// Every other key.
    #[serde(skip)]
    pub(super) settings: Map<String, Value>,
}

#[derive(Deserialize)]
pub(super) struct Resolver {
    pub(super) id: Id,
    pub(super) r#type: Text,
    pub(super) scheme: Text,
    pub(super) config: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
pub(super) struct DataPath {
    pub(super) id: Id,
    pub(super) r#type: Text,
    pub(super) config: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
pub(super) struct Backend {
    pub(super) id: Id,
    pub(super) contract: Text,
    pub(super) resource: Text,
    pub(super) resolver: Text,
    pub(super) datapath: Text,
    pub(super) config: Option<Map<String, Value>>,
}

/// An entry and its YAML path.
pub(super) struct At<T> {
    pub(super) path: String,
    pub(super) entry: T,
}

pub(super) struct Entries {
    pub(super) resources: Vec<At<Resource>>,
    pub(super) resolvers: Vec<At<Resolver>>,
    pub(super) datapaths: Vec<At<DataPath>>,
    pub(super) backends: Vec<At<Backend>>,
}

impl Entries {
    pub(super) fn parse(storage: &Storage) -> Result<Self> {
        Ok(Self {
            resources: group("resources", &storage.resources, resource)?,
            resolvers: group("resolvers", &storage.resolvers, parse)?,
            datapaths: group("datapaths", &storage.datapaths, parse)?,
            backends: group("backends", &storage.backends, parse)?,
        })
    }
}

fn group<T>(
    name: &str,
    nodes: &[Value],
    read: fn(&str, &Value) -> Result<T>,
) -> Result<Vec<At<T>>> {
    let at = |(index, node)| {
        let path = format!("storage.{name}[{index}]");
        Ok(At { entry: read(&path, node)?, path })
    };
    nodes.iter().enumerate().map(at).collect()
}

fn resource(path: &str, node: &Value) -> Result<Resource> {
    const OWN: [&str; 2] = ["id", "type"];
    let keys: Map<String, Value> = parse(path, node)?;
    // A misspelling of an absent key stays with the host, which can then suggest the right one.
    let absent: Vec<_> = OWN.into_iter().filter(|key| !keys.contains_key(*key)).collect();
    let (own, mut settings): (Map<_, _>, Map<_, _>) = keys
        .into_iter()
        .partition(|(key, _)| OWN.contains(&key.as_str()) || nearest(key, &absent).is_some());
    if let Some(config @ Value::Null) = settings.get_mut("config") {
        *config = Map::new().into();
    }
    Ok(Resource { settings, ..parse(path, &own.into())? })
}
