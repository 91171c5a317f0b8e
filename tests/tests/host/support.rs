//! A runtime on a scripted backend, and short ways to use it.
#![allow(unsafe_code)]

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Thread};

use tutti::{Batch, Code, Memory, MemoryKind, Outcome, Request, Result, StorageRuntime, Target};
use tutti_tests::scripted::{PATIENCE, Script};

pub(crate) const BYTES: &[u8] = b"0123456789abcdef";

pub(crate) struct Fixture {
    pub(crate) script: &'static Script,
    pub(crate) runtime: StorageRuntime,
    /// Holds [`BYTES`].
    pub(crate) target: Target,
}

impl Fixture {
    pub(crate) fn new() -> Self {
        Self::on(Script::new())
    }

    pub(crate) fn on(script: &'static Script) -> Self {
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

    pub(crate) fn read(&self, memory: &Memory) -> Batch {
        self.runtime.submit(&[Request::read(&self.target, 0, memory, ..)]).unwrap()
    }

    /// Removes every injected fault, and checks that both `submit` and `run` work again.
    #[track_caller]
    pub(crate) fn assert_recovers(&self) {
        self.script.behave();
        let (first, second) = (self.memory(), self.memory());
        finish(&self.read(&first)).status().unwrap();
        self.runtime.run(&[Request::read(&self.target, 0, &second, ..)]).unwrap().status().unwrap();
        assert_eq!([&*first.bytes().unwrap(), &*second.bytes().unwrap()], [BYTES; 2]);
    }
}

/// Waits for a batch, and panics if it hangs.
#[track_caller]
pub(crate) fn finish(batch: &Batch) -> Outcome {
    batch.wait_timeout(PATIENCE).unwrap()
}

pub(crate) fn code<T>(result: Result<T>) -> Option<Code> {
    result.err().map(|error| error.code())
}

pub(crate) fn codes(outcome: &Outcome) -> Vec<Option<Code>> {
    outcome.results().map(|result| result.err().map(|error| error.code())).collect()
}

/// An action for a hook that blocks until the sender is dropped.
pub(crate) fn blocking_action() -> (Sender<()>, impl Fn() -> Result<()> + Send + Sync) {
    let (open, opened) = mpsc::channel();
    let opened = std::sync::Mutex::new(opened);
    (open, move || {
        let waited = opened.lock().unwrap().recv_timeout(PATIENCE);
        assert_eq!(waited, Err(mpsc::RecvTimeoutError::Disconnected));
        Ok(())
    })
}
