//! Configs as editors save them and people type them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use tutti::{Result, Spec};

use crate::{BASE, assert_starts, dump_of, edited, refusal};

fn saved(bytes: impl AsRef<[u8]>) -> Result<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    dump_of(Spec::from_file(&file))
}

#[track_caller]
fn refused(bytes: impl AsRef<[u8]>, parts: &[&str]) {
    let message = refusal(saved(bytes));
    assert_starts(&message, "cannot read the config /");
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} in: {message}");
}

#[test]
fn encodings_and_line_endings_change_nothing() {
    let text = edited(&[("main", "größe-缓存")]);
    let expected = saved(&text).unwrap();
    assert!(expected.contains("\"größe-缓存\""), "{expected}");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        text.replace('\n', " \t# remark\n\n").into_bytes(),
        text.trim_end().into(),
        format!("%YAML 1.1\n---\n{text}...\n").into_bytes(),
        format!("---\n{text}---\n").into_bytes(),
    ] {
        assert_eq!(saved(&bytes), Ok(expected.clone()), "{}", bytes.escape_ascii());
    }
}

#[test]
fn other_encodings_are_refused_by_line() {
    refused(b"storage:\n  # gr\xf6\xdfe\n", &["line 2 is not UTF-8 text; save it as UTF-8"]);
    refused(BASE.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(), &["line 1 is not"]);
}

#[test]
fn spellings_of_one_value_agree() {
    let with = |config: &str| saved(edited(&[("cart", &format!("cart, config: {config}"))]));
    let expected = with("{wheels: 16, bell: true}").unwrap();
    for config in [
        "{wheels: '16', bell: \"true\"}",
        "{wheels: 0x10, bell: Yes}",
        "{\"wheels\": +16, bell: on}",
        "{wheels: !!int 16, bell: TRUE,}",
    ] {
        assert_eq!(with(config), Ok(expected.clone()), "{config}");
    }
    for config in ["{}", "", "null", "~"] {
        assert_eq!(with(config).unwrap(), saved(BASE).unwrap(), "{config}");
    }
}

#[test]
fn names_that_look_like_other_things_stay_text() {
    let dump = saved(edited(&[("bays: 1", "bays: 1, tags: [007, no, 12, 2024-01-02, 1:30]")]));
    assert!(dump.unwrap().contains(r#"tags = ["007", "no", "12", "2024-01-02", "1:30"]"#));
}

#[test]
fn anchors_and_merge_keys_expand() {
    let short = "\
storage:
  resources:
    - &first {id: &a a, type: shelf, config: {bays: 1}}
    - {id: b, <<: *first}
  resolvers:
    - &names {id: *a, type: labels, scheme: toy}
    - {<<: [{scheme: toy+b}, *names], id: b}
  datapaths: [&io {id: *a, type: cart}, {<<: {<<: *io, id: b}}]
  backends:
    - &main {id: *a, contract: narrow, resource: *a, resolver: *a, datapath: *a}
    - {<<: *main, id: b, resource: b, resolver: b, datapath: b}
";
    let long = "\
storage:
  resources: [{id: a, type: shelf, config: {bays: 1}}, {id: b, type: shelf, config: {bays: 1}}]
  resolvers: [{id: a, type: labels, scheme: toy}, {id: b, type: labels, scheme: toy+b}]
  datapaths: [{id: a, type: cart}, {id: b, type: cart}]
  backends:
    - {id: a, contract: narrow, resource: a, resolver: a, datapath: a}
    - {id: b, contract: narrow, resource: b, resolver: b, datapath: b}
";
    assert_eq!(saved(short).unwrap(), saved(long).unwrap());
    refused("a: {<<: 3}", &["`<<` merges only mappings"]);
    refused("a: *absent", &["unknown anchor", "line 1"]);
}

#[test]
fn what_could_be_read_two_ways_is_refused() {
    refused(edited(&[("bays: 1", "bays: 1, bays: 2")]), &["`bays` is repeated", "line 3"]);
    refused(format!("{BASE}{BASE}"), &["`storage` is repeated", "line 10"]);
    refused(format!("{BASE}---\n{BASE}"), &["several YAML documents"]);
    refused(edited(&[("bays: 1", "bays: !env BAYS")]), &["`!tag` has no meaning", "line 3"]);
}

#[test]
fn bad_syntax_is_refused_by_line() {
    refused(edited(&[("  resolvers", "\tresolvers")]), &["line 4", "indent with spaces"]);
    refused(edited(&[("scheme: toy}", "scheme: toy")]), &["line 5"]);
}

#[test]
fn relative_paths_start_at_the_files_directory() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("mes données");
    fs::create_dir(&dir).unwrap();
    let head = ("storage:", "plugins: {dirs: [插件]}\nstorage:");
    fs::write(dir.join("a.yaml"), edited(&[head, ("bays: 1", "bays: 1, path: 缓存/ü")])).unwrap();
    let spec = Spec::from_file(dir.join("a.yaml")).unwrap();
    let line = format!("config.path = \"{}/缓存/ü\"\n", dir.display());
    assert!(spec.validate().unwrap().to_string().contains(&line));
    assert_eq!(spec.plugins().refused[0].path, dir.join("插件").to_str().unwrap());
}

#[test]
fn a_directory_whose_name_is_not_text_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join(OsStr::from_bytes(b"donn\xe9es"));
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("a.yaml"), BASE).unwrap();
    assert!(refusal(Spec::from_file(dir.join("a.yaml"))).contains("is not UTF-8; rename it"));
}
