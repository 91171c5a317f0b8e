//! Repeats the reads that a fork overlaps, for kernels before Linux 6.5.
//!
//! Direct I/O there only holds a reference to each page, so a fork makes the page copy-on-write. If
//! the parent then writes to any byte of it, the parent gets a new page, and the read ends in the
//! child's. Later kernels pin the page, and a fork then gives the copy to the child.
#![allow(unsafe_code)]

use std::io;
use std::time::Duration;

use tutti_os::fork::{ForkWatch, without_forks};
use tutti_sdk::Direction;

use super::threads::BlockingCall;
use super::{Address, Completion, Engine, Transfer};
use crate::config::QUEUE_DEPTH;
use crate::stats::LocalCounts;

/// Whether the kernel whose `uname -r` is `release` can lose a read to a fork.
pub(super) fn is_needed(release: &str) -> bool {
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse::<u32>().ok());
    numbers.take(2).lt([6, 5])
}

pub(super) struct Rereading {
    engine: Box<dyn Engine>,
    /// The reads in flight, by tag. The call is `None` for an NVMe command, which has none.
    reads: Vec<Option<(ForkWatch, Option<BlockingCall>)>>,
}

impl Rereading {
    pub(super) fn new(engine: Box<dyn Engine>) -> Self {
        Self { engine, reads: (0..QUEUE_DEPTH).map(|_| None).collect() }
    }
}

impl Engine for Rereading {
    unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, counts: &mut LocalCounts) {
        if transfer.direction == Direction::Read {
            let is_of_file = matches!(transfer.address, Address::Offset(_));
            let call = is_of_file.then(|| BlockingCall::new(tag, &transfer));
            self.reads[tag] = Some((ForkWatch::start(), call));
        }
        // SAFETY: the caller makes the same promise.
        unsafe { self.engine.start(tag, transfer, counts) }
    }

    fn wait(&mut self, timeout: Option<Duration>, done: &mut Vec<Completion>) -> io::Result<()> {
        let before = done.len();
        self.engine.wait(timeout, done)?;
        for (tag, result) in &mut done[before..] {
            if let Some((watch, call)) = self.reads[*tag].take()
                && watch.has_seen_a_fork()
            {
                // Blocking forks during the repeat ensures progress, however often the program
                // forks. An NVMe command is reported as interrupted, so that the queue restarts it.
                *result = without_forks(|| match call {
                    Some(call) => call.run().1,
                    None => Err(io::ErrorKind::Interrupted.into()),
                });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;

    use super::*;
    use crate::engine::{IoVec, Medium};

    /// Reports success but reads nothing, as if the bytes had gone to a child's page.
    struct Losing(Vec<Completion>);

    impl Engine for Losing {
        unsafe fn start(&mut self, tag: usize, transfer: Transfer<'_>, _: &mut LocalCounts) {
            self.0.push((tag, Ok(transfer.segments[0].length)));
        }

        fn wait(&mut self, _: Option<Duration>, done: &mut Vec<Completion>) -> io::Result<()> {
            done.append(&mut self.0);
            Ok(())
        }
    }

    fn fork_and_reap() {
        // SAFETY: the child only exits, and the parent passes `waitpid` no pointer.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(0),
                child => assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child),
            }
        }
    }

    #[test]
    fn only_a_read_that_a_fork_overlaps_is_made_again() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"stored").unwrap();
        let mut engine = Rereading::new(Box::new(Losing(Vec::new())));
        for (forks, expected) in [(true, b"stored"), (false, b"------")] {
            let (mut bytes, mut done) = (*b"------", Vec::new());
            let segments = [IoVec { address: bytes.as_mut_ptr() as usize, length: bytes.len() }];
            let transfer = Transfer {
                direction: Direction::Read,
                fd: file.as_fd(),
                fixed_file: None,
                address: Address::Offset(0),
                segments: &segments,
                region: None,
                medium: Medium::Drive,
            };
            // SAFETY: the file, the segments and their bytes outlive the wait.
            unsafe { engine.start(7, transfer, &mut LocalCounts::default()) };
            forks.then(fork_and_reap);
            engine.wait(None, &mut done).unwrap();
            assert!(matches!(done[..], [(7, Ok(6))]));
            assert_eq!(&bytes, expected);
        }
    }

    #[test]
    fn it_is_needed_before_linux_6_5() {
        assert!(["5.15.0-91-generic", "6.1.0", "6.4", "unknown"].into_iter().all(is_needed));
        assert!(!["6.5.0-rc1", "6.12.9+deb", "7.0"].into_iter().any(is_needed));
    }
}
