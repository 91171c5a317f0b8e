//! The one thread that serves gRPC and runs the reaper.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future, stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::transport::server::Connected;
use tower::ServiceExt;
use tutti_daemon_protocol::wire::DESCRIPTORS;
use tutti_daemon_protocol::wire::nvme_service_server::NvmeServiceServer;
use tutti_sdk::{Code, Error, Result};

use crate::listen::Socket;
use crate::manager::LeaseManager;
use crate::service::Service;

/// Several times the largest valid request.
const REQUEST_BYTES_MAX: usize = 16 << 10;
const STREAMS_PER_CONNECTION_MAX: u32 = 256;
/// HTTP/2 pings detect peers that vanished, so that their connections are closed.
const PING_INTERVAL: Duration = Duration::from_secs(300);
const ACCEPT_RETRY: Duration = Duration::from_millis(500);

pub(crate) struct Server {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Server {
    pub(crate) fn start(socket: Socket, manager: &Arc<LeaseManager>) -> Result<Self> {
        let failed = |error| Error::io("cannot start the server", &error);
        let runtime = Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let entered = runtime.enter();
        let serving = listen(socket, manager.clone());
        drop(entered);
        let (serving, manager) = (serving.map_err(failed)?, manager.clone());
        let (stop, stopped) = oneshot::channel();
        // Dropping the runtime closes every connection, so an open stream cannot delay a stop.
        let run =
            move || runtime.block_on(async { _ = stopped.await }.or(reap(&manager)).or(serving));
        Ok(Self { stop, thread: tutti_os::thread::spawn("tutti-daemon", run)? })
    }

    pub(crate) fn stop(self) {
        drop(self.stop);
        if self.thread.join().is_err() {
            tracing::error!("{}", Code::Internal.error("the server panicked; report it as a bug"));
        }
    }
}

async fn reap(manager: &LeaseManager) {
    let period = Duration::from_secs((manager.config.heartbeat_interval_sec / 2).max(1).into());
    loop {
        let due = Instant::now() + period;
        tokio::time::sleep(period).await;
        // If this thread was stalled, heartbeats are waiting unread, so the delay must not count.
        manager.reap(due.elapsed());
    }
}

fn listen(socket: Socket, manager: Arc<LeaseManager>) -> io::Result<future::Boxed<()>> {
    match socket {
        Socket::Tcp(socket) => {
            let socket = TcpListener::from_std(socket)?;
            serve(manager, move |context| {
                let (connection, _) = ready!(socket.poll_accept(context))?;
                Poll::Ready(connection.set_nodelay(true).map(|()| connection))
            })
        }
        Socket::Unix(socket, file) => {
            // The file is removed before the socket closes, as a new daemon may then bind its path.
            let owned = (file, UnixListener::from_std(socket)?);
            serve(manager, move |context| {
                // Naming the whole pair makes the closure own both parts.
                let owned = &owned;
                owned.1.poll_accept(context).map_ok(|(connection, _)| connection)
            })
        }
    }
}

fn serve<C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
    manager: Arc<LeaseManager>,
    accept: impl FnMut(&mut Context) -> Poll<io::Result<C>> + Send + 'static,
) -> io::Result<future::Boxed<()>> {
    let connections = stream::unfold(accept, |mut accept| async move {
        loop {
            match future::poll_fn(&mut accept).await {
                Ok(connection) => return Some((Ok::<_, Infallible>(connection), accept)),
                // With no descriptor left, trying again at once would spin.
                Err(error) => tracing::warn!("{}", Error::io("cannot accept a client", &error)),
            }
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    });
    let leases =
        NvmeServiceServer::new(Service(manager)).max_decoding_message_size(REQUEST_BYTES_MAX);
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
