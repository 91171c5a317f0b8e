use std::fs::File;
use std::io::Write;

use rustix::process::Signal;

use crate::sandbox::{Running, SEVERAL_CHUNKS, Sandbox, data, exited, wait_until};

#[test]
fn files_come_back_identical() {
    let sandbox = Sandbox::new();
    // Each replaces the one before, so objects and files both grow and shrink.
    for size in [4097, 0, 1, SEVERAL_CHUNKS, 16 << 20, 4095, 4096] {
        let bytes = data(size);
        sandbox.write("in", &bytes);
        assert_eq!(sandbox.succeeds("put -c local.yaml in file://a/b"), "");
        assert!(sandbox.read("drive/a/b") == bytes, "{size}");
        sandbox.succeeds("get -c local.yaml file://a/b out/b");
        assert!(sandbox.read("out/b") == bytes, "{size}");
    }
    assert_eq!(sandbox.names("drive"), ["a"]);
    assert_eq!(sandbox.names("out"), ["b"]);
}

#[test]
fn a_long_striped_uri_chooses_the_layout() {
    let sandbox = Sandbox::new();
    sandbox.write("striped.yaml", include_str!("../../../config/striped.yaml"));
    sandbox.write("in", "bytes");
    let devs =
        [0, 1, 2, 3].map(|n| sandbox.path(&format!("data/striped{n}")).display().to_string());
    for rot in 0..4 {
        let uri = format!("striped://{rot}?devs={}&unit=524288&rot={rot}", devs.join(","));
        sandbox.succeeds(&format!("put -c striped.yaml in {uri}"));
        let first = sandbox.read(&format!("data/striped{rot}/striped/{rot}.shard{rot}"));
        assert!(first.starts_with(b"bytes"));
    }
}

#[test]
fn a_pipe_is_stored_to_its_end() {
    let sandbox = Sandbox::new();
    for size in [0, 5, SEVERAL_CHUNKS] {
        let (mut put, bytes) = (sandbox.start("put -c local.yaml - file://a"), data(size));
        put.child().stdin.take().unwrap().write_all(&bytes).unwrap();
        exited(put.finish(), 0, "");
        assert!(sandbox.read("drive/a") == bytes, "{size}");
    }
}

/// Starts a `put` over `file://a` that has stored some bytes and waits for more.
fn start_unfinished_put(sandbox: &Sandbox) -> Running {
    sandbox.write("drive/a", "old");
    let mut put = sandbox.start("put -c local.yaml - file://a");
    put.child().stdin.as_mut().unwrap().write_all(&data(17 << 20)).unwrap();
    assert_eq!(sandbox.names("drive").len(), 2);
    put
}

#[test]
fn a_signal_leaves_the_old_object_and_nothing_else() {
    for signal in [Signal::INT, Signal::TERM] {
        let sandbox = Sandbox::new();
        start_unfinished_put(&sandbox).kill_with(signal);
        assert_eq!(sandbox.names("drive"), ["a"]);
        assert_eq!(sandbox.read("drive/a"), b"old");
    }
}

#[test]
fn a_killed_puts_temporary_is_hidden_and_later_removed() {
    let sandbox = Sandbox::new();
    start_unfinished_put(&sandbox).kill_with(Signal::KILL);
    assert_eq!((sandbox.names("drive").len(), sandbox.read("drive/a")), (2, b"old".to_vec()));
    assert_eq!(sandbox.succeeds("ls -c local.yaml"), "3  file://a\n");
    sandbox.succeeds("put -c local.yaml local.yaml file://b");
    assert_eq!(sandbox.names("drive"), ["a", "b"]);
}

#[test]
fn a_running_puts_temporary_is_not_removed() {
    let sandbox = Sandbox::new();
    let put = start_unfinished_put(&sandbox);
    sandbox.succeeds("put -c local.yaml local.yaml file://b");
    exited(put.finish(), 0, "");
    assert!(sandbox.read("drive/a") == data(17 << 20));
}

#[test]
fn a_source_that_shrinks_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "old");
    let source = File::create(sandbox.path("in")).unwrap();
    source.set_len(2 << 30).unwrap();
    let put = sandbox.start("put -c local.yaml in file://a");
    wait_until(|| sandbox.names("drive").len() == 2);
    source.set_len(1).unwrap();
    exited(put.finish(), 1, "changed size");
    assert_eq!(sandbox.names("drive"), ["a"]);
    assert_eq!(sandbox.read("drive/a"), b"old");
}

#[test]
fn a_source_longer_than_its_size_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.fails("put -c local.yaml /proc/self/status file://a", 1, "changed size");
    assert!(sandbox.names("drive").is_empty());
}

#[test]
fn running_out_of_space_leaves_the_old_object() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "old");
    sandbox.write("in", data(1 << 20));
    let script = r#"ulimit -f 8; exec "$TUTTI" put -c local.yaml in file://a"#;
    sandbox.shell(script, 1, "cannot store file://a");
    assert_eq!(sandbox.names("drive"), ["a"]);
    assert_eq!(sandbox.read("drive/a"), b"old");
}

#[test]
fn bad_input_is_named_and_stores_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("in", "x");
    for (arguments, message) in [
        ("-c memfs.yaml in memfs://a", "would vanish"),
        ("-c local.yaml absent file://a", "cannot read absent"),
        ("-c local.yaml out file://a", "is a directory"),
        ("-c local.yaml in a", "has no scheme"),
        ("-c local.yaml in fiel://a", "`file`"),
        ("-c local.yaml in file://", "file://"),
        ("-c local.yaml in file://../out/a", "outside"),
        ("-c local.yaml in file://.tutti-tmp1-1-2-3-4", "unfinished"),
        ("-c absent.yaml in file://a", "absent.yaml"),
    ] {
        sandbox.fails(&format!("put {arguments}"), 1, message);
    }
    sandbox.fails("put in file://a", 2, "--config");
    assert!(sandbox.names("drive").is_empty() && sandbox.names("out").is_empty());
}

#[test]
fn a_question_mark_is_part_of_the_name_on_a_backend_without_uri_queries() {
    let sandbox = Sandbox::new();
    sandbox.write("in", "bytes");
    sandbox.succeeds("put -c local.yaml in file://q?b=1&c=/z/y");
    assert_eq!(sandbox.names("drive"), ["q?b=1&c="]);
}
