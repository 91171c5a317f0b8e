//! A Rust value in transit through the host, which only the `.so` that made it can open.
#![allow(unsafe_code)]

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU8;

use abi_stable::StableAbi;

use super::panic::drop_guarded;

type Value = Box<dyn Any + Send + Sync>;

/// Each `.so` has its own copy of this static, so its address identifies the `.so`.
static SDK_COPY: AtomicU8 = AtomicU8::new(0);

#[repr(C)]
#[derive(StableAbi)]
pub(crate) struct PrivateValue {
    /// The address of a leaked `Box<Value>`.
    value: usize,
    origin: usize,
    release: unsafe extern "C" fn(usize),
}

impl PrivateValue {
    pub(crate) fn new(value: impl Any + Send + Sync) -> Self {
        let value = Box::into_raw(Box::new(Box::new(value) as Value)) as usize;
        Self { value, origin: SDK_COPY.as_ptr() as usize, release }
    }

    pub(crate) fn take<T: Any>(self) -> Option<T> {
        if self.origin != SDK_COPY.as_ptr() as usize {
            return None;
        }
        // SAFETY: `new` in this same `.so` leaked the box, so its layout and allocator are ours,
        // and `ManuallyDrop` keeps `release` from freeing it again.
        let value = unsafe { Box::from_raw(ManuallyDrop::new(self).value as *mut Value) };
        value.downcast().ok().map(|value| *value)
    }
}

impl Drop for PrivateValue {
    fn drop(&mut self) {
        // SAFETY: `release` belongs to the `.so` that made the value, plugins are never unloaded,
        // and this is the value's only owner.
        unsafe { (self.release)(self.value) }
    }
}

unsafe extern "C" fn release(value: usize) {
    // SAFETY: only `Drop` calls this, once, with the box that `new` leaked.
    drop_guarded(unsafe { Box::from_raw(value as *mut Value) });
}
