//! [`Lookups`]: asking a store's owner which keys are present.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tutti::{Maintenance, Progress, Result};
use tutti_os::fork::ProcessLocal;

use super::link::{Hold, Link};
use super::{Client, Patience, Seeker};
use crate::protocol::message::{Json, Reply, Request, expect_reply};
use crate::report::DriveStatus;
use crate::statistics::Statistics;

/// A store's index, for a process that moves no bytes and so needs no runtime. It never owns the
/// store, and while nobody does, its calls fail at once.
pub struct Lookups(ProcessLocal<Arc<Client>>);

/// Keeps values readable until it is dropped, even if they are evicted or expire meanwhile.
pub struct Pin {
    _hold: ProcessLocal<Hold>,
}

impl Lookups {
    /// Attaches to the owner at one of [`Store::addresses`](crate::Store::addresses). A later call fails
    /// if its reply takes longer than `timeout`.
    pub fn attach(addresses: Vec<PathBuf>, timeout: Duration) -> Result<Self> {
        Client::open(Seeker::for_lookups(addresses, Some(timeout))).map(ProcessLocal::new).map(Self)
    }

    /// As [`Store::id`](crate::Store::id).
    pub fn id(&self) -> Option<String> {
        self.0.peek().id()
    }

    /// Whether each key is present.
    pub fn contains(&self, namespace: &str, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        self.call(|link| link.contains(namespace, keys))
    }

    /// As [`contains`](Self::contains), but the keys count as hit, and with `pin` they are pinned.
    pub fn touch(
        &self,
        namespace: &str,
        keys: &[impl AsRef<[u8]>],
        pin: bool,
    ) -> Result<(Vec<bool>, Option<Pin>)> {
        self.call(|link| {
            let reply = link.call(Request::Touch { hashes: link.hashes(namespace, keys)?, pin })?;
            let pin = |hold| Pin { _hold: ProcessLocal::new(Hold::new(link, Some(hold))) };
            expect_reply!(reply, Reply::Touched(present, hold) if present.len() == keys.len() => (present, hold.map(pin)))
        })
    }

    /// The store's state, and its counts since its owner opened it.
    pub fn statistics(&self) -> Result<Statistics> {
        self.call(|link| link.statistics())
    }

    /// Each drive's state, as the owner last saw it.
    pub fn drives(&self) -> Result<Vec<DriveStatus>> {
        self.call(|link| link.drives())
    }

    fn call<T>(&self, call: impl FnMut(&Arc<Link>) -> Result<T>) -> Result<T> {
        Ok(self.0.get()?.with_link(Patience::None, call)?)
    }
}

impl Drop for Lookups {
    fn drop(&mut self) {
        let _ = self.0.get().and_then(|client| client.close());
    }
}

/// Has the owner of each open store in `directories` run a task on their backend, as no other process can
/// while those have the stores' objects open. Returns `None` if no store there has an owner.
#[doc(hidden)]
pub fn maintain_in_owner(
    directories: &[impl AsRef<Path>],
    task: &Maintenance,
    mut on_step: impl FnMut(&Progress) -> ControlFlow<()>,
) -> Option<Result<Progress>> {
    let files = directories.iter().filter_map(|directory| directory.as_ref().read_dir().ok());
    let paths = files.flatten().flatten().map(|file| file.path());
    let mut stores = BTreeMap::<_, Vec<_>>::new();
    for socket in paths.filter(|path| path.extension().is_some_and(|it| it == "sock")) {
        stores.entry(socket.file_name().map(OsStr::to_owned)).or_default().push(socket);
    }
    let mut all = None::<Progress>;
    for sockets in stores.into_values() {
        let Ok(client) = Client::open(Seeker::for_lookups(sockets, None)) else { continue };
        let lookups = Lookups(ProcessLocal::new(client));
        // Each pass finds that the earlier owners' objects need nothing more, so the last one's report holds.
        let mut pass = match lookups.call(|link| link.maintain(task, &mut on_step)) {
            Ok(pass) => pass,
            Err(error) => return Some(Err(error)),
        };
        pass.bytes_repaired += all.as_ref().map_or(0, |earlier| earlier.bytes_repaired);
        if !all.insert(pass).finished {
            break;
        }
    }
    all.map(Ok)
}

impl Client {
    /// The store's id, once an owner has answered.
    pub(crate) fn id(&self) -> Option<String> {
        self.last_link().welcome.map(|welcome| welcome.id.to_string())
    }
}

/// The requests that both a [`Store`](crate::Store) and [`Lookups`] make.
impl Link {
    pub(crate) fn contains(&self, namespace: &str, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let reply = self.call(Request::Contains(self.hashes(namespace, keys)?))?;
        expect_reply!(reply, Reply::Present(present) if present.len() == keys.len() => present)
    }

    pub(crate) fn statistics(&self) -> Result<Statistics> {
        expect_reply!(self.call(Request::Statistics)?, Reply::Statistics(Json(all)) => all)
    }

    pub(crate) fn drives(&self) -> Result<Vec<DriveStatus>> {
        expect_reply!(self.call(Request::Drives)?, Reply::Drives(Json(all)) => all)
    }

    pub(crate) fn maintain(
        &self,
        task: &Maintenance,
        on_step: &mut dyn FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        let mut last = Progress::default();
        let reply =
            self.call_with_progress(Request::Maintain(Json(task.clone())), &mut |reply| {
                last = expect_reply!(reply, Reply::Maintaining(Json(so_far)) => so_far)
                    .unwrap_or_default();
                on_step(&last)
            })?;
        Ok(expect_reply!(reply, Reply::Maintained(Json(progress)) => progress).unwrap_or(last))
    }
}
