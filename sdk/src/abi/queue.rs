//! The raw queue interface in terms of [`Queue`].
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use abi_stable::std_types::{RSlice, RVec};

use super::guard::{Contained, guard};
use super::{RawCompletion, RawQueue, RawRequest, RawResult};
use crate::queue::Mailbox;
use crate::{Code, Queue, Request, Wait};

pub(super) struct QueueAdapter<T> {
    /// `None` once broken.
    queue: Option<Contained<Box<dyn Queue<T>>>>,
    mailbox: Arc<Mailbox>,
}

impl<T> QueueAdapter<T> {
    pub(super) fn new(queue: Box<dyn Queue<T>>) -> Self {
        Self { queue: Some(Contained::new(queue)), mailbox: Arc::default() }
    }
}

impl<T> RawQueue for QueueAdapter<T> {
    unsafe fn progress(
        &mut self,
        requests: RSlice<'_, RawRequest>,
        wait_ns: u64,
        done: &mut RVec<RawCompletion>,
    ) -> RawResult<()> {
        let mut unsent = requests.iter();
        let result = guard(|| {
            let queue = self.queue.as_mut().ok_or_else(|| Code::Internal.error("broken queue"))?;
            for &raw in unsent.by_ref() {
                // SAFETY: the caller promises that the target is one of this datapath's, so a `T`,
                // and keeps it and the memory valid as `Request::new` requires.
                queue.submit(unsafe { Request::new(raw, self.mailbox.clone()) });
            }
            let wait_ns = if self.mailbox.is_empty() { wait_ns } else { 0 };
            let timeout = (wait_ns != u64::MAX).then(|| Duration::from_nanos(wait_ns));
            queue.poll(Wait { timeout, mailbox: &self.mailbox })
        });
        if let Err(error) = &result {
            // Dropping the queue drains it, and answers every request that it still owns.
            self.queue = None;
            done.extend(unsent.map(|raw| RawCompletion::new(raw.tag, Err(error.clone()), false)));
        }
        self.mailbox.drain_into(done);
        result.map_err(Into::into).into()
    }
}
