//! Pins host memory for the GPU, including whole objects that it then reads and writes in place.
//!
//! Pinning takes about 0.1 s a GiB, so it is done once for all of an object's handles, and undone
//! when the last of them closes or one resizes it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use cudarc::driver::sys;
use rustix_futex_sync::Mutex;
use tutti_sdk::abi::MappingBox;

use super::device::Device;
use crate::Result;
use crate::op::{Op, TransferPath, VECTOR_BYTES};

/// Host memory that is page-locked and mapped into the GPU.
pub(crate) struct Registration {
    device: Arc<Device>,
    address: usize,
    /// Where kernels find the first byte.
    pub(crate) device_address: usize,
}

impl Registration {
    /// # Safety
    ///
    /// The range must stay mapped, on the same pages, until this is dropped.
    pub(crate) unsafe fn new(device: &Arc<Device>, address: usize, length: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller vouches for the range.
        let pin = || unsafe { sys::cuMemHostRegister_v2(address as _, length, flags) };
        device.call(&format!("cannot pin {length} bytes"), pin)?;
        let mut registration = Self { device: device.clone(), address, device_address: 0 };
        // SAFETY: the address is registered, and the call fills its output.
        registration.device_address = unsafe {
            let get = |out| sys::cuMemHostGetDevicePointer_v2(out, address as _, 0);
            device.get("cannot map pinned memory", get)
        }? as usize;
        Ok(registration)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address.
        self.device.release(|| unsafe { sys::cuMemHostUnregister(self.address as _) });
    }
}

pub(crate) struct PinnedObject {
    registration: Registration,
    length: usize,
    _mapping: MappingBox,
}

/// Keeps an object pinned for a batch. A handle of the object must outlive this guard, so that the
/// poller, which may make no CUDA call, never unpins.
pub(crate) struct PinGuard(Arc<PinnedObject>);

impl PinGuard {
    /// Turns a staged op into one that the kernel copies in place, if range and alignment allow.
    pub(crate) fn try_in_place(&self, mut op: Op) -> Op {
        let offset = op.raw.offset as usize;
        let address = self.0.registration.device_address + offset;
        let fits = op.path == TransferPath::Staged && offset + op.raw.length <= self.0.length;
        if fits && address % VECTOR_BYTES == op.raw.address % VECTOR_BYTES {
            (op.raw.offset, op.path) = (address as u64, TransferPath::InPlace);
        }
        op
    }
}

/// The pin that all handles of one object share. It is `None` after a resize.
type SharedPin = Mutex<Option<Arc<PinnedObject>>>;

/// One handle's view of its object's pin. Dropping it may unpin, which is a CUDA call.
#[derive(Default)]
pub(crate) enum PinState {
    #[default]
    Untried,
    Pinned(Arc<SharedPin>),
    Failed,
}

impl PinState {
    /// Pins the object, with the mapping that `map` gives, unless that has been done or has failed.
    pub(crate) fn get(
        &mut self,
        pins: &PinTable,
        map: impl FnOnce() -> Result<MappingBox>,
    ) -> Option<PinGuard> {
        if self.current().is_none() && !matches!(self, Self::Failed) {
            let pinned = map().and_then(|mapping| pins.pin(mapping));
            if let Err(error) = &pinned {
                tracing::warn!("an object is staged and not used in place: {error}");
            }
            *self = pinned.map_or(Self::Failed, Self::Pinned);
        }
        self.current()
    }

    fn current(&self) -> Option<PinGuard> {
        let Self::Pinned(shared) = self else { return None };
        shared.lock().clone().map(PinGuard)
    }
}

pub(crate) struct PinTable {
    device: Arc<Device>,
    /// Keyed by the address of the object's mapping.
    objects: Mutex<HashMap<usize, Weak<SharedPin>>>,
}

impl PinTable {
    /// Smaller objects are staged for less than it costs to pin them.
    pub(crate) const BYTES_MIN: u64 = 1 << 20;

    pub(crate) fn new(device: Arc<Device>) -> Self {
        Self { device, objects: Mutex::default() }
    }

    fn pin(&self, mapping: MappingBox) -> Result<Arc<SharedPin>> {
        let (address, length) = (mapping.address(), mapping.length());
        let mut objects = self.objects.lock();
        if objects.len() == objects.capacity() {
            objects.retain(|_, shared| shared.strong_count() > 0);
        }
        let known = objects.entry(address).or_default();
        let shared = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shared);
        drop(objects);
        let mut pinned = shared.lock();
        if pinned.is_none() {
            // SAFETY: the mapping keeps the range on its pages, and is dropped after this.
            let registration = unsafe { Registration::new(&self.device, address, length) }?;
            *pinned = Some(Arc::new(PinnedObject { registration, length, _mapping: mapping }));
        }
        drop(pinned);
        Ok(shared)
    }

    /// Unpins an object, so that its plugin can resize it, unless a batch is using the pin.
    pub(crate) fn unpin(&self, mapping: &MappingBox) {
        let shared =
            self.objects.lock().remove(&mapping.address()).and_then(|shared| shared.upgrade());
        if let Some(shared) = shared
            && shared.lock().take_if(|pinned| Arc::strong_count(pinned) == 1).is_none()
        {
            self.objects.lock().insert(mapping.address(), Arc::downgrade(&shared));
        }
    }

    pub(crate) fn unpin_all(&self) {
        let objects = std::mem::take(&mut *self.objects.lock());
        objects.values().filter_map(Weak::upgrade).for_each(|shared| *shared.lock() = None);
    }
}
