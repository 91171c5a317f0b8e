//! Plugins with settings and contracts but no behaviour: validation must build nothing.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tutti_sdk::config::{ByteSize, Check, Empty};
use tutti_sdk::{
    BackendContext, Consumer, Contract, DataPath, DataPathFactory, Parcel, Plugin, Resolved,
    Resolver, ResolverFactory, Resource, ResourceContext, ResourceFactory, Result, Target,
};

tutti_sdk::link_plugin!(toy);
tutti_sdk::link_plugin!(rival);

fn toy() -> Plugin {
    Plugin::new("toy", "1.2.3")
        .resource::<Part<0>>()
        .resource::<Part<1>>()
        .resolver::<Part<0>>()
        .resolver::<Part<1>>()
        .datapath::<Part<0>>()
        .datapath::<Part<1>>()
        .datapath::<Part<2>>()
        .contract::<Narrow>()
        .contract::<Wide>()
}

fn rival() -> Plugin {
    Plugin::new("rival", "0.1.0").datapath::<Part<2>>()
}

/// The `N`th type of each kind.
enum Part<const N: usize> {}

#[derive(Serialize, Deserialize)]
struct Shelf {
    config: Bays,
}

#[derive(Serialize, Deserialize)]
struct Bays {
    bays: u32,
    path: Option<PathBuf>,
    tags: Option<Vec<String>>,
}

impl<const N: usize> ResourceFactory for Part<N> {
    const TYPE: &'static str = ["shelf", "floor"][N];
    type Config = Shelf;

    fn check(Shelf { config }: &mut Shelf, check: &mut Check) -> Result<()> {
        if config.bays == 0 {
            return Err(check.invalid("config.bays", "it is 0; write 1 or more"));
        }
        check.set_slices(config.bays);
        if let Some(path) = &mut config.path {
            *path = check.absolute("config.path", path)?;
        }
        Ok(())
    }

    fn build(_: Shelf, _: &ResourceContext) -> Result<Self> {
        unreachable!()
    }
}

impl<const N: usize> ResolverFactory for Part<N> {
    const TYPE: &'static str = ["labels", "index"][N];
    type Config = Empty;

    fn build(_: Empty, _: Parcel, _: &BackendContext) -> Result<Self> {
        unreachable!()
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cart {
    wheels: u8,
    bell: bool,
}

impl<const N: usize> DataPathFactory for Part<N> {
    const TYPE: &'static str = ["cart", "crane", "disputed"][N];
    type Config = Cart;

    fn check(cart: &mut Cart, check: &mut Check) -> Result<()> {
        assert_ne!(cart.wheels, 13, "unlucky");
        if cart.bell {
            check.note("bell", "it has no effect");
        }
        Ok(())
    }

    fn build(_: Cart, _: Parcel, _: &BackendContext) -> Result<Self> {
        unreachable!()
    }
}

struct Narrow;

impl Contract for Narrow {
    const NAME: &'static str = "narrow";
    const RESOURCE: &'static str = "shelf";
    const RESOLVER: &'static str = "labels";
    const SCHEME: &'static str = "toy";
    const DATAPATH: &'static str = "cart";
    type Config = Empty;
}

#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Wide {
    unit: ByteSize,
}

impl Default for Wide {
    fn default() -> Self {
        Self { unit: ByteSize(4096) }
    }
}

impl Contract for Wide {
    const NAME: &'static str = "wide";
    const RESOURCE: &'static str = "shelf";
    const SLICES: RangeInclusive<u32> = 2..=4;
    const RESOLVER: &'static str = "labels";
    const SCHEME: &'static str = "toy";
    const DATAPATH: &'static str = "cart";
    type Config = Self;

    fn check(config: &mut Self, check: &mut Check) -> Result<()> {
        if !config.unit.0.is_multiple_of(check.slices().into()) {
            return Err(check.invalid("unit", "the bays do not divide it; round it"));
        }
        Ok(())
    }
}

impl<const N: usize> Resource for Part<N> {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        match *self {}
    }
}

impl<const N: usize> Resolver for Part<N> {
    fn resolve(&self, _: &str) -> Result<Resolved> {
        match *self {}
    }
}

impl<const N: usize> DataPath for Part<N> {
    type Target = Self;

    fn open(&self, _: Parcel) -> Result<Self> {
        match *self {}
    }
}

impl<const N: usize> Target for Part<N> {
    fn size(&self) -> Result<u64> {
        match *self {}
    }
}
