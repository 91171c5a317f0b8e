//! The bounds on a config's size, before and after aliases are expanded.

use tutti::Spec;

use crate::{BASE, dump_of, edited, refusal};

#[track_caller]
fn refused(text: &str, parts: &[&str]) {
    let message = refusal(Spec::from_yaml(text));
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} in: {message}");
    assert!(message.len() < 1000, "{} bytes: {message}", message.len());
}

#[test]
fn a_file_has_at_most_256_kib() {
    let full = format!("{BASE}{}", "#".repeat((256 << 10) - BASE.len()));
    dump_of(Spec::from_yaml(&full)).unwrap();
    refused(&format!("{full}#"), &["larger than 256 KiB"]);
    assert!(refusal(Spec::from_file("/dev/zero")).contains("larger than 256 KiB"));
}

#[test]
fn a_document_has_at_most_100_000_nodes() {
    // The list itself and its items are the nodes.
    let list = |items: usize| format!("[{}]", "a,".repeat(items));
    refused(&list(99_999), &["root: found a list"]);
    refused(&list(100_000), &["over 100000 nodes"]);
}

#[test]
fn aliases_count_as_what_they_expand_to() {
    let mut deep = String::from("a0: &a0 [x, x]\n");
    for level in 1..40 {
        deep += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    refused(&deep, &["use fewer aliases"]);
    let wide = format!("a: &a [{}]\nb: [{}]", "x,".repeat(1000), "*a,".repeat(1000));
    refused(&wide, &["over 100000 nodes", "use fewer aliases"]);
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000));
    refused(&long, &["over 4 MiB of text", "use fewer aliases"]);
}

#[test]
fn nesting_is_bounded() {
    refused(&"[".repeat(100_000), &["over 4096 brackets"]);
    refused(&format!("{}{}", "[".repeat(4000), "]".repeat(4000)), &["over 32 levels"]);
    refused(&"- ".repeat(100_000), &["over 32 levels"]);
    refused("&loop [*loop]", &["over 32 levels"]);
}

#[test]
fn a_plugin_gets_settings_of_any_allowed_depth() {
    let nested = format!("bays: {}{}", "[".repeat(27), "]".repeat(27));
    let message = refusal(dump_of(Spec::from_yaml(&edited(&[("bays: 1", &nested)]))));
    assert!(message.starts_with("storage.resources[0].config.bays: found a list"), "{message}");
}
