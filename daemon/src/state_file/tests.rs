use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use super::*;
use crate::lease_table::tests::lease;

/// A state file in which leases 1 and 2 were granted, and then 1 was ended.
fn written() -> (TempDir, PathBuf, IdKey) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("state");
    let (mut state_file, _) = StateFile::open(&path, "boot").unwrap();
    state_file.set_drives([(0, "/d0".into())].into(), vec!["/d0".into()]);
    state_file.rewrite([].iter()).unwrap();
    let leases = [lease(1, 4, &[0]), lease(2, 8, &[1, 0])];
    state_file.record(Record::Grant(&leases[0]), leases[..1].iter()).unwrap();
    state_file.record(Record::Grant(&leases[1]), leases.iter()).unwrap();
    state_file.record(Record::End(leases[0].id), leases[1..].iter()).unwrap();
    (dir, path, state_file.key())
}

/// The numbers of the leases that a restarted daemon would find.
fn live_leases(path: &Path) -> Vec<u64> {
    StateFile::open(path, "boot").unwrap().1.leases.keys().map(|id| id.0).collect()
}

#[test]
fn a_restart_finds_the_live_leases_and_a_reboot_finds_none() {
    let (_dir, path, key) = written();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (state_file, saved) = StateFile::open(&path, "boot").unwrap();
    assert_eq!(Vec::from_iter(saved.leases.into_values()), [lease(2, 8, &[1, 0])]);
    assert_eq!((state_file.key(), saved.mounts), (key, vec!["/d0".into()]));
    drop(state_file);
    let (state_file, saved) = StateFile::open(&path, "another boot").unwrap();
    assert_eq!((state_file.key(), saved.leases.len(), saved.mounts.len()), (key, 0, 0));
}

#[test]
fn a_kill_at_any_byte_keeps_every_whole_record() {
    let (_dir, path, _) = written();
    let bytes = fs::read(&path).unwrap();
    for length in 0..=bytes.len() {
        let lines = bytes[..length].iter().filter(|&&byte| byte == b'\n').count();
        // The header is renamed into place whole.
        let Some(records) = lines.checked_sub(1) else { continue };
        fs::write(&path, &bytes[..length]).unwrap();
        assert_eq!(live_leases(&path), [&[][..], &[1], &[1, 2], &[2]][records], "{length}");
    }
}

#[test]
fn a_file_that_is_not_understood_is_refused_untouched() {
    let (_dir, path, _) = written();
    let good = fs::read_to_string(&path).unwrap();
    for (text, code, cause) in [
        (good.replace("leases\":1", "leases\":2"), Code::Unsupported, "version 2"),
        (good.replace("\"end\"", "\"ended\""), Code::DataLoss, "line 4"),
        (good.replace("\"queues\":8", "\"queues\":4294967295"), Code::DataLoss, "line 3"),
        ("my notes\n".into(), Code::DataLoss, "line 1"),
    ] {
        fs::write(&path, &text).unwrap();
        let error = StateFile::open(&path, "boot").err().unwrap();
        assert!(error.code() == code && error.message().contains(cause), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn two_daemons_cannot_share_a_file() {
    let (_dir, path, _) = written();
    let _first = StateFile::open(&path, "boot").unwrap();
    assert_eq!(StateFile::open(&path, "boot").err().unwrap().code(), Code::Busy);
}

#[test]
fn the_file_stays_small_however_many_leases_pass() {
    let (_dir, path, _) = written();
    let (mut state_file, _) = StateFile::open(&path, "boot").unwrap();
    let (kept, devices) = (lease(2, 8, &[1, 0]), Vec::from_iter(1_000_000_000..1_000_000_256));
    for number in 3..4_000 {
        let passing = lease(number, 1, &devices);
        state_file.record(Record::Grant(&passing), [&kept, &passing].into_iter()).unwrap();
        state_file.record(Record::End(passing.id), [&kept].into_iter()).unwrap();
        assert!(path.metadata().unwrap().len() < SLACK_BYTES as u64 + 10_000);
    }
    drop(state_file);
    assert_eq!(live_leases(&path), [2]);
}

#[test]
fn version_1_is_read() {
    let dir = tempfile::tempdir().unwrap();
    let lines = [
        r#"{"tutti_leases":1,"boot_id":"boot","key":[5,6],"drives":{"0":"/d0"},"mounts":["/d0"]}"#,
        r#"{"grant":{"id":[1,0],"owner":{"pid":1,"uid":7,"life":{"started":9}},"accel_id":-1,"queues":4,"devices":[0]}}"#,
        r#"{"grant":{"id":[2,0],"owner":{"pid":2,"uid":null,"life":"hidden"},"accel_id":0,"queues":8,"devices":[1,0]}}"#,
        r#"{"end":[1,0]}"#,
    ];
    fs::write(dir.path().join("state"), lines.join("\n") + "\n").unwrap();
    let (_, saved) = StateFile::open(&dir.path().join("state"), "boot").unwrap();
    assert_eq!(Vec::from_iter(saved.leases.into_values()), [lease(2, 8, &[1, 0])]);
    assert_eq!((saved.drives, saved.mounts), ([(0, "/d0".into())].into(), vec!["/d0".into()]));
}
