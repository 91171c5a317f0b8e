use serde_json::json;

use crate::sandbox::Sandbox;

#[test]
fn objects_are_listed_described_and_removed() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json("ls -c local.yaml"), json!([]));
    sandbox.write("drive/ab", "1");
    sandbox.write("drive/b", "0123456789");
    assert_eq!(sandbox.succeeds("ls -c local.yaml"), " 1  file://ab\n10  file://b\n");
    assert_eq!(sandbox.json("ls -c local.yaml file://a"), json!([{"uri": "file://ab", "size": 1}]));
    assert_eq!(
        sandbox.json("stat -c local.yaml file://b"),
        json!({
            "uri": "file://b",
            "long_uri": format!("file://{}", sandbox.path("drive/b").display()),
            "size": 10,
            "backend": "local",
            "contract": "ext4-local-nvme",
        })
    );
    sandbox.succeeds("rm -c local.yaml file://ab");
    sandbox.fails("stat -c local.yaml file://ab", 1, "NOT_FOUND");
    sandbox.fails("rm -c local.yaml file://ab file://b", 1, "file://ab");
    assert!(sandbox.names("drive").is_empty());
}

#[test]
fn control_characters_are_escaped_in_text_and_exact_in_json() {
    let sandbox = Sandbox::new();
    let name = "a\n\x1b[2J\u{9b}é";
    let escaped = r"file://a\n\u{1b}[2J\u{9b}é";
    sandbox.write(&format!("drive/{name}"), "x");
    assert_eq!(sandbox.succeeds("ls -c local.yaml"), format!("1  {escaped}\n"));
    assert_eq!(sandbox.json("ls -c local.yaml")[0]["uri"], format!("file://{name}"));
    let stat = sandbox.succeeds(&format!("stat -c local.yaml file://{name}"));
    assert!(stat.contains(escaped) && !stat.contains('\x1b'), "{stat}");
    sandbox.fails(&format!("stat -c local.yaml file://{name}2"), 1, escaped);
}

#[test]
fn a_closed_pipe_ends_a_report_quietly() {
    let sandbox = Sandbox::new();
    sandbox.write("drive/a", "x");
    for arguments in ["ls -c local.yaml", "plugins --json", "check memfs.yaml", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = sandbox.tutti(arguments).stdout(writer).output().unwrap();
        let has_error = String::from_utf8_lossy(&output.stderr).contains("error");
        assert!(output.status.success() && !has_error, "{output:?}");
    }
}
