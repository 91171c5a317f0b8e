//! Processes in namespaces of their own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::MIB;
use crate::peer::{self, Peer, Request};
use crate::sandbox::run_or_skip;

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--net", "--ipc", "--uts", "--mount-proc", "--kill-child"]);
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command
}

/// Each container has the directories at other paths and in another order, and cannot see the originals.
fn start(number: usize, directories: &[PathBuf]) -> Peer {
    let mut command = unshare();
    command.arg(std::env::current_exe().unwrap()).arg(peer::FLAG);
    let (mut peer, mut paths) = (Peer::start(command), Vec::new());
    let mut mount = |arguments: &[PathBuf]| peer.call::<()>(&Request::Mount(arguments.into()));
    for directory in directories {
        let path = paths.push_mut(directory.with_extension(format!("in-container{number}")));
        fs::create_dir(&path).unwrap();
        mount(&["--bind".into(), directory.clone(), path.clone()]);
    }
    let machines = ["/dev/shm", "/var/tmp"].map(PathBuf::from).into_iter();
    let machines = machines.filter(|path| !directories[0].starts_with(path));
    for hidden in machines.chain(directories.iter().cloned()) {
        mount(&["--types=tmpfs".into(), "tmpfs".into(), hidden]);
    }
    paths.rotate_left(number % directories.len());
    peer.call::<()>(&Request::Open(paths, 48 * MIB));
    peer
}

pub(crate) fn share_only_the_directories(directories: &[PathBuf]) {
    run_or_skip(unshare().arg("true"));
    let [mut first, mut second, mut third] = [0, 1, 2].map(|number| start(number, directories));
    first.put(0..24, 1);
    second.put(24..48, 1);
    third.expect(0..48, Some(1));
    third.put(0..24, 2);
    second.delete(24..48);
    first.expect(0..24, Some(2));
    first.expect(24..48, None);
    let pids = Vec::from_iter(third.status().processes.iter().map(|process| process.pid));
    assert_eq!(pids, [1; 3]);

    first.kill();
    crate::eventually("the owner has ended", || third.status().processes.len() == 2);
    second.put(48..72, 2);
    third.put(72..96, 2);
    let mut fourth = start(3, directories);
    for peer in [&mut second, &mut third, &mut fourth] {
        peer.expect(0..24, Some(2));
        peer.expect(24..48, None);
        peer.expect(48..96, Some(2));
    }
    let status = fourth.status();
    assert!(status.healthy && status.drives.iter().all(|it| it.keys > Some(0)), "{status:?}");

    [second, third, fourth].into_iter().for_each(Peer::close);
    let mut outside = Peer::open(directories, 48 * MIB);
    outside.expect(48..96, Some(2));
    outside.expect_no_damage();
}
