//! Finds the processes that keep a mount busy, for the log.

use std::fs;
use std::path::Path;

/// One line per process, as far as `/proc` shows them to this user.
pub(super) fn holders(mount: &Path) -> Vec<String> {
    let mount = fs::canonicalize(mount).unwrap_or(mount.into());
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let describe = |process: fs::DirEntry| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        let usage = describe_use(&process.path(), &mount)?;
        let command = fs::read(process.path().join("comm")).unwrap_or_default();
        let command = String::from_utf8_lossy(&command);
        Some(format!("PID {pid} ({}) {usage}", command.trim_end().escape_debug()))
    };
    processes.filter_map(describe).collect()
}

/// How a process uses `mount`. It compares paths, as a `stat` of another process's file may hang.
fn describe_use(process: &Path, mount: &Path) -> Option<String> {
    let inside = |link| fs::read_link(link).ok().filter(|target| target.starts_with(mount));
    let mut descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    if let Some(file) = descriptors.find_map(|descriptor| inside(descriptor.path())) {
        return Some(format!("has {file:?} open"));
    }
    if let Some(dir) = inside(process.join("cwd")) {
        return Some(format!("has its working directory in {dir:?}"));
    }
    let maps = fs::read(process.join("maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    files.find(|file| file.starts_with(mount)).map(|file| format!("has {file:?} mapped"))
}
