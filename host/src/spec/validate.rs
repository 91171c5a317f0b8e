//! The validator. It applies the rules in a fixed order, and has plugins check their own keys.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tutti_sdk::abi::message::{Component, Kind};

use super::effective::{BackendPlan, EffectiveSpec, Plan, locate};
use super::schema::{Entries, Entry, Root};
use super::{cpp_compat, invalid, profile, relations};
use crate::{Result, plugins::Plugin};

pub(super) fn validate(root: &Root, base_dir: Option<&Path>) -> Result<EffectiveSpec> {
    let profile = root.accelerator.as_ref().and_then(|section| section.profile.as_deref());
    let accel_id = root.runtime.as_ref().and_then(|section| section.accel_id);
    let (profile, accel_id) = profile::accelerator(profile, accel_id)?;
    let placement = root.placement.clone().unwrap_or_default();
    placement.validate()?;
    let mut entries = Entries::parse(&root.storage)?;
    cpp_compat::translate(&mut entries);

    let registry = root.find_plugins();
    let check_component = |entry: &Entry| {
        let found = registry.find(entry.kind, &entry.type_name);
        let plugin = found.map_err(|error| error.context(format!("{}.type", entry.path)))?;
        check_entry(plugin, entry, base_dir, 0)
    };
    let check_list = |list: &[Entry]| list.iter().map(check_component).collect::<Result<Vec<_>>>();
    let resources = check_list(&entries.resources)?;
    let resolvers = check_list(&entries.resolvers)?;
    let datapaths = check_list(&entries.datapaths)?;

    relations::check_unique_ids(&entries)?;
    let links = relations::link(&entries)?;
    let mut backends = Vec::new();
    for (entry, &links) in entries.backends.iter().zip(&links) {
        let [resource, resolver, datapath] = links;
        let found = registry.find(Kind::Contract, &entry.type_name);
        let plugin = found.map_err(|error| error.context(format!("{}.contract", entry.path)))?;
        let row = plugin.contract(&entry.type_name);
        let slices = resources[resource].checked.slices;
        relations::check_contract(&entry.path, row, &entries, links, slices)?;
        backends.push(BackendPlan {
            contract: check_entry(plugin, entry, base_dir, slices)?,
            tolerates_missing: row.tolerates_missing,
            scheme: entries.schemes[resolver].clone(),
            resource,
            resolver: resolvers[resolver].clone(),
            datapath: datapaths[datapath].clone(),
        });
    }
    relations::check_schemes(&entries)?;
    relations::check_nothing_shared(&entries, &links)?;
    relations::check_all_used(&entries, &links)?;
    if backends.is_empty() {
        return Err(invalid("storage.backends", "the list is empty; declare at least one backend"));
    }

    let contracts = backends.iter().map(|backend| &backend.contract);
    let plans: Vec<_> =
        resources.iter().chain(&resolvers).chain(&datapaths).chain(contracts).collect();
    let mut plugins: Vec<_> = plans.iter().map(|plan| plan.plugin.info()).collect();
    plugins.sort_by(|a, b| a.name.cmp(&b.name));
    plugins.dedup();
    let refused = registry.refused;
    let notes = refused.iter().map(|file| format!("plugins: {file}"));
    let notes = notes.chain(plans.iter().flat_map(|plan| plan.checked.notes.clone())).collect();

    let mut fields = Map::new();
    flatten("accelerator.profile", &json!(profile.to_string()), &mut fields);
    flatten("runtime.accel_id", &json!(accel_id), &mut fields);
    flatten("placement", &json!(placement), &mut fields);
    flatten_storage(&entries, &plans, &mut fields);
    Ok(EffectiveSpec {
        profile,
        accel_id,
        placement,
        resources,
        backends,
        fields,
        notes,
        plugins,
        refused,
    })
}

/// Has `plugin` check the keys of `entry` that it owns. For a backend, `slices` is its resource's.
fn check_entry(
    plugin: &Arc<Plugin>,
    entry: &Entry,
    base_dir: Option<&Path>,
    slices: u32,
) -> Result<Plan> {
    let Entry { kind, path, id, type_name, config } = entry;
    let component = Component {
        kind: *kind,
        name: type_name.clone(),
        path: if *kind == Kind::Resource { path.clone() } else { format!("{path}.config") },
        config: config.clone().into(),
        base_dir: base_dir.map(Into::into),
        slices,
    };
    let checked = plugin.check(&component).map_err(|error| locate(path, error))?;
    Ok(Plan { path: path.clone(), id: id.clone(), plugin: plugin.clone(), component, checked })
}

/// Adds the fields of every entry to `fields`, the host's keys first. `plans` is in spec order.
fn flatten_storage(entries: &Entries, plans: &[&Plan], fields: &mut Map<String, Value>) {
    let (mut schemes, mut references) = (entries.schemes.iter(), entries.references.iter());
    for Plan { path, id, component, checked, .. } in plans {
        let name = &component.name;
        let host_keys = match component.kind {
            Kind::Resource | Kind::DataPath => json!({"id": id, "type": name}),
            Kind::Resolver => json!({"id": id, "type": name, "scheme": schemes.next()}),
            Kind::Contract => {
                let [resource, resolver, datapath] = references.next().expect("one per backend");
                json!({"id": id, "contract": name, "resolver": resolver, "datapath": datapath,
                       "resource": resource})
            }
        };
        flatten(path, &host_keys, fields);
        flatten(&component.path, &checked.effective, fields);
    }
}

/// Adds each scalar, and each list of scalars, in `value` to `fields` under its YAML path.
fn flatten(path: &str, value: &Value, fields: &mut Map<String, Value>) {
    match value {
        // Null is an optional key that was left out.
        Value::Null => {}
        Value::Object(map) => {
            map.iter().for_each(|(key, value)| flatten(&format!("{path}.{key}"), value, fields));
        }
        Value::Array(items) if items.iter().any(|item| item.is_object() || item.is_array()) => {
            for (index, item) in items.iter().enumerate() {
                flatten(&format!("{path}[{index}]"), item, fields);
            }
        }
        _ => drop(fields.insert(path.into(), value.clone())),
    }
}
