//! How leases are granted and how they end. Every test ends by checking the reserved queues.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use tutti::Code::NotReady;

use crate::MaySkip;
use crate::sandbox::{CONFIG, Sandbox, assert_refused, require_root, run_tool, wait_until};

pub(crate) fn the_queue_budget_is_shared_and_grants_are_all_or_nothing() {
    let sandbox = Sandbox::new(CONFIG);
    let daemon = sandbox.daemon();
    let host = daemon.lease(-1, &[1], 10).unwrap();
    let gpu = daemon.lease(0, &[1], 0).unwrap();
    assert_eq!(daemon.reserved_queues(), [0, 14, 0]);
    assert_refused(daemon.lease(0, &[0, 2, 1], 3), NotReady, "device 1 has 2 of 16 queues free");
    assert_eq!(daemon.reserved_queues(), [0, 14, 0]);

    let rest = [[1, 0], [2, 0]].map(|ids| daemon.lease(0, &ids, 2).unwrap());
    let full = &daemon.client.resources().unwrap()[1];
    assert_eq!((full.available, full.diagnostic.as_str()), (false, "every queue is leased"));
    assert_refused(daemon.lease(-1, &[], 13), NotReady, "no device can serve accelerator -1");
    let clamped = daemon.lease(0, &[], 1000).unwrap();
    assert_eq!((clamped.slices()[0].device_id, clamped.slices()[0].granted_queues), (2, 32));
    assert_eq!(daemon.reserved_queues(), [4, 16, 34]);
    host.release().unwrap();
    assert_eq!(daemon.reserved_queues(), [4, 6, 34]);
    drop((gpu, rest, clamped));
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn a_killed_client_is_reaped() {
    for endpoint in ["unix:sock", "127.0.0.1:0"] {
        let sandbox = Sandbox::new(&CONFIG.replace("unix:sock", endpoint));
        let daemon = sandbox.daemon();
        let _survivor = sandbox.start_holder(&daemon, "--device 0 --count 3");
        let (killed, id) = sandbox.start_holder(&daemon, "--device 1 --device 0 --count 5");
        assert_eq!(daemon.reserved_queues(), [8, 5, 0]);
        // Nothing waits for the client, so it stays a zombie, as it would under a stuck parent.
        killed.signal(Signal::KILL);
        wait_until(|| daemon.reserved_queues() != [8, 5, 0]);
        assert!(daemon.process.stderr().contains(&format!("PID {}, is gone", killed.id())));
        assert!(daemon.release(&id).already_released);
        assert_eq!(daemon.reserved_queues(), [3, 0, 0]);
    }
}

pub(crate) fn a_stopped_client_is_reaped_and_notified() {
    let sandbox = Sandbox::new(&CONFIG.replace("600", "4"));
    let daemon = sandbox.daemon();
    let _survivor = sandbox.start_holder(&daemon, "--device 0 --count 3");
    let (stopped, _) = sandbox.start_holder(&daemon, "--device 0 --count 5");
    stopped.signal(Signal::STOP);
    wait_until(|| daemon.reserved_queues() != [8, 0, 0]);
    stopped.signal(Signal::CONT);
    stopped.exits(1, "revoked the lease: no heartbeat came for over 4 seconds");
    assert_eq!(daemon.reserved_queues(), [3, 0, 0]);
}

pub(crate) fn a_stopped_daemon_revokes_nothing() {
    let sandbox = Sandbox::new(&CONFIG.replace("600", "4"));
    let daemon = sandbox.daemon();
    let _holder = sandbox.start_holder(&daemon, "--device 0 --count 3");
    daemon.process.signal(Signal::STOP);
    sleep(Duration::from_secs(5));
    daemon.process.signal(Signal::CONT);
    sleep(Duration::from_millis(1500));
    assert_eq!(daemon.reserved_queues(), [3, 0, 0]);
}

/// Edits a saved start time, which is what the daemon finds if a PID is reused while it is down.
pub(crate) fn a_pid_with_another_start_time_loses_its_lease() {
    let sandbox = Sandbox::new(CONFIG);
    let daemon = sandbox.daemon();
    let (reused_pid, _) = sandbox.start_holder(&daemon, "--device 0 --count 5");
    let _survivor = sandbox.start_holder(&daemon, "--device 0 --count 3");
    drop(daemon);
    sandbox.write("state", sandbox.text("state").replacen("\"started\":", "\"started\":1", 1));
    let daemon = sandbox.daemon();
    reused_pid.exits(1, "is gone");
    assert_eq!(daemon.reserved_queues(), [3, 0, 0]);
}

/// In a PID namespace of its own, the test can choose the next PID.
pub(crate) fn a_reused_pid_keeps_no_lease_alive() -> MaySkip {
    require_root()?;
    let sandbox = Sandbox::new(CONFIG);
    let isolated = |script| {
        let mut command = sandbox.command("unshare");
        command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-ec", script]);
        command
    };
    run_tool(&mut isolated("echo 100 > /proc/sys/kernel/ns_last_pid"))?;
    let script = r#"
        reserved() { "$TUTTI" devices --endpoint unix:sock --list-only | grep -o 'reserved=[0-9]*'; }
        "$TUTTI" daemon -c daemon.yaml > ready & daemon=$!
        until [ -s ready ]; do sleep 0.05; done
        "$TUTTI" devices --endpoint unix:sock --skip-io --hold 600 > held & client=$!
        until grep -qs hold_seconds held; do sleep 0.05; done
        echo $(reserved)
        kill -STOP $daemon
        kill -KILL $client
        wait $client || true
        echo $((client - 1)) > /proc/sys/kernel/ns_last_pid
        sleep 600 & [ $! = $client ]
        kill -CONT $daemon
        while reserved | grep -q =4; do sleep 0.05; done
        kill -0 $client
        echo $(reserved)"#;
    let counts = sandbox.spawn(&mut isolated(script)).exits(0, "is gone");
    assert_eq!(counts, "reserved=4 reserved=0 reserved=0\nreserved=0 reserved=0 reserved=0\n");
    Ok(())
}

pub(crate) fn a_new_config_revokes_only_the_leases_it_breaks() {
    let sandbox = Sandbox::new(CONFIG);
    let daemon = sandbox.daemon();
    let (_kept, id) = sandbox.start_holder(&daemon, "--device 0 --count 3");
    let (moved, _) = sandbox.start_holder(&daemon, "--device 0 --device 1 --count 5");
    daemon.stop();
    sandbox.write("daemon.yaml", CONFIG.replace("d1", "elsewhere"));
    let daemon = sandbox.daemon();
    moved.exits(1, "a new config took device 1 away");
    assert_eq!(daemon.reserved_queues(), [3, 0, 0]);
    assert_eq!([(); 2].map(|()| daemon.release(&id).already_released), [false, true]);
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
}

pub(crate) fn only_its_user_or_root_releases_a_lease() -> MaySkip {
    require_root()?;
    let sandbox = Sandbox::new(CONFIG);
    fs::set_permissions(sandbox.path(""), Permissions::from_mode(0o755)).unwrap();
    let daemon = sandbox.daemon();
    sandbox.python("users.py", &[&daemon.endpoint])?;
    assert_eq!(daemon.reserved_queues(), [0, 0, 0]);
    Ok(())
}
