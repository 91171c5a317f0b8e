//! The `s3` resource: the client, and the threads that serve its connections.

use std::num::NonZero;
use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};
use tutti_sdk::config::Check;
use tutti_sdk::{
    Consumer, Error, Parcel, ParcelType, Resource, ResourceContext, ResourceFactory, Result,
};

use crate::{client::Client, config::Config};

const THREADS_MAX: usize = 8;

/// Every runtime has threads of its own, so a forked child that makes one needs none of its parent's.
pub(crate) struct S3Resource {
    client: Arc<Client>,
    /// `None` only while being dropped.
    threads: Option<Runtime>,
}

/// What the resolver and the datapath are given.
pub(crate) struct View(pub(crate) Arc<Client>);

impl ParcelType for View {
    const TYPE_ID: &'static str = "s3-view";
    const VERSION: u32 = 1;
}

impl Resource for S3Resource {
    fn view(&self, _: Consumer) -> Result<Parcel> {
        Ok(Parcel::private(View(self.client.clone())))
    }
}

impl ResourceFactory for S3Resource {
    const TYPE: &'static str = "s3";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        config.check(check)
    }

    fn build(config: Config, _: &ResourceContext) -> Result<Self> {
        Self::start(config)
    }
}

impl S3Resource {
    fn start(config: Config) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = Builder::new_multi_thread()
            .worker_threads(cores.min(THREADS_MAX))
            .thread_name("tutti-s3")
            .enable_all()
            .build()
            .map_err(|error| Error::io("cannot start the threads for S3", &error))?;
        match Client::new(config, threads.handle().clone()) {
            Ok(client) => Ok(Self { client: Arc::new(client), threads: Some(threads) }),
            Err(error) => {
                threads.shutdown_background();
                Err(error)
            }
        }
    }
}

impl Drop for S3Resource {
    fn drop(&mut self) {
        // A plain drop would wait for a hung DNS lookup, and would panic inside a caller's own Tokio.
        self.threads.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

#[test]
fn it_starts_waits_and_stops_inside_a_callers_tokio_runtime() {
    Builder::new_current_thread().build().unwrap().block_on(async {
        let resource = S3Resource::start(Config::default()).unwrap();
        // More steps than a task may take before Tokio makes it yield.
        let sum = resource.client.block_on(async {
            let mut sum = 0;
            for step in 0..1000 {
                sum += tokio::spawn(async move { step }).await.unwrap();
            }
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            sum
        });
        assert_eq!(sum, 499_500);
    });
}
