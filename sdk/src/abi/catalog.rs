//! A plugin's factories with their types erased, answering the host's calls.

use std::collections::HashMap;

use abi_stable::sabi_trait::TD_Opaque;
use abi_stable::std_types::{RStr, RString};
use serde::{Serialize, de::DeserializeOwned};

use super::adapter::{Adapter, ResourceAdapter};
use super::guard::answer;
use super::message::{Checked, Component, ContractRow, Kind, Manifest, Order, decode, encode};
use super::{DataPathBox, RawParcel, RawPlugin, RawResult, ResolverBox, ResourceBox};
use crate::config::{Check, parse};
use crate::{
    BackendContext, Code, Contract, DataPathFactory, Parcel, ResolverFactory, ResourceContext,
    ResourceFactory, Result, Revoker,
};

type Checker = fn(&Component) -> Result<Checked>;
type Makers<F> = HashMap<&'static str, F>;
type OverView<T> = fn(Order, Parcel) -> Result<T>;

#[derive(Default)]
pub(crate) struct Catalog {
    manifest: Manifest,
    checkers: HashMap<Kind, Makers<Checker>>,
    resources: Makers<fn(Order) -> Result<ResourceBox>>,
    resolvers: Makers<OverView<ResolverBox>>,
    datapaths: Makers<OverView<DataPathBox>>,
}

impl Catalog {
    pub(crate) fn new(name: &str, version: &str) -> Self {
        let manifest = Manifest {
            name: name.into(),
            version: version.into(),
            sdk_version: crate::VERSION.into(),
            ..Manifest::default()
        };
        Self { manifest, ..Self::default() }
    }

    pub(crate) fn add_resource<F: ResourceFactory>(&mut self) {
        self.manifest.resources.push(F::TYPE.into());
        self.add_checker(Kind::Resource, F::TYPE, |component| report(component, F::check));
        self.resources.insert(F::TYPE, |order| {
            let (config, _) = load(&order.component, F::check)?;
            let context = ResourceContext {
                accel_id: order.accel_id,
                allow_missing: order.allow_missing,
                revoker: Revoker::default(),
            };
            let resource = ResourceAdapter::new(F::build(config, &context)?, context.revoker);
            Ok(ResourceBox::from_value(resource, TD_Opaque))
        });
    }

    pub(crate) fn add_resolver<F: ResolverFactory>(&mut self) {
        self.manifest.resolvers.push(F::TYPE.into());
        self.add_checker(Kind::Resolver, F::TYPE, |component| report(component, F::check));
        self.resolvers.insert(F::TYPE, |order, view| {
            let (config, _) = load(&order.component, F::check)?;
            let resolver = F::build(config, view, &backend(order))?;
            Ok(ResolverBox::from_value(Adapter::new(resolver), TD_Opaque))
        });
    }

    pub(crate) fn add_datapath<F: DataPathFactory>(&mut self) {
        self.manifest.datapaths.push(F::TYPE.into());
        self.add_checker(Kind::DataPath, F::TYPE, |component| report(component, F::check));
        self.datapaths.insert(F::TYPE, |order, view| {
            let (config, _) = load(&order.component, F::check)?;
            let datapath = F::build(config, view, &backend(order))?;
            Ok(DataPathBox::from_value(Adapter::new(datapath), TD_Opaque))
        });
    }

    pub(crate) fn add_contract<C: Contract>(&mut self) {
        self.manifest.contracts.push(ContractRow {
            name: C::NAME.into(),
            resource: C::RESOURCE.into(),
            min_slices: *C::SLICES.start(),
            max_slices: *C::SLICES.end(),
            resolver: C::RESOLVER.into(),
            scheme: C::SCHEME.into(),
            datapath: C::DATAPATH.into(),
            tolerates_missing: C::TOLERATES_MISSING,
        });
        self.add_checker(Kind::Contract, C::NAME, |component| report(component, C::check));
    }

    fn add_checker(&mut self, kind: Kind, name: &'static str, checker: Checker) {
        self.checkers.entry(kind).or_default().insert(name, checker);
    }

    fn find<F: Copy>(&self, makers: Option<&Makers<F>>, component: &Component) -> Result<F> {
        makers.and_then(|makers| makers.get(component.name.as_str())).copied().ok_or_else(|| {
            let (plugin, name) = (&self.manifest.name, &component.name);
            Code::Unsupported.error(format!("the plugin `{plugin}` does not offer `{name}`"))
        })
    }
}

fn load<C: DeserializeOwned>(
    component: &Component,
    check: fn(&mut C, &mut Check) -> Result<()>,
) -> Result<(C, Check)> {
    let mut config = parse(&component.path, &component.config)?;
    let mut context = Check::new(component);
    check(&mut config, &mut context)?;
    Ok((config, context))
}

fn report<C: Serialize + DeserializeOwned>(
    component: &Component,
    check: fn(&mut C, &mut Check) -> Result<()>,
) -> Result<Checked> {
    let (config, context) = load(component, check)?;
    let effective = serde_json::to_value(config).map_err(|error| context.invalid("", error))?;
    Ok(context.finish(effective))
}

fn backend(order: Order) -> BackendContext {
    BackendContext {
        accel_id: order.accel_id,
        contract: order.contract,
        config: order.backend_config,
    }
}

impl RawPlugin for Catalog {
    fn manifest(&self) -> RawResult<RString> {
        answer(|| encode(&self.manifest))
    }

    fn check(&self, component: RStr<'_>) -> RawResult<RString> {
        answer(|| {
            let component: Component = decode(&component)?;
            encode(&self.find(self.checkers.get(&component.kind), &component)?(&component)?)
        })
    }

    fn create_resource(&self, order: RStr<'_>) -> RawResult<ResourceBox> {
        answer(|| {
            let order: Order = decode(&order)?;
            self.find(Some(&self.resources), &order.component)?(order)
        })
    }

    fn create_resolver(&self, order: RStr<'_>, view: RawParcel) -> RawResult<ResolverBox> {
        answer(|| {
            let order: Order = decode(&order)?;
            self.find(Some(&self.resolvers), &order.component)?(order, Parcel(view))
        })
    }

    fn create_datapath(&self, order: RStr<'_>, view: RawParcel) -> RawResult<DataPathBox> {
        answer(|| {
            let order: Order = decode(&order)?;
            self.find(Some(&self.datapaths), &order.component)?(order, Parcel(view))
        })
    }
}
