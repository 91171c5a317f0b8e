//! Finding real plugin files, and surviving bad ones.
//!
//! The search depends on the environment and on where the program lies, so each test runs this
//! program again from a directory of its own, where it prints what it finds.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ffi::OsStr};

use libtest_mimic::{Arguments, Trial};
use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::{Value, json};
use tempfile::TempDir;
use tutti::{Spec, StorageRuntime};

tutti_sdk::link_plugin!(tutti_memfs::plugin);

const MEMFS: &str = "libtutti_plugin_memfs.so";
const LOCAL: &str = "libtutti_plugin_local_nvme.so";
const SEARCH: &str = "--search";

fn main() {
    if let [_, flag, config] = &env::args().collect::<Vec<_>>()[..]
        && flag == SEARCH
    {
        return search(config);
    }
    macro_rules! trials {
        ($($test:ident,)*) => { vec![$(Trial::test(stringify!($test), || { $test(); Ok(()) })),*] };
    }
    let trials = trials![
        places_are_searched_in_order,
        the_working_directory_is_not_searched,
        only_files_with_a_plugins_name_count,
        the_first_plugin_of_a_name_wins_whatever_its_file_is_called,
        a_bad_file_is_reported_and_nothing_stands_in_for_it,
        a_file_cut_anywhere_is_refused,
        what_is_refused_but_not_needed_is_noted_and_logged,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn search(config: &str) {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let spec = Spec::from_file(config).unwrap();
    let started = StorageRuntime::new(&spec).map_err(|error| error.to_string());
    let started = started.map(|runtime| runtime.spec().notes().to_vec());
    println!("{}", json!({"report": spec.plugins(), "started": started}));
}

/// A directory with this program in `bin`, and a memfs config.
struct Installation(TempDir);

struct SearchResult {
    report: Value,
    /// The notes of a runtime that started, or why none did.
    started: Result<Vec<String>, String>,
    log: String,
}

impl Installation {
    fn new() -> Self {
        // A hard link needs the directory to be on the program's filesystem.
        let root = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::hard_link(env::current_exe().unwrap(), root.path("bin/host")).unwrap();
        root
    }

    /// The absolute form of `path`, after creating its directory.
    fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().canonicalize().unwrap().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn install(&self, plugin: &str, path: &str) -> PathBuf {
        let path = self.path(path);
        symlink(built(plugin), &path).unwrap();
        path
    }

    fn search(&self, plugins: &str, variable: impl AsRef<OsStr>) -> SearchResult {
        let config = format!("plugins: {plugins}\n{}", include_str!("../../config/memfs.yaml"));
        fs::write(self.path("config.yaml"), config).unwrap();
        let output = Command::new(self.path("bin/host"))
            .arg(SEARCH)
            .arg(self.path("config.yaml"))
            .env("TUTTI_PLUGIN_PATH", variable)
            .current_dir(self.path("work/file").parent().unwrap())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let mut found: Value = serde_json::from_slice(&output.stdout).unwrap();
        SearchResult {
            report: found["report"].take(),
            started: serde_json::from_value(found["started"].take()).unwrap(),
            log: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl SearchResult {
    fn column(&self, list: &str, key: &str) -> Vec<&str> {
        self.report[list].as_array().unwrap().iter().map(|row| row[key].as_str().unwrap()).collect()
    }
}

fn built(plugin: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(plugin)
}

fn write(path: &Path, bytes: &[u8], mode: u32) {
    fs::write(path, bytes).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn places_are_searched_in_order() {
    let root = Installation::new();
    let order = ["yaml/z", "yaml/a", "variable/z", "variable/a", "bin/deps", "bin"];
    let files = order.map(|dir| root.install(MEMFS, &format!("{dir}/{MEMFS}")));
    let variable = env::join_paths([root.path("variable/z"), root.path("variable/a")]).unwrap();
    let search = || root.search("{dirs: [yaml/z, yaml/a]}", &variable);
    for file in files {
        let found = search();
        assert_eq!(found.column("loaded", "origin"), [file.to_str().unwrap()]);
        assert_eq!(found.started, Ok(vec![]));
        fs::remove_file(file).unwrap();
    }
    let found = search();
    assert_eq!(found.column("loaded", "origin"), ["built-in"]);
    assert_eq!(found.started, Ok(vec![]));

    let error = root.search("{builtin: false}", "").started.unwrap_err();
    assert!(
        error.contains("type `memory`; put its libtutti_plugin_NAME.so in `plugins"),
        "{error}"
    );
}

fn the_working_directory_is_not_searched() {
    let root = Installation::new();
    root.install(MEMFS, &format!("work/{MEMFS}"));
    root.install(MEMFS, MEMFS);
    // To a shell, an empty entry of a path is the working directory.
    for variable in ["", ":", "::../bin:"] {
        assert_eq!(root.search("{}", variable).column("loaded", "origin"), ["built-in"]);
    }
}

fn only_files_with_a_plugins_name_count() {
    let root = Installation::new();
    for name in
        ["libother.so", "tutti_plugin_a.so", "libtutti_plugin_a.so.bak", &format!("a/{MEMFS}")]
    {
        root.install(MEMFS, &format!("bin/{name}"));
    }
    let found = root.search("{}", "");
    assert_eq!(found.column("loaded", "origin"), ["built-in"]);
    assert_eq!(found.report["refused"], json!([]));
}

fn the_first_plugin_of_a_name_wins_whatever_its_file_is_called() {
    let root = Installation::new();
    let first = root.install(MEMFS, "first/libtutti_plugin_renamed.so");
    // A later file of the same name is never opened, so it may be broken.
    write(&root.path(&format!("bin/{MEMFS}")), b"junk", 0o644);
    root.install(MEMFS, "bin/libtutti_plugin_copy.so");
    let found = root.search("{dirs: [first]}", "");
    assert_eq!(found.column("loaded", "origin"), [first.to_str().unwrap()]);
    assert_eq!(found.column("loaded", "sdk_version"), [tutti_sdk::VERSION]);
    assert_eq!(found.started, Ok(vec![]));
}

/// A shared library that is not a plugin.
fn other_library() -> Vec<u8> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains("libgcc_s")).unwrap();
    fs::read(&line[line.find('/').unwrap()..]).unwrap()
}

fn a_bad_file_is_reported_and_nothing_stands_in_for_it() {
    const E_TYPE: usize = 16;
    const E_MACHINE: usize = 18;
    let good = fs::read(built(MEMFS)).unwrap();
    let with = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let library = good.windows(9).position(|text| text == b"libc.so.6").unwrap();
    let file = |bytes: Vec<u8>, mode| Box::new(move |path: &Path| write(path, &bytes, mode));
    type Make = Box<dyn Fn(&Path)>;
    let cases: [(Make, &str); 11] = [
        (file(vec![], 0o644), "not an ELF file"),
        (file(b"version 1\noid sha256:00\n".into(), 0o644), "not an ELF file"),
        (file(good[..8192].into(), 0o644), "truncated at 8192 bytes"),
        (file(with(E_MACHINE, &[2, 2]), 0o644), "another processor"),
        (file(with(E_TYPE, &[1, 1]), 0o644), "not a shared library"),
        (file(with(library, b"libQ"), 0o644), "does not load: libQ.so.6"),
        (file(other_library(), 0o644), "no entry point"),
        (file(good.clone(), 0o646), "world-writable"),
        (Box::new(|path| mkfifoat(CWD, path, Mode::RWXU).unwrap()), "not a regular file"),
        (Box::new(|path| fs::create_dir(path).unwrap()), "not a regular file"),
        (Box::new(|path| symlink("absent", path).unwrap()), "cannot read it"),
    ];
    for (make, cause) in cases {
        let root = Installation::new();
        let bad = root.path(&format!("first/{MEMFS}"));
        make(&bad);
        root.install(MEMFS, &format!("bin/{MEMFS}"));
        root.install(LOCAL, &format!("bin/{LOCAL}"));

        let found = root.search("{dirs: [first]}", "");
        assert_eq!(found.column("loaded", "name"), ["local-nvme"], "{cause}");
        assert_eq!(found.column("refused", "path"), [bad.to_str().unwrap()]);
        let reason = found.column("refused", "reason")[0];
        assert!(reason.contains(cause) && reason.contains("; "), "`{cause}` in: {reason}");
        let error = found.started.as_ref().unwrap_err();
        assert!(error.starts_with("storage.resources[0].type: "), "{error}");
        assert!(error.contains(&format!("{}: {reason}", bad.display())), "{error}");
    }
}

fn a_file_cut_anywhere_is_refused() {
    let (root, good) = (Installation::new(), fs::read(built(MEMFS)).unwrap());
    // Every length here cuts a loaded segment. A cut in the debug data after them would be
    // harmless.
    let lengths = (2..18).flat_map(|power| [1 << power, (3 << power) / 2]);
    for length in lengths.clone() {
        write(&root.path(&format!("bin/libtutti_plugin_{length}.so")), &good[..length], 0o644);
    }
    let found = root.search("{}", "");
    let reasons = found.column("refused", "reason");
    assert_eq!(reasons.len(), lengths.count());
    assert!(reasons.iter().all(|reason| reason.contains("truncated")), "{reasons:?}");
}

fn what_is_refused_but_not_needed_is_noted_and_logged() {
    let root = Installation::new();
    let bad = root.path("bin/libtutti_plugin_a.so");
    write(&bad, b"junk", 0o644);
    let found = root.search("{dirs: [absent]}", "");
    let notes = found.started.unwrap();
    let expected = [(root.path("absent"), "cannot list"), (bad, "it is not an ELF file")];
    assert_eq!(notes.len(), expected.len(), "{notes:?}");
    for (note, (path, cause)) in notes.iter().zip(expected) {
        let refusal = format!("refused {}: {cause}", path.display());
        assert!(note.starts_with(&format!("plugins: {refusal}")), "{note}");
        assert!(found.log.contains(&refusal), "{}", found.log);
    }
}
