//! Builds crates that are outside the workspace, as their authors would.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A file of a crate, a text that occurs in it once, and its replacement.
pub(crate) type Patch<'a> = (&'a str, &'a str, &'a str);

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub(crate) fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-builds").join(name)
}

/// Builds a patched copy of the crate at `source`, whose library is `tutti_plugin_<name>`, and
/// returns a directory that holds that plugin alone.
pub(crate) fn build(source: &str, name: &str, patches: &[Patch<'_>]) -> PathBuf {
    let root = scratch(name);
    fs::create_dir_all(root.join("plugins")).unwrap();
    // Tests that build the same crate take turns, even as separate processes.
    let turn = File::create(root.join("lock")).unwrap();
    turn.lock().unwrap();
    copy(source, name, patches);
    compile(&root, &repository().join("Cargo.lock"));

    // A link, because rewriting a file that another test has loaded would crash that test.
    let file = format!("libtutti_plugin_{name}.so");
    let link = root.join("plugins").join(&file);
    if !link.is_symlink() {
        std::os::unix::fs::symlink(Path::new("../../target/debug").join(file), link).unwrap();
    }
    root.join("plugins")
}

/// Builds the crate at `root` into the target directory that all of these share.
pub(crate) fn compile(root: &Path, lock_file: &Path) {
    // Cargo keeps the versions that it finds here, all of which are already downloaded.
    fs::copy(lock_file, root.join("Cargo.lock")).unwrap();

    let output = Command::new(env!("CARGO"))
        .args(["build", "--offline", "--target-dir"])
        .arg(scratch("target"))
        .envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")])
        .current_dir(root)
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("generated"), "errors or warnings:\n{log}");
}

/// Makes a patched copy of the crate at `source`, as a workspace of its own, and returns its path.
pub(crate) fn copy(source: &str, name: &str, patches: &[Patch<'_>]) -> PathBuf {
    let (source, root) = (repository().join(source), scratch(name));
    let mut pending = vec![PathBuf::from("Cargo.toml"), PathBuf::from("src")];
    while let Some(file) = pending.pop() {
        if let Ok(entries) = fs::read_dir(source.join(&file)) {
            pending.extend(entries.map(|entry| file.join(entry.unwrap().file_name())));
            continue;
        }
        // Cargo finds a git dependency by its name anywhere in the repository, so a fixture that has
        // the name of a real crate keeps its manifest under another.
        let disguised = |_| fs::read_to_string(source.join(&file).with_added_extension("in"));
        let mut text = fs::read_to_string(source.join(&file)).or_else(disguised).unwrap();
        for (_, old, new) in patches.iter().filter(|patch| file == *patch.0) {
            assert_eq!(text.matches(old).count(), 1, "`{old}` in {file:?}");
            text = text.replace(old, new);
        }
        if file == *"Cargo.toml" {
            text = text.replace("path = \"..", &format!("path = \"{}/..", source.display()));
            text.push_str(&inheritance());
        }
        // An unchanged file keeps its time, so that Cargo rebuilds nothing.
        let file = root.join(file);
        if !fs::read_to_string(&file).is_ok_and(|old| old == text) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
    }
    root
}

/// The tables of the workspace's manifest that its members inherit from.
fn inheritance() -> String {
    let manifest = fs::read_to_string(repository().join("Cargo.toml")).unwrap();
    let tables = manifest.split("\n[").filter(|table| table.starts_with("workspace."));
    tables.map(|table| format!("\n[{table}")).collect()
}
