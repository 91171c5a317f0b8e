//! Runtimes on leased drives.

use std::fs;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tutti::{Code, MemoryKind, Request, StorageRuntime, Target};

use crate::sandbox::{CONFIG, Sandbox, assert_refused, request, wait_until};

const BYTES: usize = 256 << 10;

fn round_trip(runtime: &StorageRuntime, target: &Target, byte: u8) -> tutti::Result<()> {
    let (written, read) =
        (runtime.register(vec![byte; BYTES])?, runtime.register(vec![!byte; BYTES])?);
    runtime.run(&[Request::write(target, 0, &written, ..)])?.status()?;
    runtime.submit(&[Request::read(target, 0, &read, ..)])?.wait().status()?;
    assert!(*read.bytes()? == *written.bytes()?);
    Ok(())
}

pub(crate) fn refusals_keep_their_code_and_cause() {
    let sandbox = Sandbox::new(&CONFIG.replace("d1, create: true", "d1"));
    let daemon = sandbox.daemon();
    for (devices, queues, code, cause) in [
        (&[9][..], 1, Code::NotFound, "has no device 9; use one of [0, 1, 2]"),
        (&[2], 1, Code::InvalidArgument, "does not allow accelerator -1"),
        (&[1], 1, Code::NotReady, "d1 is not a directory"),
        (&[], 17, Code::NotReady, "16 of 16 queues free, and 17 are needed"),
    ] {
        assert_refused(sandbox.runtime(devices, queues), code, cause);
    }
    assert_refused(daemon.lease(5, &[], 1), Code::NotFound, "has no accelerator 5");
    // The datapath fails after the lease was granted.
    let config = sandbox.client_config("unix:sock", &[0], 2);
    let three_queues = "type: local-nvme, config: {threads_per_block: 3}";
    sandbox.write(
        "client.yaml",
        sandbox.text("client.yaml").replace("type: local-nvme", three_queues),
    );
    let runtime = StorageRuntime::from_file(config);
    assert_refused(runtime, Code::InvalidArgument, "grants only 2 queues");
    // A socket's path without `unix:` is no endpoint.
    let config = sandbox.client_config(sandbox.path("sock").to_str().unwrap(), &[0], 2);
    let key = "storage.resources[0].provider.endpoint: ";
    assert_refused(StorageRuntime::from_file(config), Code::InvalidArgument, key);
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn an_unreachable_daemon_is_not_ready() {
    let sandbox = Sandbox::new(CONFIG);
    let socket = format!("unix:{}", sandbox.path("sock").display());
    assert_refused(sandbox.runtime(&[], 1), Code::NotReady, &socket);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = silent.local_addr().unwrap().to_string();
    let runtime = StorageRuntime::from_file(sandbox.client_config(&endpoint, &[], 1));
    assert_refused(runtime, Code::NotReady, &format!("{endpoint}: no answer in 4 seconds"));
}

pub(crate) fn a_runtime_uses_no_more_queues_than_granted() {
    let sandbox =
        Sandbox::new(&format!("{CONFIG}queue_pool: {{default_per_client: 1, max_per_client: 3}}"));
    let daemon = sandbox.daemon();
    let runtime = sandbox.runtime(&[0], 100).unwrap();
    assert_eq!(daemon.reserved_queues(), [3, 0, 0]);
    let queues = Vec::from_iter((0..100).map_while(|_| runtime.queue("file").ok()));
    assert!((2..=3).contains(&queues.len()), "{} queues", queues.len());
    drop(queues);
    drop(runtime);
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn a_missing_drive_keeps_its_position() {
    let sandbox = Sandbox::new(CONFIG);
    let daemon = sandbox.daemon();
    fs::remove_dir_all(sandbox.path("d0")).unwrap();
    let mut request = request(0, &[2, 0, 1], 4);
    let refused = daemon.client.lease(request.clone(), drop);
    assert_refused(refused, Code::NotReady, "device 0 is unavailable");
    request.allow_missing = true;
    let lease = daemon.client.lease(request.clone(), drop).unwrap();
    let slices =
        lease.slices().iter().map(|s| (s.device_id, s.granted_queues, s.view_path.is_empty()));
    assert_eq!(Vec::from_iter(slices), [(2, 4, false), (0, 0, true), (1, 4, false)]);
    assert_eq!(daemon.reserved_queues(), [0, 4, 4]);
    // A full drive must not count as missing, or the client would start with less redundancy.
    request.queues_per_controller = 13;
    assert_refused(daemon.client.lease(request, drop), Code::NotReady, "device 1 has 12 of 16");
    drop(lease);
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn a_revoked_lease_stops_new_work_only() {
    let sandbox = Sandbox::new(CONFIG);
    let daemon =
        sandbox.daemon_from(sandbox.tutti("daemon -c daemon.yaml").env("TUTTI_VERBOSE", "1"));
    let runtime = sandbox.runtime(&[0], 4).unwrap();
    let target = runtime.create("file://a", BYTES as u64).unwrap();
    let memory = runtime.allocate(BYTES, MemoryKind::Host).unwrap();
    let reads = Vec::from_iter((0..BYTES).step_by(8192).map(|at| at..at + 4096));
    let reads = Vec::from_iter(reads.into_iter().map(|r| Request::read(&target, 0, &memory, r)));
    let mut in_flight = runtime.submit(&reads).unwrap();
    let log = daemon.process.stderr();
    assert!(daemon.release(&log.split_once("granted ").unwrap().1[..32]).success);
    // Batches overlap, so that one is unfinished whenever the revocation comes.
    let refusal = loop {
        let next = runtime.submit(&reads);
        in_flight.wait().status().unwrap();
        match next {
            Ok(batch) => in_flight = batch,
            refusal => break refusal,
        }
    };
    assert_refused(refusal, Code::NotReady, "revoked the lease: it was released");
    target.flush().unwrap();
    runtime.shutdown(Duration::MAX).unwrap();
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn io_goes_on_while_the_daemon_is_killed_and_restarted() {
    let sandbox = Sandbox::new(&CONFIG.replace("600", "4"));
    let daemon = sandbox.daemon();
    let runtime = sandbox.runtime(&[0], 12).unwrap();
    let orphan = sandbox.start_holder(&daemon, "--device 1 --count 5");
    let target = runtime.create("file://a", BYTES as u64).unwrap();
    let (rounds, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let daemon = thread::scope(|scope| {
        let operator = scope.spawn(|| {
            let advance = || {
                let goal = rounds.load(Relaxed) + 5;
                wait_until(|| rounds.load(Relaxed) >= goal || is_over.load(Relaxed));
            };
            advance();
            drop((daemon, orphan));
            advance();
            let daemon = sandbox.daemon();
            assert_refused(daemon.lease(-1, &[0], 5), Code::NotReady, "4 of 16 queues free");
            // Past the timeout, only heartbeats to the new daemon can have kept the lease.
            thread::sleep(Duration::from_secs(6));
            assert_eq!(daemon.reserved_queues(), [12, 0, 0]);
            daemon.stop();
            advance();
            sandbox.daemon()
        });
        let mut outcome = Ok(());
        while !operator.is_finished() && outcome.is_ok() {
            outcome = round_trip(&runtime, &target, rounds.fetch_add(1, Relaxed) as u8);
        }
        is_over.store(true, Relaxed);
        outcome.unwrap();
        operator.join().unwrap()
    });
    assert_eq!(daemon.reserved_queues(), [12, 0, 0]);
    runtime.shutdown(Duration::MAX).unwrap();
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn two_processes_share_one_drive() {
    let sandbox = Sandbox::new(&CONFIG.replace("queue_capacity: 16", "queue_capacity: 128"));
    let daemon = sandbox.daemon();
    sandbox.client_config(&daemon.endpoint, &[], 8);
    for (arguments, expected) in [
        ("bench kv --layers 4 --ctx-tokens 2048 --tensor-kb 64", "Verified: every byte"),
        ("conformance", " 0 failed"),
    ] {
        let both =
            [(); 2].map(|()| sandbox.spawn(sandbox.tutti(arguments).args(["-c", "client.yaml"])));
        for report in both.map(|process| process.exits(0, "")) {
            assert!(report.contains(expected), "{report}");
        }
        assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
    }
}
