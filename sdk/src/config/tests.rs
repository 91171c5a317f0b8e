use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::*;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Fast,
    Safe,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Sample {
    depth: u8,
    mode: Option<Mode>,
    #[serde(default)]
    names: Vec<String>,
    #[serde(default)]
    create: bool,
}

fn refusal(value: Value) -> String {
    parse::<Sample>("a[0]", &value).unwrap_err().message().to_owned()
}

#[test]
fn scalars_are_read_as_people_type_them() {
    let typed = json!({"depth": " 7", "mode": "SAFE", "names": [1, "b"], "create": "Yes"});
    let names = vec!["1".into(), "b".into()];
    assert_eq!(
        parse("", &typed),
        Ok(Sample { depth: 7, mode: Some(Mode::Safe), names, create: true })
    );
}

#[test]
fn errors_name_place_cause_and_remedy() {
    assert_eq!(refusal(json!({"dpeth": 1})), "a[0]: unknown key `dpeth`; did you mean `depth`?");
    assert_eq!(refusal(json!({})), "a[0]: missing key `depth`; add it");
    assert_eq!(
        refusal(json!({"depth": 256})),
        "a[0].depth: found the number 256; write a whole number from 0 to 255"
    );
    assert_eq!(
        refusal(json!({"depth": 1, "mode": "quick"})),
        "a[0].mode: unknown value `quick`; use one of `fast`, `safe`"
    );
    assert_eq!(
        refusal(json!({"depth": 1, "names": ["a", 1.5]})),
        "a[0].names[1]: found the number 1.5; write it in quotes to use it as text"
    );
    let root = parse::<Empty>("", &json!([])).unwrap_err();
    assert!(root.message().starts_with("root: found a list"), "{root}");
}

#[test]
fn fractions_may_be_quoted_and_fixed_lists_lose_no_item() {
    assert_eq!(parse("a", &json!(["0.5", 2])), Ok([0.5, 2.0]));
    assert_eq!(
        parse::<[f32; 2]>("a", &json!([1, 2, 3])).unwrap_err().message(),
        "a: found a list; write a list of exactly 2 items"
    );
    assert!(parse::<f64>("a", &json!("NaN")).is_err());
}

#[test]
fn sizes_are_read_as_people_type_them() {
    for (text, bytes) in [
        ("4096", 4096),
        ("512KiB", 512 << 10),
        ("4k", 4096),
        (" 1.5 gib ", 3 << 29),
        ("10MB", 10_000_000),
        ("18446744073709551615", u64::MAX),
        ("9007199254740993B", (1 << 53) + 1),
        ("1.8T", 1_979_120_929_996),
        ("447,1G", 480_069_969_510),
        ("0,125 GiB", 1 << 27),
        ("0.1KiB", 102),
        (".5k", 512),
        ("966367641.6", 966_367_641),
        ("5e11", 500_000_000_000),
        ("1e+16", 10_000_000_000_000_000),
        ("2.5e-1 GiB", 1 << 28),
        ("1E", 1 << 60),
        ("4,096", 4096),
        ("1,024.5 KiB", 1_049_088),
        ("1,000,000 bytes", 1_000_000),
        ("1 000\u{a0}000", 1_000_000),
        ("1_000_000", 1_000_000),
    ] {
        assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        assert_eq!(parse("", &json!(text)), Ok(ByteSize(bytes)), "{text}");
    }
    assert_eq!(parse("", &json!(5e11)), Ok(ByteSize(500_000_000_000)));
    assert_eq!(parse("", &json!(966_367_641.6)), Ok(ByteSize(966_367_641)));
    let malformed =
        ["", "KiB", "-1", "16EiB", "1 2", "4 KiBs", "4é", "1.2.3", "1,2,3", "90%", "nan"];
    let malformed = malformed.into_iter().chain(["1e99", "1e-2147483648", "++1", ".+5K", "."]);
    let unclear = [("1,024MiB", "thousands or decimals"), ("447.1", "add a unit")];
    for (text, cause) in malformed.map(|text| (text, "is not a size")).chain(unclear) {
        let error = text.parse::<ByteSize>().unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    assert_eq!(ByteSize(3 << 29).to_string(), "1.5 GiB");
    assert_eq!(ByteSize(4096).to_string(), "4 KiB");
    assert_eq!(ByteSize(0).to_string(), "0 B");
}

#[test]
fn paths_are_read_as_people_type_them() {
    let base = tempfile::tempdir().unwrap();
    for name in ["x,y", "$z", "spaced ", "~nobody-at-all"] {
        std::fs::create_dir(base.path().join(name)).unwrap();
    }
    let home = std::env::home_dir().unwrap();
    let read = |typed| parse_directory(Path::new(typed), base.path());
    for (typed, meant) in [
        ("~", home.clone()),
        ("~/kv/", home.join("kv")),
        ("~root/kv", "/root/kv".into()),
        ("file:///a/", "/a".into()),
        ("FILE://localhost/a%20b", "/a b".into()),
        ("file:/a", "/a".into()),
        (" /a b\n", "/a b".into()),
        ("/by-path/pci-0000:3b:00.0", "/by-path/pci-0000:3b:00.0".into()),
        ("./~", "./~".into()),
        ("./$a", "./$a".into()),
        ("x,y/kv", "x,y/kv".into()),
        ("$z/kv", "$z/kv".into()),
        ("spaced ", "spaced ".into()),
        ("~nobody-at-all", "~nobody-at-all".into()),
    ] {
        assert_eq!(read(typed), Ok(meant), "{typed}");
    }
    for (typed, cause) in [
        (" ", "empty"),
        ("a,b", "has a comma"),
        ("nvme*/kv", "pattern"),
        ("nvme{0..3}", "pattern"),
        ("nvme[01]", "pattern"),
        ("kv-$USER", "not expanded"),
        ("/a,/b", "has a comma"),
        ("/a:/b", "has a colon"),
        ("/a;/b", "has a semicolon"),
        ("/a /b", "has a space"),
        ("[\"/a\"]", "starts with `[`"),
        ("'/a'", "starts with `'`"),
        ("$HOME/a", "`$` is not expanded"),
        ("/scratch/${USER}", "`$` is not expanded"),
        ("~no-such-user/a", "no home directory"),
        ("file://kv", "the host `kv`"),
        ("file:///a?b=c", "query"),
        ("s3://bucket/kv", "is a URI"),
    ] {
        let error = read(typed).unwrap_err();
        assert!(error.contains(cause), "{typed}: {error}");
    }
    assert_eq!(parse_path(Path::new("a,b.txt"), base.path()), Ok("a,b.txt".into()));
}

#[test]
fn only_full_paths_make_a_list_of_drives() {
    let read = |typed| parse_directories(Path::new(typed));
    assert_eq!(read("/a/, file:///b,/c"), Ok(["/a", "/b", "/c"].map(PathBuf::from).into()));
    assert_eq!(read("/a"), Ok(vec!["/a".into()]));
    for typed in ["a,b", "/a,b", "/a,", "/a,,/b"] {
        assert!(read(typed).unwrap_err().contains("has a comma"), "{typed}");
    }
}
