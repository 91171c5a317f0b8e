//! Records that pass their checksums, and that no writer makes.

use tutti_sdk::Code;

use super::forge::Forger;
use super::*;
use crate::format::{CATALOG, Checksummed, Header, Root, to_borsh};

const ALL_BUT_DRIVE_0: u8 = 0b11_1100;

fn forged(edit: impl Fn(&Forger) -> Option<()>) -> Set<SimStorage> {
    let storage = SimStorage::new(Rng::with_seed(2), INTACT.clone());
    edit(&Forger::new(storage.array(GEOMETRY))).unwrap();
    Set::start(storage.array(GEOMETRY)).unwrap()
}

#[track_caller]
fn assert_readable(set: &Set<SimStorage>) {
    let object = set.open("a").unwrap();
    assert_eq!(object.size(), OBJECT_BYTES);
    let read = set.array.with_workspace(|workspace| object.read_to_vec(workspace, 99..101));
    assert_eq!(read, Ok(vec![1, 3]));
}

#[test]
fn an_impossible_root_is_damage() {
    let edits: [fn(&mut Root); 5] = [
        |root| root.size = u64::MAX,
        |root| root.mapped_size = 0,
        |root| root.mapped_size = GEOMETRY.size_max() + 1,
        |root| root.log_rows = u64::MAX,
        |root| root.epoch += 1,
    ];
    for edit in edits {
        let newest = |root: &mut Root| {
            root.sequence += 1;
            edit(root);
        };
        assert_readable(&forged(|forger| forger.roots(forger.object, ALL_BUT_DRIVE_0, &newest)));
        let set = forged(|forger| forger.roots(forger.object, 0, &newest));
        assert_eq!(set.open("a").err().map(|error| error.code()), Some(Code::DataLoss));
    }
}

#[test]
fn the_last_version_can_be_read_but_not_changed() {
    let edits: [fn(&mut Header); 2] =
        [|header| header.promised = u64::MAX, |header| header.root.sequence = u64::MAX];
    for edit in edits {
        let encode = |mut header| {
            edit(&mut header);
            header.encode()
        };
        let set = forged(|forger| forger.headers(forger.object, 0, &encode));
        let resized = set.open("a").unwrap().with_committer(|committer| committer.resize(1));
        assert_eq!(resized.unwrap_err().code(), Code::DataLoss);
        assert_readable(&set);
    }
}

#[test]
fn a_header_that_would_outgrow_its_sector_fails_the_commit() {
    let fill = |mut header: Header| {
        header.root.top.truncate(1);
        header.root.user_data = vec![0; SECTOR_BYTES - header.encode().len()];
        header.encode()
    };
    let set = forged(|forger| forger.headers(forger.object, 0, &fill));
    let object = set.open("a").unwrap();
    // The last byte is in the map's third tier, so the root needs more entries.
    let write = |workspace: &mut _| object.write_all(workspace, OBJECT_BYTES - 1, &[1]);
    set.array.with_workspace(write).unwrap();
    let flushed = object.with_committer(|committer| committer.flush());
    assert_eq!(flushed.unwrap_err().code(), Code::DataLoss);
}

#[test]
fn an_impossible_catalog_is_a_loss() {
    let bind = |id: u64| forged(|forger| forger.append(&to_borsh(&(0u8, "b", id))));
    let bounds = |start: u64, end: u64| {
        let note = to_borsh(&[start, end, 0, 0, 0, 0]);
        forged(|forger| forger.roots(CATALOG, 0, &|root| root.user_data.clone_from(&note)))
    };
    for set in [bind(CATALOG), bind(u64::MAX), bounds(u64::MAX, 0), bounds(u64::MAX, u64::MAX)] {
        assert_eq!(set.list("").unwrap_err().code(), Code::DataLoss);
    }
}

#[test]
fn a_catalog_that_claims_the_largest_size_is_a_loss() {
    let size = GEOMETRY.size_max();
    let claim =
        |root: &mut Root| (root.size, root.user_data) = (size, to_borsh(&[0, size, 0, 0, 0, 0]));
    let set = forged(|forger| forger.roots(CATALOG, 0, &claim));
    assert_eq!(set.list("").unwrap_err().code(), Code::DataLoss);
}

#[test]
fn a_catalog_of_several_chunks_is_read_whole() {
    let storage = SimStorage::new(Rng::with_seed(2), INTACT.clone());
    let (set, name) = (Set::start(storage.array(GEOMETRY)).unwrap(), |n| format!("b{n:04000}"));
    (0..9).for_each(|number| drop(set.create(&name(number), 0).unwrap()));
    drop(set);
    let listed = Set::start(storage.array(GEOMETRY)).unwrap().list("b").unwrap();
    assert!(listed.into_iter().map(|entry| entry.name).eq((0..9).map(name)));
}

#[test]
fn a_scrub_that_resumes_past_the_end_finishes() {
    let set = forged(|forger| {
        let resume = to_borsh(&(forger.object, u64::MAX));
        forger.roots(CATALOG, 0, &|root| root.user_data[24..40].copy_from_slice(&resume))
    });
    let mut progress = Progress::default();
    set.maintain(true, usize::MAX, &mut progress).unwrap();
    assert!(progress.finished && progress.failed_objects.count == 0);
}
