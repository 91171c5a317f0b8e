//! The example backend, and the guide that builds it.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use tutti::{Code, Request, Spec, StorageRuntime};
use tutti_conformance::{Suite, Verdict};

use crate::cargo::{self, repository};

fn example(file: &str) -> String {
    fs::read_to_string(repository().join("examples/mirror").join(file)).unwrap()
}

/// The directory that the guide ends with, and its config.
fn installed() -> (TempDir, Spec) {
    let dir = tempfile::tempdir().unwrap();
    for path in ["target", "data/main", "data/backup"] {
        fs::create_dir_all(dir.path().join(path)).unwrap();
    }
    let built = cargo::build("examples/mirror", "mirror", &[]);
    std::os::unix::fs::symlink(built, dir.path().join("target/debug")).unwrap();
    fs::write(dir.path().join("mirror.yaml"), example("mirror.yaml")).unwrap();
    let spec = Spec::from_file(dir.path().join("mirror.yaml")).unwrap();
    (dir, spec)
}

fn files(dir: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    entries
        .map(|file| (file.file_name().display().to_string(), fs::read(file.path()).unwrap()))
        .collect()
}

#[test]
fn it_conforms() {
    let (_dir, spec) = installed();
    let reports: Vec<_> = Suite::new(&spec).unwrap().run_all().collect();
    let failed = reports.iter().filter(|report| matches!(report.verdict, Verdict::Failed(_)));
    assert_eq!(failed.collect::<Vec<_>>(), Vec::<&_>::new());
    let passed = reports.iter().filter(|report| report.verdict == Verdict::Passed).count();
    assert!(passed >= 30, "only {passed} checks ran");
}

#[test]
fn each_directory_gets_a_plain_copy() {
    let (dir, spec) = installed();
    let [main, backup] = ["data/main", "data/backup"].map(|path| dir.path().join(path));
    let runtime = StorageRuntime::new(&spec).unwrap();
    let target = runtime.create("mirror://../5%", 3).unwrap();
    let memory = runtime.register(b"ab".into()).unwrap();
    runtime.run(&[Request::write(&target, 1, &memory, ..)]).unwrap().status().unwrap();
    assert_eq!(files(&main), [("..%2F5%25".into(), b"\0ab".into())]);
    assert_eq!(files(&backup), files(&main));
    assert_eq!(runtime.list("mirror://").unwrap()[0].uri, "mirror://../5%");

    // A file that one directory has already is neither replaced nor joined by a new copy.
    fs::write(main.join("taken"), "old").unwrap();
    assert_eq!(runtime.create("mirror://taken", 1).unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(fs::read(main.join("taken")).unwrap(), b"old");
    assert_eq!(files(&backup).len(), 1);
    runtime.remove("mirror://taken").unwrap();
    assert_eq!(files(&main), files(&backup));
}

#[test]
fn the_guide_contains_the_whole_example() {
    let guide = fs::read_to_string(repository().join("docs/plugins/writing-a-plugin.md")).unwrap();
    let blocks = |language: &str| -> Vec<_> {
        let fenced = guide.split("```").skip(1).step_by(2);
        fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    };
    assert_eq!(blocks("rust").join("\n"), example("src/lib.rs"));
    assert_eq!(blocks("toml").concat(), example("Cargo.toml").replace("../../sdk", "../tutti/sdk"));
    assert_eq!(blocks("yaml").concat(), example("mirror.yaml"));
}
