//! One entry of a spec that is built in code.

use serde::Serialize;
use serde_json::{Map, Value};

use super::invalid;
use crate::Result;

/// A resource, resolver, datapath or backend for the builder methods of [`Spec`](crate::Spec).
#[derive(Clone, Debug)]
#[must_use]
pub struct SpecEntry {
    id: String,
    type_name: String,
    keys: Map<String, Value>,
    /// The first key whose value could not be serialized, and why.
    fault: Option<(String, String)>,
}

impl SpecEntry {
    /// An entry with this `id` and `type`. For a backend, `type_name` is its `contract`.
    pub fn new(id: impl Into<String>, type_name: impl Into<String>) -> Self {
        Self { id: id.into(), type_name: type_name.into(), keys: Map::new(), fault: None }
    }

    /// Sets a key, named by its YAML path inside the entry, such as `scheme` or `provider.paths`.
    /// It replaces what was there. [`Spec::validate`](crate::Spec::validate) reports any fault.
    pub fn set(mut self, key: &str, value: impl Serialize) -> Self {
        match serde_json::to_value(value) {
            Ok(value) => insert(&mut self.keys, key, value),
            Err(error) => self.fault = self.fault.or(Some((key.into(), error.to_string()))),
        }
        self
    }

    /// Appends the node that YAML would have given to `list`, which is `storage.<group>`.
    pub(super) fn append_to(
        self,
        list: &mut Vec<Value>,
        group: &str,
        type_key: &str,
    ) -> Result<()> {
        if let Some((key, cause)) = self.fault {
            let path = format!("storage.{group}[{}].{key}", list.len());
            return Err(invalid(path, format!("{cause}; pass a value that YAML can hold")));
        }
        let head = [("id".into(), self.id.into()), (type_key.into(), self.type_name.into())];
        list.push(Value::Object(head.into_iter().chain(self.keys).collect()));
        Ok(())
    }
}

fn insert(map: &mut Map<String, Value>, key: &str, value: Value) {
    let Some((first, rest)) = key.split_once('.') else {
        map.insert(key.into(), value);
        return;
    };
    let slot = map.entry(first).or_insert(Value::Null);
    let mut inner = if let Value::Object(inner) = slot.take() { inner } else { Map::new() };
    insert(&mut inner, rest, value);
    *slot = Value::Object(inner);
}
