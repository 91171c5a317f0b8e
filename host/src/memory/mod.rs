//! Memory that requests read into and write from.
#![allow(unsafe_code)]

mod claim;
mod pages;
mod region;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

pub(crate) use claim::{Claim, Loan, Purpose};
pub(crate) use pages::Pages;
pub(crate) use region::Region;

use crate::gpu::Device;
use crate::{Code, Result};
use tutti_os::fork::ProcessLocal;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
    /// Host memory that the GPU can reach too. In a runtime with no GPU it is ordinary.
    Pinned,
    /// The GPU's own memory. Requests on it need a [`Stream`](crate::Stream).
    Device,
    /// CUDA unified memory. Requests on it need a [`Stream`](crate::Stream).
    Managed,
}

impl MemoryKind {
    pub(crate) fn needs_stream(self) -> bool {
        matches!(self, Self::Device | Self::Managed)
    }
}

/// A range of allocated or registered memory.
///
/// Any number of requests, from any threads, may use it at once. While they do, views that could
/// race with them are refused with [`Code::Busy`]; [`split_off`](Self::split_off) makes ranges that
/// are lent independently. It may be dropped at any time: the bytes stay until their I/O has ended.
pub struct Memory(ProcessLocal<Inner>);

struct Inner {
    claim: Arc<Claim>,
    /// Set if the processor cannot reach the bytes.
    device: Option<Arc<Device>>,
}

/// The bytes of a [`Memory`]. While it exists, reads into that memory are refused.
pub struct View<'a> {
    bytes: &'a [u8],
    _loan: ProcessLocal<Loan>,
}

#[allow(clippy::len_without_is_empty, reason = "memory is never empty")]
impl Memory {
    /// # Safety
    ///
    /// The region must be as `StorageRuntime::register_raw` requires, and in host-addressable
    /// memory unless `device` is set.
    pub(crate) unsafe fn new(region: Region, device: Option<Arc<Device>>) -> Self {
        let (address, length) = (region.address, region.length);
        Self(ProcessLocal::new(Inner {
            claim: Claim::new(Arc::new(region), address, length),
            device,
        }))
    }

    pub(crate) fn claim(&self) -> Result<&Arc<Claim>> {
        self.0.get().map(|inner| &inner.claim)
    }

    /// The length in bytes, which is never 0.
    pub fn len(&self) -> usize {
        self.0.peek().claim.length
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.0.peek().claim.region.kind
    }

    /// The address of the first byte, for passing to kernels: a device address for device memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.peek().claim.address as *mut u8
    }

    /// Whether requests on it are in flight.
    pub fn is_busy(&self) -> bool {
        self.0.peek().claim.is_lent()
    }

    /// Shortens this memory to `at` bytes and returns the rest. Both stay one registration.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let inner = self.idle()?;
        let Claim { ref region, address, length, .. } = *inner.claim;
        if at == 0 || at >= length {
            return Err(Code::OutOfRange
                .error(format!("cannot split {length} bytes at {at}; leave both parts a byte")));
        }
        let rest = Claim::new(region.clone(), address + at, length - at);
        inner.claim = Claim::new(region.clone(), address, at);
        Ok(Self(ProcessLocal::new(Inner { claim: rest, device: inner.device.clone() })))
    }

    /// The bytes, unless a read is filling them or they are in device memory.
    pub fn bytes(&self) -> Result<View<'_>> {
        let claim = self.0.get()?.addressable()?;
        let loan = ProcessLocal::new(Loan::new(claim, Purpose::View)?);
        // SAFETY: the range is mapped while `self` lives. The loan keeps reads from filling it, and
        // the borrow of `self` keeps `bytes_mut` away.
        let bytes = unsafe { std::slice::from_raw_parts(self.as_ptr(), claim.length) };
        Ok(View { bytes, _loan: loan })
    }

    /// The bytes for changing, unless requests are in flight on them or they are in device memory.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        let claim = self.idle()?.addressable()?;
        // SAFETY: the range is mapped while `self` lives, and no request uses it. A new request or
        // view would need a borrow of `self`, which this one excludes.
        Ok(unsafe { std::slice::from_raw_parts_mut(claim.address as *mut u8, claim.length) })
    }

    /// Copies `bytes` to position `at` of any kind of memory, and waits for the copy.
    pub fn copy_from(&mut self, at: usize, bytes: &[u8]) -> Result<()> {
        let address = self.claim()?.locate(at, bytes.len())?;
        match &self.idle()?.device {
            // SAFETY: `locate` checked the range, and no request uses it.
            Some(device) => unsafe { device.upload(address, bytes) },
            None => self.bytes_mut().map(|all| all[at..][..bytes.len()].copy_from_slice(bytes)),
        }
    }

    /// Fills `bytes` from position `at` of any kind of memory, and waits for the copy.
    pub fn copy_to(&self, at: usize, bytes: &mut [u8]) -> Result<()> {
        let Inner { claim, device } = self.0.get()?;
        let address = claim.locate(at, bytes.len())?;
        let Some(device) = device else {
            return self.bytes().map(|all| bytes.copy_from_slice(&all[at..][..bytes.len()]));
        };
        let _loan = Loan::new(claim, Purpose::View)?;
        // SAFETY: `locate` checked the range, and the loan keeps reads from filling it.
        unsafe { device.download(address, bytes) }
    }

    fn idle(&mut self) -> Result<&mut Inner> {
        let inner = self.0.get_mut()?;
        if inner.claim.is_lent() {
            return Err(Code::Busy.error(
                "requests are using the memory; wait for them first, or use `split_off` beforehand \
                 to keep the parts apart",
            ));
        }
        Ok(inner)
    }
}

impl Inner {
    fn addressable(&self) -> Result<&Arc<Claim>> {
        match self.device {
            None => Ok(&self.claim),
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
