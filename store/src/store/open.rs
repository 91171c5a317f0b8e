//! Opening a store: its lock, its label, its index and its threads.

use std::process;
use std::sync::{Arc, Condvar, Mutex};

use tutti::{ByteSize, Code, Error, Result};

use super::{Running, Store};
use crate::finisher::Finisher;
use crate::format::label::LABEL_BYTES;
use crate::label::{self, LabelFile};
use crate::lock::Lock;
use crate::paged::Pools;
use crate::protocol::{Link, Owner};
use crate::recover::{self, Recovered};
use crate::shared::{Shared, State, spawn};
use crate::site::Site;
use crate::space::Filesystems;
use crate::write::{Budget, Writer};
use crate::{Options, Statistics};

/// Who else may use the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Alone,
    /// Other processes attach to this one. If it is read-only it takes no lock, as they do not.
    Shared,
}

impl Store {
    pub(crate) fn open_at(site: Site, options: &Options, mode: Mode) -> Result<Self> {
        let (drives, is_read_only) = (Filesystems::of(&site.directories), options.is_read_only);
        let given_bytes = options.capacity_bytes.filter(|_| !is_read_only);
        // What cannot work is refused before the lock or the label is made.
        match given_bytes {
            Some(bytes) => drop(Budget::new(bytes, site.space.clone(), drives)?),
            None => drop(site.open_unless_lost(&site.label_uri())?.ok_or_else(|| absent(&site))?),
        }
        let (lock, label) = lock_and_read_label(&site, options, mode, given_bytes.is_some())?;
        let salt = u32::from_le_bytes(label::random()?) | 1;
        let Recovered { mut index, next_segment, useless } =
            recover::index(&site, &label.label, salt)?;
        if let Some(head) = index.head().filter(|_| mode == Mode::Shared) {
            // A process that was attached to the last owner may still write where it had reserved.
            head.data_end = head.object.bytes;
        }
        let numbers: Vec<_> = index.segments.iter().map(|(_, it)| it.object.number).collect();
        let sizes = index.segments.iter().map(|(_, segment)| segment.object.bytes);
        let costs = sizes.chain([LABEL_BYTES]).map(|bytes| site.space.cost(bytes));
        let used_bytes = costs.fold(0, u64::saturating_add);
        let known_bytes = given_bytes.or(label.label.capacity_bytes);
        let least = used_bytes.max(Budget::capacity_bytes_min(&site.space));
        let capacity_bytes = given_bytes.unwrap_or(known_bytes.unwrap_or(0).max(least));
        let budget = Budget::new(capacity_bytes, site.space.clone(), drives)?;

        let counts = Statistics { capacity_bytes, used_bytes, ..Statistics::default() };
        let state = Mutex::new(State { index, counts, ..State::default() });
        let (finisher, finisher_thread) = Finisher::start()?;
        let (id, work, progress) = (label.label.id, Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { site, id, is_read_only, finisher, state, work, progress });
        let (site, lock) = (&shared.site, Arc::new(Mutex::new(lock)));
        let writer = (!is_read_only).then(|| {
            useless.into_iter().try_for_each(|number| site.remove_segment(number))?;
            site.tighten_modes(&options.name, &numbers);
            let (files, opened) = ((lock.clone(), label), (salt, known_bytes));
            let writer = Writer::new(shared.clone(), budget.clone(), files, next_segment, opened)?;
            warn_of_capacity(&shared, known_bytes.is_some(), drives);
            spawn("tutti-store", move || writer.run())
        });
        let running =
            Running { writer: writer.transpose()?, finisher: finisher_thread, _lock: lock };
        let link = Link::here(Owner { shared: shared.clone(), budget: budget.clone() });
        Ok(Self {
            pools: Pools::new(site.clone(), link.into()),
            shared,
            options: options.clone(),
            prefix: id.prefix(&options.namespace),
            budget,
            process: process::id(),
            running: Mutex::new(Some(running)),
        })
    }
}

fn lock_and_read_label(
    site: &Site,
    options: &Options,
    mode: Mode,
    may_create: bool,
) -> Result<(Lock, LabelFile)> {
    let (is_writer, in_context) = (!options.is_read_only, |error: Error| error.context(&site.stem));
    let mut lock = match is_writer || mode == Mode::Alone {
        true => Lock::take(site, &options.name, is_writer).map_err(in_context)?,
        false => Lock::default(),
    };
    let label = match LabelFile::open(site)? {
        Some(label) => label,
        None if may_create => LabelFile::create(site)?,
        None => return Err(absent(site)),
    };
    lock.take_by_id(label.label.id, is_writer).map_err(in_context)?;
    Ok((lock, label))
}

fn absent(site: &Site) -> Error {
    let place = site.directories.first().map(|path| format!(" in {}", path.display()));
    Code::NotFound.error(format!(
        "there is no store {}{}; check its location and `name`, or create it by giving a capacity \
         and no `read_only`",
        site.stem,
        place.unwrap_or_default()
    ))
}

fn warn_of_capacity(shared: &Shared, is_known: bool, drives: Option<Filesystems>) {
    let Statistics { capacity_bytes, used_bytes, .. } = shared.state().counts;
    let (stem, capacity) = (&shared.site.stem, ByteSize(capacity_bytes));
    let missing_bytes = capacity_bytes.saturating_sub(used_bytes);
    if !is_known {
        tracing::warn!(
            "{stem}: the store has no capacity on record, so it stays at {capacity}; open it once \
             with a capacity"
        );
    } else if let Some(drives) = drives.filter(|drives| drives.free_bytes < missing_bytes) {
        tracing::warn!(
            "{stem}: the capacity is {capacity}, and the drives have only {} free, so the store \
             will fill them; lower the capacity, or make room",
            ByteSize(drives.free_bytes)
        );
    }
}
