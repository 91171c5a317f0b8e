//! `tutti daemon`, `devices` and `doctor`, as an operator uses them.

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::MaySkip;
use crate::sandbox::{CONFIG, Sandbox};

const DEVICES: &str = "devices --endpoint unix:sock";

pub(crate) fn devices_lists_tests_and_releases() {
    let sandbox = Sandbox::new(CONFIG);
    let daemon = sandbox.daemon();
    let listed = sandbox.run(&format!("{DEVICES} --list-only"), 0, "");
    let (host, d1) = (sandbox.path("host"), sandbox.path("d1"));
    let lines = Vec::from_iter(listed.lines());
    assert_eq!((lines.len(), lines[0]), (5, &*format!("accel_id=-1 view_root={}", host.display())));
    let expected = format!(
        "device_id=1 kind=directory pci_bdf= chrdev= block= backing={} block_size=4096 \
         page_size=0 queue_depth=0 bar0=0 allowed_accel_ids=[-1,0] capacity=16 reserved=0 \
         available_queues=16 available=true diagnostic=",
        d1.display()
    );
    assert_eq!(lines[3], expected);

    for (flags, accel_id, devices, queues) in [
        ("--accel -1", -1, &[0][..], 4),
        ("--accel 0 --selection striped --device 2 --device 0 --count 7", 0, &[2, 0], 7),
        ("--cuda 0 --device 1 --count 2 --hold 1", 0, &[1], 2),
    ] {
        let report = sandbox.run(&format!("{DEVICES} --json {flags}"), 0, "");
        let report: Value = serde_json::from_str(&report).unwrap();
        let slices = devices.iter().map(|id| {
            let view =
                sandbox.path(&format!("{}/dir{id}", if accel_id == 0 { "gpu0" } else { "host" }));
            assert_eq!(fs::read_dir(&view).unwrap().count(), 0, "a scratch file is left");
            json!({"slice_device_id": id, "accel_id": accel_id, "view_path": view,
                   "granted_queues": queues, "io": "verified"})
        });
        assert_eq!(report["slices"], Value::from_iter(slices));
        assert_eq!(report["validated_available"], true);
    }
    let skipped = sandbox.run(&format!("{DEVICES} --skip-io"), 0, "");
    let end = "io=skipped\nreleased=true\nvalidated_available=false\n";
    assert!(skipped.ends_with(end), "{skipped}");
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn devices_reports_refusals_and_bad_usage() {
    let sandbox = Sandbox::new(CONFIG);
    sandbox.run(DEVICES, 1, "cannot reach the daemon at unix:sock");
    let daemon = sandbox.daemon();
    for (flags, status, message) in [
        ("--device 0 --count 17", 1, "17 are needed"),
        ("--device 0 --device 0", 1, "named twice"),
        ("--cuda 3", 1, "accelerator 3 is unknown"),
        ("--cuda 0 --accel 0", 2, "cannot be used with"),
        ("--selection striped --device 0", 2, "at least twice"),
    ] {
        sandbox.run(&format!("{DEVICES} {flags}"), status, message);
    }
    // With no room for the scratch file, the test fails and the lease is still released.
    let script = format!("ulimit -f 1; exec \"$TUTTI\" {DEVICES} > /dev/null");
    sandbox.spawn(sandbox.command("sh").args(["-c", &script])).exits(1, "device 0: ");
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn doctor_asks_the_daemon_that_the_config_names() {
    let sandbox = Sandbox::new(CONFIG);
    sandbox.client_config("unix:sock", &[0], 4);
    let doctor = |status| sandbox.run("doctor -c client.yaml", status, "");
    let absent = doctor(1);
    assert!(absent.contains("cannot reach the daemon at unix:"), "{absent}");
    assert!(absent.contains("-> start `tutti daemon`"), "{absent}");
    let _daemon = sandbox.daemon();
    let present = doctor(0);
    assert!(present.contains("sock has 3 of 3 drives ready"), "{present}");
}

pub(crate) fn a_daemon_that_cannot_start_says_why() {
    let sandbox = Sandbox::new(CONFIG);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let fails = |old, new: &str, message| {
        sandbox.write("bad.yaml", CONFIG.replace(old, new));
        assert_eq!(sandbox.run("daemon -c bad.yaml", 1, message), "");
    };
    fails("create: true", "creat: true", "nvmes[0]: unknown key `creat`");
    fails("unix:sock", "0.0.0.0:0", "set `grpc.allow_remote: true`");
    fails("unix:sock", &taken.local_addr().unwrap().to_string(), "grpc.endpoint: cannot listen");
    fails("unix:sock", "unix:daemon.yaml", "another kind of file is there");
    assert!(!sandbox.path("d0").exists());

    let first = sandbox.daemon();
    fails("state_file: state", "state_file: other", "stop the program that has it");
    fails("unix:sock", "unix:other", "another daemon has it");
    first.lease(-1, &[0], 1).unwrap().release().unwrap();
    assert_eq!(first.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn the_config_is_looked_for_in_the_usual_places() {
    let sandbox = Sandbox::new(CONFIG);
    sandbox.run("daemon --check", 1, "name the config with --config");
    for (capacity, path, warning) in [
        (7, "sys_config.yaml", "deprecated"),
        (8, "config/sys_config.yaml", "deprecated"),
        (9, "config/local_nvme_config.yaml", ""),
    ] {
        sandbox.write(path, CONFIG.replace("16", &capacity.to_string()));
        let dump = sandbox.run("daemon --check", 0, warning);
        assert!(dump.contains(&format!("nvmes[0].queue_capacity = {capacity}\n")), "{dump}");
    }
}

pub(crate) fn a_signal_stops_the_daemon_and_notifies_systemd() {
    let sandbox = Sandbox::new(CONFIG);
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    let mut command = sandbox.tutti("daemon -c daemon.yaml");
    let daemon = sandbox.daemon_from(command.env("NOTIFY_SOCKET", sandbox.path("notify")));
    let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.process.id())).unwrap();
    assert!(!maps.contains("libcuda") && !maps.contains("libtutti_plugin"), "{maps}");
    daemon.process.signal(Signal::INT);
    let ready = format!("tutti_daemon listening on {} (port 0) block_size=4096\n", daemon.endpoint);
    assert_eq!(daemon.process.exits(0, ""), ready);
    systemd.set_nonblocking(true).unwrap();
    for expected in ["READY=1\n", "STOPPING=1\n"] {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..length], expected.as_bytes());
    }
    for name in ["sock", "host/dir0", "d0/ACCEL-1"] {
        assert!(sandbox.path(name).symlink_metadata().is_err(), "{name} is left");
    }
}

pub(crate) fn the_shipped_configs_work() {
    let sandbox = Sandbox::new("");
    let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/../config/daemon");
    for name in ["directories.yaml", "nvme.yaml", "client-local.yaml", "client-striped.yaml"] {
        fs::copy(format!("{shipped}/{name}"), sandbox.path(name)).unwrap();
    }
    sandbox.run("daemon --check -c nvme.yaml", 0, "");
    let daemon = sandbox.daemon_from(&mut sandbox.tutti("daemon -c directories.yaml"));
    for uri in ["file://a", "file://b"] {
        sandbox.run(&format!("put -c client-local.yaml nvme.yaml {uri}"), 0, "");
        let fetched = sandbox.run(&format!("get -c client-local.yaml {uri} -"), 0, "");
        assert_eq!(fetched, sandbox.text("nvme.yaml"));
    }
    assert_eq!(daemon.reserved_queues(), [0, 0]);
}

pub(crate) fn a_stock_python_client_drives_every_rpc() -> MaySkip {
    for endpoint in ["127.0.0.1:0", "unix:sock"] {
        let sandbox = Sandbox::new(&CONFIG.replace("unix:sock", endpoint));
        let daemon = sandbox.daemon();
        sandbox.python("every_rpc.py", &[&daemon.endpoint])?;
        assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
    }
    Ok(())
}
