//! A checked grant that stays alive until it is released.

use std::time::{Duration, SystemTime};

use tokio::task::AbortHandle;
use tonic::Status;
use tutti_sdk::{Code, Error, Result};

use crate::client::Link;
use crate::wire::admin_notice::Kind;
use crate::wire::{
    AcquireNvmeSlicesRequest, ConnectRequest, DisconnectRequest, HeartbeatMsg, NvmeSlice,
    ReleaseRequest,
};
use crate::{Client, grant};

const INTERVAL_SEC_MAX: u32 = 10;
/// After a failed heartbeat, so that a restarted daemon hears from us well within its timeout.
const RETRY: Duration = Duration::from_millis(500);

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
    heartbeat: Option<AbortHandle>,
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
        grant::check_lists(&request, &self.accelerators()?, &self.resources()?)
            .map_err(|(code, text)| self.error(code, text))?;
        let sent = request.clone();
        let grant = self.call(|mut stub| async move { stub.acquire_nvme_slices(sent).await })?;
        self.check_refusal(&grant.error_message)?;
        if let Err(fault) = grant::check(&request, &grant) {
            if !grant.allocation_id.is_empty() {
                self.release(&grant.allocation_id).unwrap_or_else(|e| tracing::warn!("{e}"));
            }
            let text = format!("made a bad grant: {fault}; check its version and its log");
            return Err(self.error(Code::InvalidArgument, text));
        }
        Ok(self.keep(grant.allocation_id, grant.slices, on_revoked))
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
        let mut lease = self.keep(grant.allocation_id, vec![slice], on_revoked);
        lease.is_legacy = true;
        Ok(lease)
    }

    fn check_refusal(&self, message: &str) -> Result<()> {
        match message {
            "" => Ok(()),
            _ => Err(self.error(Code::NotReady, format!("refused: {message}"))),
        }
    }

    fn keep(
        &self,
        id: String,
        slices: Vec<NvmeSlice>,
        on_revoked: impl FnOnce(Error) + Send + 'static,
    ) -> Lease {
        let intervals = slices.iter().map(|slice| slice.heartbeat_interval_sec);
        let seconds = intervals.min().unwrap_or(1).clamp(1, INTERVAL_SEC_MAX);
        let (link, renewed) = (self.link().clone(), id.clone());
        let heartbeat = self.reactor().handle.spawn(async move {
            on_revoked(renew(&link, &renewed, Duration::from_secs(seconds.into())).await);
        });
        let heartbeat = Some(heartbeat.abort_handle());
        Lease { client: self.clone(), id, slices, is_legacy: false, heartbeat }
    }

    fn release(&self, id: &str) -> Result<()> {
        let request = ReleaseRequest { allocation_id: id.into() };
        let answer = self.call(|mut stub| async move { stub.release(request).await })?;
        self.check_refusal(&answer.error_message)
    }

    fn disconnect(&self, id: &str) -> Result<()> {
        let request =
            DisconnectRequest { allocation_id: id.into(), client_pid: std::process::id() };
        let answer = self.call(|mut stub| async move { stub.disconnect(request).await })?;
        self.check_refusal(&answer.error_message)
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
        if self.client.reactor().is_inherited() {
            std::mem::forget(heartbeat);
            return Ok(());
        }
        heartbeat.abort();
        if self.is_legacy {
            self.client.disconnect(&self.id)
        } else {
            self.client.release(&self.id)
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!("the lease is left to expire: {error}");
        }
    }
}

/// Sends heartbeats until the daemon says that the lease is gone, and gives the cause.
async fn renew(link: &Link, id: &str, interval: Duration) -> Error {
    let mut reached = true;
    loop {
        // Twice per interval, as the timeout may be only a second longer than it.
        tokio::time::sleep(if reached { interval / 2 } else { RETRY }).await;
        let answer = beat(link, id).await;
        match &answer {
            Ok(HeartbeatMsg { notice: Some(notice), .. })
                if notice.kind() == Kind::LeaseRevoked =>
            {
                return Code::NotReady.error(format!(
                    "the daemon at {} revoked the lease: {}; create a new runtime to get another",
                    link.endpoint, notice.message
                ));
            }
            Ok(_) if !reached => tracing::info!("the daemon at {} is back", link.endpoint),
            Err(error) if reached => tracing::warn!("cannot renew the lease, retrying: {error}"),
            _ => {}
        }
        reached = answer.is_ok();
    }
}

async fn beat(link: &Link, id: &str) -> Result<HeartbeatMsg> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let message = HeartbeatMsg {
        allocation_id: id.into(),
        timestamp_ns: now.as_nanos() as u64,
        notice: None,
    };
    link.call(|mut stub| async move {
        let mut echoes = stub.heartbeat(tokio_stream::once(message)).await?.into_inner();
        let echo = echoes.message().await?.ok_or_else(|| Status::unknown("no echo"))?;
        // Read to the end, so that the stream is closed and not reset.
        _ = echoes.message().await;
        Ok(echo.into())
    })
    .await
}
