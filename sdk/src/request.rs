//! A request in flight, which the plugin owns, and how its completion returns to the host.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use abi_stable::std_types::RVec;

use crate::abi::interface::{RawCompletion, RawRequest};
use crate::buffer::{Buffer, Direction, Region};
use crate::error::{Code, Result};

/// One transfer between a target of type `T` and host memory, at any offset, length and address.
///
/// Owning it keeps the target and the memory alive. It may move to any thread and
/// [`complete`](Self::complete) there. Dropping it instead fails it with [`Code::Internal`].
pub struct Request<T> {
    raw: RawRequest,
    /// `None` once the request's completion has been posted.
    completions: Option<Arc<Completions>>,
    /// Whether [`expose`](Self::expose) was called, so that a device may be using the memory.
    exposed: bool,
    target: PhantomData<Arc<T>>,
}

#[allow(clippy::len_without_is_empty, reason = "requests are never empty")]
impl<T> Request<T> {
    /// # Safety
    ///
    /// `raw.target` must be the address of a `T`. It and the memory must stay valid until the
    /// request's completion is posted, and for ever if that completion is `abandoned`.
    pub(crate) unsafe fn new(raw: RawRequest, completions: Arc<Completions>) -> Self {
        Self { raw, completions: Some(completions), exposed: false, target: PhantomData }
    }

    /// Which way bytes move.
    pub fn direction(&self) -> Direction {
        self.raw.direction()
    }

    /// The object.
    pub fn target(&self) -> &T {
        // SAFETY: by the contract of `new`, this is a live `T` until `self` is consumed.
        unsafe { &*(self.raw.target as *const T) }
    }

    /// Where the transfer starts in the object.
    pub fn offset(&self) -> u64 {
        self.raw.offset
    }

    /// The length in bytes, which is never 0.
    pub fn len(&self) -> usize {
        self.raw.length
    }

    /// The memory, for copying.
    pub fn buffer(&self) -> Buffer<'_> {
        let write = self.direction() == Direction::Write;
        // SAFETY: the host lends this range, in this direction, until `self` is consumed.
        unsafe { Buffer::new(self.raw.address as *mut u8, self.raw.length, write) }
    }

    /// The memory's address, for handing to the kernel or a device.
    ///
    /// Keep the request until that transfer has ended, and make no Rust reference from the pointer.
    /// If the request is dropped after this call, the host never reuses the memory.
    pub fn expose(&mut self) -> *mut u8 {
        self.exposed = true;
        self.raw.address as *mut u8
    }

    /// The registration that the memory is part of, for datapaths that pin memory once.
    pub fn region(&self) -> Region {
        Region {
            id: self.raw.region_id,
            address: self.raw.region_address,
            length: self.raw.region_length,
            may_pin: self.raw.flags & RawRequest::MAY_PIN != 0,
        }
    }

    /// Ends the request. `Ok` promises that every byte was moved. Never blocks.
    pub fn complete(mut self, result: Result<()>) {
        self.post_completion(result, false);
    }

    #[inline]
    fn post_completion(&mut self, result: Result<()>, abandoned: bool) {
        if let Some(completions) = self.completions.take() {
            completions.post(RawCompletion::new(self.raw.tag, result, abandoned));
        }
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        if self.completions.is_some() {
            let error = "the plugin dropped this request unfinished; report it to its author";
            self.post_completion(Err(Code::Internal.error(error)), self.exposed);
        }
    }
}

/// The completions of one queue. Any thread posts them, and the polling thread collects them.
#[derive(Default)]
pub(crate) struct Completions {
    state: Mutex<State>,
    posted: Condvar,
}

#[derive(Default)]
struct State {
    ready: Vec<RawCompletion>,
    has_waiter: bool,
}

impl Completions {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn post(&self, completion: RawCompletion) {
        let mut state = self.lock();
        state.ready.push(completion);
        if std::mem::take(&mut state.has_waiter) {
            self.posted.notify_one();
        }
    }

    /// Sleeps until there is a completion or `timeout` passes. It may return early.
    pub(crate) fn wait(&self, timeout: Option<Duration>) {
        let mut state = self.lock();
        if !state.ready.is_empty() || timeout == Some(Duration::ZERO) {
            return;
        }
        state.has_waiter = true;
        // Returning early is allowed, so neither a spurious wake-up nor a poisoned lock matters.
        match timeout {
            Some(timeout) => drop(self.posted.wait_timeout(state, timeout)),
            None => drop(self.posted.wait(state)),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lock().ready.is_empty()
    }

    pub(crate) fn drain_into(&self, done: &mut RVec<RawCompletion>) {
        done.extend(self.lock().ready.drain(..));
    }
}
