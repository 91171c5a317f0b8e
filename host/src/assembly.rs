//! Builds the plugin components of a spec, all or none, and shuts them down in order.

use std::sync::atomic::AtomicBool;

use abi_stable::std_types::RArc;
use serde::Serialize;
use tutti_sdk::Limits;
use tutti_sdk::abi::message::{Description, Order};
use tutti_sdk::abi::{DataPathBox, ResolverBox, ResourceBox};

use crate::Result;
use crate::plugins::{plugin_message, plugin_result};
use crate::spec::{BackendPlan, EffectiveSpec, Plan};

/// A resource that a runtime holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ResourceInfo {
    /// The entry's `id`.
    pub id: String,
    /// The entry's `type`.
    pub type_name: String,
}

/// One backend's components.
pub(crate) struct Components {
    pub(crate) id: String,
    pub(crate) contract: String,
    pub(crate) scheme: String,
    pub(crate) resolver: ResolverBox,
    pub(crate) datapath: DataPathBox,
    /// The capabilities of the resolver and the datapath together, sorted.
    pub(crate) capabilities: Vec<String>,
    /// Every limit is at least 1.
    pub(crate) limits: Limits,
    /// Set once its resource is lost; [`Assembly::check_grant`] then says why.
    pub(crate) revoked: RArc<AtomicBool>,
    /// The index of its resource in [`Assembly::grants`].
    grant: usize,
}

struct Grant {
    plan: Plan,
    resource: ResourceBox,
}

/// Every component of a runtime. Its owner must drop all queues and targets first.
pub(crate) struct Assembly {
    /// In the spec's order.
    pub(crate) backends: Vec<Components>,
    grants: Vec<Grant>,
}

impl Assembly {
    /// Builds the resources, then each backend's resolver and datapath. On a failure, dropping the
    /// unfinished assembly is the rollback.
    pub(crate) fn build(spec: &EffectiveSpec) -> Result<Self> {
        tracing::debug!("effective spec:\n{spec}");
        spec.refused.iter().for_each(|file| tracing::warn!("{file}"));
        let mut assembly = Self { backends: Vec::new(), grants: Vec::new() };
        for (index, plan) in spec.resources.iter().enumerate() {
            let backend = spec.backends.iter().find(|backend| backend.resource == index);
            let backend = backend.expect("validation gives each resource a backend");
            let created = plan.plugin.create_resource(&order(spec, backend, plan));
            let resource = created.map_err(|error| plan.locate(error))?;
            assembly.grants.push(Grant { plan: plan.clone(), resource });
        }
        for backend in &spec.backends {
            assembly.add_backend(spec, backend)?;
        }
        Ok(assembly)
    }

    fn add_backend(&mut self, spec: &EffectiveSpec, backend: &BackendPlan) -> Result<()> {
        let grant = &self.grants[backend.resource];
        let view = |view| plugin_result(view).map_err(|error| grant.plan.locate(error));
        let BackendPlan { resolver: names, datapath: io, .. } = backend;
        let resolver = (names.plugin)
            .create_resolver(&order(spec, backend, names), view(grant.resource.resolver_view())?)
            .map_err(|error| names.locate(error))?;
        // If this fails, the resolver above is dropped first, as the newest one must be.
        let datapath = (io.plugin)
            .create_datapath(&order(spec, backend, io), view(grant.resource.datapath_view())?)
            .map_err(|error| io.locate(error))?;
        // Store both before calling them, so that a rollback drops them in the usual order.
        let components = self.backends.push_mut(Components {
            id: backend.contract.id.clone(),
            contract: backend.contract.component.name.clone(),
            scheme: backend.scheme.clone(),
            resolver,
            datapath,
            capabilities: Vec::new(),
            limits: Limits::default(),
            revoked: grant.resource.revoked(),
            grant: backend.resource,
        });
        let decode = |plan: &Plan, raw| plugin_message(raw).map_err(|error| plan.locate(error));
        let of_resolver: Description = decode(names, components.resolver.describe())?;
        let of_datapath = decode(io, components.datapath.describe())?;
        components.capabilities = [of_resolver.capabilities, of_datapath.capabilities].concat();
        components.capabilities.sort();
        components.capabilities.dedup();
        components.limits = at_least_one(of_datapath.limits);
        Ok(())
    }

    /// Fails if the resource of backend number `index` has been revoked.
    pub(crate) fn check_grant(&self, index: usize) -> Result<()> {
        let Grant { plan, resource } = &self.grants[self.backends[index].grant];
        plugin_result(resource.check_grant()).map_err(|error| plan.locate(error))
    }

    /// The resources, in the spec's order.
    pub(crate) fn resources(&self) -> Vec<ResourceInfo> {
        let info = |Grant { plan, .. }: &Grant| ResourceInfo {
            id: plan.id.clone(),
            type_name: plan.component.name.clone(),
        };
        self.grants.iter().map(info).collect()
    }

    /// Drops the resolvers, then the datapaths, then shuts down and drops the resources, each
    /// newest first. Every step runs; the first error is returned and later ones are logged.
    pub(crate) fn shutdown(&mut self) -> Result<()> {
        let mut datapaths = Vec::new();
        for Components { resolver, datapath, .. } in self.backends.drain(..).rev() {
            drop(resolver);
            datapaths.push(datapath);
        }
        datapaths.into_iter().for_each(drop);
        let mut outcome = Ok(());
        for Grant { plan, mut resource } in self.grants.drain(..).rev() {
            match plugin_result(resource.shutdown()).map_err(|error| plan.locate(error)) {
                Err(error) if outcome.is_err() => tracing::error!("while shutting down: {error}"),
                result => outcome = outcome.and(result),
            }
        }
        outcome
    }
}

impl Drop for Assembly {
    fn drop(&mut self) {
        if let Err(error) = self.shutdown() {
            tracing::error!("while shutting down: {error}");
        }
    }
}

/// The request to build `plan`, which is a component of `backend`.
fn order(spec: &EffectiveSpec, backend: &BackendPlan, plan: &Plan) -> Order {
    Order {
        component: plan.component.clone(),
        accel_id: spec.accel_id(),
        allow_missing: backend.tolerates_missing,
        contract: backend.contract.component.name.clone(),
        backend_config: backend.contract.checked.effective.clone(),
    }
}

fn at_least_one(mut limits: Limits) -> Limits {
    limits.queues = limits.queues.max(1);
    limits.queues_per_batch = limits.queues_per_batch.max(1);
    limits.batches_in_flight = limits.batches_in_flight.max(1);
    limits.batch_requests = limits.batch_requests.max(1);
    limits.write_unit_bytes = limits.write_unit_bytes.max(1);
    limits
}
