use crate::sandbox::Sandbox;

#[test]
fn every_check_gets_a_line_and_a_json_entry() {
    let sandbox = Sandbox::new();
    let text = sandbox.succeeds("conformance -c memfs.yaml rename");
    let report = sandbox.json("conformance -c memfs.yaml rename");
    let checks = report["checks"].as_array().unwrap();
    for (check, line) in checks.iter().zip(text.lines()) {
        let verdict = &check["verdict"].as_str().unwrap()[..4];
        let start = format!("{verdict}  toy {}", check["name"].as_str().unwrap());
        assert!(line.starts_with(&start), "{line} is not {start}");
    }
    let passed = checks.iter().filter(|check| check["verdict"] == "passed").count();
    assert!(passed > 0 && report["summary"]["passed"] == passed, "{report}");
    let skipped = checks.len() - passed;
    assert!(text.ends_with(&format!("{passed} passed, 0 failed, {skipped} skipped\n")), "{text}");
}

#[test]
fn a_filter_that_matches_nothing_does_not_pass() {
    Sandbox::new().fails("conformance -c memfs.yaml nonesuch", 2, "nonesuch");
}

#[test]
fn a_missing_gpu_is_a_skip() {
    Sandbox::new().fails("conformance -c memfs.yaml --gpu 999", 77, "GPU 999");
}
