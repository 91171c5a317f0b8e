//! The one thread that serves gRPC and runs the reaper.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future, stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::oneshot;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::transport::server::Connected;
use tower::ServiceExt;
use tutti_daemon_protocol::wire::DESCRIPTORS;
use tutti_daemon_protocol::wire::nvme_service_server::NvmeServiceServer;
use tutti_sdk::{Code, Error, Result};

use crate::broker::Broker;
use crate::listen::{Listener, Socket};
use crate::service::Service;

/// Several times the largest valid request.
const REQUEST_BYTES_MAX: usize = 16 << 10;
const STREAMS_PER_CONNECTION_MAX: u32 = 256;
/// Drops the connections of peers that vanished.
const PING_INTERVAL: Duration = Duration::from_secs(300);
const ACCEPT_RETRY: Duration = Duration::from_millis(500);

pub(crate) struct Server {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Server {
    pub(crate) fn start(listener: Listener, broker: &Arc<Broker>) -> Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (failure, failed) = mpsc::channel();
        let broker = broker.clone();
        let run = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => _ = failure.send(error),
            // Dropping the runtime closes every connection: an open stream must not delay a stop.
            Ok(runtime) => runtime.block_on(async {
                match listen(listener.socket, broker.clone()) {
                    Err(error) => _ = failure.send(error),
                    Ok(serving) => {
                        drop(failure);
                        async { _ = stopped.await }.or(reap(&broker)).or(serving).await;
                    }
                }
            }),
        };
        let error = |error| Error::io("cannot start the server", &error);
        let thread =
            thread::Builder::new().name("tutti-daemon".into()).spawn(run).map_err(error)?;
        failed.recv().map_or(Ok(Self { stop, thread }), |cause| Err(error(cause)))
    }

    pub(crate) fn stop(self) {
        drop(self.stop);
        if self.thread.join().is_err() {
            tracing::error!("{}", Code::Internal.error("the server panicked; report it as a bug"));
        }
    }
}

async fn reap(broker: &Broker) {
    let period = Duration::from_secs((broker.config.heartbeat_interval_sec / 2).max(1).into());
    loop {
        let due = Instant::now() + period;
        tokio::time::sleep(period).await;
        // If this thread was held up, heartbeats are waiting unread, through no fault of clients.
        broker.reap(due.elapsed());
    }
}

fn listen(socket: Socket, broker: Arc<Broker>) -> io::Result<future::Boxed<()>> {
    match socket {
        Socket::Tcp(socket) => {
            let socket = Arc::new(TcpListener::from_std(socket)?);
            serve(broker, move || {
                let socket = socket.clone();
                async move {
                    let (connection, _) = socket.accept().await?;
                    connection.set_nodelay(true).map(|()| connection)
                }
            })
        }
        Socket::Unix(socket, file) => {
            // The file goes first, so that it is never removed from under a successor.
            let socket = Arc::new((file, UnixListener::from_std(socket)?));
            serve(broker, move || {
                let socket = socket.clone();
                async move { Ok(socket.1.accept().await?.0) }
            })
        }
    }
}

fn serve<C, F>(
    broker: Arc<Broker>,
    accept: impl Fn() -> F + Send + 'static,
) -> io::Result<future::Boxed<()>>
where
    C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    F: Future<Output = io::Result<C>> + Send,
{
    let connections = stream::unfold(accept, |accept| async move {
        loop {
            match accept().await {
                Ok(connection) => return Some((Ok::<_, Infallible>(connection), accept)),
                // With no descriptor left, trying again at once would spin.
                Err(error) => tracing::warn!("{}", Error::io("cannot accept a client", &error)),
            }
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    });
    let leases =
        NvmeServiceServer::new(Service(broker)).max_decoding_message_size(REQUEST_BYTES_MAX);
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let current = reflection().build_v1().map_err(io::Error::other)?;
    let alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
    // Four fixed services do not justify tonic's router, which is a web framework.
    let route = tower::service_fn(move |request: Request<Body>| {
        match request.uri().path().split('/').nth(1).unwrap_or_default() {
            "grpc.health.v1.Health" => health.clone().oneshot(request).boxed(),
            "grpc.reflection.v1.ServerReflection" => current.clone().oneshot(request).boxed(),
            "grpc.reflection.v1alpha.ServerReflection" => alpha.clone().oneshot(request).boxed(),
            // This one answers UNIMPLEMENTED to every path that is not its own.
            _ => leases.clone().oneshot(request).boxed(),
        }
    });
    Ok(Box::pin(async move {
        reporter.set_serving::<NvmeServiceServer<Service>>().await;
        let server = tonic::transport::Server::builder()
            .max_concurrent_streams(STREAMS_PER_CONNECTION_MAX)
            .http2_keepalive_interval(Some(PING_INTERVAL));
        if let Err(error) = server.serve_with_incoming(route, connections).await {
            tracing::error!("the server has stopped: {error}; restart the daemon");
        }
    }))
}
