//! The record at the start of each raw drive.

use serde::{Deserialize, Serialize};
use tutti_drives::stripe::Record;

/// No target uses this much of either end of a drive, so its data is never taken for a signature.
pub(crate) const RESERVED_BYTES: u64 = 1 << 20;
/// A label fits one sector, so a power cut leaves either the old label or the new one.
pub(crate) const LABEL_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    /// The same on all drives of a target.
    pub(crate) id: String,
    /// The N of the target's URI, `raw://N`.
    pub(crate) number: usize,
    /// Target numbers below this have been used in this drive's backend, so no new drive gets one.
    pub(crate) numbers: usize,
    pub(crate) shard: usize,
    pub(crate) shards: usize,
    /// The stripe unit in bytes, or 0 for a drive that is a target by itself.
    pub(crate) unit: u64,
    /// How much of the target is on each drive.
    pub(crate) bytes: u64,
    /// Set once every drive of the target has a label. Until then the target holds no data.
    pub(crate) ready: bool,
}

impl Label {
    /// Whether this backend could have written the label. With any other, a new drive could get the
    /// same number, the last stripe could pass the drive's end, or a rewrite could exceed 256 bytes.
    pub(crate) fn is_valid(&self) -> bool {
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
