//! The effective spec as a flat list of YAML paths and values, and how a value is printed.

use serde_json::{Map, Value, json};

use super::schema::Entries;
use super::validate::Components;
use super::{BackendPlan, Placement, Profile};

/// Every field, in the order of the dump.
pub(super) fn fields(
    profile: Profile,
    accel_id: i32,
    placement: &Placement,
    entries: &Entries,
    components: &Components,
    backends: &[BackendPlan],
) -> Map<String, Value> {
    let mut fields = Map::new();
    let mut add = |path: &str, value: &Value| flatten(path.into(), value, &mut fields);
    add("accelerator.profile", &profile.to_string().into());
    add("runtime.accel_id", &accel_id.into());
    add("placement", &json!(placement));
    for plan in &components.resources {
        add(&plan.path, &json!({"id": plan.id, "type": plan.component.name}));
        add(&plan.path, &plan.checked.effective);
    }
    for (plan, at) in components.resolvers.iter().zip(&entries.resolvers) {
        let scheme = &at.entry.scheme.0;
        add(&plan.path, &json!({"id": plan.id, "type": plan.component.name, "scheme": scheme}));
        add(&plan.component.path, &plan.checked.effective);
    }
    for plan in &components.datapaths {
        add(&plan.path, &json!({"id": plan.id, "type": plan.component.name}));
        add(&plan.component.path, &plan.checked.effective);
    }
    for BackendPlan { contract: plan, resource, resolver, datapath, .. } in backends {
        let resource = &components.resources[*resource].id;
        add(&plan.path, &json!({"id": plan.id, "contract": plan.component.name}));
        add(&plan.path, &json!({"resolver": resolver.id, "datapath": datapath.id}));
        add(&plan.path, &json!({"resource": resource}));
        add(&plan.component.path, &plan.checked.effective);
    }
    fields
}

fn flatten(path: String, value: &Value, fields: &mut Map<String, Value>) {
    match value {
        // An optional key that was left out.
        Value::Null => {}
        Value::Object(map) => {
            map.iter().for_each(|(key, value)| flatten(format!("{path}.{key}"), value, fields));
        }
        Value::Array(items) if items.iter().any(|item| item.is_object() || item.is_array()) => {
            for (index, item) in items.iter().enumerate() {
                flatten(format!("{path}[{index}]"), item, fields);
            }
        }
        _ => drop(fields.insert(path, value.clone())),
    }
}

/// A field's value as the dump prints it.
pub(super) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => format!("\"{}\"", text.chars().map(escape).collect::<String>()),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(text).collect::<Vec<_>>().join(", "))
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
