//! An io_uring with entries of either size. NVMe commands need the double ones.
#![allow(unsafe_code)]

use std::io;

use io_uring::{IoUring, Submitter, cqueue, squeue};

use super::DEPTH;

pub(super) enum KernelRing {
    Plain(IoUring),
    Wide(IoUring<squeue::Entry128, cqueue::Entry32>),
}

pub(super) enum Entry {
    Plain(squeue::Entry),
    Wide(squeue::Entry128),
}

macro_rules! either {
    ($ring:expr, $uring:ident => $body:expr) => {
        match $ring {
            KernelRing::Plain($uring) => $body,
            KernelRing::Wide($uring) => $body,
        }
    };
}

impl KernelRing {
    pub(super) fn new(wide: bool) -> io::Result<Self> {
        if wide { build().map(Self::Wide) } else { build().map(Self::Plain) }
    }

    pub(super) fn submitter(&self) -> Submitter<'_> {
        either!(self, uring => uring.submitter())
    }

    /// Whether the kernel must be entered to start or to finish anything.
    ///
    /// # Safety
    ///
    /// Only one thread at a time may call this type's unsafe methods.
    pub(super) unsafe fn has_work(&self) -> bool {
        either!(self, uring => {
            // SAFETY: the caller is the queue's only user.
            let queue = unsafe { uring.submission_shared() };
            !queue.is_empty() || queue.taskrun()
        })
    }

    /// # Safety
    ///
    /// As above, and all that the entry points to must stay valid until it completes.
    pub(super) unsafe fn push(&self, entry: &Entry) {
        // SAFETY: these are the caller's promises.
        let pushed = unsafe {
            match (self, entry) {
                (Self::Plain(uring), Entry::Plain(entry)) => uring.submission_shared().push(entry),
                (Self::Wide(uring), Entry::Wide(entry)) => uring.submission_shared().push(entry),
                _ => unreachable!("a datapath maps all of its files or none"),
            }
        };
        pushed.expect("the ring has an entry for each command in flight");
    }

    /// Passes on the user data and the result of each completion.
    ///
    /// # Safety
    ///
    /// As for [`has_work`](Self::has_work).
    pub(super) unsafe fn drain(&self, mut each: impl FnMut(u64, i32)) {
        either!(self, uring => {
            // SAFETY: the caller is the queue's only user.
            let completions = unsafe { uring.completion_shared() };
            completions.for_each(|entry| each(entry.user_data(), entry.result()));
        })
    }
}

fn build<S: squeue::EntryMarker, C: cqueue::EntryMarker>() -> io::Result<IoUring<S, C>> {
    let mut plain = IoUring::builder();
    plain.dontfork();
    // Completions then interrupt no thread. Queues move between threads, which rules out
    // `SINGLE_ISSUER` and `DEFER_TASKRUN`.
    let mut cooperative = plain.clone();
    cooperative.setup_coop_taskrun().setup_taskrun_flag().setup_submit_all();
    let uring = match cooperative.build(DEPTH as u32) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => plain.build(DEPTH as u32)?,
        built => built?,
    };
    if !uring.params().is_feature_ext_arg() {
        return Err(io::Error::other("this kernel's rings cannot wait with a timeout"));
    }
    // A sandbox may allow making a ring and still deny using it.
    uring.submit()?;
    Ok(uring)
}
