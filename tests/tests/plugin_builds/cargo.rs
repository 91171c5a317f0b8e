//! Builds crates that are outside the workspace, as their authors would.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A file of a crate, a text that occurs in it once, and its replacement.
pub(crate) type Patch<'a> = (&'a str, &'a str, &'a str);

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Builds a patched copy of the crate at `source`, whose library is `tutti_plugin_<name>`, and
/// returns a directory that holds that plugin alone.
pub(crate) fn build(source: &str, name: &str, patches: &[Patch<'_>]) -> PathBuf {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-builds");
    let (source, copy) = (repository().join(source), scratch.join(name));
    fs::create_dir_all(copy.join("src")).unwrap();
    // Tests that build the same crate take turns, even as separate processes.
    let turn = File::create(copy.join("lock")).unwrap();
    turn.lock().unwrap();

    let sources = fs::read_dir(source.join("src")).unwrap();
    let sources = sources.map(|entry| format!("src/{}", entry.unwrap().file_name().display()));
    for file in sources.chain(["Cargo.toml".into()]) {
        let mut text = fs::read_to_string(source.join(&file)).unwrap();
        for (_, old, new) in patches.iter().filter(|patch| patch.0 == file) {
            assert_eq!(text.matches(old).count(), 1, "`{old}` in {file}");
            text = text.replace(old, new);
        }
        if file == "Cargo.toml" {
            text = text.replace("path = \"", &format!("path = \"{}/", source.display()));
            text.push_str("\n[workspace]\n");
        }
        // An unchanged file keeps its time, so that Cargo rebuilds nothing.
        if !fs::read_to_string(copy.join(&file)).is_ok_and(|old| old == text) {
            fs::write(copy.join(&file), text).unwrap();
        }
    }
    // Cargo keeps the versions that it finds here, all of which are already downloaded.
    fs::copy(repository().join("Cargo.lock"), copy.join("Cargo.lock")).unwrap();

    let output = Command::new(env!("CARGO"))
        .args(["build", "--offline", "--target-dir"])
        .arg(scratch.join("target"))
        .envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")])
        .current_dir(&copy)
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("warning"), "{log}");

    // A link, because rewriting a file that another test has loaded would crash that test.
    let (dir, file) = (copy.join("plugins"), format!("libtutti_plugin_{name}.so"));
    if !dir.join(&file).is_symlink() {
        fs::create_dir_all(&dir).unwrap();
        let built = Path::new("../../target/debug").join(&file);
        std::os::unix::fs::symlink(built, dir.join(&file)).unwrap();
    }
    dir
}
