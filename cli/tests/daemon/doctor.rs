//! `tutti doctor`, with a config that names a daemon.

use crate::sandbox::{CONFIG, Sandbox};

pub(crate) fn it_asks_the_configs_daemon() {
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
