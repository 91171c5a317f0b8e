//! The simulation's side of [`crate::stepping`].

use std::cell::{Cell, RefCell};
use std::sync::Weak;

use super::plugin::DISK;
use crate::owner::session::Session;
use crate::stepping::Bug;

thread_local! {
    pub(super) static IS_STEPPED: Cell<bool> = const { Cell::new(false) };
    pub(super) static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
    pub(super) static SESSIONS: RefCell<Vec<Weak<Session>>> = const { RefCell::new(Vec::new()) };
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

/// The clients that hold space lose it, as they would once they had been silent for long enough.
pub(crate) fn unblock() {
    SESSIONS.with_borrow(|all| {
        all.iter().filter_map(Weak::upgrade).for_each(|it| it.drop_reservations())
    });
}
