//! Kills and damage.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Instant;

use crate::sandbox::{PROGRAM, Sandbox, failed};
use crate::vectors::{Vector, check_cache, check_sealed};

/// Where an object's layers start.
const LAYERS_AT: usize = 1 << 20;
const LAST_LAYER: &str = "layer 11 of 11";

fn started() -> (Sandbox, Vector) {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("16KiB-11-layers"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    (sandbox, vector)
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn only_file(sandbox: &Sandbox, directory: &str) -> std::path::PathBuf {
    let [name] = &sandbox.names(directory)[..] else { panic!("{:?}", sandbox.names(directory)) };
    sandbox.path(directory).join(name)
}

/// `TUTTI_TEST_KILLS` sets how many.
pub(crate) fn kills_at_random_end_in_the_same_bytes() {
    let wanted = std::env::var("TUTTI_TEST_KILLS").map_or(15, |text| text.parse().unwrap());
    let ((sandbox, vector), flags) = (started(), "--batch 2 --cache 4KiB");
    let (start, report) = (Instant::now(), sandbox.seal(flags));
    let (whole_run, mut random, mut kills) = (start.elapsed(), fastrand::Rng::with_seed(20), 0);
    while kills < wanted {
        fs::remove_dir_all(sandbox.path("out")).unwrap();
        fs::remove_dir_all(sandbox.path("home")).unwrap();
        for _ in 0..5 {
            let mut run = sandbox.run(flags).spawn().unwrap();
            std::thread::sleep(whole_run.mul_f64(random.f64() * 0.8));
            run.kill().unwrap();
            let output = run.wait_with_output().unwrap();
            assert!(output.status.success() || output.status.signal() == Some(9), "{output:?}");
            kills += usize::from(!output.status.success());
            for (sector, paths) in vector.sectors().iter().zip(report.as_array().unwrap()) {
                let [sealed, cache] =
                    ["sealed", "cache"].map(|it| Path::new(paths[it].as_str().unwrap()));
                if sealed.exists() {
                    check_sealed(sector, sealed);
                }
                if sealed.exists() || cache.exists() {
                    check_cache(sector, cache);
                }
            }
        }
        vector.check(&sandbox.seal(flags));
    }
}

pub(crate) fn a_damaged_or_misplaced_page_is_an_error_and_then_recomputed() {
    /// Five sectors are stored as eight.
    const LAYER_BYTES: usize = 8 * (16 << 10);
    let in_layer = |layer: usize| LAYERS_AT + (layer - 1) * LAYER_BYTES;
    let (sandbox, vector) = started();
    drop(sandbox.stop_after("", LAST_LAYER));
    let layers = only_file(&sandbox, "out/.layers");
    let intact = fs::read(&layers).unwrap();
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let cases: [(usize, Damage<'_>); 5] = [
        // The second record vouches for the first layer too.
        (2, &|bytes| (bytes[4096 + 20] ^= 1, bytes[in_layer(2) + 777] ^= 4).1),
        // A spare bit, which holds part of the checksum.
        (11, &|bytes| bytes[in_layer(12) - 1] ^= 0x80),
        (5, &|bytes| bytes.copy_within(in_layer(4)..in_layer(4) + 512, in_layer(5))),
        (7, &|bytes| bytes[in_layer(7) + 4096..][..4096].fill(0)),
        // With no records after that of layer 3, PC1 reads that layer again.
        (3, &|bytes| (bytes[4 * 4096..12 * 4096].fill(1), bytes[in_layer(4) - 4096] ^= 1).1),
    ];
    for (index, (layer, damage)) in cases.into_iter().enumerate() {
        fs::create_dir_all(layers.parent().unwrap()).unwrap();
        fs::write(&layers, &intact).unwrap();
        edit(&layers, damage);
        sandbox.fails("--cache 4KiB", &format!("resume from layer {layer}"));
        assert!(sandbox.files("out").keys().all(|path| path.starts_with("out/.layers")));
        if index % 4 == 0 {
            let (report, messages) = sandbox.seal_verbosely("");
            assert!(
                messages.contains(&format!("resuming after layer {}", layer - 1)),
                "{messages}"
            );
            vector.check(&report);
            fs::remove_dir_all(sandbox.path("out")).unwrap();
        }
    }
}

pub(crate) fn a_damaged_graph_is_repaired() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("32KiB"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    sandbox.seal("");
    let graph = only_file(&sandbox, "home/tutti-seal");
    let intact = fs::read(&graph).unwrap();
    let damages: [fn(&mut Vec<u8>); 4] = [
        |it| it[30_000] ^= 1,
        |it| it[8] ^= 2,
        |it| it.truncate(20_000),
        |it| it.copy_within(4096..18436, 18436),
    ];
    for damage in damages {
        fs::remove_dir_all(sandbox.path("out")).unwrap();
        edit(&graph, damage);
        vector.check(&sandbox.seal(""));
        assert!(fs::read(&graph).unwrap() == intact);
    }
}

/// The archive is what a run left when it was killed after PC1. It is never written again.
pub(crate) fn version_1_of_the_layers_and_the_graph_resumes() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("4KiB"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/seal/version-1.tar.gz");
    assert!(sandbox.command("tar").args(["-xzf", archive]).status().unwrap().success());
    let graph = sandbox.files("home");
    let (report, messages) = sandbox.seal_verbosely("");
    assert!(messages.contains("resuming after layer 2"), "{messages}");
    assert!(sandbox.files("home") == graph);
    vector.check(&report);
}

pub(crate) fn unknown_versions_are_refused_untouched() {
    let (sandbox, _) = started();
    drop(sandbox.stop_after("", LAST_LAYER));
    for directory in ["out/.layers", "home/tutti-seal"] {
        let path = only_file(&sandbox, directory);
        edit(&path, |bytes| {
            bytes[8] = 2;
            let checksum = crc_fast::crc32_iscsi(&bytes[..4092]);
            bytes[4092..4096].copy_from_slice(&checksum.to_le_bytes());
        });
        let before = fs::read(&path).unwrap();
        sandbox.fails("", "format version 2");
        assert!(fs::read(&path).unwrap() == before);
    }
}

pub(crate) fn data_that_changes_is_never_sealed() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("32KiB-11-layers"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    // The data is in the second batch, whose PC2 waits for the first one's.
    let run = sandbox.stop_after("--batch 3", "plan: ");
    edit(&sandbox.path("data"), |bytes| bytes[9] ^= 1);
    let (has_succeeded, messages) = run.resume();
    assert!(!has_succeeded && messages.contains("changed while it was sealed"), "{messages}");
    assert_eq!((sandbox.names("out/sealed").len(), sandbox.names("out/cache").len()), (4, 4));
    edit(&sandbox.path("data"), |bytes| bytes[9] ^= 1);
    let (report, messages) = sandbox.seal_verbosely("--batch 3");
    assert!(messages.contains("resuming after layer 11"), "{messages}");
    vector.check(&report);
}

pub(crate) fn a_run_that_cannot_finish_is_refused_at_once() {
    let sandbox = Sandbox::new();
    let trial = |limit: &str, flags: &str, cause| {
        let script = format!("{limit} exec \"$0\" run --out out --sectors 128 {flags}");
        failed(sandbox.command("sh").args(["-c", &script, PROGRAM]), cause);
        assert!(sandbox.files("out").is_empty());
    };
    trial("", "--proof StackedDrg64GiBV1_1 --cache 8TiB", "lower --cache");
    trial("ulimit -n 500;", "--proof StackedDrg2KiBV1_1", "ulimit");
    trial("", "--gpu 99", "there is no GPU 99");
    trial("", "--scratch absent/directory", "absent/directory");
}
