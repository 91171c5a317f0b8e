//! The eight RPCs, which translate between the protocol's messages and the lease manager.

use std::sync::Arc;

use futures_lite::{StreamExt, stream};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status, Streaming};
use tutti_daemon_protocol::wire::nvme_service_server::NvmeService;
use tutti_daemon_protocol::wire::*;

use crate::manager::{LeaseManager, Renewal};
use crate::process::Peer;
use crate::responses;

type RpcResult<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub(crate) Arc<LeaseManager>);

fn peer<T>(request: &Request<T>) -> Result<Peer, Status> {
    if let Some(unix) = request.extensions().get::<UdsConnectInfo>() {
        let user = unix.peer_cred.ok_or_else(|| Status::unauthenticated("no peer credentials"))?;
        return Ok(Peer::Unix { uid: user.uid(), pid: user.pid().unwrap_or(0) as u32 });
    }
    let from = request.remote_addr().map(|address| address.ip().to_canonical());
    let to = request.local_addr().map(|address| address.ip().to_canonical());
    let is_local = from.is_some_and(|from| from.is_loopback() || Some(from) == to);
    Ok(if is_local { Peer::Local } else { Peer::Remote })
}

impl Service {
    fn acquire(&self, request: &AcquireNvmeSlicesRequest, peer: Peer) -> AcquireNvmeSlicesResponse {
        let mut response = AcquireNvmeSlicesResponse::default();
        match self.0.acquire(request, peer) {
            Ok((id, chosen)) => {
                let slice = |one| responses::slice(&self.0, request.accel_id, chosen.queues, one);
                response.slices = chosen.drives.into_iter().map(slice).collect();
                response.allocation_id = id.to_string();
            }
            Err(refusal) => {
                tracing::debug!("refused PID {}: {refusal}", peer.pid(request.client_pid));
                response.error_message = refusal;
            }
        }
        response
    }

    fn each_drive<T>(&self, describe: fn(&LeaseManager, i32) -> T) -> Vec<T> {
        self.0.config.drives.keys().map(|&id| describe(&self.0, id)).collect()
    }
}

/// The reply to one heartbeat, and whether the stream stays open after it.
fn echo(
    manager: &LeaseManager,
    peer: Peer,
    message: HeartbeatMsg,
) -> (Result<HeartbeatMsg, Status>, bool) {
    match manager.renew(&message.allocation_id, peer) {
        Renewal::Renewed => (Ok(HeartbeatMsg { notice: None, ..message }), true),
        Renewal::Denied(reason) => (Err(Status::permission_denied(reason)), false),
        Renewal::Revoked(cause) => {
            let kind = admin_notice::Kind::LeaseRevoked.into();
            let notice = Some(AdminNotice { kind, seconds_remaining: 0, message: cause });
            (Ok(HeartbeatMsg { notice, ..message }), false)
        }
    }
}

#[tonic::async_trait]
impl NvmeService for Service {
    type HeartbeatStream = stream::Boxed<Result<HeartbeatMsg, Status>>;

    async fn list_accelerators(&self, _: Request<Empty>) -> RpcResult<AcceleratorListResponse> {
        let roots = self.0.config.view_roots.iter();
        let accelerators = roots
            .map(|(&accel_id, root)| AcceleratorInfo {
                accel_id,
                view_root: responses::path_string(root),
            })
            .collect();
        Ok(AcceleratorListResponse { accelerators }.into())
    }

    async fn list_nvme_resources(&self, _: Request<Empty>) -> RpcResult<NvmeResourceListResponse> {
        Ok(NvmeResourceListResponse { resources: self.each_drive(responses::resource) }.into())
    }

    async fn acquire_nvme_slices(
        &self,
        request: Request<AcquireNvmeSlicesRequest>,
    ) -> RpcResult<AcquireNvmeSlicesResponse> {
        Ok(self.acquire(request.get_ref(), peer(&request)?).into())
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> RpcResult<ReleaseResponse> {
        let outcome = self.0.release(&request.get_ref().allocation_id, peer(&request)?, None);
        let (success, already_released) = (outcome.is_ok(), outcome == Ok(true));
        let error_message = outcome.err().unwrap_or_default();
        Ok(ReleaseResponse { success, already_released, error_message }.into())
    }

    async fn heartbeat(
        &self,
        request: Request<Streaming<HeartbeatMsg>>,
    ) -> RpcResult<Self::HeartbeatStream> {
        let peer = peer(&request)?;
        let state = Some((request.into_inner(), self.0.clone()));
        let echoes = stream::unfold(state, move |state| async move {
            let (mut heartbeats, manager) = state?;
            let (reply, stays_open) = match heartbeats.next().await? {
                Ok(message) => echo(&manager, peer, message),
                Err(status) => (Err(status), false),
            };
            Some((reply, stays_open.then_some((heartbeats, manager))))
        });
        Ok(echoes.boxed().into())
    }

    async fn list_devices(&self, _: Request<Empty>) -> RpcResult<DeviceListResponse> {
        Ok(DeviceListResponse { devices: self.each_drive(responses::legacy_device) }.into())
    }

    async fn connect(&self, request: Request<ConnectRequest>) -> RpcResult<ConnectResponse> {
        let &ConnectRequest { device_id, cuda_device, num_queues, client_pid } = request.get_ref();
        let explicit = AcquireNvmeSlicesRequest {
            accel_id: cuda_device,
            selection: NvmeSelectionMode::NvmeSelectionExplicit.into(),
            device_ids: vec![device_id],
            queues_per_controller: num_queues,
            client_pid,
            allow_missing: false,
        };
        let mut grant = self.acquire(&explicit, peer(&request)?);
        Ok(Response::new(match grant.slices.pop() {
            Some(slice) => responses::legacy_grant(grant.allocation_id, slice),
            None => ConnectResponse { error_message: grant.error_message, ..Default::default() },
        }))
    }

    async fn disconnect(
        &self,
        request: Request<DisconnectRequest>,
    ) -> RpcResult<DisconnectResponse> {
        let DisconnectRequest { allocation_id, client_pid } = request.get_ref();
        let outcome = self.0.release(allocation_id, peer(&request)?, Some(*client_pid));
        let (success, error_message) = (outcome.is_ok(), outcome.err().unwrap_or_default());
        Ok(DisconnectResponse { success, error_message }.into())
    }
}
