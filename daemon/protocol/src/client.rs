//! Blocking calls to a daemon, each with a deadline.

use std::error::Error as _;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tonic::transport::{self, Channel};
use tonic::{Response, Status};
use tutti_sdk::{Code, Error, Result};

use crate::Endpoint;
use crate::reactor::Reactor;
use crate::wire::nvme_service_client::NvmeServiceClient;
use crate::wire::{AcceleratorInfo, Empty, NvmeResource};

const DEADLINE: Duration = Duration::from_secs(4);

type Stub = NvmeServiceClient<Channel>;

/// A connection to a daemon, made at the first call and again whenever it breaks.
///
/// A call that has no answer within 4 seconds is [`Code::NotReady`]. Clones share the connection.
/// In a forked child, calls fail and the drop does nothing.
#[derive(Clone)]
pub struct Client(Arc<(Link, Reactor)>);

/// The part of a client that its thread uses.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) endpoint: Endpoint,
    stub: Stub,
}

impl Client {
    /// Starts the client's thread. It does not yet contact the daemon.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let uri = match endpoint {
            Endpoint::Tcp(..) => format!("http://{endpoint}"),
            Endpoint::Unix(path) => format!("unix://{}", path.display()),
        };
        let target = transport::Endpoint::from_shared(uri).map_err(|error| {
            Code::InvalidArgument.error(format!("{endpoint}: {error}; check the endpoint"))
        })?;
        // Pings find a peer that vanished without closing the connection.
        let target = target.connect_timeout(DEADLINE).http2_keep_alive_interval(DEADLINE * 75);
        let reactor = Reactor::start()?;
        let stub = reactor.run(async move { Stub::new(target.connect_lazy()) })?;
        Ok(Self(Arc::new((Link { endpoint: endpoint.clone(), stub }, reactor))))
    }

    /// The daemon's accelerators, by id.
    pub fn accelerators(&self) -> Result<Vec<AcceleratorInfo>> {
        let list = self.call(|mut stub| async move { stub.list_accelerators(Empty {}).await })?;
        Ok(list.accelerators)
    }

    /// The daemon's drives, by id.
    pub fn resources(&self) -> Result<Vec<NvmeResource>> {
        let list = self.call(|mut stub| async move { stub.list_nvme_resources(Empty {}).await })?;
        Ok(list.resources)
    }

    /// Makes any one call, as in `call(|mut stub| async move { stub.release(request).await })`.
    pub fn call<T, F>(&self, rpc: impl FnOnce(Stub) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        let link = self.link().clone();
        self.reactor().run(async move { link.call(rpc).await })?
    }

    pub(crate) fn link(&self) -> &Link {
        &self.0.0
    }

    pub(crate) fn reactor(&self) -> &Reactor {
        &self.0.1
    }

    /// An error that names the daemon.
    pub(crate) fn error(&self, code: Code, text: impl AsRef<str>) -> Error {
        code.error(format!("the daemon at {} {}", self.link().endpoint, text.as_ref()))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.reactor().is_inherited() {
            // Tearing it down would wake, or wait for, the parent's thread.
            std::mem::forget(self.0.clone());
        }
    }
}

impl Link {
    pub(crate) async fn call<T, F>(&self, rpc: impl FnOnce(Stub) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let endpoint = &self.endpoint;
        let cause = match tokio::time::timeout(DEADLINE, rpc(self.stub.clone())).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Err(_) => format!("no answer in {} seconds", DEADLINE.as_secs()),
            // Only a failure of the transport has a source.
            Ok(Err(status)) => match std::iter::successors(status.source(), |&e| e.source()).last()
            {
                Some(root) => match root.downcast_ref::<io::Error>() {
                    Some(denied) if denied.kind() == io::ErrorKind::PermissionDenied => {
                        let action = format!("cannot reach the daemon at {endpoint}");
                        return Err(Error::io(action, denied));
                    }
                    _ => root.to_string(),
                },
                None => {
                    let is_denied = status.code() == tonic::Code::PermissionDenied;
                    let code = if is_denied { Code::PermissionDenied } else { Code::NotReady };
                    return Err(code.error(format!(
                        "the daemon at {endpoint} failed the call: {} ({:?}); check its log",
                        status.message(),
                        status.code()
                    )));
                }
            },
        };
        Err(Code::NotReady.error(format!(
            "cannot reach the daemon at {endpoint}: {cause}; start `tutti daemon`, or fix the \
             endpoint"
        )))
    }
}
