//! A plugin's list of factories, and how the host's requests to check and build reach them.

use abi_stable::std_types::{RStr, RString};
use serde::{Serialize, de::DeserializeOwned};

use crate::abi::adapter::{guarded, raw_datapath, raw_resolver, raw_resource};
use crate::abi::interface::*;
use crate::abi::message::{Checked, Component, ContractRow, Kind, Manifest, Order, decode, encode};
use crate::config::{Check, parse};
use crate::contract::{BackendContext, Contract};
use crate::error::{Code, Result};
use crate::resource::{ResourceContext, ResourceFactory, Revoker};
use crate::{datapath::DataPathFactory, parcel::Parcel, resolver::ResolverFactory};

/// The factories and contracts that one `.so` offers.
///
/// Write a `fn() -> Plugin` that does nothing but list them, and pass it to
/// [`export_plugin!`](crate::export_plugin). Hosts call it from any thread, any number of times.
#[must_use]
pub struct Plugin(pub(crate) Catalog);

impl Plugin {
    /// An empty plugin. The file for the name `my-store` is `libtutti_plugin_my_store.so`.
    pub fn new(name: &str, version: &str) -> Self {
        let (name, version, sdk_version) = (name.into(), version.into(), crate::VERSION.into());
        let manifest = Manifest { name, version, sdk_version, ..Manifest::default() };
        Self(Catalog { manifest, ..Catalog::default() })
    }

    /// Adds a resource type, which configs name by [`ResourceFactory::TYPE`].
    pub fn resource<F: ResourceFactory>(mut self) -> Self {
        self.0.manifest.resources.push(F::TYPE.into());
        self.0.resources.push((F::TYPE, |order| {
            let (config, _) = load_config(&order.component, F::check)?;
            let Order { accel_id, allow_missing, .. } = order;
            let context = ResourceContext { accel_id, allow_missing, revoker: Revoker::default() };
            Ok(raw_resource(Box::new(F::build(config, &context)?), context.revoker))
        }));
        self.with_checker(Kind::Resource, F::TYPE, |component| check_config(component, F::check))
    }

    /// Adds a resolver type, which configs name by [`ResolverFactory::TYPE`].
    pub fn resolver<F: ResolverFactory>(mut self) -> Self {
        self.0.manifest.resolvers.push(F::TYPE.into());
        self.0.resolvers.push((F::TYPE, |order, view| {
            let (config, _) = load_config(&order.component, F::check)?;
            Ok(raw_resolver(Box::new(F::build(config, view, &backend_context(order))?)))
        }));
        self.with_checker(Kind::Resolver, F::TYPE, |component| check_config(component, F::check))
    }

    /// Adds a datapath type, which configs name by [`DataPathFactory::TYPE`].
    pub fn datapath<F: DataPathFactory>(mut self) -> Self {
        self.0.manifest.datapaths.push(F::TYPE.into());
        self.0.datapaths.push((F::TYPE, |order, view| {
            let (config, _) = load_config(&order.component, F::check)?;
            Ok(raw_datapath(F::build(config, view, &backend_context(order))?))
        }));
        self.with_checker(Kind::DataPath, F::TYPE, |component| check_config(component, F::check))
    }

    /// Adds a contract, which configs name by [`Contract::NAME`].
    pub fn contract<C: Contract>(mut self) -> Self {
        self.0.manifest.contracts.push(ContractRow {
            name: C::NAME.into(),
            resource: C::RESOURCE.into(),
            min_slices: *C::SLICES.start(),
            max_slices: *C::SLICES.end(),
            resolver: C::RESOLVER.into(),
            scheme: C::SCHEME.into(),
            datapath: C::DATAPATH.into(),
            tolerates_missing: C::TOLERATES_MISSING,
        });
        self.with_checker(Kind::Contract, C::NAME, |component| check_config(component, C::check))
    }

    fn with_checker(mut self, kind: Kind, name: &'static str, checker: Checker) -> Self {
        self.0.checkers[kind as usize].push((name, checker));
        self
    }
}

type ByName<F> = Vec<(&'static str, F)>;
type Checker = fn(&Component) -> Result<Checked>;
/// Builds a resolver or a datapath from its resource's view.
type Builder<T> = fn(Order, Parcel) -> Result<T>;
type CheckHook<C> = fn(&mut C, &mut Check) -> Result<()>;

/// A plugin's factories with their types erased.
#[derive(Default)]
pub(crate) struct Catalog {
    manifest: Manifest,
    /// Indexed by [`Kind`].
    checkers: [ByName<Checker>; 4],
    resources: ByName<fn(Order) -> Result<ResourceBox>>,
    resolvers: ByName<Builder<ResolverBox>>,
    datapaths: ByName<Builder<DataPathBox>>,
}

impl Catalog {
    fn find<F: Copy>(&self, table: &ByName<F>, component: &Component) -> Result<F> {
        table.iter().rfind(|row| row.0 == component.name).map(|row| row.1).ok_or_else(|| {
            let (plugin, name) = (&self.manifest.name, &component.name);
            Code::Unsupported.error(format!("the plugin `{plugin}` does not offer `{name}`"))
        })
    }
}

impl RawPlugin for Catalog {
    fn manifest(&self) -> RawResult<RString> {
        guarded(|| encode(&self.manifest))
    }

    fn check(&self, component: RStr<'_>) -> RawResult<RString> {
        guarded(|| {
            let component: Component = decode(&component)?;
            encode(&self.find(&self.checkers[component.kind as usize], &component)?(&component)?)
        })
    }

    fn create_resource(&self, order: RStr<'_>) -> RawResult<ResourceBox> {
        guarded(|| {
            let order: Order = decode(&order)?;
            self.find(&self.resources, &order.component)?(order)
        })
    }

    fn create_resolver(&self, order: RStr<'_>, view: RawParcel) -> RawResult<ResolverBox> {
        guarded(|| {
            let order: Order = decode(&order)?;
            self.find(&self.resolvers, &order.component)?(order, Parcel(view))
        })
    }

    fn create_datapath(&self, order: RStr<'_>, view: RawParcel) -> RawResult<DataPathBox> {
        guarded(|| {
            let order: Order = decode(&order)?;
            self.find(&self.datapaths, &order.component)?(order, Parcel(view))
        })
    }
}

/// Parses a component's config, and passes it through the factory's `check` hook.
fn load_config<C: DeserializeOwned>(
    component: &Component,
    hook: CheckHook<C>,
) -> Result<(C, Check)> {
    let mut config = parse(&component.path, &component.config)?;
    let mut check = Check::new(component);
    hook(&mut config, &mut check)?;
    Ok((config, check))
}

/// As [`load_config`], but returns the result in the form that the host's validator reads.
fn check_config<C: Serialize + DeserializeOwned>(
    component: &Component,
    hook: CheckHook<C>,
) -> Result<Checked> {
    let (config, check) = load_config(component, hook)?;
    let effective = serde_json::to_value(config).map_err(|error| check.invalid("", error))?;
    Ok(check.finish(effective))
}

fn backend_context(Order { accel_id, contract, backend_config, .. }: Order) -> BackendContext {
    BackendContext { accel_id, contract, config: backend_config }
}
