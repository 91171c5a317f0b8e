//! Namespaces, statistics, and arguments that are wrong.

use tutti::{Capability, Code, StorageRuntime};
use tutti_store::{Options, Span, Value};
use tutti_tests::code;
use tutti_tests::scripted::Script;

use crate::cache::{Cache, KIB, MIB, key};

crate::tests! { fn();
    another_namespace_never_hits,
    a_buffer_of_the_wrong_size_fails_its_key_alone,
    a_bad_batch_is_refused_whole,
    the_largest_key_and_the_most_parts_work,
    bad_options_are_refused_before_anything_is_made,
    statistics_count_and_labels_stay_text,
}

fn another_namespace_never_hits() {
    let runtime = Script::new().start().into();
    let open = |namespace| Cache::open(&runtime, &Options::new(MIB).namespace(namespace)).unwrap();
    open("model/a").set("bc", b"first").unwrap();
    assert_eq!(open("model/b").fetch("bc"), None);
    assert_eq!(open("model/ab").fetch("c"), None);
    open("model/b").set("bc", b"other").unwrap();
    assert_eq!(open("").delete(&["bc"]).unwrap(), [false]);
    assert_eq!(open("model/a").fetch("bc").unwrap(), b"first");
}

fn a_buffer_of_the_wrong_size_fails_its_key_alone() {
    let cache = Cache::on(Script::new(), MIB);
    cache.fill(0..3, 100);
    let values = [99, 100, 101].map(|length| cache.value(&vec![0; length])).into();
    let results = cache.get(&[0, 1, 2].map(key), values, ..).unwrap();
    let codes: Vec<_> = results.iter().map(|result| result.clone().map_err(|e| e.code())).collect();
    assert_eq!(codes, [Err(Code::InvalidArgument), Ok(true), Err(Code::InvalidArgument)]);
    let message = results[0].as_ref().unwrap_err().message();
    assert!(message.contains("100 bytes and the buffer has 99"), "{message}");
    let past = cache.get(&[key(0)], vec![cache.value(&[0; 100])], 1..2).unwrap().remove(0);
    assert_eq!(past.unwrap_err().code(), Code::OutOfRange);
    assert_eq!(cache.hits(0..3, 100), [0, 1, 2]);
}

fn a_bad_batch_is_refused_whole() {
    let cache = Cache::on(Script::new(), MIB);
    cache.fill(0..1, 100);
    let (memory, good) = (cache.memory(&[0; 100]), || cache.value(b"good"));
    let many = (0..4097).fold(Value::new(), |value, _| value.part([Span::new(&memory, 0..1)]));
    for (name, value, code) in [
        ("", good(), Code::InvalidArgument),
        (&"k".repeat(1025), good(), Code::InvalidArgument),
        ("k", Value::new(), Code::InvalidArgument),
        ("k", many, Code::InvalidArgument),
        ("k", Span::new(&memory, 50..200).into(), Code::OutOfRange),
        ("k", cache.value(&vec![0; 1024 * KIB]), Code::OutOfRange),
    ] {
        let error = cache.put(&[&key(0), name], vec![good(), value]).unwrap_err();
        assert!(error.code() == code && error.message().starts_with("key 1"), "{error}");
    }
    assert_eq!(cache.put(&["a", "b"], vec![good()]).unwrap_err().code(), Code::InvalidArgument);
    let overlapping = vec![Span::new(&memory, 0..100).into(), Span::new(&memory, 99..100).into()];
    let error = cache.get(&[0, 1].map(key), overlapping, ..).unwrap_err();
    assert!(error.message().contains("keys 0 and 1 overlap"), "{error}");
    assert_eq!(cache.hits(0..1, 100), [0]);
    assert_eq!(cache.put(&[""; 0], vec![]).unwrap(), []);
    assert_eq!(cache.submit_get(&[""; 0], vec![], ..).unwrap().wait(), []);
}

fn the_largest_key_and_the_most_parts_work() {
    let (script, name) = (Script::new(), "k".repeat(1024));
    let cache = Cache::on(script, MIB);
    let source = crate::cache::bytes(0, 4096);
    let memory = cache.memory(&source);
    let value = (0..4096).fold(Value::new(), |value, n| value.part([Span::new(&memory, n..n + 1)]));
    assert_eq!(cache.put(&[&name], vec![value]).unwrap(), [Ok(())]);
    drop(cache);
    assert_eq!(Cache::on(script, MIB).fetch(&name), Some(source));
}

fn bad_options_are_refused_before_anything_is_made() {
    let (script, other) = (Script::new(), Script::new());
    let runtime = script.start().into();
    let named = ["", "../up", "a.b", "a b"].map(|name| Options::new(MIB).name(name));
    let others = [Options::new(4096), Options::new(u64::MAX), Options::new(MIB).scheme("file")];
    for options in named.iter().chain(&others) {
        let error = Cache::open(&runtime, options).err().unwrap();
        assert_eq!(error.code(), Code::InvalidArgument, "{options:?}");
    }
    other.undeclare(Capability::LIST);
    let both =
        StorageRuntime::new(&other.add_to(script.add_to(tutti::Spec::new()))).unwrap().into();
    let refusal = |options| code(Cache::open(&both, &options));
    assert_eq!(refusal(Options::new(MIB)), Some(Code::InvalidArgument));
    assert_eq!(refusal(Options::new(MIB).scheme(other.scheme())), Some(Code::Unsupported));
    assert!(script.objects().is_empty() && other.objects().is_empty());
    assert_eq!(refusal(Options::new(MIB).scheme(script.scheme())), None);
}

fn statistics_count_and_labels_stay_text() {
    let options = Options::new(MIB).namespace("a\"} 1\nb\\");
    let cache = Cache::open(&Script::new().start().into(), &options).unwrap();
    cache.fill(0..3, 100);
    cache.delete(&[0, 0, 9].map(key)).unwrap();
    cache.hits(0..3, 100);
    let counts = cache.statistics().unwrap();
    let found = [counts.keys, counts.puts, counts.deletes, counts.hits, counts.misses];
    assert_eq!(found, [2, 3, 1, 2, 1]);
    assert_eq!([counts.read_bytes, counts.written_bytes, counts.queued_bytes], [200, 300, 0]);
    let sample = r#"tutti_store_hits_total{store="kv",namespace="a\"} 1\nb\\"} 2"#;
    let text = cache.prometheus().unwrap();
    assert!(text.contains(&format!("# TYPE tutti_store_hits_total counter\n{sample}\n")), "{text}");
}
