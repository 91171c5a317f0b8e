//! Lets one thread at a time work on an object.

use std::collections::HashSet;

use rustix_futex_sync::{Condvar, Mutex};

use super::bucket::ObjectId;

#[derive(Default)]
pub(super) struct NameLocks(Mutex<HashSet<ObjectId>>, Condvar);

pub(super) struct NameGuard<'a>(&'a NameLocks, ObjectId);

impl NameLocks {
    pub(super) fn lock(&self, id: ObjectId) -> NameGuard<'_> {
        drop(self.1.wait_while(self.0.lock(), |taken| !taken.insert(id)));
        NameGuard(self, id)
    }
}

impl Drop for NameGuard<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
        self.0.1.notify_all();
    }
}
