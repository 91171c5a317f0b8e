//! Blocking calls to a daemon, each with a timeout.

use std::error::Error as _;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tonic::transport::{self, Channel};
use tonic::{Response, Status};
use tutti_os::fork::ProcessLocal;
use tutti_sdk::{Code, Error, Result};

use crate::endpoint::Endpoint;
use crate::thread::ClientThread;
use crate::wire::nvme_service_client::NvmeServiceClient;
use crate::wire::{AcceleratorInfo, Empty, NvmeResource};

const CALL_TIMEOUT: Duration = Duration::from_secs(4);
/// HTTP/2 pings detect a daemon that vanished without closing the connection.
const PING_INTERVAL: Duration = Duration::from_secs(300);

type Stub = NvmeServiceClient<Channel>;

/// A connection to a daemon, made at the first call and again whenever it breaks.
///
/// A call that has no answer within 4 seconds is [`Code::NotReady`]. Clones share the connection.
/// In a forked child, calls fail and the drop does nothing.
#[derive(Clone)]
pub struct Client(pub(crate) ProcessLocal<Arc<Shared>>);

pub(crate) struct Shared {
    pub(crate) connection: Connection,
    pub(crate) thread: ClientThread,
}

/// The part of a client that its thread uses.
#[derive(Clone)]
pub(crate) struct Connection {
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
        let target = target.connect_timeout(CALL_TIMEOUT).http2_keep_alive_interval(PING_INTERVAL);
        let thread = ClientThread::start()?;
        let stub = thread.run(async move { Stub::new(target.connect_lazy()) })?;
        let connection = Connection { endpoint: endpoint.clone(), stub };
        Ok(Self(ProcessLocal::new(Arc::new(Shared { connection, thread }))))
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
        let connection = self.0.get()?.connection.clone();
        self.0.get()?.thread.run(async move { connection.call(rpc).await })?
    }

    /// An error that names the daemon.
    pub(crate) fn error(&self, code: Code, text: impl AsRef<str>) -> Error {
        code.error(format!("the daemon at {} {}", self.0.peek().connection.endpoint, text.as_ref()))
    }
}

impl Connection {
    pub(crate) async fn call<T, F>(&self, rpc: impl FnOnce(Stub) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let endpoint = &self.endpoint;
        let unreachable = |cause: &dyn Display| {
            let remedy = "start `tutti daemon`, or fix the endpoint";
            Code::NotReady
                .error(format!("cannot reach the daemon at {endpoint}: {cause}; {remedy}"))
        };
        let seconds = CALL_TIMEOUT.as_secs();
        let status = match tokio::time::timeout(CALL_TIMEOUT, rpc(self.stub.clone())).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => status,
            Err(_) => return Err(unreachable(&format!("no answer in {seconds} seconds"))),
        };
        // A status has a source only if the transport failed. Otherwise the daemon sent it.
        let Some(root) = std::iter::successors(status.source(), |&e| e.source()).last() else {
            let (message, kind) = (status.message(), status.code());
            let is_denied = kind == tonic::Code::PermissionDenied;
            let code = if is_denied { Code::PermissionDenied } else { Code::NotReady };
            return Err(code.error(format!(
                "the daemon at {endpoint} failed the call: {message} ({kind:?}); check its log"
            )));
        };
        Err(match root.downcast_ref::<io::Error>() {
            Some(denied) if denied.kind() == io::ErrorKind::PermissionDenied => {
                Error::io(format!("cannot reach the daemon at {endpoint}"), denied)
            }
            _ => unreachable(&root),
        })
    }
}
