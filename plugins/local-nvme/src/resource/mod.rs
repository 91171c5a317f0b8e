//! The `nvme` resource, which grants drives. Start with `config.rs`: its `provider.type` chooses
//! `directory.rs`, `block.rs` or `service.rs` to find them.

mod block;
mod config;
mod directory;
#[cfg(feature = "daemon")]
mod service;

use config::{Config, ProviderType};
use tutti_drives::{DataPathSlice, DataPathView, ResolverView};
use tutti_sdk::config::Check;
use tutti_sdk::{Code, Consumer, Parcel, Resource, ResourceContext, ResourceFactory, Result};

pub(crate) struct Nvme {
    resolver: ResolverView,
    datapath: DataPathView,
    /// The daemon's lease. Releasing it cannot fail a shutdown: an unreachable daemon expires it later.
    _lease: Option<Box<dyn Send + Sync>>,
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
        let listed = |slices: Vec<_>| (slices.into_iter().map(with_queues).unzip(), None);
        let ((names, queues), lease) = match config.provider.kind {
            ProviderType::Directory => listed(directory::slices(&config.provider, context)?),
            ProviderType::Block => listed(block::slices(&config.provider)?),
            #[cfg(feature = "daemon")]
            ProviderType::NvmeService => {
                let lease = service::acquire(&config, context)?;
                (lease.slices().iter().map(service::views).unzip(), Some(Box::new(lease) as _))
            }
            #[cfg(not(feature = "daemon"))]
            ProviderType::NvmeService => unreachable!("`check` has refused it"),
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
