//! Handles belong to the process that made them.
//!
//! A forked child has copies of its parent's handles but none of its threads, and it shares the
//! parent's rings and locks. So in a child, using such a handle fails and dropping it does nothing.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Code, Result};

/// How many forks lie between the first process and this one. Reading it costs no system call.
static GENERATION: AtomicU64 = AtomicU64::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
}

/// A value that only the process that made it can reach or drop.
#[derive(Clone)]
pub(crate) struct Local<T> {
    /// `None` only while being dropped.
    value: Option<T>,
    generation: u64,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handler only changes an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self { value: Some(value), generation: GENERATION.load(Relaxed) }
    }

    pub(crate) fn get(&self) -> Result<&T> {
        self.check().map(|()| self.peek())
    }

    pub(crate) fn get_mut(&mut self) -> Result<&mut T> {
        self.check().map(|()| self.value.as_mut().expect("only `drop` takes the value"))
    }

    /// The value even in a child, for reading plain fields: nothing that locks or waits.
    pub(crate) fn peek(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }

    fn check(&self) -> Result<()> {
        if self.generation == GENERATION.load(Relaxed) {
            return Ok(());
        }
        Err(Code::InvalidArgument.error(
            "this handle belongs to the parent of a forked process; create a runtime in the child",
        ))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.generation != GENERATION.load(Relaxed) {
            std::mem::forget(self.value.take());
        }
    }
}
