//! The `placement` key.

use tutti::{CpuList, Spec};

use crate::{BASE, assert_starts, dump_of, refusal};

fn dump(placement: &str) -> tutti::Result<String> {
    dump_of(Spec::from_yaml(&format!("{BASE}placement: {placement}")))
}

#[test]
fn lists_are_dumped_in_the_kernels_format() {
    let found =
        dump(r#"{io_threads: [3, "16, 0", 4 - 6, "1-5,2-3,6,\n"], gpu_thread: 9}"#).unwrap();
    let expected = r#"runtime.accel_id = -1
placement.io_threads = ["3", "0,16", "4-6", "1-6"]
placement.gpu_thread = "9"
storage."#;
    assert!(found.contains(expected), "{found}");

    let lists = ["3", "0,16", "4-6", "1-6"].map(|text| text.parse().unwrap());
    let in_code = Spec::from_yaml(BASE).unwrap().io_threads(lists);
    assert_eq!(dump_of(Ok(in_code.gpu_thread(CpuList::from_iter([9])))).unwrap(), found);
    assert_eq!(dump("").unwrap(), dump_of(Spec::from_yaml(BASE)).unwrap());
}

#[test]
fn bad_lists_are_refused_by_path() {
    for (placement, start) in [
        ("{io_threads: [0, 3-1]}", "placement.io_threads[1]: `3-1` is not a CPU"),
        ("{io_threads: [-1]}", "placement.io_threads[0]: `-1` is not a CPU"),
        ("{io_threads: [0-4294967295]}", "placement.io_threads[0]: `0-4294967295` is not a CPU"),
        ("{io_threads: ['0 1']}", "placement.io_threads[0]: `0 1` is not a CPU"),
        ("{io_threads: 0-3}", "placement.io_threads: "),
        ("{gpu_thread: ''}", "placement.gpu_thread: it has no CPU"),
        ("{io_thread: [0]}", "placement: unknown key `io_thread`; did you mean `io_threads`?"),
    ] {
        assert_starts(&refusal(dump(placement)), start);
    }
}
