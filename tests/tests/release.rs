//! The last release and today's code on the same drives, in both orders of starting. They cooperate,
//! or one is refused, and no data is harmed.

#[path = "plugin_builds/cargo.rs"]
#[allow(dead_code)]
mod cargo;
#[path = "../fixtures/released/src/session.rs"]
mod session;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::LazyLock;

use libtest_mimic::{Arguments, Completion, Trial};
use session::Session;
use tempfile::TempDir;
use tutti_store::{DriveStatus, Location, Options, Span, Store};

use crate::cargo::{compile, copy, repository, scratch};

const RELEASE: &str = "d18c012";
/// The size of each value that a [`Session`] puts.
const VALUE_BYTES: usize = 700_000;

/// A process of the release.
struct Old(Child);

impl Old {
    fn start(program: &Path, config: &Path) -> Self {
        let mut command = Command::new(program);
        Self(command.arg(config).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn answer(&mut self, line: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }
}

impl Drop for Old {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.0.wait().unwrap();
    }
}

/// `None` if this copy of the source has no history.
fn build_release() -> Option<PathBuf> {
    let (source, archive) = (scratch("release"), scratch("release.tar"));
    if !source.join("yaml").exists() {
        fs::create_dir_all(&source).unwrap();
        let mut git = Command::new("git");
        git.current_dir(repository()).args(["archive", RELEASE, "-o"]).arg(&archive);
        git.output().ok().filter(|output| output.status.success())?;
        let mut tar = Command::new("tar");
        assert!(tar.arg("-xf").arg(archive).current_dir(&source).status().unwrap().success());
    }
    let root = copy("tests/fixtures/released", "released", &[]);
    compile(&root, &repository().join("Cargo.lock"));
    Some(scratch("target/debug/released"))
}

/// Each step is who acts, a command, and the answers that may follow.
const OLD_FIRST: &str = "
    old open: ok | old put a: ok | old put b: ok
    new open: BUSY
    old put c: ok | old delete b: ok | old close: ok
    old open: ok | old get a: ok | old close: ok
    old write x: ok | new read x: ok | new write y: ok | old read x: ok
    old read y: ok UNSUPPORTED | old write z: ok
    new open: ok | new get a: ok | new get b: NOT_FOUND | new get c: ok | new close: ok
    old open: UNSUPPORTED
    new open: ok | new get a: ok | new get c: ok | new read x: ok | new read y: ok | new read z: ok";
const NEW_FIRST: &str = "
    new open: ok | new put a: ok | new write x: ok
    old open: BUSY
    old read x: ok UNSUPPORTED | old write y: ok | old write x: ALREADY_EXISTS UNSUPPORTED
    new put b: ok | new close: ok
    old open: UNSUPPORTED
    new open: ok | new get a: ok | new get b: ok | new read x: ok | new read y: ok";

/// Copies one of the release's configs, whose drives are then in `root/data`.
fn copy_config(config: &str, root: &Path) -> PathBuf {
    let path = root.join(config);
    fs::copy(scratch("release").join("config").join(config), &path).unwrap();
    path
}

fn run(program: &Path, config: &str, script: &str) {
    let root = TempDir::new().unwrap();
    let path = copy_config(config, root.path());
    let (mut old, mut new) = (None, None);
    for step in script.trim().split(['\n', '|']).map(str::trim) {
        let (command, allowed) = step.split_once(": ").unwrap();
        let answer = match command.split_once(' ').unwrap() {
            ("old", line) => old.get_or_insert_with(|| Old::start(program, &path)).answer(line),
            (_, line) => new.get_or_insert_with(|| Session::new(&path)).answer(line),
        };
        assert!(allowed.split(' ').any(|one| one == answer), "{config}: {step}, and not {answer}");
    }
}

fn share_drives(program: &Path) {
    for config in ["local.yaml", "striped.yaml", "erasure.yaml"] {
        [OLD_FIRST, NEW_FIRST].iter().for_each(|script| run(program, config, script));
    }
}

/// Has the release fill a store, and opens it twice at a list of directories. Returns its drives.
fn open_at_list(program: &Path, config: &str, names: &[&str]) -> Vec<DriveStatus> {
    let (root, keys) = (TempDir::new().unwrap(), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    let mut old = Old::start(program, &copy_config(config, root.path()));
    let puts = keys[..4].iter().map(|key| format!("put {key}"));
    let last = ["put gone", "delete gone", "close"].map(String::from);
    for line in ["open".into()].into_iter().chain(puts).chain(last) {
        assert_eq!(old.answer(&line), "ok", "{line}");
    }
    let paths = Vec::from_iter(names.iter().map(|name| root.path().join("data").join(name)));
    let open = || Store::open_at(&Location::parse(&paths).unwrap(), &Options::new(128 << 20));
    let value = |memory: &_| vec![Span::new(memory, 0..VALUE_BYTES).into()];
    let store = open().unwrap();
    for key in &keys[4..] {
        let memory = store.runtime().register(key.repeat(VALUE_BYTES).into_bytes()).unwrap();
        assert_eq!(store.put(&[key], value(&memory.into())).unwrap(), [Ok(())]);
    }
    let store = store.close().and_then(|()| open()).unwrap();
    for key in keys {
        let memory = store.runtime().register(vec![0; VALUE_BYTES]).unwrap().into();
        assert_eq!(store.get(&[key], value(&memory), ..).unwrap(), [Ok(true)], "{key}");
        assert!(*memory.bytes().unwrap() == *key.repeat(VALUE_BYTES).as_bytes(), "{key}");
    }
    let status = store.status().unwrap();
    assert!(status.healthy && status.statistics.keys == 8, "{status:?}");
    status.drives
}

fn stay_striped(program: &Path) {
    let names = ["striped0", "striped1", "striped2", "striped3"];
    let drives = open_at_list(program, "striped.yaml", &names);
    assert_eq!(Vec::from_iter(drives.iter().map(|drive| drive.keys)), [None; 4]);
}

fn gain_a_drive(program: &Path) {
    for names in [["local", "added"], ["added", "local"]] {
        let drives = open_at_list(program, "local.yaml", &names);
        assert!(drives.len() == 2 && drives.iter().all(|it| it.keys > Some(0)), "{drives:?}");
    }
}

fn main() -> ExitCode {
    static PROGRAM: LazyLock<Option<PathBuf>> = LazyLock::new(build_release);
    let trial = |name, test: fn(&Path)| {
        Trial::ignorable_test(name, move || {
            let reason = format!("git does not have the commit {RELEASE}");
            let ran = PROGRAM.as_deref().map(test);
            Ok(ran.map_or(Completion::ignored_with(reason), |()| Completion::Completed))
        })
    };
    let trials = vec![
        trial("the_release_and_this_build_share_drives_safely", share_drives),
        trial("a_released_striped_store_opens_whole_at_its_list", stay_striped),
        trial("a_released_store_opens_whole_with_a_second_directory", gain_a_drive),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
