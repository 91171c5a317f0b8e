use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::sandbox::{SEVERAL_CHUNKS, Sandbox, data, exited};

#[test]
fn a_failure_leaves_no_partial_file_and_the_old_one_whole() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", data(1 << 20));
    sandbox.write("out/old", "old");
    for name in ["old", "new"] {
        let script = format!(r#"ulimit -f 8; exec "$TUTTI" get -c local.yaml file://a out/{name}"#);
        sandbox.shell(&script, 1, "cannot write out/");
        sandbox.fails(&format!("get -c local.yaml file://absent out/{name}"), 1, "NOT_FOUND");
    }
    sandbox.fails("get -c local.yaml file://a out", 1, "cannot write out");
    sandbox.fails("get -c local.yaml file://a out/absent/a", 1, "cannot write out/absent/a");
    sandbox.fails("get -c local.yaml file://a out/absent/", 1, "cannot write out/absent/");
    assert_eq!(sandbox.names("out"), ["old"]);
    assert_eq!(sandbox.read("out/old"), b"old");
}

#[test]
fn an_object_that_shrinks_meanwhile_is_an_error() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", data(SEVERAL_CHUNKS));
    let mut get = sandbox.start("get -c local.yaml file://a -");
    // `get` is blocked on the full pipe, and has not yet requested its last chunk.
    get.child().stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    sandbox.write("drive/a", "");
    exited(get.finish(), 1, "cannot fetch file://a");
}

#[test]
fn standard_output_gets_the_bytes() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "new");
    assert_eq!(sandbox.succeeds("get -c local.yaml file://a -"), "new");
    sandbox.write("out/log", "old ");
    symlink("/proc/self/fd/1", sandbox.path("stdout")).unwrap();
    sandbox.shell(r#""$TUTTI" get -c local.yaml file://a stdout >> out/log"#, 0, "");
    assert_eq!(sandbox.read("out/log"), b"old new");
}

#[test]
fn a_named_pipe_is_written_and_not_replaced() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", data(1 << 20));
    mkfifoat(CWD, sandbox.path("out/pipe"), Mode::RWXU).unwrap();
    let get = sandbox.start("get -c local.yaml file://a out/pipe");
    assert!(sandbox.read("out/pipe") == data(1 << 20));
    exited(get.finish(), 0, "");
    assert!(fs::metadata(sandbox.path("out/pipe")).unwrap().file_type().is_fifo());
}

#[test]
fn a_closed_pipe_is_an_error_and_not_a_panic() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", data(4 << 20));
    let mut get = sandbox.start("get -c local.yaml file://a -");
    drop(get.child().stdout.take());
    exited(get.finish(), 1, "its reader has gone");
}

#[test]
fn links_and_modes_survive() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "new");
    sandbox.write("out/secret", "old");
    fs::set_permissions(sandbox.path("out/secret"), Permissions::from_mode(0o600)).unwrap();
    for (link, file) in [("link", "out/secret"), ("dangling", "out/made")] {
        symlink(file, sandbox.path(link)).unwrap();
        sandbox.succeeds(&format!("get -c local.yaml file://a {link}"));
        assert!(sandbox.path(link).is_symlink());
        assert_eq!(sandbox.read(file), b"new");
    }
    let mode = fs::metadata(sandbox.path("out/secret")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn a_file_can_be_written_in_an_unreadable_directory() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "new");
    sandbox.write("out/a", "old");
    let as_a_user = match rustix::process::geteuid().is_root() {
        true => "setpriv --bounding-set -dac_override,-dac_read_search",
        false => "",
    };
    let script = format!(
        r#"trap 'chmod 700 out out/a' EXIT; chmod 300 out out/a
        ! {as_a_user} ls out && {as_a_user} "$TUTTI" get -c local.yaml file://a out/a"#
    );
    sandbox.shell(&script, 0, "");
    assert_eq!(sandbox.read("out/a"), b"new");
}

#[test]
fn paths_are_read_as_they_are_in_a_config() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "bytes");
    let get =
        r#"HOME=$PWD "$TUTTI" get --config='~/local.yaml' file://a "file://$PWD/out/a,b%20c""#;
    sandbox.shell(get, 0, "");
    assert_eq!(sandbox.read("out/a,b c"), b"bytes");
    sandbox.fails("get -c local.yaml file://a file://b", 2, "the host `b`");
    sandbox.fails("generate out/a,b", 2, "has a comma");
    sandbox.fails("bench kv --directory drive,out", 2, "has a comma");
    let both = r#""$TUTTI" bench kv --single --directory "$PWD/drive,$PWD/out""#;
    sandbox.shell(both, 2, "--single");
    assert_eq!(sandbox.names("out"), ["a,b c"]);
}

#[test]
fn a_new_file_is_closed_to_other_users() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "bytes");
    let get = r#"umask 022; "$TUTTI" get -c local.yaml file://a out/a && stat -c %a out/a"#;
    assert_eq!(sandbox.shell(get, 0, ""), "640\n");
}
