//! A set of three drives, of which the first has a fault. An owner and an attached process use it.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tutti_store::DriveStatus;

use crate::handle::Interface;
use crate::mounts::{self, Frozen};
use crate::peer::{Peer, Request};
use crate::{MIB, eventually};

const CAPACITY_BYTES: u64 = 96 * MIB;
const DRIVE_MEBIBYTES: u64 = 64;
/// These keys are put before the fault. During it they are left alone, replaced or deleted.
const KEPT: Range<u64> = 0..24;
const REPLACED: Range<u64> = 24..48;
const DELETED: Range<u64> = 48..72;
/// These are put during the fault, and are more than the free space in the faulty drive's segments.
const ADDED: Range<u64> = 72..168;

fn mount(points: &[PathBuf], first: fn(&Path, u64)) {
    mounts::isolate();
    first(&points[0], DRIVE_MEBIBYTES);
    points[1..].iter().for_each(|point| mounts::tmpfs(point, DRIVE_MEBIBYTES));
}

/// The owner, and an attached process.
fn open(directories: &[PathBuf]) -> [Peer; 2] {
    [(); 2].map(|()| Peer::open(directories, CAPACITY_BYTES))
}

fn open_and_fill(directories: &[PathBuf]) -> [Peer; 2] {
    let [mut owner, mut attached] = open(directories);
    owner.put(KEPT, 1);
    attached.put(REPLACED.start..DELETED.end, 1);
    owner.flush();
    assert!(owner.status().drives.iter().all(|drive| drive.keys == Some(24)));
    [owner, attached]
}

fn close([owner, attached]: [Peer; 2]) {
    attached.close();
    owner.close();
}

/// A full drive has no problem once its share has shrunk to the space that it has.
fn is_set_aside(drive: &DriveStatus) -> bool {
    drive.problem.is_some() || drive.capacity_bytes < Some(CAPACITY_BYTES / 16)
}

/// Puts may fail until the store has noticed the fault, and no longer.
fn change_during_fault(peers: &mut [Peer; 2]) {
    let [owner, attached] = peers;
    eventually("the store notices the fault", || {
        let halves = [ADDED.start..ADDED.start + 24, ADDED.start + 24..ADDED.start + 48];
        let errors = [attached.try_put(halves[0].clone(), 1), owner.try_put(halves[1].clone(), 1)];
        errors.concat().is_empty() && is_set_aside(&attached.status().drives[0])
    });
    attached.put(ADDED, 2);
    owner.put(REPLACED, 2);
    attached.delete(DELETED);
    attached.flush();
    peers.iter_mut().for_each(expect_fault);
}

/// Checks that the fault has cost at most the first drive's values.
#[track_caller]
fn expect_values(peer: &mut Peer) {
    let kept = peer.get(KEPT);
    assert!(kept.iter().filter(|&&found| found == Some(1)).count() >= 16, "{kept:?}");
    peer.expect(REPLACED, Some(2));
    peer.expect(DELETED, None);
    peer.expect(ADDED, Some(2));
}

#[track_caller]
fn expect_fault(peer: &mut Peer) {
    expect_values(peer);
    let drives = peer.status().drives;
    assert_eq!(Vec::from_iter(drives.iter().map(is_set_aside)), [true, false, false], "{drives:?}");
}

/// Kills the owner, and starts another process, while the fault lasts.
fn restart_during_fault(directories: &[PathBuf], [owner, mut attached]: [Peer; 2]) -> [Peer; 2] {
    drop(owner);
    attached.wait_to_take_over();
    expect_fault(&mut attached);
    let mut newcomer = Peer::open(directories, CAPACITY_BYTES);
    newcomer.put(REPLACED, 2);
    expect_fault(&mut newcomer);
    [attached, newcomer]
}

/// Checks that the first drive is used again, and has brought back nothing replaced or deleted.
fn expect_recovery(mut peers: [Peer; 2]) {
    eventually("the drive is in use again", || !peers[1].status().drives.iter().any(is_set_aside));
    for (peer, keys) in peers.iter_mut().zip([200..248, 248..296]) {
        expect_values(peer);
        let before = peer.status().drives[0].keys;
        eventually("the drive gets values", || {
            peer.put(keys.clone(), 1);
            peer.status().drives[0].keys > before
        });
        peer.expect(keys, Some(1));
    }
    peers[1].expect_no_damage();
}

pub(crate) fn one_freezes(points: &[PathBuf]) {
    mount(points, mounts::ext4);
    let mut peers = open_and_fill(points);
    let frozen = Frozen::new(&points[0]);
    change_during_fault(&mut peers);
    drop(frozen);
    expect_recovery(peers);
}

pub(crate) fn one_is_frozen_at_the_start(points: &[PathBuf]) {
    mount(points, mounts::ext4);
    close(open_and_fill(points));
    // A process that waits for a frozen filesystem cannot end, so the thaw must be dropped first.
    let (mut peers, mut newcomer) = ([Peer::new(), Peer::new()], Peer::new());
    let (frozen, opening) = (Frozen::new(&points[0]), Request::Open(points.into(), CAPACITY_BYTES));
    peers.iter_mut().for_each(|peer| peer.call(&opening));
    change_during_fault(&mut peers);
    peers.iter_mut().rev().for_each(|peer| peer.call(&Request::Close));
    // The last owner still has the frozen drive's lock.
    newcomer.call::<()>(&opening);
    expect_fault(&mut newcomer);
    newcomer.call::<()>(&Request::Close);
    drop((frozen, peers, newcomer));
    expect_recovery(open(points));
}

pub(crate) fn one_is_frozen_while_an_owner_changes_nothing(points: &[PathBuf]) {
    mount(points, mounts::ext4);
    close(open_and_fill(points));
    let mut peers = [Peer::new(), Peer::new()];
    let _frozen = Frozen::new(&points[0]);
    for peer in &mut peers {
        peer.call::<()>(&Request::Open(points.into(), CAPACITY_BYTES));
        expect_the_other_drives(peer);
        peer.call::<()>(&Request::Close);
    }
}

/// Checks that the other two drives serve all that [`open_and_fill`] put on them.
#[track_caller]
fn expect_the_other_drives(peer: &mut Peer) {
    let drives = peer.status().drives;
    assert_eq!(Vec::from_iter(drives.iter().map(is_set_aside)), [true, false, false], "{drives:?}");
    let found = peer.get(KEPT.start..DELETED.end);
    assert_eq!(found.iter().filter(|&&found| found == Some(1)).count(), 48, "{found:?}");
}

pub(crate) fn one_hangs_under_a_get(points: &[PathBuf]) {
    mount(points, mounts::nested_ext4);
    let mut peers = open_and_fill(points);
    let frozen = mounts::hang(&points[0]);
    for peer in &mut peers {
        for interface in [Interface::Plain, Interface::Paged] {
            peer.call::<()>(&Request::StartGet(KEPT, interface));
        }
    }
    eventually("the store notices the hang", || is_set_aside(&peers[0].status().drives[0]));
    // The gets are still stuck, and the healthy drives must not pay for that.
    peers[1].flush();
    peers.iter_mut().for_each(expect_the_other_drives);
    change_during_fault(&mut peers);
    drop(frozen);
    expect_recovery(peers);
}

/// Takes all the free space of a filesystem, and returns the file that has it.
fn fill(point: &Path) -> PathBuf {
    let path = point.join("ballast");
    let mut file = File::create(&path).unwrap();
    while file.write_all(&[1; 4096]).is_ok() {}
    path
}

pub(crate) fn one_fills(points: &[PathBuf]) {
    mount(points, mounts::tmpfs);
    let mut peers = open_and_fill(points);
    let ballast = fill(&points[0]);
    change_during_fault(&mut peers);
    let peers = restart_during_fault(points, peers);
    fs::remove_file(ballast).unwrap();
    expect_recovery(peers);
}

pub(crate) fn one_is_full_at_the_start(points: &[PathBuf]) {
    mount(points, mounts::tmpfs);
    let ballast = fill(&points[0]);
    let mut peers = open(points);
    peers[0].put(KEPT.start..DELETED.end, 1);
    change_during_fault(&mut peers);
    fs::remove_file(ballast).unwrap();
    expect_recovery(peers);
}

pub(crate) fn one_turns_read_only(points: &[PathBuf]) {
    mount(points, mounts::ext4);
    let mut peers = open_and_fill(points);
    // A plain remount is refused while files are open. This is what ext4 does after an I/O error.
    mounts::remount(&points[0], "abort");
    change_during_fault(&mut peers);
    close(restart_during_fault(points, peers));
}

pub(crate) fn one_is_read_only_at_the_start(points: &[PathBuf]) {
    mount(points, mounts::tmpfs);
    close(open_and_fill(points));
    mounts::remount(&points[0], "ro");
    let mut peers = open(points);
    change_during_fault(&mut peers);
    let peers = restart_during_fault(points, peers);
    mounts::remount(&points[0], "rw");
    expect_recovery(peers);
}

/// `directories` are at or below `points`.
fn unmount_and_return(points: &[PathBuf], directories: &[PathBuf], is_running: bool) {
    mount(points, mounts::tmpfs);
    let elsewhere = points[0].with_extension("elsewhere");
    mounts::bind(&points[0], &elsewhere);
    let mut peers = open_and_fill(directories);
    if is_running {
        mounts::unmount_lazily(&points[0]);
    } else {
        close(peers);
        mounts::unmount_lazily(&points[0]);
        peers = open(directories);
    }
    change_during_fault(&mut peers);
    close(restart_during_fault(directories, peers));
    let written: Vec<_> = fs::read_dir(&points[0]).unwrap().collect();
    assert!(written.is_empty(), "the bare mount point has {written:?}");
    mounts::bind(&elsewhere, &points[0]);
    expect_recovery(open(directories));
}

pub(crate) fn one_is_unmounted(points: &[PathBuf]) {
    unmount_and_return(points, points, true);
}

pub(crate) fn one_is_unmounted_above_its_directory(points: &[PathBuf]) {
    unmount_and_return(points, &Vec::from_iter(points.iter().map(|it| it.join("kv"))), true);
}

pub(crate) fn one_is_unmounted_at_the_start(points: &[PathBuf]) {
    unmount_and_return(points, points, false);
}

pub(crate) fn of_very_different_sizes_are_all_used(points: &[PathBuf]) {
    mounts::isolate();
    points.iter().zip([3, 24, 512]).for_each(|(point, size)| mounts::tmpfs(point, size));
    let ([mut owner, mut attached], turn) = (open(points), CAPACITY_BYTES / (64 << 10));
    owner.put(0..turn, 1);
    attached.put(turn..2 * turn, 1);
    owner.expect(2 * turn - turn / 2..2 * turn, Some(1));
    let status = attached.status();
    assert!(status.healthy && status.drives.iter().all(|it| it.keys > Some(0)), "{status:?}");
    assert!(status.bytes >= CAPACITY_BYTES / 4 * 3, "{status:?}");
    assert!(status.statistics.used_bytes <= CAPACITY_BYTES, "{status:?}");
}
