//! The validator: every rule in a fixed order, with the plugins checking what they own.

use serde_json::{Map, Value};
use tutti_sdk::abi::message::{Component, Kind};

use super::effective::{BackendPlan, EffectiveSpec, Plan};
use super::relations::{self, Links};
use super::schema::{At, Backend, Entries, Id, Text};
use super::{Spec, cpp, dump, invalid, profile};
use crate::Result;
use crate::plugins::Registry;

pub(super) fn validate(spec: &Spec) -> Result<EffectiveSpec> {
    let (profile, accel_id) = profile::accelerator(spec.profile.as_deref(), spec.accel_id)?;
    spec.placement.validate()?;
    let mut entries = Entries::parse(&spec.storage)?;
    cpp::translate(&mut entries);
    let checker = Checker { spec, registry: spec.registry() };
    let components = checker.components(&entries)?;
    relations::ids_are_unique(&entries)?;
    let links = relations::link(&entries)?;
    let backends = (entries.backends.iter().zip(&links))
        .map(|(backend, links)| checker.backend(backend, *links, &entries, &components))
        .collect::<Result<Vec<_>>>()?;
    relations::schemes_are_sound(&entries)?;
    relations::nothing_is_shared(&entries, &links)?;
    relations::everything_is_used(&entries, &links)?;
    if backends.is_empty() {
        return Err(invalid("storage.backends", "the list is empty; declare at least one backend"));
    }

    let Components { resources, resolvers, datapaths } = &components;
    let contracts = backends.iter().map(|backend| &backend.contract);
    let plans: Vec<_> =
        resources.iter().chain(resolvers).chain(datapaths).chain(contracts).collect();
    let mut plugins: Vec<_> = plans.iter().map(|plan| plan.plugin.info()).collect();
    plugins.sort_by(|a, b| a.name.cmp(&b.name));
    plugins.dedup();
    let refused = checker.registry.refused().iter().map(|file| format!("plugins: {file}"));
    let notes = refused.chain(plans.iter().flat_map(|plan| plan.checked.notes.clone())).collect();
    Ok(EffectiveSpec {
        fields: dump::fields(profile, accel_id, &spec.placement, &entries, &components, &backends),
        resources: components.resources,
        profile,
        accel_id,
        placement: spec.placement.clone(),
        backends,
        plugins,
        notes,
        refused: checker.registry.refused().into(),
    })
}

/// The checked entries of three groups, each in the spec's order.
pub(super) struct Components {
    pub(super) resources: Vec<Plan>,
    pub(super) resolvers: Vec<Plan>,
    pub(super) datapaths: Vec<Plan>,
}

struct Checker<'a> {
    spec: &'a Spec,
    registry: Registry,
}

impl Checker<'_> {
    fn components(&self, entries: &Entries) -> Result<Components> {
        let resources = entries.resources.iter().map(|At { path, entry }| {
            self.component(Kind::Resource, path, &entry.id, &entry.r#type, Some(&entry.settings))
        });
        let resolvers = entries.resolvers.iter().map(|At { path, entry }| {
            self.component(Kind::Resolver, path, &entry.id, &entry.r#type, entry.config.as_ref())
        });
        let datapaths = entries.datapaths.iter().map(|At { path, entry }| {
            self.component(Kind::DataPath, path, &entry.id, &entry.r#type, entry.config.as_ref())
        });
        Ok(Components {
            resources: resources.collect::<Result<_>>()?,
            resolvers: resolvers.collect::<Result<_>>()?,
            datapaths: datapaths.collect::<Result<_>>()?,
        })
    }

    fn component(
        &self,
        kind: Kind,
        path: &str,
        id: &Id,
        name: &Text,
        config: Option<&Map<String, Value>>,
    ) -> Result<Plan> {
        let found = self.registry.find(kind, &name.0);
        let plugin = found.map_err(|error| error.context(format!("{path}.type")))?;
        Plan::check(plugin, path, &id.0, self.describe(kind, path, name, config))
    }

    fn backend(
        &self,
        backend: &At<Backend>,
        links: Links,
        entries: &Entries,
        components: &Components,
    ) -> Result<BackendPlan> {
        let At { path, entry } = backend;
        let found = self.registry.contract(&entry.contract.0);
        let (plugin, row) = found.map_err(|error| error.context(format!("{path}.contract")))?;
        let slices = components.resources[links.resource].checked.slices;
        relations::contract_holds(path, row, entries, links, slices)?;
        let component = self.describe(Kind::Contract, path, &entry.contract, entry.config.as_ref());
        Ok(BackendPlan {
            contract: Plan::check(plugin, path, &entry.id.0, Component { slices, ..component })?,
            tolerates_missing: row.tolerates_missing,
            scheme: entries.resolvers[links.resolver].entry.scheme.0.clone(),
            resource: links.resource,
            resolver: components.resolvers[links.resolver].clone(),
            datapath: components.datapaths[links.datapath].clone(),
        })
    }

    /// The entry at `path` as its plugin sees it.
    fn describe(
        &self,
        kind: Kind,
        path: &str,
        name: &Text,
        config: Option<&Map<String, Value>>,
    ) -> Component {
        Component {
            kind,
            name: name.0.clone(),
            path: if kind == Kind::Resource { path.into() } else { format!("{path}.config") },
            config: config.cloned().unwrap_or_default().into(),
            base_dir: self.spec.base_dir.clone(),
            ..Component::default()
        }
    }
}
