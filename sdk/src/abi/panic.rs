//! Catches the panics of plugin code. A panic that reached the ABI boundary would end the process.

use std::any::{Any, type_name};
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Code, Error, Result};

/// Runs plugin code, and turns a panic into an error.
pub(crate) fn catch_panic<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| Err(panic_error(payload)))
}

/// Drops a plugin's value, and logs a panic in its `Drop`.
pub(crate) fn drop_guarded<T>(value: T) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(value))) {
        log_drop_panic(type_name::<T>(), &panic_error(payload));
    }
}

fn log_drop_panic(type_name: &str, error: &Error) {
    tracing::error!("while dropping a {type_name}: {error}");
}

#[cold]
fn panic_error(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
    let error = Code::Internal.error(format!(
        "the plugin panicked: {}; report it to the plugin's author",
        text.unwrap_or("no message")
    ));
    if text.is_none() {
        // A payload of an unknown type could panic again when dropped.
        std::mem::forget(payload);
    }
    error
}

/// Owns a plugin's value, and drops it with [`drop_guarded`].
pub(crate) struct Guarded<T>(Option<T>);

impl<T> Guarded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes the value")
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            drop_guarded(value);
        }
    }
}
