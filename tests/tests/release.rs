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

use libtest_mimic::{Arguments, Completion, Trial};
use session::Session;
use tempfile::TempDir;

use crate::cargo::{compile, copy, repository, scratch};

const RELEASE: &str = "d18c012";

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

fn run(program: &Path, config: &str, script: &str) {
    let root = TempDir::new().unwrap();
    let path = root.path().join(config);
    fs::copy(scratch("release").join("config").join(config), &path).unwrap();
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

fn main() -> ExitCode {
    let trial = Trial::ignorable_test("the_release_and_this_build_share_drives_safely", || {
        let Some(program) = build_release() else {
            return Ok(Completion::ignored_with(format!("git does not have the commit {RELEASE}")));
        };
        for config in ["local.yaml", "striped.yaml", "erasure.yaml"] {
            [OLD_FIRST, NEW_FIRST].iter().for_each(|script| run(&program, config, script));
        }
        Ok(Completion::Completed)
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code()
}
