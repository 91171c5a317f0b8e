use tutti::{Spec, StorageRuntime};

use super::*;
use crate::backend::SegmentFile;
use crate::expiry::Expiry;
use crate::format::entry::Part;
use crate::journal::Journal;

#[test]
fn records_follow_the_keys_and_not_the_puts() {
    let spec = Spec::from_yaml(include_str!("../../../config/memfs.yaml")).unwrap();
    let runtime = StorageRuntime::new(&spec).unwrap();
    let file = SegmentFile { number: 1, bytes: 1, target: runtime.create("memfs://a", 1).unwrap() };
    let mut index = Index::default();
    let slot = index.push_segment(Segment::new(file, Journal::default()));
    // Each put has a shape of its own, and a namespace that differs from the last one's.
    let (prefix, sizes) = (|put: u32| [put as u8 % 2; 16], |put: u32| [1, put + 2]);
    for put in 0..10_000 {
        let parts = sizes(put).map(|bytes| Part { bytes, crc: 0 });
        let bytes = entry::encode(
            1,
            KeyHash((put % 100).into()),
            put.into(),
            Expiry::NEVER,
            &prefix(put),
            &parts,
        );
        index.publish(slot, &Entry::decode(&bytes).unwrap(), put as usize);
        let Segment { records, shapes, runs, .. } = &index.segments[slot];
        assert!(records.len().max(shapes.len()).max(runs.len()) <= 150);
    }
    for put in 9900..10_000 {
        let (segment, record) = index.at(index.find(KeyHash((put % 100).into())).unwrap());
        assert_eq!((record.offset, segment.shape(record).sizes()), (put.into(), sizes(put).into()));
    }
    let odd = index.in_namespace(Some(&prefix(1)));
    assert!(odd.len() == 50 && odd.iter().all(|hash| hash.0 % 2 == 1));
    (0..100).for_each(|hash| assert!(index.remove_key(KeyHash(hash))));
    assert_eq!(index.segments[slot].records.capacity(), 0);
}
