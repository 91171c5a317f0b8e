//! `ec encode`, `ec recover` and `bench ec`.

use std::fs;

use rustix::fs::{XattrFlags, removexattr, setxattr};
use rustix::process::Signal;
use tutti_ec::{Codec, Engine, Matrix};

use crate::sandbox::{Sandbox, data, wait_until};

const FILES: [&str; 5] = ["out/a", "out/b", "out/c", "out/p", "out/q"];
const ENCODE: &str = "ec encode -n 3 -k 2 out/a out/b out/c out/p out/q";
const RECOVER: &str = "ec recover -n 3 -k 2 out/a out/b out/c out/p out/q";
const ATTRIBUTE: &str = "user.tutti.ec";

/// A sandbox with 3+2 encoded files, and their contents.
fn encoded(length: usize, flags: &str) -> (Sandbox, [Vec<u8>; 5]) {
    let (sandbox, bytes) = (Sandbox::new(), data(3 * length + 16));
    (0..3).for_each(|at| sandbox.write(FILES[at], &bytes[at * length..][..length]));
    assert_eq!(sandbox.succeeds(&format!("{ENCODE}{flags}")), "");
    let contents = FILES.map(|name| sandbox.read(name));
    (sandbox, contents)
}

fn remove(sandbox: &Sandbox, names: &[&str]) {
    names.iter().for_each(|name| fs::remove_file(sandbox.path(name)).unwrap());
}

/// Expects a refusal that leaves the directory as it was.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, arguments: &str, status: i32, message: &str) {
    let state = || -> Vec<_> {
        let names = sandbox.names("out").into_iter();
        names.map(|name| (fs::read(sandbox.path("out").join(&name)).ok(), name)).collect()
    };
    let before = state();
    sandbox.fails(arguments, status, message);
    assert!(state() == before, "{arguments}");
}

#[test]
fn parity_files_are_the_codecs_blocks() {
    let raw = Matrix::Raw(&[1, 1, 1, 1, 2, 0x8e]);
    for (flags, matrix) in [
        ("", Matrix::Cauchy),
        (" --matrix Vandermonde", Matrix::Vandermonde),
        (" --matrix 010101,01028E", raw),
    ] {
        // These files are processed 1 MiB at a time, so the last of three pieces is partial.
        let (_sandbox, contents) = encoded((2 << 20) + 5, flags);
        let mut parity = [contents[0].clone(), contents[0].clone()];
        Codec::new(3, 2, matrix).unwrap().create(&contents[..3], &mut parity).unwrap();
        assert!(parity == contents[3..], "{flags}");
    }
}

#[test]
fn any_two_lost_files_are_recovered() {
    for length in [0, 4099] {
        let (sandbox, contents) = encoded(length, "");
        assert_eq!(sandbox.succeeds(RECOVER), "no file is missing, and all agree\n");
        for loss in (1..32_u32).filter(|loss| loss.count_ones() <= 2) {
            let lost: Vec<_> =
                (0..5).filter(|at| loss >> at & 1 == 1).map(|at| FILES[at]).collect();
            remove(&sandbox, &lost);
            let lines: Vec<_> = lost.iter().map(|name| format!("recovered {name}\n")).collect();
            assert_eq!(sandbox.succeeds(RECOVER), lines.concat());
            assert!(FILES.map(|name| sandbox.read(name)) == contents, "{lost:?}");
        }
        assert_eq!(sandbox.names("out"), ["a", "b", "c", "p", "q"]);
    }
}

#[test]
fn three_losses_are_refused_and_listed() {
    let (sandbox, _) = encoded(100, "");
    remove(&sandbox, &["out/a", "out/c", "out/q"]);
    assert_refused(&sandbox, RECOVER, 1, "out/a, out/c, out/q are missing");
}

#[test]
fn checksums_catch_mistakes_when_no_redundancy_is_left() {
    let (sandbox, mut contents) = encoded(5000, "");
    remove(&sandbox, &["out/a", "out/p"]);
    for (arguments, message) in [
        (&*format!("{RECOVER} --matrix vandermonde"), "result does not match"),
        (&RECOVER.replace("b out/c", "c out/b"), "do not match out/c, out/b"),
        ("ec recover -n 3 -k 1 out/a out/b out/c out/q", "one of 5 files, not of 4"),
    ] {
        assert_refused(&sandbox, arguments, 1, message);
    }
    contents[1][4999] ^= 1;
    sandbox.write("out/b", &contents[1]);
    assert_refused(&sandbox, RECOVER, 1, "the checksums in out/q do not match out/b,");
    sandbox.write("out/b", &contents[1][1..]);
    assert_refused(&sandbox, RECOVER, 1, "out/b has 4999 bytes and out/q has 5000");
    sandbox.write("out/b", &contents[1]);
    setxattr(sandbox.path("out/q"), ATTRIBUTE, &[2; 21], XattrFlags::empty()).unwrap();
    assert_refused(&sandbox, RECOVER, 1, "unknown format");
}

#[test]
fn without_checksums_recovery_verifies_with_a_spare_file_or_warns() {
    let (sandbox, contents) = encoded(5000, "");
    FILES[3..].iter().for_each(|name| removexattr(sandbox.path(name), ATTRIBUTE).unwrap());
    remove(&sandbox, &["out/a"]);
    sandbox.write("out/b", &contents[2]);
    assert_refused(&sandbox, RECOVER, 1, "disagree with their parity");
    remove(&sandbox, &["out/b"]);
    sandbox.run(RECOVER, 0, "warning: the result is unchecked");
    assert!(FILES.map(|name| sandbox.read(name)) == contents);
}

#[test]
fn bad_arguments_change_nothing() {
    let (sandbox, _) = encoded(100, "");
    sandbox.write("out/short", [0; 99]);
    std::os::unix::fs::symlink("a", sandbox.path("out/link")).unwrap();
    for (arguments, status, message) in [
        ("-n 2 -k 1 out/a out/b", 2, "takes 3 files, and 2 were given"),
        ("-n 0 -k 1 out/a", 2, "at least 1 data"),
        ("-n 6 -k 5 --matrix vandermonde out/a", 2, "use a Cauchy matrix"),
        ("-n 2 -k 2 --matrix 0102,0204 out/a", 2, "cannot recover the loss of blocks [0, 1]"),
        ("-n 2 -k 2 --matrix 010203,04 out/a", 2, "2 rows of 2"),
        ("-n 2 -k 1 --matrix couchy out/a", 2, "write cauchy, vandermonde"),
        ("-n 2 -k 1 out/a out/none out/p", 1, "cannot read out/none"),
        ("-n 3 -k 1 out/a out/short out/b out/p", 1, "out/short has 99 bytes"),
        ("-n 2 -k 1 out/a out/b out/link", 1, "out/a and out/link are the same file"),
        ("-n 1 -k 2 out/a out/new drive/../out/new", 1, "are the same file"),
        ("-n 1 -k 2 out/a out/p nowhere/q", 1, "cannot write nowhere/q"),
        ("-n 1 -k 1 drive out/p", 1, "not a regular file"),
        ("-n 1 -k 1 out/a -", 1, "not a regular file"),
    ] {
        assert_refused(&sandbox, &format!("ec encode {arguments}"), status, message);
    }
}

#[test]
fn a_failed_write_or_a_signal_leaves_the_old_parity() {
    let (sandbox, contents) = encoded(100_000, "");
    sandbox.write("out/a", &contents[1]);
    sandbox.shell(&format!("ulimit -f 8; $TUTTI {ENCODE}"), 1, "cannot write out/p");
    for name in &FILES[..3] {
        fs::File::create(sandbox.path(name)).unwrap().set_len(4 << 30).unwrap();
    }
    let running = sandbox.start(ENCODE);
    wait_until(|| sandbox.names("out").len() > FILES.len());
    running.kill_with(Signal::TERM);
    assert_eq!(sandbox.names("out"), ["a", "b", "c", "p", "q"]);
    assert!([sandbox.read("out/p"), sandbox.read("out/q")] == contents[3..]);
}

#[test]
fn the_benchmark_covers_every_engine_and_task() {
    let (sandbox, small) =
        (Sandbox::new(), "bench ec --block-size 4608 --size 200KiB --seconds 0.001");
    let report = sandbox.json(small);
    let cases = report["summary"]["cases"].as_array().unwrap();
    assert_eq!(cases.len(), Engine::ALL.iter().filter(|engine| engine.is_available()).count() * 8);
    for case in cases.iter().chain([&report["summary"], &report["rounds"][1]]) {
        assert!(case["verified"] == true && case["bytes_per_second"].as_f64().unwrap() > 0.0);
    }
    assert_eq!(report["config"]["parameters"]["data_blocks"], 8);
    let text = sandbox.succeeds(&format!("{small} -n 1 -k 7 --engine Portable"));
    assert_eq!(text.lines().filter(|line| line.starts_with("portable")).count(), 8, "{text}");

    let missing = Engine::ALL.iter().find(|engine| !engine.is_available()).unwrap();
    sandbox.fails(&format!("bench ec --engine {missing}"), 77, "this processor lacks");
    sandbox.fails("bench ec --memory device --gpu 999", 77, "there is no GPU 999");
    sandbox.fails("bench ec --memory device --engine avx2", 2, "for host memory");
    sandbox.fails("bench ec -n 255", 2, "at most 256");
    sandbox.fails("bench ec --size 1000TiB", 1, "make it smaller");
}

#[test]
fn swapping_n_and_k_overwrites_no_data_file() {
    let (sandbox, _) = encoded(100, "");
    let swapped = ENCODE.replace("-n 3", "-n 2").replace("-k 2", "-k 3");
    assert_refused(&sandbox, &swapped, 1, "looks like a data file");
    sandbox.succeeds(ENCODE);
}

/// With one data file, the parity is a copy of it.
#[test]
fn version_1_of_the_attribute_is_read() {
    let sandbox = Sandbox::new();
    let recover = "ec recover -n 1 -k 1 --matrix vandermonde out/a out/p";
    let value = b"\x01\x83\x92\x06\xe3\x83\x92\x06\xe3";
    sandbox.write("out/p", "123456780");
    setxattr(sandbox.path("out/p"), ATTRIBUTE, value, XattrFlags::empty()).unwrap();
    assert_refused(&sandbox, recover, 1, "out/p");
    sandbox.write("out/p", "123456789");
    sandbox.succeeds(recover);
    assert_eq!(sandbox.read("out/a"), b"123456789");
}

#[test]
fn new_files_get_no_more_permissions_than_their_sources() {
    let script = format!(
        r#"umask 022; cd out; echo 1 > a; echo 2 > b; echo 3 > c; chmod 640 b; cd ..
        "$TUTTI" {ENCODE} && rm out/b && "$TUTTI" {RECOVER} >&2
        stat -c %a out/b out/p out/q"#
    );
    assert_eq!(Sandbox::new().shell(&script, 0, ""), "640\n640\n640\n");
}
