//! Two optional ways to avoid the host's staging copy of GPU memory: the GPU accesses a [`Mapping`]
//! of the object, or the datapath puts a [`DeviceBatch`] on a CUDA stream itself.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;

use crate::{abi::interface::RawRequest, buffer::Direction, error::Result};

/// An object's own bytes in host memory, which the GPU then reads and writes in place.
///
/// The host may drop it on any thread, also after the target.
pub struct Mapping {
    pub(crate) address: usize,
    pub(crate) length: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Mapping {
    /// A mapping of the `length` bytes at the page-aligned `address`, which `owner` keeps alive.
    ///
    /// # Safety
    ///
    /// While `owner` lives, the range must be all of the object's bytes, readable, writable and on
    /// the same physical pages, and no Rust reference may point into it.
    pub unsafe fn new(address: *mut u8, length: usize, owner: impl Send + Sync + 'static) -> Self {
        Self { address: address as usize, length, _owner: Box::new(owner) }
    }
}

/// Requests on device memory, to be put on a CUDA stream. Offsets, lengths and addresses are all
/// multiples of 4096.
pub struct DeviceBatch<'a, T> {
    stream: usize,
    requests: &'a [RawRequest],
    targets: PhantomData<&'a T>,
}

/// One transfer of a [`DeviceBatch`].
#[non_exhaustive]
pub struct DeviceRequest<'a, T> {
    /// Which way bytes move.
    pub direction: Direction,
    /// The object.
    pub target: &'a T,
    /// Where the transfer starts in the object.
    pub offset: u64,
    /// Where it starts in device memory. The range is valid until the stream has run the batch.
    pub address: usize,
    /// The length in bytes, which is never 0.
    pub length: usize,
}

impl<'a, T> DeviceBatch<'a, T> {
    /// # Safety
    ///
    /// Each request's target must be the address of a `T` that lives for `'a`, and the stream must be
    /// as [`stream`](Self::stream) says.
    pub(crate) unsafe fn new(stream: usize, requests: &'a [RawRequest]) -> Self {
        Self { stream, requests, targets: PhantomData }
    }

    /// The `CUstream` to use. The host owns it, and orders it with the application's stream. It and
    /// its context last as long as the process, and no other thread uses it during `enqueue`.
    pub fn stream(&self) -> *mut c_void {
        self.stream as _
    }

    /// The requests, in order.
    pub fn requests(&self) -> impl ExactSizeIterator<Item = DeviceRequest<'a, T>> {
        self.requests.iter().map(|raw| DeviceRequest {
            direction: raw.direction(),
            // SAFETY: by the contract of `new`.
            target: unsafe { &*(raw.target as *const T) },
            offset: raw.offset,
            address: raw.address,
            length: raw.length,
        })
    }
}

/// A [`DeviceBatch`] that has been put on its stream. The host drops it only after the stream has
/// run it or has failed, on a thread that may make CUDA calls.
pub trait Enqueued: Send + 'static {
    /// The result of request number `index`. Called after the stream has run the batch. It must
    /// neither block nor make CUDA calls.
    fn result(&self, index: usize) -> Result<()>;
}
