//! Drives that a process knows by other paths, and a directory that is no drive at all.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::peer::{Peer, Request};
use crate::{MIB, mounts};

fn open(directories: &[PathBuf]) -> Peer {
    Peer::open(directories, 48 * MIB)
}

fn create(directories: &[PathBuf]) {
    let mut creator = open(directories);
    creator.put(0..24, 1);
    creator.close();
}

/// The same directories, through a symbolic link to their parent.
fn linked(directories: &[PathBuf]) -> Vec<PathBuf> {
    let link = directories[0].with_file_name("link");
    std::os::unix::fs::symlink(".", &link).unwrap();
    directories.iter().map(|directory| link.join(directory.file_name().unwrap())).collect()
}

fn files(directory: &Path) -> Vec<OsString> {
    directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

pub(crate) fn a_drive_that_rejoined_at_another_keeps_its_values(directories: &[PathBuf]) {
    mounts::isolate();
    create(directories);
    let away = directories[0].with_extension("away");
    fs::rename(&directories[0], &away).unwrap();
    let mut expeller = open(directories);
    expeller.delete(0..24);
    expeller.put(24..48, 1);
    expeller.close();
    fs::rename(&away, &directories[0]).unwrap();

    let mut readmitter = open(&linked(directories));
    readmitter.put(48..120, 1);
    readmitter.flush();
    assert!(readmitter.status().drives[0].keys > Some(0));
    readmitter.close();

    let mut last = open(directories);
    last.expect(0..24, None);
    last.expect(24..120, Some(1));
}

pub(crate) fn a_bare_mount_point_at_another_is_left_alone(points: &[PathBuf]) {
    mounts::isolate();
    points.iter().for_each(|point| mounts::tmpfs(point, 64));
    create(points);
    mounts::unmount_lazily(&points[0]);
    let mut owner = open(&linked(points));
    owner.put(0..72, 2);
    owner.flush();
    owner.expect(0..72, Some(2));
    assert!(owner.status().drives[0].problem.is_some());
    owner.close();
    assert_eq!(files(&points[0]).first(), None);
}

pub(crate) fn maintenance_leaves_a_stray_directory_alone(directories: &[PathBuf]) {
    create(directories);
    let stray = directories[0].with_file_name("stray");
    fs::create_dir(&stray).and_then(|()| fs::write(stray.join("notes"), "")).unwrap();
    let (mut tool, listed) = (Peer::new(), [directories, std::slice::from_ref(&stray)].concat());
    tool.call::<()>(&Request::OpenForMaintenance(listed));
    assert_eq!(tool.call::<tutti_store::Verification>(&Request::Verify).keys, 24);
    tool.close();
    assert_eq!(files(&stray), ["notes"]);

    let mut owner = open(directories);
    let status = owner.status();
    assert!(status.healthy && status.unlisted_drives == 0, "{status:?}");
    owner.expect(0..24, Some(1));
}
