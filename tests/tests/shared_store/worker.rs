//! A process that puts, deletes, flushes and gets at random, and checks each get against the model.

use std::path::PathBuf;
use std::process;

use serde::{Deserialize, Serialize};
use tutti::Code;
use tutti_store::Options;

use crate::eventually;
use crate::handle::{self, Handle, Interface, SIZES, lock_holder, value_bytes};
use crate::model::{KEYS_OF_EACH_SIZE, Model, is_raced};

pub(crate) const FLAG: &str = "--worker";
/// A journal page and its copy. A change may write one for its tombstones, one for its reservation and
/// one for its values, on each drive that it touches.
const JOURNAL_PAGE_BYTES: u64 = 8 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) directories: Vec<PathBuf>,
    pub(crate) capacity_bytes: u64,
    /// If set, the store has room for every change, so a value that is kept must hit.
    pub(crate) never_evicts: bool,
    pub(crate) model: PathBuf,
    pub(crate) slot: usize,
}

struct Worker<'a> {
    job: &'a Job,
    model: &'a Model,
    handle: Handle,
    /// Keys and versions that it has put as the owner, and has not flushed.
    unflushed: Vec<(u64, u64)>,
}

pub(crate) fn work(job: &Job) {
    let (model, handle) = (Model::map(&job.model), job.open());
    model.opened[job.slot].set(process::id().into());
    // A store that one process has to itself promises less.
    eventually("the store is shared", || model.opened.iter().all(|pid| pid.get() != 0));
    let mut worker = Worker { job, model, handle, unflushed: Vec::new() };
    while model.is_ending.get() == 0 {
        let interface = if fastrand::bool() { Interface::Plain } else { Interface::Paged };
        let keys = random_keys(interface);
        match fastrand::u8(..20) {
            _ if job.is_spent(model) => check(job, model, &worker.handle, &keys, interface),
            0..7 => worker.change(keys, Some(interface)),
            7..9 => worker.change(keys, None),
            9 => worker.flush(),
            _ => check(job, model, &worker.handle, &keys, interface),
        }
    }
    worker.flush();
    worker.handle.store.close().unwrap();
}

impl Job {
    pub(crate) fn open(&self) -> Handle {
        Handle::open(&self.directories, &Options::new(self.capacity_bytes))
    }

    /// Whether more changes could make a store evict that should not.
    pub(crate) fn is_spent(&self, model: &Model) -> bool {
        self.never_evicts && model.charged_bytes.get() > self.capacity_bytes / 4 * 3
    }
}

fn random_keys(interface: Interface) -> Vec<u64> {
    let random_size = || fastrand::usize(..SIZES.len());
    let paged_size = matches!(interface, Interface::Paged).then(random_size);
    let key =
        |_| handle::key(paged_size.unwrap_or_else(random_size), fastrand::u64(..KEYS_OF_EACH_SIZE));
    let mut keys = Vec::from_iter((0..fastrand::u8(1..7)).map(key));
    keys.sort_unstable();
    keys.dedup();
    keys
}

impl Worker<'_> {
    /// Puts the keys that no other process is changing or, with no interface, deletes them.
    fn change(&mut self, mut keys: Vec<u64>, interface: Option<Interface>) {
        let (model, pid) = (self.model, process::id());
        keys.retain(|&key| is_raced(key) || model.key(key).writer.replace_if(0, pid.into()));
        if keys.is_empty() {
            return;
        }
        let drives = self.job.directories.len().min(keys.len()) as u64;
        let blocks = |&key: &u64| (value_bytes(key) as u64).next_multiple_of(4096);
        model.charged_bytes.add(match interface {
            Some(_) => keys.iter().map(blocks).sum::<u64>() + 3 * drives * JOURNAL_PAGE_BYTES,
            None => drives * JOURNAL_PAGE_BYTES,
        });
        let kills = model.kills.get();
        let versions = Vec::from_iter(keys.iter().map(|&key| model.key(key).begun.add(1)));
        let results = match interface {
            Some(by) => self.handle.put(&keys, &self.handle.fill(&keys, &versions), by),
            None => vec![self.handle.delete(&keys); keys.len()],
        };
        // An owner stays one, so a process that is not the owner now was attached during the put.
        let is_owner = lock_holder(&self.job.directories) == Some(pid);
        for ((&key, version), result) in keys.iter().zip(versions).zip(results) {
            let state = model.key(key);
            if let Err(error) = result {
                assert!(matches!(error.code(), Code::NotReady | Code::Timeout), "{error}");
            } else if !is_raced(key) {
                model.kills_outlived.raise(kills);
                state.settled.raise(version);
                state.changed_after_kills.set(kills);
                state.changed_by_owner.set(is_owner.into());
                match interface {
                    Some(_) if is_owner => self.unflushed.push((key, version)),
                    Some(_) => state.kept.raise(version),
                    None => {}
                }
            }
            state.writer.replace_if(pid.into(), 0);
        }
    }

    fn flush(&mut self) {
        self.model.charged_bytes.add(self.job.directories.len() as u64 * JOURNAL_PAGE_BYTES);
        self.handle.store.flush().unwrap();
        self.unflushed.drain(..).for_each(|(key, version)| self.model.key(key).kept.raise(version));
    }
}

/// Gets the keys, and panics if one is wrong, stale or lost.
pub(crate) fn check(job: &Job, model: &Model, handle: &Handle, keys: &[u64], by: Interface) {
    let before = |&key: &u64| (model.key(key).settled.get(), model.key(key).kept.get());
    let before = Vec::from_iter(keys.iter().map(before));
    for ((&key, (settled, kept)), found) in keys.iter().zip(before).zip(handle.get(keys, by)) {
        let (state, mut found) = (model.key(key), found.unwrap());
        let describe = |version| {
            format!("after {} kills, version {version} of key {key} ({state:?})", model.kills.get())
        };
        let must_hit = || job.never_evicts && kept != 0 && state.begun.get() == kept;
        // Gets miss while no owner answers, and `statistics` waits for one.
        for tries in 0.. {
            if found.is_some() || !must_hit() {
                break;
            }
            let statistics = handle.store.statistics().unwrap();
            assert!(tries < 5, "{} is lost; {statistics:?}", describe(kept));
            found = handle.get(&[key], by).remove(0).unwrap();
            model.passing_misses.add(found.is_some().into());
        }
        if let Some(version) = found {
            assert!(version >= settled, "{} is stale", describe(version));
            assert!(version <= state.begun.get(), "nobody put {}", describe(version));
            state.settled.raise(if is_raced(key) { 0 } else { version });
        }
    }
    model.checks.add(keys.len() as u64);
}
