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
fn faults_name_place_cause_and_remedy() {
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
fn sizes_are_exact() {
    for (text, bytes) in [
        ("4096", 4096),
        ("512KiB", 512 << 10),
        ("4k", 4096),
        (" 1.5 gib ", 3 << 29),
        ("10MB", 10_000_000),
        ("18446744073709551615", u64::MAX),
        ("9007199254740993B", (1 << 53) + 1),
    ] {
        assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
    }
    for text in ["", "KiB", "-1", "0.1KiB", "16EiB", "1 2", "4 KiBs", "1e3", "4é", "1.2.3"] {
        assert!(text.parse::<ByteSize>().is_err(), "{text}");
    }
    assert_eq!(ByteSize(3 << 29).to_string(), "1.5 GiB");
    assert_eq!(ByteSize(4096).to_string(), "4 KiB");
    assert_eq!(ByteSize(0).to_string(), "0 B");
}
