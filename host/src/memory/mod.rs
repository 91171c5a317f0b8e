//! Memory that requests read into and write from.
//!
//! A [`Memory`] is a span of a `region`, which is one allocation or registration. `borrow` keeps
//! views and I/O on a span apart. `pages` and `device` allocate.
#![allow(unsafe_code)]

pub(crate) mod borrow;
pub(crate) mod device;
pub(crate) mod pages;
pub(crate) mod region;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use tutti_os::fork::ProcessLocal;

use self::borrow::{Access, BorrowGuard, Span};
use self::region::{MemoryKind, Region};
use crate::cuda::device::Device;
use crate::{Code, Result};

/// A range of allocated or registered memory.
///
/// Any number of requests, from any threads, may use it at once. While they do, views that could
/// race with them are refused with [`Code::Busy`]; [`split_off`](Self::split_off) makes ranges that
/// are borrowed independently. It may be dropped at any time: the bytes stay until their I/O has ended.
pub struct Memory(ProcessLocal<Inner>);

struct Inner {
    span: Arc<Span>,
    /// Set if the processor cannot reach the bytes.
    device: Option<Arc<Device>>,
}

/// The bytes of a [`Memory`]. While it exists, reads into that memory are refused.
pub struct View<'a> {
    bytes: &'a [u8],
    _guard: ProcessLocal<BorrowGuard>,
}

#[allow(clippy::len_without_is_empty, reason = "memory is never empty")]
impl Memory {
    /// # Safety
    ///
    /// The region must be as `StorageRuntime::register_raw` requires, and in host-addressable
    /// memory unless `device` is set.
    pub(crate) unsafe fn new(region: Region, device: Option<Arc<Device>>) -> Self {
        let (address, length) = (region.address, region.length);
        let span = Span::new(Arc::new(region), address, length);
        Self(ProcessLocal::new(Inner { span, device }))
    }

    pub(crate) fn span(&self) -> Result<&Arc<Span>> {
        self.0.get().map(|inner| &inner.span)
    }

    /// The length in bytes, which is never 0.
    pub fn len(&self) -> usize {
        self.0.peek().span.length
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.0.peek().span.region.kind
    }

    /// The address of the first byte, for passing to kernels: a device address for device memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.peek().span.address as *mut u8
    }

    /// Whether requests on it are in flight.
    pub fn is_busy(&self) -> bool {
        self.0.peek().span.is_busy()
    }

    /// Shortens this memory to `at` bytes and returns the rest. Both stay one registration.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let inner = self.idle()?;
        let Span { ref region, address, length, .. } = *inner.span;
        if at == 0 || at >= length {
            return Err(Code::OutOfRange
                .error(format!("cannot split {length} bytes at {at}; leave both parts a byte")));
        }
        let rest = Span::new(region.clone(), address + at, length - at);
        inner.span = Span::new(region.clone(), address, at);
        Ok(Self(ProcessLocal::new(Inner { span: rest, device: inner.device.clone() })))
    }

    /// The bytes, unless a read is filling them or they are in device memory.
    pub fn bytes(&self) -> Result<View<'_>> {
        let span = self.0.get()?.addressable()?;
        let _guard = ProcessLocal::new(BorrowGuard::new(span, Access::View)?);
        // SAFETY: the range is mapped while `self` lives. The guard keeps reads from filling it, and
        // the borrow of `self` keeps `bytes_mut` away.
        let bytes = unsafe { std::slice::from_raw_parts(self.as_ptr(), span.length) };
        Ok(View { bytes, _guard })
    }

    /// The bytes for changing, unless requests are in flight on them or they are in device memory.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        let span = self.idle()?.addressable()?;
        // SAFETY: the range is mapped while `self` lives, and no request uses it. A new request or
        // view would need a borrow of `self`, which this one excludes.
        Ok(unsafe { std::slice::from_raw_parts_mut(span.address as *mut u8, span.length) })
    }

    /// Copies `bytes` to position `at` of any kind of memory, and waits for the copy.
    pub fn copy_from(&mut self, at: usize, bytes: &[u8]) -> Result<()> {
        let address = self.span()?.locate(at, bytes.len())?;
        match &self.idle()?.device {
            // SAFETY: `locate` checked the range, and no request uses it.
            Some(device) => unsafe { device.upload(address, bytes) },
            None => self.bytes_mut().map(|all| all[at..][..bytes.len()].copy_from_slice(bytes)),
        }
    }

    /// Fills `bytes` from position `at` of any kind of memory, and waits for the copy.
    pub fn copy_to(&self, at: usize, bytes: &mut [u8]) -> Result<()> {
        let Inner { span, device } = self.0.get()?;
        let address = span.locate(at, bytes.len())?;
        let Some(device) = device else {
            return self.bytes().map(|all| bytes.copy_from_slice(&all[at..][..bytes.len()]));
        };
        let _guard = BorrowGuard::new(span, Access::View)?;
        // SAFETY: `locate` checked the range, and the guard keeps reads from filling it.
        unsafe { device.download(address, bytes) }
    }

    fn idle(&mut self) -> Result<&mut Inner> {
        let inner = self.0.get_mut()?;
        if inner.span.is_busy() {
            return Err(Code::Busy.error(
                "requests are using the memory; wait for them first, or use `split_off` beforehand \
                 to keep the parts apart",
            ));
        }
        Ok(inner)
    }
}

impl Inner {
    fn addressable(&self) -> Result<&Arc<Span>> {
        match self.device {
            None => Ok(&self.span),
            Some(_) => Err(Code::Unsupported
                .error("the processor cannot view device memory; use `copy_to` and `copy_from`")),
        }
    }
}

impl Deref for View<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.len()).finish()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("kind", &self.kind()).field("len", &self.len()).finish()
    }
}
