//! A runtime on a scripted backend, and short ways to use it.
#![allow(unsafe_code)]

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Thread};

use tutti::{Batch, Code, Memory, MemoryKind, Outcome, Queue, Request, Result};
use tutti::{StorageRuntime, Target};
use tutti_sdk::Limits;
pub(crate) use tutti_tests::code;
use tutti_tests::scripted::{Script, TIMEOUT};

pub(crate) const BYTES: &[u8] = b"0123456789abcdef";

pub(crate) struct Fixture {
    pub(crate) script: &'static Script,
    pub(crate) runtime: StorageRuntime,
    /// Holds [`BYTES`].
    pub(crate) target: Target,
}

impl Fixture {
    pub(crate) fn new() -> Self {
        Self::with_limits(|_| {})
    }

    /// Its backend keeps every request until the test takes or releases it.
    pub(crate) fn holding() -> Self {
        let fixture = Self::new();
        fixture.script.hold();
        fixture
    }

    pub(crate) fn with_limits(change: impl FnOnce(&mut Limits)) -> Self {
        let script = Script::new();
        script.limit(change);
        script.put("object", BYTES);
        let runtime = script.start();
        Self { script, target: runtime.open(&script.uri("object")).unwrap(), runtime }
    }

    pub(crate) fn memory(&self) -> Memory {
        self.runtime.allocate(BYTES.len(), MemoryKind::Host).unwrap()
    }

    /// Memory that holds [`BYTES`], and a channel that reports which thread freed it.
    pub(crate) fn watched_memory(&self) -> (Memory, Receiver<Thread>) {
        struct Owner(Vec<u8>, Sender<Thread>);
        impl Drop for Owner {
            fn drop(&mut self) {
                // The test may have ended.
                let _ = self.1.send(thread::current());
            }
        }
        let (sender, freed) = mpsc::channel();
        let mut owner = Owner(BYTES.into(), sender);
        let address = owner.0.as_mut_ptr();
        // SAFETY: the owner holds the vector, which nothing else can reach.
        let memory =
            unsafe { self.runtime.register_raw(address, BYTES.len(), MemoryKind::Host, owner) };
        (memory.unwrap(), freed)
    }

    /// A read that fills `memory` from the start of the target.
    pub(crate) fn request<'a>(&'a self, memory: &'a Memory) -> Request<'a> {
        Request::read(&self.target, 0, memory, ..)
    }

    /// A read of the target's byte `at` into the same position of `memory`.
    pub(crate) fn byte<'a>(&'a self, memory: &'a Memory, at: usize) -> Request<'a> {
        Request::read(&self.target, at as u64, memory, at..=at)
    }

    pub(crate) fn read(&self, memory: &Memory) -> Batch {
        self.runtime.submit(&[self.request(memory)]).unwrap()
    }

    pub(crate) fn queue(&self) -> Result<Queue<'_>> {
        self.runtime.queue(&self.script.scheme())
    }

    /// Removes every injected fault, and checks that both `submit` and `run` work again.
    #[track_caller]
    pub(crate) fn assert_recovers(&self) {
        self.script.clear_faults();
        let (first, second) = (self.memory(), self.memory());
        finish(&self.read(&first)).status().unwrap();
        self.runtime.run(&[self.request(&second)]).unwrap().status().unwrap();
        assert_eq!([&*first.bytes().unwrap(), &*second.bytes().unwrap()], [BYTES; 2]);
    }
}

/// Waits for a batch, and panics if it hangs.
#[track_caller]
pub(crate) fn finish(batch: &Batch) -> Outcome {
    batch.wait_timeout(TIMEOUT).unwrap()
}

pub(crate) fn codes(outcome: &Outcome) -> Vec<Option<Code>> {
    outcome.results().map(|result| result.err().map(|error| error.code())).collect()
}

/// An action for a hook that blocks until the sender is dropped.
pub(crate) fn blocking_action() -> (Sender<()>, impl Fn() -> Result<()> + Send + Sync) {
    let (unblock, opened) = mpsc::channel();
    let opened = std::sync::Mutex::new(opened);
    (unblock, move || {
        let waited = opened.lock().unwrap().recv_timeout(TIMEOUT);
        assert_eq!(waited, Err(mpsc::RecvTimeoutError::Disconnected));
        Ok(())
    })
}
