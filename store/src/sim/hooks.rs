//! The simulation's side of [`crate::stepping`].

use std::cell::Cell;

use super::plugin::DISK;
use crate::stepping::Bug;

thread_local! {
    pub(super) static IS_STEPPED: Cell<bool> = const { Cell::new(false) };
    pub(super) static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

pub(crate) fn is_stepped() -> bool {
    IS_STEPPED.get()
}

pub(crate) fn is_planted(bug: Bug) -> bool {
    PLANTED.get() == Some(bug)
}

pub(crate) fn is_killed() -> bool {
    DISK.with_borrow(|disk| disk.as_ref().is_some_and(|disk| disk.lock().is_killed))
}
