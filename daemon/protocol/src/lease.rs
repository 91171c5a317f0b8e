//! Acquires a lease, renews it with heartbeats, and releases it.

use std::time::{Duration, SystemTime};

use tokio::task::AbortHandle;
use tonic::Status;
use tutti_os::fork::ProcessLocal;
use tutti_sdk::{Code, Error, Result};

use crate::client::{Client, Connection, Shared};
use crate::validate;
use crate::wire::admin_notice::Kind;
use crate::wire::{
    AcquireNvmeSlicesRequest, ConnectRequest, DisconnectRequest, HeartbeatMsg, NvmeSlice,
    ReleaseRequest,
};

const INTERVAL_SEC_MAX: u32 = 10;
/// The wait after a failed heartbeat. It is short, to reach a restarted daemon within its timeout.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Queues on drives, renewed in the background and released on drop.
///
/// A forked child neither renews nor releases its parent's lease.
pub struct Lease {
    client: Client,
    id: String,
    slices: Vec<NvmeSlice>,
    /// It came from `Connect`, and so ends with `Disconnect`.
    is_legacy: bool,
    /// `None` once released.
    heartbeat: Option<ProcessLocal<AbortHandle>>,
}

impl Client {
    /// Acquires a lease for this process and checks the grant. A bad one is released at once.
    ///
    /// `on_revoked` is called on the client's thread if the daemon ends the lease, and must not
    /// block or use this client. A daemon that is merely unreachable revokes nothing.
    pub fn lease(
        &self,
        mut request: AcquireNvmeSlicesRequest,
        on_revoked: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Lease> {
        request.client_pid = std::process::id();
        validate::request(&request, &self.accelerators()?, &self.resources()?)
            .map_err(|(code, text)| self.error(code, text))?;
        let sent = request.clone();
        let grant = self.call(|mut stub| async move { stub.acquire_nvme_slices(sent).await })?;
        self.check_refusal(&grant.error_message)?;
        if let Err(fault) = validate::grant(&request, &grant) {
            if !grant.allocation_id.is_empty() {
                self.release(&grant.allocation_id, false).unwrap_or_else(|e| tracing::warn!("{e}"));
            }
            let text = format!("made a bad grant: {fault}; check its version and its log");
            return Err(self.error(Code::InvalidArgument, text));
        }
        self.start_heartbeat(grant.allocation_id, grant.slices, on_revoked)
    }

    /// As [`lease`](Self::lease), through the legacy `Connect`. Its answer has too few fields for
    /// the grant checks, and its slice has only the ids, the view, the queues and the intervals.
    pub fn connect(
        &self,
        mut request: ConnectRequest,
        on_revoked: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Lease> {
        request.client_pid = std::process::id();
        let grant = self.call(move |mut stub| async move { stub.connect(request).await })?;
        self.check_refusal(&grant.error_message)?;
        let slice = NvmeSlice {
            device_id: request.device_id,
            accel_id: request.cuda_device,
            view_path: grant.mount_path,
            granted_queues: grant.granted_queues.try_into().unwrap_or(0),
            heartbeat_interval_sec: grant.heartbeat_interval_sec,
            lease_timeout_sec: grant.lease_timeout_sec,
            ..NvmeSlice::default()
        };
        let mut lease = self.start_heartbeat(grant.allocation_id, vec![slice], on_revoked)?;
        lease.is_legacy = true;
        Ok(lease)
    }

    fn check_refusal(&self, message: &str) -> Result<()> {
        match message {
            "" => Ok(()),
            _ => Err(self.error(Code::NotReady, format!("refused: {message}"))),
        }
    }

    fn start_heartbeat(
        &self,
        id: String,
        slices: Vec<NvmeSlice>,
        on_revoked: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Lease> {
        let intervals = slices.iter().map(|slice| slice.heartbeat_interval_sec);
        let seconds = intervals.min().unwrap_or(1).clamp(1, INTERVAL_SEC_MAX);
        let Shared { connection, thread } = &**self.0.get()?;
        let (connection, renewed) = (connection.clone(), id.clone());
        let heartbeat = thread.handle.spawn(async move {
            on_revoked(renew(&connection, &renewed, Duration::from_secs(seconds.into())).await);
        });
        let heartbeat = Some(ProcessLocal::new(heartbeat.abort_handle()));
        Ok(Lease { client: self.clone(), id, slices, is_legacy: false, heartbeat })
    }

    fn release(&self, id: &str, is_legacy: bool) -> Result<()> {
        let allocation_id = id.into();
        self.check_refusal(&if is_legacy {
            let request = DisconnectRequest { allocation_id, client_pid: std::process::id() };
            self.call(|mut stub| async move { stub.disconnect(request).await })?.error_message
        } else {
            let request = ReleaseRequest { allocation_id };
            self.call(|mut stub| async move { stub.release(request).await })?.error_message
        })
    }
}

impl Lease {
    /// The allocation id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// One slice per drive, in the order of the request.
    pub fn slices(&self) -> &[NvmeSlice] {
        &self.slices
    }

    /// Gives the queues back. If this fails, the daemon takes them back after its timeout.
    pub fn release(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let Some(heartbeat) = self.heartbeat.take() else { return Ok(()) };
        // A forked child must leave its parent's lease alone.
        let Ok(heartbeat) = heartbeat.get() else { return Ok(()) };
        heartbeat.abort();
        self.client.release(&self.id, self.is_legacy)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!("the lease is left to expire: {error}");
        }
    }
}

/// Sends heartbeats until the daemon says that the lease is gone, and returns the cause.
async fn renew(connection: &Connection, id: &str, interval: Duration) -> Error {
    let mut was_reachable = true;
    loop {
        // Send twice per interval, as the lease's timeout may be only a second longer than that.
        tokio::time::sleep(if was_reachable { interval / 2 } else { RETRY_INTERVAL }).await;
        let reply = send_heartbeat(connection, id).await;
        match &reply {
            Ok(HeartbeatMsg { notice: Some(notice), .. })
                if notice.kind() == Kind::LeaseRevoked =>
            {
                return Code::NotReady.error(format!(
                    "the daemon at {} revoked the lease: {}; create a new runtime to get another",
                    connection.endpoint, notice.message
                ));
            }
            Ok(_) if !was_reachable => {
                tracing::info!("the daemon at {} is back", connection.endpoint)
            }
            Err(error) if was_reachable => {
                tracing::warn!("cannot renew the lease, retrying: {error}")
            }
            _ => {}
        }
        was_reachable = reply.is_ok();
    }
}

async fn send_heartbeat(connection: &Connection, id: &str) -> Result<HeartbeatMsg> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let message = HeartbeatMsg {
        allocation_id: id.into(),
        timestamp_ns: now.as_nanos() as u64,
        notice: None,
    };
    connection
        .call(|mut stub| async move {
            let mut echoes = stub.heartbeat(tokio_stream::once(message)).await?.into_inner();
            let echo = echoes.message().await?.ok_or_else(|| Status::unknown("no echo"))?;
            // Read to the end, so that the stream is closed and not reset.
            _ = echoes.message().await;
            Ok(echo.into())
        })
        .await
}
