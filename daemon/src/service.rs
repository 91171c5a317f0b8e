//! The eight RPCs, in terms of the broker.

use std::sync::Arc;

use futures_lite::{StreamExt, stream};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status, Streaming};
use tutti_daemon_protocol::wire::nvme_service_server::NvmeService;
use tutti_daemon_protocol::wire::*;

use crate::broker::{Broker, Renewal};
use crate::describe;
use crate::process::Peer;

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub(crate) Arc<Broker>);

fn peer<T>(request: &Request<T>) -> Result<Peer, Status> {
    if let Some(unix) = request.extensions().get::<UdsConnectInfo>() {
        let user = unix.peer_cred.ok_or_else(|| Status::unauthenticated("no peer credentials"))?;
        return Ok(Peer::Known { uid: user.uid(), pid: user.pid().unwrap_or(0) as u32 });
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
                let slice = |one| describe::slice(&self.0, request.accel_id, chosen.queues, one);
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

    fn each_drive<T>(&self, describe: fn(&Broker, i32) -> T) -> Vec<T> {
        self.0.config.drives.keys().map(|&id| describe(&self.0, id)).collect()
    }
}

/// The answer to one heartbeat, and whether the stream goes on after it.
fn echo(broker: &Broker, peer: Peer, beat: HeartbeatMsg) -> (Result<HeartbeatMsg, Status>, bool) {
    match broker.renew(&beat.allocation_id, peer) {
        Renewal::Renewed => (Ok(HeartbeatMsg { notice: None, ..beat }), true),
        Renewal::Denied(reason) => (Err(Status::permission_denied(reason)), false),
        Renewal::Revoked(message) => {
            let kind = admin_notice::Kind::LeaseRevoked.into();
            let notice = Some(AdminNotice { kind, seconds_remaining: 0, message });
            (Ok(HeartbeatMsg { notice, ..beat }), false)
        }
    }
}

#[tonic::async_trait]
impl NvmeService for Service {
    type HeartbeatStream = stream::Boxed<Result<HeartbeatMsg, Status>>;

    async fn list_accelerators(&self, _: Request<Empty>) -> Answer<AcceleratorListResponse> {
        let roots = self.0.config.view_roots.iter();
        let accelerators = roots
            .map(|(&accel_id, root)| AcceleratorInfo { accel_id, view_root: describe::text(root) })
            .collect();
        Ok(AcceleratorListResponse { accelerators }.into())
    }

    async fn list_nvme_resources(&self, _: Request<Empty>) -> Answer<NvmeResourceListResponse> {
        Ok(NvmeResourceListResponse { resources: self.each_drive(describe::resource) }.into())
    }

    async fn acquire_nvme_slices(
        &self,
        request: Request<AcquireNvmeSlicesRequest>,
    ) -> Answer<AcquireNvmeSlicesResponse> {
        Ok(self.acquire(request.get_ref(), peer(&request)?).into())
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Answer<ReleaseResponse> {
        let outcome = self.0.release(&request.get_ref().allocation_id, peer(&request)?, None);
        let (success, already_released) = (outcome.is_ok(), outcome == Ok(true));
        let error_message = outcome.err().unwrap_or_default();
        Ok(ReleaseResponse { success, already_released, error_message }.into())
    }

    async fn heartbeat(
        &self,
        request: Request<Streaming<HeartbeatMsg>>,
    ) -> Answer<Self::HeartbeatStream> {
        let peer = peer(&request)?;
        let open = Some((request.into_inner(), self.0.clone()));
        let echoes = stream::unfold(open, move |open| async move {
            let (mut beats, broker) = open?;
            let (answer, goes_on) = match beats.next().await? {
                Ok(beat) => echo(&broker, peer, beat),
                Err(status) => (Err(status), false),
            };
            Some((answer, goes_on.then_some((beats, broker))))
        });
        Ok(echoes.boxed().into())
    }

    async fn list_devices(&self, _: Request<Empty>) -> Answer<DeviceListResponse> {
        Ok(DeviceListResponse { devices: self.each_drive(describe::legacy_device) }.into())
    }

    async fn connect(&self, request: Request<ConnectRequest>) -> Answer<ConnectResponse> {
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
            Some(slice) => describe::legacy_grant(grant.allocation_id, slice),
            None => ConnectResponse { error_message: grant.error_message, ..Default::default() },
        }))
    }

    async fn disconnect(&self, request: Request<DisconnectRequest>) -> Answer<DisconnectResponse> {
        let DisconnectRequest { allocation_id, client_pid } = request.get_ref();
        let outcome = self.0.release(allocation_id, peer(&request)?, Some(*client_pid));
        let (success, error_message) = (outcome.is_ok(), outcome.err().unwrap_or_default());
        Ok(DisconnectResponse { success, error_message }.into())
    }
}
