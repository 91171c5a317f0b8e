//! The `nvme` resource, which grants drives. Start with `config.rs`: its `provider.type` chooses
//! `directory.rs`, `block.rs` or `service.rs` to find them.

mod block;
mod config;
mod directory;
mod service;

use config::{Config, ProviderType};
use tutti_daemon_protocol::Lease;
use tutti_drives::{DataPathSlice, DataPathView, ResolverView};
use tutti_sdk::config::Check;
use tutti_sdk::{Code, Consumer, Parcel, Resource, ResourceContext, ResourceFactory, Result};

pub(crate) struct Nvme {
    resolver: ResolverView,
    datapath: DataPathView,
    /// Released on drop, which cannot fail a shutdown: an unreachable daemon expires it later.
    _lease: Option<Lease>,
}

impl ResourceFactory for Nvme {
    const TYPE: &'static str = "nvme";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: Config, context: &ResourceContext) -> Result<Self> {
        let with_queues = |slice| {
            let queues = DataPathSlice::of(&slice, config.queues() as u32);
            (slice, queues)
        };
        let (provider, mut lease) = (&config.provider, None);
        let (names, queues) = match provider.kind {
            ProviderType::Directory => {
                directory::slices(provider, context)?.into_iter().map(with_queues).unzip()
            }
            ProviderType::Block => block::slices(provider)?.into_iter().map(with_queues).unzip(),
            ProviderType::NvmeService => {
                let lease = lease.insert(service::acquire(&config, context)?);
                lease.slices().iter().map(service::views).unzip()
            }
        };
        let (resolver, datapath) =
            (ResolverView { slices: names }, DataPathView { slices: queues });
        Ok(Self { resolver, datapath, _lease: lease })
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
