//! A request in flight, owned by the plugin until it completes.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::abi::{RawCompletion, RawRequest};
use crate::queue::Mailbox;
use crate::{Buffer, Code, Region, Result};

/// Which way bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// From the object to memory.
    Read,
    /// From memory to the object.
    Write,
}

/// One transfer between a target of type `T` and host memory, at any offset, length and address.
///
/// Owning it keeps the target and the memory alive. It may move to any thread and
/// [`complete`](Self::complete) there. Dropping it instead fails it with [`Code::Internal`].
pub struct Request<T> {
    raw: RawRequest,
    /// `None` once the host has been answered.
    mailbox: Option<Arc<Mailbox>>,
    exposed: bool,
    target: std::marker::PhantomData<Arc<T>>,
}

#[allow(clippy::len_without_is_empty, reason = "requests are never empty")]
impl<T> Request<T> {
    /// # Safety
    ///
    /// `raw.target` must be the address of a `T`. It and the memory must stay valid until `mailbox`
    /// gets a completion for the request, and for ever if that completion is `abandoned`.
    pub(crate) unsafe fn new(raw: RawRequest, mailbox: Arc<Mailbox>) -> Self {
        Self { raw, mailbox: Some(mailbox), exposed: false, target: std::marker::PhantomData }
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
        self.answer(result, false);
    }

    fn answer(&mut self, result: Result<()>, abandoned: bool) {
        if let Some(mailbox) = self.mailbox.take() {
            mailbox.post(RawCompletion::new(self.raw.tag, result, abandoned));
        }
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        if self.mailbox.is_some() {
            let error = "the plugin dropped this request unfinished; report it to its author";
            self.answer(Err(Code::Internal.error(error)), self.exposed);
        }
    }
}
