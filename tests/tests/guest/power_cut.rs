//! Simulates a power cut by copying a mounted drive as soon as a `tutti` command returns.

use std::fs;

use crate::machine::{Config, EXT4, blank, directories, sh};

pub(crate) fn a_fetched_file_survives() {
    let (device, copy) = (blank(0), blank(1));
    sh(format!(
        "{EXT4} -q {device} 16M; mkdir -p /mnt/live /mnt/cut /tmp/source
         mount -o commit=600 {device} /mnt/live; echo bytes >/tmp/source/a"
    ));
    let config = Config::new("file", directories(&["/tmp/source".into()]), "auto").save();
    sh(format!(
        "tutti get -c {config} file://a /mnt/live/a
         dd if={device} of={copy} bs=1M count=16 iflag=direct oflag=direct; mount {copy} /mnt/cut"
    ));
    assert_eq!(fs::read("/mnt/cut/a").unwrap(), b"bytes\n");
}
