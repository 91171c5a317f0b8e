//! Looking inside a [`Store`], and tending it. The store's owner does the work, so any process that has
//! the store open may ask, while the others go on using it.

use std::ops::ControlFlow;

use tutti::{Health, Maintenance, Progress, Result};

use super::Store;
use crate::options::Options;
use crate::protocol::message::{Json, Reply, Request, expect_reply};
use crate::report::{DriveStatus, Status, Verification};
use crate::statistics::Statistics;

impl Store {
    /// Its state, and its counts since its owner opened it.
    pub fn statistics(&self) -> Result<Statistics> {
        self.call(|link| link.statistics())
    }

    /// [`statistics`](Self::statistics) and each drive's health in Prometheus's text format, labelled
    /// with the store's name and namespace.
    pub fn prometheus(&self) -> Result<String> {
        let Options { name, namespace, .. } = &self.options;
        Ok(self
            .statistics()?
            .prometheus(&[("store", name), ("namespace", namespace)], &self.drives()?))
    }

    /// Each drive's state, as the owner last saw it. It does no I/O.
    pub fn drives(&self) -> Result<Vec<DriveStatus>> {
        self.call(|link| link.drives())
    }

    /// Its statistics, drives, namespaces and processes. It goes through the whole index.
    pub fn status(&self) -> Result<Status> {
        self.call(|link| expect_reply!(link.call(Request::Status)?, Reply::Status(Json(it)) => it))
    }

    /// Each drive's problem, if it has one. A backend with redundancy is examined too.
    pub fn health(&self) -> Result<Health> {
        self.call(|link| expect_reply!(link.call(Request::Health)?, Reply::Health(Json(it)) => it))
    }

    /// Reads and checks every value of every namespace, and drops those that are damaged. It counts as
    /// no hit. `on_step` is called several times a second, and may stop it.
    pub fn verify(
        &self,
        mut on_step: impl FnMut(&Verification) -> ControlFlow<()>,
    ) -> Result<Verification> {
        self.call(|link| {
            let mut last = Verification::default();
            let reply = link.call_with_progress(Request::Verify, &mut |reply| {
                last = expect_reply!(reply, Reply::Verifying(Json(so_far)) => so_far)
                    .unwrap_or_default();
                on_step(&last)
            })?;
            Ok(expect_reply!(reply, Reply::Verified(Json(all)) => all).unwrap_or(last))
        })
    }

    /// Deletes the values of one namespace, or of all, and erases their bytes from the files. When it
    /// returns, that is durable. With a remote level, it then removes their objects for every node.
    pub fn clear(&self, namespace: Option<&str>) -> Result<()> {
        self.options.check_writable()?;
        // A store that is closed, or has no owner, leaves the bucket alone.
        self.call(|_| Ok(()))?;
        // A drive that is absent fails the call, but must not leave the values to other nodes.
        let local = self.change(|| Request::Clear(namespace.map(Into::into)));
        let remote = self.remote().map_or(Ok(()), |remote| remote.clear(namespace));
        remote.map_err(|error| match &local {
            Ok(()) => error.context("the drives are cleared, but not the bucket"),
            Err(local) => error.context(format_args!("{}. The bucket failed too", local.message())),
        })?;
        local.map_err(|error| match self.remote() {
            Some(_) => error.context("the bucket is cleared"),
            None => error,
        })
    }

    /// As [`clear`](Self::clear), but the bytes stay until they are evicted, so it is quick. It leaves
    /// the bucket alone, and this node ignores what that has so far.
    #[doc(hidden)]
    pub fn forget(&self, namespace: &str) -> Result<()> {
        self.change(|| Request::Forget(namespace.into()))
    }

    /// Changes the capacity for every process, and evicts the oldest values until the store fits it.
    pub fn resize(&self, capacity_bytes: u64) -> Result<()> {
        self.change(|| Request::Resize(capacity_bytes))
    }

    /// Scrubs or rebuilds a backend with redundancy, as [`StorageRuntime::maintain`] does.
    ///
    /// On any other, a scrub is a [`verify`](Self::verify), and a rebuild tries at once each drive that
    /// is not in use. [`Maintenance::Replace`] lets new, empty directories take the place of lost drives.
    ///
    /// [`StorageRuntime::maintain`]: tutti::StorageRuntime::maintain
    pub fn maintain(
        &self,
        task: &Maintenance,
        mut on_step: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        self.options.check_writable()?;
        let mut task = task.clone();
        if let Maintenance::Replace(paths) = &mut task {
            // The owner may have another working directory.
            for path in paths {
                *path = std::path::absolute(&path).unwrap_or_else(|_| path.clone());
            }
        }
        self.call(|link| link.maintain(&task, &mut on_step))
    }

    fn change(&self, request: impl Fn() -> Request) -> Result<()> {
        self.options.check_writable()?;
        self.call(|link| link.call(request()).map(drop))
    }
}
