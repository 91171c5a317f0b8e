//! Raw drives, and drives that fail or are removed.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use serde_json::json;
use tutti::{Code, Error, MemoryKind, Request, StorageRuntime, Target};

use crate::machine::*;
use crate::model::{exercise, noise};
use crate::support::{read, refused, run, write};

const MIB: usize = 1 << 20;

fn raw(devices: &[String], engine: &str) -> Config {
    Config::new("raw", block(devices), engine)
}

pub(crate) fn drives_in_use_are_refused_until_claimed() {
    let devices = [blank(4), blank(0)];
    let config = raw(&devices, "auto");
    mount(&devices[1], EXT4);
    refused(config.try_start(), Code::Busy, "is mounted, or held");
    assert!(config.doctor("o_direct").starts_with(&format!("failure {} is mounted", devices[1])));
    unmount_all();
    assert!(raw(&devices, "passthrough").doctor("passthrough").starts_with("ok"));
    let foreign = config.try_start().map(drop);
    refused(foreign.clone(), Code::AlreadyExists, "holds an ext2, ext3 or ext4");
    sh(format!(
        "e2fsck -f -n {}; head -c 4096 {} | cmp -n 4096 - /dev/zero",
        devices[1], devices[0]
    ));

    let error = foreign.unwrap_err();
    let token = error.message().split(['[', ']']).find(|part| part.starts_with("erase-")).unwrap();
    let claiming = config.clone().with("resources", "provider.claim", json!([token]));
    let runtime = claiming.start();
    write(&runtime, &runtime.open("raw://0").unwrap(), 7, b"kept").unwrap();
    refused(config.try_start(), Code::Busy, "is mounted, or held");
    sh(format!("! {EXT4} -q {}", devices[1]));
    drop(runtime);
    // Labelling changed the token, so the old claim erases neither our data nor a later filesystem.
    let runtime = claiming.start();
    assert_eq!(read(&runtime, &runtime.open("raw://0").unwrap(), 7, 4).unwrap(), b"kept");
    drop(runtime);
    refused(raw(&devices[..1], "auto").try_start(), Code::InvalidArgument, "one of 2 striped");
    sh(format!("printf 'tutti-raw 3 00000000' | dd of={} conv=fsync", devices[0]));
    refused(claiming.try_start(), Code::Unsupported, "format version 3");
    sh(format!("{EXT4} -q {}", devices[1]));
    let alone = raw(&devices[1..], "auto").with("resources", "provider.claim", json!([token]));
    refused(alone.try_start(), Code::AlreadyExists, "holds an ext2");
}

pub(crate) fn targets_alone_and_striped_verify_on_every_engine() {
    for (engine, striped) in [("io_uring", true), ("passthrough", true), ("threads", false)] {
        let devices = [blank(2), blank(3), blank(9)];
        let settings = json!({"striped": striped, "stripe_unit": "12KiB"});
        let runtime = raw(&devices, engine).with("backends", "config", settings).start();
        let listed = runtime.list("raw://").unwrap();
        let sizes: Vec<_> = listed.iter().map(|entry| entry.size as usize).collect();
        let expected: &[_] = if striped {
            &[46 * MIB / 12288 * 12288 * 3]
        } else {
            &[318 * MIB, 318 * MIB, 46 * MIB]
        };
        assert_eq!(sizes, expected);
        let last = sizes.len() - 1;
        let target = runtime.open(&format!("raw://{last}")).unwrap();
        exercise(&runtime, &target, 3 * MIB);
        write(&runtime, &target, listed[last].size - 2, b"ok").unwrap();
        refused(write(&runtime, &target, listed[last].size - 2, b"far"), Code::OutOfRange, "");
        refused(target.resize(1), Code::Unsupported, "");
        refused(runtime.open("raw://3"), Code::NotFound, "use one of: 0");
        drop((target, runtime));
        sh(format!("dd if={} bs=1M skip=47 | cmp -n {MIB} - /dev/zero", devices[2]));
    }
}

/// The memory is too small for a huge page, and is used often enough to be registered.
pub(crate) fn blocks_may_straddle_pages_of_registered_memory() {
    for engine in ["io_uring", "passthrough"] {
        let runtime = raw(&[blank(4)], engine).start();
        let target = runtime.open("raw://0").unwrap();
        let mut memory = runtime.allocate(64 << 10, MemoryKind::Host).unwrap();
        for shift in [0; 32].into_iter().chain((0..8192).step_by(512)) {
            let (bytes, fresh) = (shift..shift + 8192, noise(shift as u64, 8192));
            memory.bytes_mut().unwrap()[bytes.clone()].copy_from_slice(&fresh);
            run(&runtime, &[Request::write(&target, 0, &memory, bytes.clone())]);
            memory.bytes_mut().unwrap().fill(0xa5);
            run(&runtime, &[Request::read(&target, 0, &memory, bytes.clone())]);
            assert!(memory.bytes().unwrap()[bytes] == fresh, "{engine} at {shift}");
        }
    }
}

pub(crate) fn a_discard_keeps_writes_beside_it() {
    let runtime = raw(&[blank(4)], "auto").start();
    let target = runtime.open("raw://0").unwrap();
    let is_lost = |round: &u8| {
        write(&runtime, &target, 2048, &[*round; 512]).unwrap();
        read(&runtime, &target, 2048, 512).unwrap() != [*round; 512]
    };
    // Each write waits for a discard to begin.
    let lost = std::thread::scope(|scope| {
        let ((begins, begun), target) = (std::sync::mpsc::sync_channel(0), &target);
        scope.spawn(move || {
            while begins.send(()).is_ok() {
                target.discard(0, 512).unwrap();
            }
        });
        (1..100).zip(begun).filter(|(round, ())| is_lost(round)).count()
    });
    assert_eq!(lost, 0);
}

pub(crate) fn a_read_only_drive_is_only_read() {
    let devices = [blank(4)];
    let config = raw(&devices, "passthrough");
    let read_only = || {
        sh(format!("blockdev --setro {}", devices[0]));
        let started = config.try_start();
        sh(format!("blockdev --setrw {}", devices[0]));
        started
    };
    refused(read_only(), Code::PermissionDenied, "is read-only");
    let runtime = config.start();
    write(&runtime, &runtime.open("raw://0").unwrap(), 0, b"kept").unwrap();
    drop(runtime);
    let runtime = read_only().unwrap();
    let target = runtime.open("raw://0").unwrap();
    refused(write(&runtime, &target, 0, &[1; 4096]), Code::PermissionDenied, "is read-only");
    refused(target.discard(0, 4096), Code::PermissionDenied, "is read-only");
    assert_eq!(read(&runtime, &target, 0, 4).unwrap(), b"kept");
}

pub(crate) fn an_error_status_fails_its_own_request() {
    let runtime = raw(&[device(6)], "passthrough").start();
    let (target, bad) = (runtime.open("raw://0").unwrap(), 255 << 20);
    refused(write(&runtime, &target, bad, &[1; 4096]), Code::DeviceError, "0x280 (write fault)");
    write(&runtime, &target, bad - 4096, &[1; 4096]).unwrap();
    let memory = runtime.allocate(8192, MemoryKind::Host).unwrap();
    let request = |at| Request::read(&target, bad - 4096 + at as u64, &memory, at..at + 4096);
    let results = runtime.run(&[request(0), request(4096)]).unwrap();
    let mut results = results.results().map(|result| result.map_err(Error::clone));
    results.next().unwrap().unwrap();
    refused(results.next().unwrap(), Code::DeviceError, "0x281 (unrecovered read error)");
    assert!(memory.bytes().unwrap()[..4096] == [1; 4096]);
}

pub(crate) fn benchmarks_have_a_row_per_drive() {
    let provider = json!({"type": "block", "pci_addrs": [pci_address(4), pci_address(2)]});
    let devices = [blank(4), blank(2)];
    let config = Config::new("raw", provider, "passthrough");
    let config = config.with("backends", "config.striped", json!(false));
    let targets = "--overwrite raw://0 --overwrite raw://1";
    for workload in
        ["io --size 4MiB --seconds 0.5", "layers --layers 2 --layer-size 1MiB --pipelines 2"]
    {
        let report = config.bench(&format!("{workload} {targets}"));
        assert_eq!(report["system"]["topology"], "single-end");
        for (drive, device) in devices.iter().enumerate() {
            assert_eq!(report["system"]["drives"][drive]["path"], *device);
            assert!(report["summary"]["drives"][drive]["commands_per_second"].as_f64() > Some(0.0));
        }
    }
    let findings = sh(format!("tutti doctor -c {} || true", config.save()));
    assert!(findings.contains(&pci_address(4)), "{findings}");
}

/// Rewrites and reads back 2 MiB again and again, and calls `fault` meanwhile. Returns the bytes last
/// written, or the first error.
pub(crate) fn under_load(
    runtime: &StorageRuntime,
    target: &Target,
    fault: impl FnOnce(),
) -> Result<Vec<u8>, Error> {
    let (rounds, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            loop {
                let is_last = is_over.load(Relaxed);
                let bytes = noise(rounds.fetch_add(1, Relaxed), 2 * MIB);
                write(runtime, target, 0, &bytes)?;
                assert!(read(runtime, target, 0, 2 * MIB)? == bytes);
                if is_last {
                    return target.flush().map(|()| bytes);
                }
            }
        });
        eventually(|| (rounds.load(Relaxed) > 1 || load.is_finished()).then_some(()));
        assert!(!load.is_finished());
        fault();
        is_over.store(true, Relaxed);
        load.join().unwrap()
    })
}

pub(crate) fn a_removed_drive_fails_striping_and_not_erasure() {
    for (scheme, engine) in [
        ("raw", "io_uring"),
        ("raw", "passthrough"),
        ("striped", "io_uring"),
        ("striped", "passthrough"),
        ("ec", "io_uring"),
    ] {
        let devices = [blank(0), blank(5), blank(4)];
        let provider = match scheme {
            "raw" => block(&devices),
            _ => directories(
                &devices.map(|device| mount(&device, &format!("{EXT4} -O ^has_journal"))),
            ),
        };
        let mut config = Config::new(scheme, provider, engine);
        if scheme == "ec" {
            config =
                config.with("backends", "config", json!({"data_shards": 2, "parity_shards": 1}));
        }
        let (runtime, uri) = (config.start(), format!("{scheme}://0"));
        let target = runtime.open(&uri).or_else(|_| runtime.create(&uri, 2 * MIB as u64)).unwrap();
        let remove = format!("echo 1 >/sys/bus/pci/devices/{}/remove", pci_address(5));
        let outcome = under_load(&runtime, &target, || drop(sh(remove)));
        if scheme == "ec" {
            assert!(read(&runtime, &target, 0, 2 * MIB).unwrap() == outcome.unwrap());
        } else {
            let error = outcome.unwrap_err();
            assert!(error.code() == Code::DeviceError, "{scheme} on {engine}: {error}");
            assert!(error.message().contains("nvme"), "{error}");
            assert!(target.flush().is_err(), "{scheme} on {engine}");
        }
        drop(target);
        runtime.shutdown(std::time::Duration::MAX).unwrap();
        unmount_all();
        sh("echo 1 >/sys/bus/pci/rescan");
    }
}

const REBOOT_BYTES: usize = 5 * MIB + 1;

pub(crate) fn reboot_before() {
    let runtime = raw(&[blank(7), blank(8), blank(9)], "passthrough").start();
    let target = runtime.open("raw://0").unwrap();
    write(&runtime, &target, 0, &noise(5, REBOOT_BYTES)).unwrap();
    target.flush().unwrap();
}

pub(crate) fn reboot_after() {
    let provider =
        json!({"type": "block", "pci_addrs": [pci_address(9), pci_address(7), pci_address(8)]});
    let runtime = Config::new("raw", provider, "io_uring").start();
    let target = runtime.open("raw://0").unwrap();
    assert!(read(&runtime, &target, 0, REBOOT_BYTES).unwrap() == noise(5, REBOOT_BYTES));
}
