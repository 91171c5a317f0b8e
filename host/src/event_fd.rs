//! Completion through a descriptor, for event loops.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use tutti_os::fork::ProcessLocal;

use crate::{Error, Result};

/// A non-blocking eventfd that is readable once a batch given to
/// [`Batch::notify`](crate::Batch::notify) has ended. One serves any number of batches.
#[derive(Clone)]
pub struct EventFd(ProcessLocal<Arc<OwnedFd>>);

impl EventFd {
    /// Makes one, with a count of 0.
    pub fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::io("cannot make an eventfd", &errno.into()))?;
        Ok(Self(ProcessLocal::new(Arc::new(fd))))
    }

    /// How many batches have ended since the last call. Never blocks.
    pub fn take(&self) -> Result<u64> {
        let mut count = [0; 8];
        match rustix::io::read(self.0.get()?, &mut count) {
            Ok(_) | Err(rustix::io::Errno::AGAIN) => Ok(u64::from_ne_bytes(count)),
            Err(errno) => Err(Error::io("cannot read the eventfd", &errno.into())),
        }
    }

    /// Adds 1 to the count, as the end of a batch does.
    #[doc(hidden)]
    pub fn signal(&self) {
        // This fails only if the count is about to overflow, and then it is readable already.
        let _ = self.0.get().map(|fd| rustix::io::write(fd, &1_u64.to_ne_bytes()));
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.peek().as_fd()
    }
}

impl std::fmt::Debug for EventFd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("EventFd").field(&self.as_fd()).finish()
    }
}
