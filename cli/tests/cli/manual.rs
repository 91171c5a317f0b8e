//! The manual's commands and configs, and the pages and completions that are made from the program.

use std::fs;
use std::path::Path;

use crate::sandbox::{Sandbox, TUTTI, exited};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The page's code blocks in one language.
pub(crate) fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(REPOSITORY).join(page)).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.into()))
        .collect()
}

/// Runs the page's shell blocks that contain `text`, without their `cargo` lines. Benchmarks and
/// the conformance suite have tests of their own, so their arguments are only parsed.
fn run(page: &str, text: &str) {
    let sandbox = Sandbox::new();
    let blocks = blocks(page, "sh").into_iter().filter(|block| block.contains(text));
    let script = blocks.collect::<String>();
    let lines: Vec<_> = script.lines().filter(|line| !line.starts_with("cargo")).collect();
    assert!(!lines.is_empty(), "{page} has no `{text}`");
    let prelude = r#"
        tutti() { case $1 in bench|conformance) "$TUTTI" "$@" --help;; *) "$TUTTI" "$@";; esac; }
        mkdir config; cp "$1"/config/*.yaml config; cp local.yaml tutti.yaml
        for file in README.md model.safetensors a b c; do cp "$1"/README.md $file; done
    "#;
    let mut shell = sandbox.command("sh");
    shell.args(["-ec", &format!("{prelude}{}", lines.join("\n")), "sh", REPOSITORY]);
    exited(shell.output().unwrap(), 0, "");
    if script.contains("copy.safetensors") {
        assert!(sandbox.read("copy.safetensors") == sandbox.read("model.safetensors"));
    }
}

#[test]
fn the_commands_run() {
    run("README.md", "tutti put");
    run("docs/operate/drives.md", "tutti put");
    run("docs/operate/erasure-coding.md", "tutti ");
    run("docs/operate/benchmark.md", "tutti bench");
    run("docs/operate/bypass-the-filesystem.md", "tutti bench");
    run("docs/plugins/testing-a-backend.md", "tutti conformance");
    run("docs/program/erasure-codec.md", "tutti ec");
}

#[test]
fn the_configs_are_valid() {
    let sandbox = Sandbox::new();
    let first_yaml = |page: &str| blocks(page, "yaml").remove(0);
    let whole = first_yaml("docs/operate/drives.md");
    let passthrough = first_yaml("docs/operate/bypass-the-filesystem.md");
    let configs = [
        whole.clone() + &first_yaml("docs/reference/configuration.md"),
        whole.clone() + &first_yaml("docs/operate/prepare-a-machine.md"),
        whole.replace("  datapaths:\n    - {id: io, type: local-nvme}\n", &passthrough),
    ];
    for config in configs {
        assert_ne!(config, whole);
        sandbox.write("example.yaml", config);
        sandbox.succeeds("check example.yaml");
    }
}

#[test]
fn an_installed_program_finds_its_plugins_and_writes_its_pages() {
    let sandbox = Sandbox::new();
    let built = Path::new(TUTTI).with_file_name("deps/libtutti_plugin_memfs.so");
    for (from, to) in [(Path::new(TUTTI), "bin"), (&built, "lib/tutti/plugins")] {
        fs::create_dir_all(sandbox.path(to)).unwrap();
        fs::hard_link(from, sandbox.path(to).join(from.file_name().unwrap())).unwrap();
    }
    let listed = sandbox.shell("bin/tutti generate share && bin/tutti plugins", 0, "");
    assert!(listed.contains("/lib/tutti/plugins/libtutti_plugin_memfs.so"));
    for file in [
        "share/man/man1/tutti-bench-kv.1",
        "share/bash-completion/completions/tutti",
        "share/zsh/site-functions/_tutti",
    ] {
        assert!(sandbox.text(file).contains("striped"));
    }
}
