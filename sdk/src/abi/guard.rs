//! Panic containment. A panic that reached the boundary would end the process.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::RawResult;
use crate::{Code, Result};

/// Runs plugin code, turning a panic into an error.
pub(crate) fn guard<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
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
        Err(error)
    })
}

/// [`guard`] for a result that is about to cross the boundary.
pub(super) fn answer<T>(call: impl FnOnce() -> Result<T>) -> RawResult<T> {
    guard(call).map_err(Into::into).into()
}

pub(super) fn drop_contained<T>(value: T) {
    let dropped = guard(|| {
        drop(value);
        Ok(())
    });
    if let Err(error) = dropped {
        tracing::error!("while dropping a {}: {error}", std::any::type_name::<T>());
    }
}

/// A plugin's value, whose `Drop` may panic without harm.
pub(super) struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> Deref for Contained<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> DerefMut for Contained<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes the value")
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            drop_contained(value);
        }
    }
}
