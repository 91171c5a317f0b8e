//! The client, against a server that grants whatever a test tells it to.

use std::sync::{Arc, Mutex};

use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, Streaming};
use tutti_daemon_protocol::wire::nvme_service_server::{NvmeService, NvmeServiceServer};
use tutti_daemon_protocol::wire::*;
use tutti_daemon_protocol::{Client, Endpoint, Lease};
use tutti_sdk::{Code, Result};

type Answer<T> = Result<Response<T>, Status>;
type Grant = AcquireNvmeSlicesResponse;

#[derive(Default)]
struct Script {
    grant: Mutex<Grant>,
    released: Mutex<Vec<String>>,
}

#[tonic::async_trait]
impl NvmeService for Script {
    type HeartbeatStream = Streaming<HeartbeatMsg>;

    async fn list_accelerators(&self, _: Request<Empty>) -> Answer<AcceleratorListResponse> {
        let one =
            |(accel_id, root): (_, &str)| AcceleratorInfo { accel_id, view_root: root.into() };
        Ok(AcceleratorListResponse { accelerators: [(0, ""), (1, "/v")].map(one).into() }.into())
    }

    async fn list_nvme_resources(&self, _: Request<Empty>) -> Answer<NvmeResourceListResponse> {
        let one =
            |device_id| NvmeResource { device_id, allowed_accel_ids: vec![1], ..<_>::default() };
        Ok(NvmeResourceListResponse { resources: [2, 5].map(one).into() }.into())
    }

    async fn acquire_nvme_slices(&self, _: Request<AcquireNvmeSlicesRequest>) -> Answer<Grant> {
        Ok(self.grant.lock().unwrap().clone().into())
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Answer<ReleaseResponse> {
        self.released.lock().unwrap().push(request.into_inner().allocation_id);
        Ok(ReleaseResponse { success: true, ..<_>::default() }.into())
    }

    async fn heartbeat(
        &self,
        beats: Request<Self::HeartbeatStream>,
    ) -> Answer<Self::HeartbeatStream> {
        Ok(beats.into_inner().into())
    }

    async fn list_devices(&self, _: Request<Empty>) -> Answer<DeviceListResponse> {
        Err(Status::unimplemented("not scripted"))
    }

    async fn connect(&self, _: Request<ConnectRequest>) -> Answer<ConnectResponse> {
        Err(Status::permission_denied("another user's"))
    }

    async fn disconnect(&self, _: Request<DisconnectRequest>) -> Answer<DisconnectResponse> {
        Err(Status::unimplemented("not scripted"))
    }
}

/// Serves until the test's process ends.
fn serve() -> (Arc<Script>, Client, tempfile::TempDir) {
    let (script, dir) = (Arc::<Script>::default(), tempfile::tempdir().unwrap());
    let path = dir.path().join("a 100% odd.sock");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let socket = runtime.block_on(async { tokio::net::UnixListener::bind(&path).unwrap() });
    let service = NvmeServiceServer::from_arc(script.clone());
    std::thread::spawn(move || {
        let server = tonic::transport::Server::builder();
        runtime.block_on(server.serve_with_incoming(service, UnixListenerStream::new(socket)))
    });
    (script, Client::new(&Endpoint::Unix(path)).unwrap(), dir)
}

/// Asks for devices 5 and 2, and is given a good grant that `change` has altered.
fn lease(script: &Script, client: &Client, change: impl Fn(&mut Grant)) -> Result<Lease> {
    let slice = |device_id| NvmeSlice {
        device_id,
        accel_id: 1,
        allowed_accel_ids: vec![1],
        pci_bdf: "0000:01:00.0".into(),
        chrdev_path: "/c".into(),
        block_path: "/b".into(),
        backing_mount_path: "/m".into(),
        view_path: "/v/c".into(),
        namespace_id: 1,
        logical_block_size: 4096,
        bar0_size: 1,
        max_data_size: 1,
        granted_queues: 8,
        ..<_>::default()
    };
    let mut grant = Grant { allocation_id: "id".into(), ..<_>::default() };
    grant.slices = [5, 2].map(slice).into();
    change(&mut grant);
    *script.grant.lock().unwrap() = grant;
    let request = AcquireNvmeSlicesRequest {
        accel_id: 1,
        selection: NvmeSelectionMode::NvmeSelectionStriped.into(),
        device_ids: vec![5, 2],
        queues_per_controller: 8,
        ..<_>::default()
    };
    client.lease(request, drop)
}

#[test]
fn a_bad_grant_is_released_at_once() {
    let (script, client, _dir) = serve();
    type Change = fn(&mut Grant);
    let faults: &[(Change, &str)] = &[
        (|g| g.slices.clear(), "devices [], not [5, 2]"),
        (|g| g.slices.reverse(), "devices [2, 5], not [5, 2]"),
        (|g| g.slices[1].accel_id = 0, "device 2 is not for accelerator 1"),
        (|g| g.slices[1].allowed_accel_ids.clear(), "device 2 is not for accelerator 1"),
        (|g| g.slices[1].kind = 9, "kind 9"),
        (|g| g.slices[1].missing_reason = "gone".into(), "device 2 is missing"),
        (|g| g.slices[1].pci_bdf.clear(), "`pci_bdf`"),
        (|g| g.slices[1].chrdev_path.clear(), "`chrdev_path`"),
        (|g| g.slices[1].block_path.clear(), "`block_path`"),
        (|g| g.slices[1].backing_mount_path.clear(), "`backing_mount_path`"),
        (|g| g.slices[1].view_path.clear(), "`view_path`"),
        (|g| g.slices[1].namespace_id = 0, "`namespace_id`"),
        (|g| g.slices[1].logical_block_size = 0, "`logical_block_size`"),
        (|g| g.slices[1].bar0_size = 0, "`bar0_size`"),
        (|g| g.slices[1].max_data_size = 0, "`max_data_size`"),
        (|g| g.slices[1].granted_queues = 0, "`granted_queues`"),
        (|g| g.slices[1].granted_queues = 9, "9 queues where 8"),
        (|g| g.slices[1].logical_block_size = 512, "block sizes [4096, 512]"),
    ];
    for (change, cause) in faults {
        let error = lease(&script, &client, change).err().unwrap();
        assert!(
            error.code() == Code::InvalidArgument && error.message().contains(cause),
            "{error}"
        );
        assert_eq!(std::mem::take(&mut *script.released.lock().unwrap()), ["id"], "{cause}");
    }
    let nameless = lease(&script, &client, |grant| grant.allocation_id.clear());
    assert!(nameless.err().unwrap().message().contains("no allocation id"));
    let rootless = client.lease(<_>::default(), drop);
    assert!(rootless.err().unwrap().message().contains("no `view_root` for accelerator 0"));
    assert!(script.released.lock().unwrap().is_empty());
}

#[test]
#[allow(unsafe_code)]
fn only_the_process_that_took_a_lease_releases_it() {
    let (script, client, _dir) = serve();
    let lease = lease(&script, &client, |_| {}).unwrap();
    // SAFETY: the child only allocates, which the C library makes safe, and never returns.
    match unsafe { libc::fork() } {
        0 => {
            let is_refused = client.accelerators().is_err();
            drop((lease, client));
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(i32::from(!is_refused)) }
        }
        child => {
            let mut status = -1;
            // SAFETY: `status` outlives the call.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
    }
    assert!(script.released.lock().unwrap().is_empty());
    drop(lease);
    assert_eq!(*script.released.lock().unwrap(), ["id"]);
}

#[test]
fn a_denied_call_keeps_its_kind() {
    let (_script, client, _dir) = serve();
    let error = client.connect(<_>::default(), drop).err().unwrap();
    assert_eq!(error.code(), Code::PermissionDenied, "{error}");
}
