//! Identifies the process that owns a lease, and detects its exit.

use std::{fs, io};

use serde::{Deserialize, Serialize};
use tutti_sdk::{Error, Result};

/// What the transport knows of a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    /// On a Unix socket. `pid` is 0 for a process outside the daemon's PID namespace.
    Unix { uid: u32, pid: u32 },
    /// On this machine, over TCP.
    Local,
    /// On another machine, so its PID means nothing here.
    Remote,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub(crate) pid: u32,
    /// Known only on a Unix socket.
    pub(crate) uid: Option<u32>,
    pub(crate) life: Liveness,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Liveness {
    /// The start time, in clock ticks since boot. A later process with the same PID has another value.
    Started(u64),
    /// The client named a PID that no process had.
    Absent,
    /// The daemon cannot see the process, so only a timeout expires its lease.
    Hidden,
}

impl Peer {
    /// The PID that the kernel reports, or else the one that the client `claimed`.
    pub(crate) fn pid(self, claimed: u32) -> u32 {
        if let Self::Unix { pid, .. } = self { pid } else { claimed }
    }

    pub(crate) fn owner(self, claimed_pid: u32) -> Owner {
        let pid = self.pid(claimed_pid);
        let life =
            || start_time(pid).map(|found| found.map_or(Liveness::Absent, Liveness::Started));
        let (uid, life) = match self {
            Self::Unix { uid, .. } => {
                (Some(uid), life().ok().filter(|&life| life != Liveness::Absent))
            }
            Self::Local => (None, life().ok()),
            Self::Remote => (None, None),
        };
        Owner { pid, uid, life: life.unwrap_or(Liveness::Hidden) }
    }
}

impl Owner {
    /// Whether `peer` may renew or release this owner's lease.
    pub(crate) fn allows(&self, peer: Peer) -> bool {
        match (self.uid, peer) {
            (Some(owner), Peer::Unix { uid, .. }) => uid == owner || uid == 0,
            _ => true,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        match self.life {
            // A failure to read `/proc`, as with no descriptor left, must not expire the lease.
            Liveness::Started(time) => start_time(self.pid).is_ok_and(|now| now != Some(time)),
            Liveness::Absent => true,
            Liveness::Hidden => false,
        }
    }
}

/// `None` if no live process has this PID.
fn start_time(pid: u32) -> io::Result<Option<u64>> {
    use rustix::io::Errno;
    // The first thread's file has the same fields as the process's, without summing over every thread.
    match fs::read(format!("/proc/{pid}/task/{pid}/stat")) {
        Ok(stat) => Ok(parse_stat(&String::from_utf8_lossy(&stat))),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::SRCH) => Ok(None),
            _ => Err(error),
        },
    }
}

fn parse_stat(stat: &str) -> Option<u64> {
    // The command, which is field 2, may hold spaces and brackets.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3).copied();
    // A process whose first thread has exited also shows as a zombie, but has other threads.
    if matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1") {
        return None;
    }
    field(22)?.parse().ok()
}

/// Identifies this boot. Stored PIDs and start times are valid only within it.
pub(crate) fn boot_id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(path).map_err(|e| Error::io(format!("cannot read {path}"), &e))?;
    Ok(id.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stat_is_read_from_the_last_bracket() {
        let stat = |state, threads| {
            format!("7 (a) Z (b) {state} 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 4242 9 9")
        };
        assert_eq!(parse_stat(&stat("T", 1)), Some(4242));
        assert_eq!(parse_stat(&stat("Z", 3)), Some(4242));
        assert_eq!(parse_stat(&stat("Z", 1)), None);
        assert_eq!(parse_stat("7 (a"), None);
    }

    #[test]
    fn only_a_process_that_can_be_seen_is_watched() {
        assert!(!Peer::Local.owner(std::process::id()).is_gone());
        assert!(Peer::Local.owner(0).is_gone());
        assert!(!Peer::Remote.owner(0).is_gone());
        assert!(!Peer::Unix { uid: 1, pid: 0 }.owner(0).is_gone());
    }

    #[test]
    fn a_lease_allows_its_user_and_root() {
        let user = |uid| Peer::Unix { uid, pid: 1 };
        let owner = user(1000).owner(0);
        assert_eq!([1000, 0, 1001].map(|uid| owner.allows(user(uid))), [true, true, false]);
    }
}
