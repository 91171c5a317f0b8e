//! The `striped-local-nvme` contract and its `striped-file` resolver.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_drives::stripe::{self, Geometry, Record};
use tutti_drives::{DRIVES_MAX, DrivePath, on_drive};
use tutti_os::lock::LOCK_TIMEOUT;
use tutti_sdk::config::{ByteSize, Check, Empty};
use tutti_sdk::{
    BackendContext, Capability, Code, Contract, Entry, Parcel, Resolved, Resolver, ResolverFactory,
    Result, file_footprint,
};

use crate::descriptor::Descriptor;
use crate::drives::Drives;
use crate::intent::{self, with_name_lock};
use crate::layout::list_files;
use crate::object::{OpenObjects, StripedObject};
use crate::paths::ObjectPaths;
use crate::shards::{Expected, Shards};
use crate::uri::{self, long_name};

/// How long a listing waits for a name's lock before it reads the name without it.
const LIST_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    stripe_unit: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self { stripe_unit: stripe::UNIT_DEFAULT }
    }
}

pub(crate) struct StripedLocalNvme;

impl Contract for StripedLocalNvme {
    const NAME: &'static str = "striped-local-nvme";
    const RESOURCE: &'static str = "nvme";
    const SLICES: RangeInclusive<u32> = 2..=DRIVES_MAX;
    const RESOLVER: &'static str = "striped-file";
    const SCHEME: &'static str = "striped";
    const DATAPATH: &'static str = "striped-local-nvme";
    type Config = Config;

    fn check(config: &mut Config, check: &mut Check) -> Result<()> {
        stripe::check_unit(config.stripe_unit, check)
    }
}

pub(crate) struct StripedResolver {
    drives: Drives,
    unit_bytes: u64,
    /// Starts at random, so that short-lived programs also spread small objects over the drives.
    next_rotation: AtomicU64,
    open_objects: Arc<OpenObjects>,
}

impl ResolverFactory for StripedResolver {
    const TYPE: &'static str = "striped-file";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, backend: &BackendContext) -> Result<Self> {
        Ok(Self {
            unit_bytes: backend.config::<StripedLocalNvme>()?.stripe_unit.0,
            drives: Drives::open(&view.decode()?)?,
            next_rotation: AtomicU64::new(tutti_os::random()?),
            open_objects: Arc::default(),
        })
    }
}

impl StripedResolver {
    /// Splits a name into its path, devs and geometry, and checks those against this backend.
    fn parse<'a>(&self, text: &'a str) -> Result<(&'a str, Vec<DrivePath>, Expected)> {
        let ((path, query), unit_bytes) = (uri::parse(text)?, self.unit_bytes);
        let devs = match &query {
            Some(query) => self.drives.devs(&query.devs)?,
            None => self.drives.default_devs()?,
        };
        if let Some(query) = query.as_ref().filter(|query| query.unit_bytes != unit_bytes) {
            return Err(Code::InvalidArgument.error(format!(
                "`unit` is {}, but the backend's `stripe_unit` is {unit_bytes}; make them equal",
                query.unit_bytes
            )));
        }
        let rotation = query.as_ref().and_then(|query| query.rotation);
        let rotation = rotation.map(|rotation| u64::from(rotation) % devs.len() as u64);
        Ok((path, devs, Expected { unit_bytes, rotation, is_long: query.is_some() }))
    }

    fn locate(&self, text: &str) -> Result<(ObjectPaths<'_>, Expected)> {
        let (path, devs, expected) = self.parse(text)?;
        Ok((ObjectPaths::new(&self.drives, path, devs)?, expected))
    }

    fn resolved(&self, paths: &ObjectPaths, shards: Shards, is_new: bool) -> Resolved {
        let rotation = shards.geometry.rotation;
        let resolved =
            Resolved::new(Parcel::private(StripedObject::new(shards, &self.open_objects, is_new)));
        match long_name(&paths.name, &paths.dev_strings(), self.unit_bytes, rotation) {
            Some(long) => resolved.with_long_name(long),
            None => resolved,
        }
    }
}

/// What a listing shows of an object: `None` if there is none, and zeros if no descriptor is intact.
fn size_and_rotation(paths: &ObjectPaths) -> Result<Option<(u64, u64)>> {
    let mut found = Ok(None);
    for drive in 0..paths.devs.len() {
        let Some(file) = paths.drives.open_record(paths.descriptor(drive))? else { continue };
        match Descriptor::load(&file) {
            Ok(Some(descriptor)) => return Ok(Some((descriptor.size, descriptor.rotation))),
            Ok(None) => found = Ok(Some((0, 0))),
            Err(error) => found = Err(error),
        }
    }
    match found {
        Ok(None) if paths.has_labelled_shard()? => Ok(Some((0, 0))),
        found => found,
    }
}

impl Resolver for StripedResolver {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::RENAME, Capability::LIST]
    }

    fn footprint(&self, size: u64) -> u64 {
        let shards = self.drives.count() as u64;
        let geometry = Geometry { unit_bytes: self.unit_bytes, shards, rotation: 0 };
        let descriptor = file_footprint(1);
        file_footprint(geometry.shard_bytes(size)).saturating_add(descriptor).saturating_mul(shards)
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        let (paths, expected) = self.locate(name)?;
        let open = || with_name_lock(&paths, LOCK_TIMEOUT, || Shards::open(&paths, &expected));
        let shards = open().or_else(|error| match error.code() {
            // Callers may delete a lost object, so an unmounted drive must not give `DataLoss`.
            Code::DataLoss => {
                self.drives.reopen_deleted()?;
                self.drives.verify(&paths.devs).and_then(|_| open())
            }
            Code::NotFound if self.drives.reopen_deleted()? => open(),
            Code::NotFound if !self.drives.is_verified.load(Relaxed) => {
                self.drives.verify(&paths.devs).and(Err(error))
            }
            _ => Err(error),
        })?;
        if !self.drives.is_verified.load(Relaxed) && paths.is_in_default_devs() {
            self.drives.note_whole_object();
        }
        Ok(self.resolved(&paths, shards, false))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        let (paths, expected) = self.locate(name)?;
        let _lock = intent::begin_change(&[&paths])?;
        let existing = paths.check_existing()?;
        if existing.has_descriptors || existing.has_shards {
            return Err(Code::AlreadyExists
                .error("the name is taken; remove the object first or choose another name"));
        }
        let mut geometry = expected.geometry(&paths);
        if !expected.is_long {
            geometry.rotation = self.next_rotation.fetch_add(1, Relaxed) % geometry.shards;
        }
        Ok(self.resolved(&paths, Shards::create(&paths, geometry, size)?, true))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let (paths, expected) = self.locate(name)?;
        let _lock = intent::begin_change(&[&paths])?;
        let existing = paths.check_existing()?;
        let is_removable = existing.has_descriptors
            || existing.has_shards && (expected.is_long || paths.has_labelled_shard()?);
        if !is_removable {
            return Err(expected.not_found(&paths, existing.has_shards));
        }
        intent::remove(&paths, existing.has_descriptors)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let ((from, expected), (to, wanted)) = (self.locate(from)?, self.locate(to)?);
        let _lock = intent::begin_change(&[&from, &to])?;
        let shards = Shards::open(&from, &expected)?;
        let described = !shards.descriptors.is_empty();
        if !described && !wanted.is_long {
            return Err(Code::InvalidArgument.error(
                "shards with no descriptors have only long names; write the new one in that form",
            ));
        }
        wanted.check(shards.geometry)?;
        if from.name == to.name && from.devs == to.devs {
            return Ok(());
        }
        // Never replace an object of an unknown format, or one that was made on other drives.
        to.check_existing()?;
        intent::rename(&from, &to, described)
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let (path, devs, expected) = self.parse(prefix)?;
        self.drives.reopen_deleted()?;
        // Take names from every drive, as any of them may have been emptied.
        let mut names = BTreeSet::new();
        for (drive, (directory, dev)) in self.drives.directories.iter().zip(&devs).enumerate() {
            let files = list_files(directory, dev, path).map_err(on_drive(drive))?;
            names.extend(files.into_iter().map(|file| file.0).filter(|name| !name.contains('?')));
        }
        let mut entries = Vec::new();
        for name in names {
            let Ok(paths) = ObjectPaths::new(&self.drives, &name, devs.clone()) else { continue };
            let read = || size_and_rotation(&paths);
            let found = match with_name_lock(&paths, LIST_LOCK_TIMEOUT, read) {
                Err(error) if error.code() == Code::Busy => read(),
                Err(error) if error.code() == Code::NotFound => Ok(None),
                found => found,
            };
            // An unreadable object is listed with size 0, so that it does not hide the others.
            let found = found.unwrap_or_else(|error| {
                tracing::warn!("`{name}` has no size: {error}");
                Some((0, 0))
            });
            let Some((size, rotation)) = found else { continue };
            let listed = match expected.is_long {
                true => long_name(&name, &paths.dev_strings(), self.unit_bytes, rotation),
                false => Some(name),
            };
            entries.extend(listed.map(|name| Entry::new(name, size)));
        }
        Ok(entries)
    }
}
