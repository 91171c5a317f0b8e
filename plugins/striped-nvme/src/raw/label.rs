//! The record at the start of each raw drive.

use serde::{Deserialize, Serialize};

use crate::record::Record;

/// It fits one sector, so a power cut leaves the old one or the new.
pub(super) const LABEL_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Label {
    /// The same on all drives of a target.
    pub(super) id: String,
    /// In its URI.
    pub(super) number: usize,
    /// How many numbers its drives and their neighbours have had. A new drive gets none of those.
    pub(super) numbers: usize,
    pub(super) shard: usize,
    pub(super) shards: usize,
    /// 0 for a drive that is alone.
    pub(super) unit: u64,
    /// How much of the target is on each drive.
    pub(super) bytes: u64,
    /// Set once every drive of the target has a label. Until one has it, there is no data.
    pub(super) ready: bool,
}

impl Label {
    /// Whether this plugin could have written it. Otherwise a new drive could get its number, its
    /// last stripe could pass the end of the drive, or it could outgrow its place when rewritten.
    pub(super) fn is_possible(&self) -> bool {
        let is_id = self.id.len() <= 32 && self.id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let has_whole_units = self.unit == 0 || self.bytes.is_multiple_of(self.unit);
        is_id && has_whole_units && self.number < self.numbers
    }
}

impl Record for Label {
    const KIND: &'static str = "tutti-raw";
}

#[test]
fn version_1_is_read_and_version_2_written_and_neither_passes_for_another() {
    let json = r#"{"id":"ab","number":1,"numbers":2,"shard":0,"shards":2,"unit":4096,"bytes":8192,"ready":true}"#;
    let stored = |version, crc| {
        format!("{:255}\n", format!("tutti-raw {version} {crc} {json}")).into_bytes()
    };
    let label = Label {
        id: "ab".into(),
        number: 1,
        numbers: 2,
        shard: 0,
        shards: 2,
        unit: 4096,
        bytes: 8192,
        ready: true,
    };
    assert_eq!(label.encode(), stored(2, "b8f37a7d"));
    for (written, crc) in [(1, "ef8b6334"), (2, "b8f37a7d")] {
        for found in 0..10 {
            let expected = (found == written).then(|| label.clone());
            assert_eq!(Label::decode(&stored(found, crc), &"the drive"), Ok(expected));
        }
    }
}
