//! Open objects.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use tutti_sdk::abi::{RawResolved, TargetBox};

use crate::gpu::{Pin, PinUse, Pins};
use crate::io::Backend;
use crate::runtime::shared::{Live, answer};
use crate::{Capability, Code, Result};
use tutti_os::fork::ProcessLocal;

/// Set in `Object::users` while a resize runs.
const RESIZING: u64 = 1 << 63;

/// An open object. Clones are the same handle, and any thread may use them.
///
/// It closes when the last clone is dropped and the last request on it has ended, or when its
/// runtime stops; after that its methods give [`Code::NotFound`].
#[derive(Clone)]
pub struct Target(ProcessLocal<Arc<Object>>);

pub(crate) struct Object {
    pub(crate) backend: Arc<Backend>,
    /// What the plugin's queues know it by.
    pub(crate) token: usize,
    /// Its place in [`Live::targets`].
    key: usize,
    uri: String,
    long_uri: Option<String>,
    /// The last size seen, so that requests are checked without calling the plugin.
    size: AtomicU64,
    /// The number of [`Use`]s, and the `RESIZING` bit.
    users: AtomicU64,
    pin: Mutex<Pin>,
}

/// Keeps a target open, and at its size, for requests in flight.
pub(crate) struct Use(Arc<Object>);

impl Target {
    pub(crate) fn open(
        live: &Live,
        backend: &Arc<Backend>,
        uri: &str,
        resolved: RawResolved,
    ) -> Result<Self> {
        let raw = answer(backend.parts(live).datapath.open(resolved.payload))?;
        Ok(Self(ProcessLocal::new(Arc::new(Object {
            backend: backend.clone(),
            token: raw.token(),
            uri: uri.into(),
            long_uri: resolved.long_name.into_option().map(|name| backend.uri(&name)),
            size: AtomicU64::new(answer(raw.size())?),
            users: AtomicU64::new(0),
            pin: Mutex::default(),
            key: live.targets.lock().insert(Arc::new(raw)),
        }))))
    }

    pub(crate) fn object(&self) -> Result<&Arc<Object>> {
        self.0.get()
    }

    /// The URI that it was opened with.
    pub fn uri(&self) -> &str {
        &self.0.peek().uri
    }

    /// The URI that spells out where it was stored when it was opened.
    pub fn long_uri(&self) -> &str {
        self.0.peek().long_uri.as_deref().unwrap_or(self.uri())
    }

    /// The size in bytes now.
    pub fn size(&self) -> Result<u64> {
        self.object()?.call(None, |object, raw| object.refresh_size(raw))
    }

    /// Whether requests on this handle are in flight.
    pub fn is_busy(&self) -> bool {
        self.0.peek().users.load(Ordering::Acquire) != 0
    }

    /// Changes the size; added bytes read as zeros. [`Code::Busy`] while requests are in flight.
    pub fn resize(&self, size: u64) -> Result<()> {
        self.object()?.call(Some(Capability::RESIZE), |object, raw| {
            let users = &object.users;
            if users.compare_exchange(0, RESIZING, Ordering::AcqRel, Ordering::Acquire).is_err() {
                return Err(
                    Code::Busy.error("cannot resize during I/O; wait for its batches first")
                );
            }
            if let Some(pins) = object.pins()
                && let Ok(mapping) = answer(raw.map())
            {
                pins.unpin(&mapping);
            }
            let resized = answer(raw.resize(size));
            let refreshed = object.refresh_size(raw);
            users.fetch_and(!RESIZING, Ordering::AcqRel);
            resized.and(refreshed).map(drop)
        })
    }

    /// Makes `length` bytes from `offset` read as zeros, and frees their space where possible.
    pub fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let object = self.object()?;
        let _using = Use::new(object)?;
        object.call(Some(Capability::DISCARD), |object, raw| {
            check_range(offset, length, object.refresh_size(raw)?)?;
            if length == 0 { Ok(()) } else { answer(raw.discard(offset, length)) }
        })
    }

    /// Makes the object's creation, and every change that has completed, durable.
    pub fn flush(&self) -> Result<()> {
        self.object()?.call(None, |_, raw| answer(raw.flush()))
    }
}

fn check_range(offset: u64, length: u64, size: u64) -> Result<()> {
    if offset.checked_add(length).is_some_and(|end| end <= size) {
        return Ok(());
    }
    Err(Code::OutOfRange.error(format!(
        "{length} bytes at offset {offset} end past its {size} bytes; fix the range or resize it"
    )))
}

impl Object {
    /// Checks a request's range. Only a range that seems too long costs a call to the plugin, as
    /// another handle may have grown the object.
    pub(crate) fn check_range(&self, offset: u64, length: u64) -> Result<()> {
        check_range(offset, length, self.size.load(Ordering::Acquire)).or_else(|_| {
            self.call(None, |object, raw| check_range(offset, length, object.refresh_size(raw)?))
        })
    }

    pub(crate) fn known_size(&self) -> u64 {
        self.size.load(Ordering::Acquire)
    }

    /// The object's own bytes for the GPU, if it has such. The first call for an object is slow.
    pub(crate) fn pinned(&self) -> Option<PinUse> {
        let pins = self.pins().filter(|_| self.size.load(Ordering::Acquire) >= Pins::BYTES_MIN)?;
        self.pin.lock().get(pins, || self.call(None, |_, raw| answer(raw.map())))
    }

    fn pins(&self) -> Option<&Pins> {
        self.backend.shared.pins.get().filter(|_| self.backend.is_mapped)
    }

    fn refresh_size(&self, raw: &TargetBox) -> Result<u64> {
        answer(raw.size()).inspect(|&size| self.size.store(size, Ordering::Release))
    }

    fn call<T>(
        &self,
        needs: Option<Capability>,
        call: impl FnOnce(&Self, &TargetBox) -> Result<T>,
    ) -> Result<T> {
        let shared = &self.backend.shared;
        let result = shared.with_live(|live| {
            let _pass = shared.gate.enter()?;
            needs.map_or(Ok(()), |capability| self.backend.require(capability))?;
            let raw = live.targets.lock()[self.key].clone();
            call(self, &raw)
        });
        result.map_err(|error| error.context(&self.uri))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let pin @ Pin::Seated(_) = std::mem::take(self.pin.get_mut()) {
            self.backend.shared.janitor.dispose(Box::new(pin));
        }
        // If the runtime has stopped, it has closed the target already.
        let _ = self.backend.shared.with_live(|live| {
            let raw = live.targets.lock().remove(self.key);
            // Closing may wait for drives, and every stream would wait with the poller.
            if crate::threads::is_poller() {
                self.backend.shared.janitor.dispose(Box::new(raw));
            }
            Ok(())
        });
    }
}

impl Use {
    pub(crate) fn new(object: &Arc<Object>) -> Result<Self> {
        let resizing = object.users.fetch_add(1, Ordering::AcqRel) & RESIZING != 0;
        let using = Self(object.clone());
        if resizing {
            return Err(Code::Busy.error(format!("{} is being resized; retry after", object.uri)));
        }
        Ok(using)
    }

    pub(crate) fn covers(&self, object: &Arc<Object>) -> bool {
        Arc::ptr_eq(&self.0, object)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Ordering::AcqRel);
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.uri()).finish()
    }
}
