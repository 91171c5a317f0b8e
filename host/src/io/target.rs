//! Open objects: the [`Target`] handle, and the guard that requests hold on it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use tutti_os::fork::ProcessLocal;
use tutti_sdk::abi::{RawResolved, TargetBox};

use super::backend::Backend;
use crate::cuda::pins::{PinGuard, PinState, PinTable};
use crate::plugins::plugin_result;
use crate::{Capability, Code, Result, threads};

/// Set in `OpenObject::guards` while a resize runs.
const RESIZING: u64 = 1 << 63;

/// An open object. Clones are the same handle, and any thread may use them.
///
/// It closes when the last clone is dropped and the last request on it has ended, or when its
/// runtime stops; after that its methods give [`Code::NotFound`].
#[derive(Clone)]
pub struct Target(ProcessLocal<Arc<OpenObject>>);

pub(crate) struct OpenObject {
    pub(crate) backend: Arc<Backend>,
    /// The value that identifies this object to the plugin's queues.
    pub(crate) token: usize,
    /// Its key in the runtime's `PluginObjects::targets`.
    key: usize,
    uri: String,
    long_uri: Option<String>,
    /// The last size seen, so that requests are checked without calling the plugin.
    size: AtomicU64,
    /// The number of [`TargetGuard`]s, and the `RESIZING` bit.
    guards: AtomicU64,
    pin: Mutex<PinState>,
}

/// Keeps a target open, and at its size, for requests in flight.
pub(crate) struct TargetGuard(Arc<OpenObject>);

impl Target {
    pub(crate) fn open(backend: &Arc<Backend>, uri: &str, resolved: RawResolved) -> Result<Self> {
        backend.shared.with_plugins(|plugins| {
            let raw = plugin_result(backend.components(plugins).datapath.open(resolved.payload))?;
            Ok(Self(ProcessLocal::new(Arc::new(OpenObject {
                backend: backend.clone(),
                token: raw.token(),
                uri: uri.into(),
                long_uri: resolved.long_name.into_option().map(|name| backend.uri(&name)),
                size: AtomicU64::new(plugin_result(raw.size())?),
                guards: AtomicU64::new(0),
                pin: Mutex::default(),
                key: plugins.targets.lock().insert(Arc::new(raw)),
            }))))
        })
    }

    pub(crate) fn object(&self) -> Result<&Arc<OpenObject>> {
        self.0.get()
    }

    /// The URI that it was opened with.
    pub fn uri(&self) -> &str {
        &self.0.peek().uri
    }

    /// The URI with its placement written out, as it was when the object was opened.
    pub fn long_uri(&self) -> &str {
        self.0.peek().long_uri.as_deref().unwrap_or(self.uri())
    }

    /// The size in bytes now.
    pub fn size(&self) -> Result<u64> {
        self.object()?.call(None, |object, raw| object.refresh_size(raw))
    }

    /// Whether requests on this handle are in flight.
    pub fn is_busy(&self) -> bool {
        self.0.peek().guards.load(Ordering::Acquire) != 0
    }

    /// Changes the size; added bytes read as zeros. [`Code::Busy`] while requests are in flight.
    pub fn resize(&self, size: u64) -> Result<()> {
        self.object()?.call(Some(Capability::RESIZE), |object, raw| {
            let guards = &object.guards;
            if guards.compare_exchange(0, RESIZING, Ordering::AcqRel, Ordering::Acquire).is_err() {
                let message = "cannot resize during I/O; wait for its batches first";
                return Err(Code::Busy.error(message));
            }
            if let Some(pins) = object.pins()
                && let Ok(mapping) = plugin_result(raw.map())
            {
                pins.unpin(&mapping);
            }
            let resized = plugin_result(raw.resize(size));
            let refreshed = object.refresh_size(raw);
            guards.fetch_and(!RESIZING, Ordering::AcqRel);
            resized.and(refreshed).map(drop)
        })
    }

    /// Makes `length` bytes from `offset` read as zeros, and frees their space where possible.
    pub fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let object = self.object()?;
        let _guard = TargetGuard::new(object)?;
        object.call(Some(Capability::DISCARD), |object, raw| {
            check_range(offset, length, object.refresh_size(raw)?)?;
            if length == 0 { Ok(()) } else { plugin_result(raw.discard(offset, length)) }
        })
    }

    /// Makes the object's creation, and every change that has completed, durable.
    pub fn flush(&self) -> Result<()> {
        self.object()?.call(None, |_, raw| plugin_result(raw.flush()))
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

impl OpenObject {
    /// Checks a request's range. Only a range that seems too long costs a call to the plugin, as
    /// another handle may have grown the object.
    pub(crate) fn check_range(&self, offset: u64, length: u64) -> Result<()> {
        check_range(offset, length, self.known_size()).or_else(|_| {
            self.call(None, |object, raw| check_range(offset, length, object.refresh_size(raw)?))
        })
    }

    pub(crate) fn known_size(&self) -> u64 {
        self.size.load(Ordering::Acquire)
    }

    /// Pins the object's mapping for the GPU, if it has one. The first call for an object is slow.
    pub(crate) fn pin(&self) -> Option<PinGuard> {
        let pins = self.pins().filter(|_| self.known_size() >= PinTable::BYTES_MIN)?;
        self.pin.lock().get(pins, || self.call(None, |_, raw| plugin_result(raw.map())))
    }

    fn pins(&self) -> Option<&PinTable> {
        self.backend.shared.pins.get().filter(|_| self.backend.is_mapped)
    }

    fn refresh_size(&self, raw: &TargetBox) -> Result<u64> {
        plugin_result(raw.size()).inspect(|&size| self.size.store(size, Ordering::Release))
    }

    fn call<T>(
        &self,
        needs: Option<Capability>,
        call: impl FnOnce(&Self, &TargetBox) -> Result<T>,
    ) -> Result<T> {
        let shared = &self.backend.shared;
        let result = shared.with_plugins(|plugins| {
            let _gate = shared.gate.enter()?;
            needs.map_or(Ok(()), |capability| self.backend.require(capability))?;
            let raw = plugins.targets.lock()[self.key].clone();
            call(self, &raw)
        });
        result.map_err(|error| error.context(&self.uri))
    }
}

impl Drop for OpenObject {
    fn drop(&mut self) {
        if let pin @ PinState::Pinned(_) = std::mem::take(self.pin.get_mut()) {
            self.backend.shared.dispose(pin);
        }
        // If the runtime has stopped, it has closed the target already.
        let _ = self.backend.shared.with_plugins(|plugins| {
            let raw = plugins.targets.lock().remove(self.key);
            // Closing may wait for drives, and every GPU stream would stall with the poller.
            if threads::is_poller() {
                self.backend.shared.dispose(raw);
            }
            Ok(())
        });
    }
}

impl TargetGuard {
    pub(crate) fn new(object: &Arc<OpenObject>) -> Result<Self> {
        let resizing = object.guards.fetch_add(1, Ordering::AcqRel) & RESIZING != 0;
        let guard = Self(object.clone());
        if resizing {
            return Err(Code::Busy.error(format!("{} is being resized; retry after", object.uri)));
        }
        Ok(guard)
    }

    pub(crate) fn covers(&self, object: &Arc<OpenObject>) -> bool {
        Arc::ptr_eq(&self.0, object)
    }
}

impl Drop for TargetGuard {
    fn drop(&mut self) {
        self.0.guards.fetch_sub(1, Ordering::AcqRel);
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.uri()).finish()
    }
}
