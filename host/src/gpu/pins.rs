//! Objects in host memory that the GPU reads and writes in place.
//!
//! Pinning takes about 0.1 s a GiB, so it is done once for all of an object's handles, and undone
//! when the last of them closes or one resizes it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::MappingBox;

use super::cuda::{Device, Registration};
use super::ring::VECTOR_BYTES;
use crate::Result;
use crate::io::{Op, Way};

struct Pinned {
    registration: Registration,
    length: usize,
    _mapping: MappingBox,
}

/// Keeps an object pinned for a batch. The last of its handles must outlive this, so that the
/// poller never unpins.
pub(crate) struct PinUse(Arc<Pinned>);

impl PinUse {
    /// The op for the kernel to copy by itself, if it can.
    pub(crate) fn shorten(&self, mut op: Op) -> Op {
        let offset = op.raw.offset as usize;
        let address = self.0.registration.device_address + offset;
        let fits = op.way == Way::Staged && offset + op.raw.length <= self.0.length;
        if fits && address % VECTOR_BYTES == op.raw.address % VECTOR_BYTES {
            (op.raw.offset, op.way) = (address as u64, Way::InPlace);
        }
        op
    }
}

/// What the handles of one object share. It is empty after a resize.
type Seat = Mutex<Option<Arc<Pinned>>>;

/// What one handle knows. Dropping it may unpin the object, which is a CUDA call.
#[derive(Default)]
pub(crate) enum Pin {
    #[default]
    Untried,
    Seated(Seated),
    Failed,
}

pub(crate) struct Seated(Arc<Seat>);

impl Pin {
    /// Pins the object, with the mapping that `map` gives, unless that has been done or has failed.
    pub(crate) fn get(
        &mut self,
        pins: &Pins,
        map: impl FnOnce() -> Result<MappingBox>,
    ) -> Option<PinUse> {
        if self.current().is_none() && !matches!(self, Self::Failed) {
            *self = map().and_then(|mapping| pins.pin(mapping)).map_or_else(
                |error| {
                    tracing::warn!("an object is staged and not used in place: {error}");
                    Self::Failed
                },
                |seat| Self::Seated(Seated(seat)),
            );
        }
        self.current()
    }

    fn current(&self) -> Option<PinUse> {
        let Self::Seated(Seated(seat)) = self else { return None };
        seat.lock().clone().map(PinUse)
    }
}

pub(crate) struct Pins {
    device: Arc<Device>,
    /// By the address of the object's bytes.
    seats: Mutex<HashMap<usize, Weak<Seat>>>,
}

impl Pins {
    /// Smaller objects are staged for less than it costs to pin them.
    pub(crate) const BYTES_MIN: u64 = 1 << 20;

    pub(crate) fn new(device: Arc<Device>) -> Self {
        Self { device, seats: Mutex::default() }
    }

    fn pin(&self, mapping: MappingBox) -> Result<Arc<Seat>> {
        let (address, length) = (mapping.address(), mapping.length());
        let mut seats = self.seats.lock();
        if seats.len() == seats.capacity() {
            seats.retain(|_, seat| seat.strong_count() > 0);
        }
        let known = seats.entry(address).or_default();
        let seat = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&seat);
        drop(seats);
        let mut pinned = seat.lock();
        if pinned.is_none() {
            // SAFETY: the mapping keeps the range on its pages, and is dropped after this.
            let registration = unsafe { Registration::new(&self.device, address, length) }?;
            *pinned = Some(Arc::new(Pinned { registration, length, _mapping: mapping }));
        }
        drop(pinned);
        Ok(seat)
    }

    /// Gives an object's bytes back to its plugin, once no batch uses them.
    pub(crate) fn unpin(&self, mapping: &MappingBox) {
        let seat = self.seats.lock().remove(&mapping.address()).and_then(|seat| seat.upgrade());
        if let Some(seat) = seat
            && seat.lock().take_if(|pinned| Arc::strong_count(pinned) == 1).is_none()
        {
            self.seats.lock().insert(mapping.address(), Arc::downgrade(&seat));
        }
    }

    pub(crate) fn unpin_all(&self) {
        let seats = std::mem::take(&mut *self.seats.lock());
        seats.values().filter_map(Weak::upgrade).for_each(|seat| *seat.lock() = None);
    }
}
