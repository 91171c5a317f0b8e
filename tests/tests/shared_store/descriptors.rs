//! How many descriptors a process keeps, and what it costs to have none left.

use std::path::PathBuf;

use crate::peer::{Peer, Request};
use crate::{MIB, eventually, mounts};

const CAPACITY_BYTES: u64 = 96 * MIB;

fn open_and_fill(directories: &[PathBuf]) -> Peer {
    let mut owner = Peer::open(directories, CAPACITY_BYTES);
    owner.put(0..72, 1);
    owner.flush();
    owner
}

#[track_caller]
fn expect_no_loss(peer: &mut Peer) {
    eventually("every drive is in use", || peer.status().healthy);
    peer.expect(0..72, Some(1));
}

pub(crate) fn running_out_for_a_moment_loses_nothing(directories: &[PathBuf]) {
    mounts::isolate();
    let mut owner = open_and_fill(directories);
    for spare in 0..4 {
        // A drive closes its idle files when it finds no descriptor, so those are taken too. Then some
        // drives get one and others do not.
        for _ in 0..40 {
            owner.call::<()>(&Request::LeaveDescriptors(Some(spare)));
            owner.try_flush();
        }
        owner.call::<()>(&Request::LeaveDescriptors(None));
        owner.flush();
        expect_no_loss(&mut owner);
    }
    owner.close();
    expect_no_loss(&mut Peer::open(directories, CAPACITY_BYTES));
}

pub(crate) fn running_out_at_a_takeover_loses_nothing(directories: &[PathBuf]) {
    mounts::isolate();
    let mut owner = open_and_fill(directories);
    for spare in [4, 8, 16] {
        let mut next = Peer::open(directories, CAPACITY_BYTES);
        next.call::<()>(&Request::LeaveDescriptors(Some(spare)));
        owner.close();
        next.try_put(100..103, 1);
        next.call::<()>(&Request::LeaveDescriptors(None));
        eventually("puts work again", || next.try_put(100..103, 2).is_empty());
        next.flush();
        expect_no_loss(&mut next);
        owner = next;
    }
}

pub(crate) fn an_attached_writer_keeps_few(points: &[PathBuf]) {
    const TURN: u64 = 96;
    mounts::isolate();
    points.iter().for_each(|point| mounts::tmpfs(point, 64));
    let [mut owner, mut attached] = [(); 2].map(|()| Peer::open(points, TURN * (64 << 10)));
    for end in (1..=16).map(|turn| turn * TURN) {
        attached.put(end - TURN..end, 1);
        attached.expect(end - 12..end, Some(1));
        let count = std::fs::read_dir(format!("/proc/{}/fd", attached.pid())).unwrap().count();
        assert!(count < 500, "it has {count} descriptors after {end} puts");
    }
    owner.expect_no_damage();
}
