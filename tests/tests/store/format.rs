//! A store leaves alone any objects and labels that it does not understand.

use tutti::Code;
use tutti_store::Options;
use tutti_tests::scripted::Script;

use crate::cache::{Cache, MIB};

crate::tests! { fn();
    an_unknown_version_or_a_foreign_label_is_refused_untouched,
    objects_that_are_not_the_stores_are_left_alone,
}

fn an_unknown_version_or_a_foreign_label_is_refused_untouched() {
    let script = Script::new();
    Cache::on(script, 4 * MIB).fill(0..3, 100);
    let mut newer = script.objects().remove("kv.label").unwrap();
    newer[8] = 3;
    let crc = crc_fast::crc32_iscsi(&[&newer[8..12], &newer[16..16 << 10]].concat());
    newer[12..16].copy_from_slice(&crc.to_le_bytes());
    for (label, code) in [(&newer[..], Code::Unsupported), (b"my notes", Code::DataLoss)] {
        script.put("kv.label", label);
        let before = script.objects();
        let error = Cache::open(&script.start().into(), &Options::new(MIB)).err().unwrap();
        assert_eq!(error.code(), code, "{error}");
        assert!(script.objects() == before);
    }
}

fn objects_that_are_not_the_stores_are_left_alone() {
    let script = Script::new();
    let names = ["kv.1.segment", "kv.x.0000000001.segment", "kv.notes", "kv2.0000000001.segment"];
    names.iter().for_each(|name| script.put(name, b"mine"));
    Cache::on(script, MIB).fill(0..40, 100 << 10);
    assert!(names.iter().all(|&name| script.objects()[name] == b"mine"));
}
