//! Processes that are stopped or stuck, and one that leaves a forked child behind.

use std::path::PathBuf;

use crate::handle::{Interface, key, lock_holder};
use crate::peer::{Peer, Request};
use crate::{MIB, eventually, trap};

const CAPACITY_BYTES: u64 = 24 * MIB;
/// So many values of 64 KiB fill the store twice.
const TWO_TURNS: u64 = 768;

/// The first is the owner.
fn open<const COUNT: usize>(directories: &[PathBuf]) -> [Peer; COUNT] {
    [(); COUNT].map(|()| Peer::open(directories, CAPACITY_BYTES))
}

pub(crate) fn a_stopped_owner_costs_misses_and_keeps_its_lock(directories: &[PathBuf]) {
    let [mut owner, mut attached] = open(directories);
    attached.put(0..24, 1);
    owner.send(&Request::PutAndStop(key(2, 0)..key(2, 12), Interface::Plain));
    owner.wait_until_stopped();
    attached.expect(0..24, None);
    assert_eq!(attached.try_put(24..48, 1).len(), 24);
    attached.send(&Request::Delete(0..24));
    let [mut newcomer] = open(directories);
    assert_eq!(newcomer.call::<Option<String>>(&Request::Id), None);
    newcomer.expect(0..24, None);
    assert_eq!(newcomer.try_put(24..48, 1).len(), 24);
    assert!(attached.receive::<Vec<String>>()[0].ends_with("[TIMEOUT]"));
    assert_eq!(lock_holder(directories), Some(owner.pid()));

    // Its put has now taken longer than a drive may, and that must not count against the drives.
    owner.resume();
    assert_eq!(owner.receive::<Vec<String>>().first(), None);
    for peer in [&mut owner, &mut attached, &mut newcomer] {
        eventually("gets hit again", || peer.get(0..24) == [Some(1); 24]);
        peer.expect(24..48, None);
        peer.expect(key(2, 0)..key(2, 12), Some(1));
    }
    newcomer.put(0..24, 2);
    owner.expect(0..24, Some(2));
    let status = attached.status();
    assert_eq!((status.processes[0].pid, status.processes.len()), (owner.pid(), 3));
    assert!(status.healthy, "{status:?}");

    owner.stop();
    attached.expect(0..24, None);
    owner.kill();
    for peer in [&mut attached, &mut newcomer] {
        eventually("another process takes over", || peer.get(0..24) == [Some(2); 24]);
    }
}

/// One writer for each interface, both stopped between reserving space and writing to it.
fn stop_writers(directories: &[PathBuf]) -> [Peer; 2] {
    [(0, Interface::Plain), (12, Interface::Paged)].map(|(first, interface)| {
        let [mut writer] = open(directories);
        // The store copies values of an odd size before it writes them.
        writer.send(&Request::PutAndStop(key(2, first)..key(2, first + 12), interface));
        writer.wait_until_stopped();
        writer
    })
}

/// Lets the writers go on, and checks that they damage nothing and can use the store again.
fn resume_writers(writers: [Peer; 2], resume: fn(&Peer), other: &mut Peer) {
    for mut writer in writers {
        resume(&writer);
        assert_ne!(writer.receive::<Vec<String>>().len(), 0, "a put outlived its reservation");
        other.expect_no_damage();
        eventually("the writer puts again", || writer.try_put(key(1, 0)..key(1, 3), 1).is_empty());
        other.expect(key(1, 0)..key(1, 3), Some(1));
    }
}

pub(crate) fn a_stopped_writer_holds_up_no_other_for_good(directories: &[PathBuf]) {
    let others = open(directories);
    go_on_without(stop_writers(directories), Peer::resume, others);
}

/// The writers go on answering the owner, so it cannot take them for stopped.
pub(crate) fn a_put_that_never_ends_holds_up_no_other_for_good(directories: &[PathBuf]) {
    let others = open(directories);
    let writers = [(0, Interface::Plain), (12, Interface::Paged)].map(|(first, interface)| {
        let [mut writer] = open(directories);
        writer.call::<()>(&Request::PutAndHang(key(2, first)..key(2, first + 12), interface));
        writer
    });
    go_on_without(writers, Peer::release, others);
}

/// Evicts the space that the writers have reserved, and then resumes them.
fn go_on_without(writers: [Peer; 2], resume: fn(&Peer), [mut owner, mut attached]: [Peer; 2]) {
    attached.put(0..TWO_TURNS / 2, 1);
    owner.put(TWO_TURNS / 2..TWO_TURNS, 1);
    attached.expect(0..24, None);
    owner.put(key(2, 0)..key(2, 24), 2);
    owner.flush();
    resume_writers(writers, resume, &mut attached);
    attached.expect(TWO_TURNS - 96..TWO_TURNS, Some(1));
    attached.expect(key(2, 0)..key(2, 24), Some(2));
}

pub(crate) fn a_stopped_writer_keeps_its_space_under_a_new_owner(directories: &[PathBuf]) {
    let [mut first, mut second] = open(directories);
    let writers = stop_writers(directories);
    first.kill();
    second.wait_to_take_over();
    second.put(key(2, 0)..key(2, 12), 2);
    let [mut third] = open(directories);
    second.close();
    third.wait_to_take_over();
    third.put(key(2, 12)..key(2, 48), 2);
    resume_writers(writers, Peer::resume, &mut third);
    third.expect(key(2, 0)..key(2, 48), Some(2));
}

pub(crate) fn a_stopped_reader_keeps_no_writer_out(directories: &[PathBuf]) {
    let [mut first] = open(directories);
    first.put(0..48, 1);
    first.close();
    // The reader is building its index when it opens a segment.
    let is_segment = |path: &PathBuf| path.extension().is_some_and(|it| it == "segment");
    let files = directories.iter().flat_map(|directory| directory.read_dir().unwrap());
    let segments = files.map(|file| file.unwrap().path()).filter(is_segment);
    let mut reader = Peer::new();
    let trap = trap::stop_at_open(reader.pid(), segments);
    reader.send(&Request::OpenReadOnly(directories.into()));
    reader.wait_until_stopped();
    drop(trap);

    let [mut writer] = open(directories);
    writer.put(0..24, 2);
    writer.delete(24..48);
    reader.resume();
    reader.receive::<()>();
    reader.expect(24..48, None);
    eventually("the reader sees the new values", || reader.get(0..24) == [Some(2); 24]);
}

pub(crate) fn an_owners_forked_child_keeps_nobody_out(directories: &[PathBuf]) {
    let [mut owner, mut attached] = open(directories);
    attached.put(0..24, 1);
    owner.call::<()>(&Request::Fork);
    owner.kill();
    attached.expect(0..24, Some(1));
    attached.put(0..24, 2);
    assert_eq!(lock_holder(directories), Some(attached.pid()));

    attached.call::<()>(&Request::Fork);
    attached.flush();
    attached.kill();
    let [mut newcomer] = open(directories);
    newcomer.expect(0..24, Some(2));
}
