//! The one way to make a request: with credentials, a bound on its time, and an error of our own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{BackoffConfig, RetryConfig};
use rustix_futex_sync::RwLock;
use tokio::runtime::Handle;
use tutti_sdk::{Code, Result};

use crate::config::Config;
use crate::environment::{Credentials, Environment};
use crate::fault::Fault;
use crate::name;
use crate::transport::Transport;
use crate::watchdog::{self, Allowance};

/// Bounds the memory that a stream of different bucket names can take.
const BUCKETS_MAX: usize = 1024;

pub(crate) struct Client {
    pub(crate) config: Config,
    pub(crate) threads: Handle,
    pub(crate) transport: Transport,
    pub(crate) server: String,
    environment: Environment,
    buckets: RwLock<HashMap<String, AmazonS3>>,
    /// How many requests have succeeded.
    successes: AtomicU64,
}

/// Where an object is, or would be.
pub(crate) struct Object {
    pub(crate) client: Arc<Client>,
    pub(crate) bucket: AmazonS3,
    pub(crate) key: Path,
}

impl Client {
    /// Makes no network call.
    pub(crate) fn new(config: Config, threads: Handle) -> Result<Self> {
        let environment = Environment::read(&config)?;
        Ok(Self {
            transport: Transport::new(config.timeout().mul_f64(0.4))?,
            server: environment.server(),
            config,
            threads,
            environment,
            buckets: RwLock::default(),
            successes: AtomicU64::new(0),
        })
    }

    pub(crate) fn object(self: &Arc<Self>, name: &str) -> Result<Object> {
        let (bucket, key) = name::split(&self.config, name)?;
        let key = name::parse_key(&key).map_err(|cause| Code::InvalidArgument.error(cause))?;
        Ok(Object { client: self.clone(), bucket: self.bucket(bucket)?, key })
    }

    pub(crate) fn bucket(&self, name: &str) -> Result<AmazonS3> {
        if let Some(bucket) = self.buckets.read().get(name) {
            return Ok(bucket.clone());
        }
        // The last retry starts early enough for its own answer, and not a timeout, to be the error.
        let timeout = self.config.timeout();
        let backoff =
            BackoffConfig { init_backoff: timeout / 200, max_backoff: timeout / 5, base: 3.0 };
        let retry = RetryConfig { backoff, max_retries: 30, retry_timeout: timeout.mul_f64(0.6) };
        let builder = self.environment.builder(name)?.with_retry(retry);
        let bucket =
            builder.with_http_connector(self.transport.clone()).build().map_err(|error| {
                Code::InvalidArgument.error(format!("{error}; correct the AWS_* variables"))
            })?;
        let mut buckets = self.buckets.write();
        if buckets.len() >= BUCKETS_MAX {
            buckets.clear();
        }
        Ok(buckets.entry(name.into()).or_insert(bucket).clone())
    }

    /// Runs `work` on the calling thread, while our own threads serve its sockets and timers.
    ///
    /// Tokio's `block_on` would panic on a thread of the caller's own Tokio runtime. There, `work`
    /// must also be free of the calling task's budget, which is renewed only when that task yields.
    pub(crate) fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        let _context = self.threads.enter();
        futures_lite::future::block_on(tokio::task::unconstrained(work))
    }

    /// The time for a request that moves up to `bytes`, while `sharers` requests share the network.
    pub(crate) fn allowance(&self, bytes: usize, sharers: usize) -> Allowance {
        let rate = self.config.min_bytes_per_second.0 as f64 / sharers as f64;
        Allowance { silence: self.config.timeout(), bytes: bytes as u64, bytes_per_second: rate }
    }

    /// As [`allowance`](Self::allowance), for a request with no body to speak of.
    pub(crate) fn brief(&self, silence: Duration) -> Allowance {
        Allowance { silence, ..self.allowance(0, 1) }
    }

    /// Runs one request to `bucket`, with its retries.
    pub(crate) async fn request<T>(
        &self,
        bucket: &AmazonS3,
        allowance: Allowance,
        request: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        match self.environment.credentials {
            Credentials::Ready => {}
            Credentials::Missing => return Err(Fault::NoCredentials(None)),
            // Fetch them first, or that service's 404 would be taken for the object's.
            Credentials::Fetched => {
                let fetch = async { Ok(bucket.credentials().get_credential().await?) };
                let fetched = watchdog::run(self.brief(self.config.timeout()), Box::pin(fetch));
                fetched.await.map_err(|cause| Fault::NoCredentials(Some(cause.into())))?;
            }
        }
        let value = watchdog::run(allowance, request).await?;
        self.successes.fetch_add(1, Relaxed);
        Ok(value)
    }

    /// The library retries only faults that come early, and neither a hang nor S3's `RequestTimeout`.
    /// So a long request gets a second attempt. After a hang that needs others to have succeeded,
    /// which shows that the fault was its connection's alone.
    pub(crate) async fn with_second_attempt<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, Fault> {
        let before = self.successes();
        match attempt().await {
            Err(fault @ (Fault::Silent(_) | Fault::Slow)) if self.successes() == before => {
                Err(fault)
            }
            Err(fault) if fault.is_outage() => attempt().await,
            result => result,
        }
    }

    pub(crate) fn successes(&self) -> u64 {
        self.successes.load(Relaxed)
    }
}

impl Object {
    pub(crate) async fn request<T>(
        &self,
        allowance: Allowance,
        request: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        self.client.request(&self.bucket, allowance, request).await
    }

    /// Runs `work` on the calling thread, and words its fault.
    pub(crate) fn block_on<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T> {
        self.client.block_on(work).map_err(|fault| fault.into_error(&self.client.server))
    }
}
