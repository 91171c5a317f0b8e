//! The `nvme` resource: drives, from one of several providers.

mod block;
mod config;
mod directory;
mod service;

use config::{Config, ProviderType};
use tutti_daemon_protocol::Lease;
use tutti_drives::{DataPathSlice, DataPathView, ResolverSlice, ResolverView};
use tutti_sdk::config::Check;
use tutti_sdk::{Code, Consumer, Parcel, Resource, ResourceContext, ResourceFactory, Result};

/// What a provider has granted.
pub(crate) struct Nvme {
    resolver: ResolverView,
    datapath: DataPathView,
    /// Released by the drop. That cannot fail a shutdown: a daemon that is away reaps it later.
    _lease: Option<Lease>,
}

impl Nvme {
    fn unleased(slices: Vec<ResolverSlice>, queues: u32) -> Self {
        let queues = slices.iter().map(|slice| DataPathSlice::of(slice, queues)).collect();
        let (resolver, datapath) = (ResolverView { slices }, DataPathView { slices: queues });
        Self { resolver, datapath, _lease: None }
    }
}

impl ResourceFactory for Nvme {
    const TYPE: &'static str = "nvme";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: Config, context: &ResourceContext) -> Result<Self> {
        match config.provider.kind {
            ProviderType::Directory => directory::grant(&config, context),
            ProviderType::Block => block::grant(&config),
            ProviderType::NvmeService => service::grant(&config, context),
        }
    }
}

impl Resource for Nvme {
    fn view(&self, consumer: Consumer) -> Result<Parcel> {
        match consumer {
            Consumer::Resolver => Parcel::portable(&self.resolver),
            Consumer::DataPath => Parcel::portable(&self.datapath),
            _ => Err(Code::Unsupported
                .error(format!("`nvme` has no view for {consumer:?}; use a newer plugin"))),
        }
    }
}
