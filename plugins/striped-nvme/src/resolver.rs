//! The `striped-file` resolver.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tutti_drives::{DrivePath, ResolverView};
use tutti_sdk::config::Empty;
use tutti_sdk::{
    BackendContext, Capability, Code, Entry, Parcel, Resolved, Resolver, ResolverFactory, Result,
    file_footprint,
};

use crate::descriptor::Descriptor;
use crate::name::{self, Name};
use crate::object::{Object, Registry};
use crate::shards::{Expected, Shards};
use crate::site::{Drives, Site};
use crate::{StripedLocalNvme, intent};
use tutti_drives::on_drive;
use tutti_drives::stripe::Geometry;
use tutti_drives::stripe::Record;

/// After this a listing takes a name as it is, in mid-change.
const LISTING_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

pub(crate) struct StripedFiles {
    drives: Drives,
    unit_bytes: u64,
    /// It starts anywhere, so that short-lived programs spread their objects too.
    next_rotation: AtomicU64,
    registry: Arc<Registry>,
}

impl ResolverFactory for StripedFiles {
    const TYPE: &'static str = "striped-file";
    type Config = Empty;

    fn build(_: Empty, view: Parcel, backend: &BackendContext) -> Result<Self> {
        Ok(Self {
            unit_bytes: backend.config::<StripedLocalNvme>()?.stripe_unit.0,
            drives: Drives::open(&view.decode::<ResolverView>()?)?,
            next_rotation: AtomicU64::new(tutti_os::random()?),
            registry: Arc::default(),
        })
    }
}

impl StripedFiles {
    /// Compares what the long form adds to a name with this backend.
    fn parse<'a>(&self, text: &'a str) -> Result<(&'a str, Vec<DrivePath>, Expected)> {
        let (Name { path, query }, unit_bytes) = (Name::parse(text)?, self.unit_bytes);
        let devs = self.drives.devs(query.as_ref().map(|query| &query.devs[..]))?;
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

    fn site(&self, text: &str) -> Result<(Site<'_>, Expected)> {
        let (path, devs, expected) = self.parse(text)?;
        Ok((self.drives.site(path, devs)?, expected))
    }

    fn resolved(&self, site: &Site, shards: Shards, is_new: bool) -> Resolved {
        let rotation = shards.geometry.rotation;
        let resolved = Resolved::new(Parcel::private(Object::new(shards, &self.registry, is_new)));
        match name::long(&site.name, &site.spelt_devs(), self.unit_bytes, rotation) {
            Some(long) => resolved.with_long_name(long),
            None => resolved,
        }
    }

    /// The names under `prefix` that have a file on any drive, as the others may have been emptied.
    fn candidates(&self, prefix: &str, devs: &[DrivePath]) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for (drive, dev) in devs.iter().enumerate() {
            let files = self.drives.list(drive, dev, prefix).map_err(on_drive(drive))?;
            names.extend(files.into_iter().map(|file| file.0).filter(|name| !name.contains('?')));
        }
        Ok(names)
    }
}

/// The size and rotation of the object at `site`, which are 0 and unknown if it is too damaged.
fn glance(site: &Site) -> Result<Option<(u64, Option<u64>)>> {
    let mut seen = Ok(None);
    for drive in 0..site.count() {
        let Some(file) = site.open_record(site.descriptor(drive))? else { continue };
        match Descriptor::load(&file) {
            Ok(Some(descriptor)) => return Ok(Some((descriptor.size, Some(descriptor.rotation)))),
            Ok(None) => seen = Ok(Some((0, None))),
            Err(error) => seen = Err(error),
        }
    }
    match seen {
        Ok(None) if site.has_labelled_shard()? => Ok(Some((0, None))),
        seen => seen,
    }
}

impl Resolver for StripedFiles {
    fn capabilities(&self) -> &[Capability] {
        &[Capability::CREATE, Capability::RENAME, Capability::LIST]
    }

    fn footprint(&self, size: u64) -> u64 {
        let shards = self.drives.directories.len() as u64;
        let geometry = Geometry { unit_bytes: self.unit_bytes, shards, rotation: 0 };
        let descriptor = file_footprint(1);
        file_footprint(geometry.shard_bytes(size)).saturating_add(descriptor).saturating_mul(shards)
    }

    fn resolve(&self, name: &str) -> Result<Resolved> {
        let (site, expected) = self.site(name)?;
        let open = || {
            intent::steadily(&site, tutti_os::lock::LOCK_TIMEOUT, || Shards::open(&site, &expected))
        };
        let shards = open().or_else(|error| match error.code() {
            // A caller may delete what is lost, so a drive that is only away must not look like it.
            Code::DataLoss => {
                self.drives.reopen_deleted()?;
                self.drives.expect_none_away(&site.devs).and_then(|()| open())
            }
            Code::NotFound if self.drives.reopen_deleted()? => open(),
            Code::NotFound if !self.drives.were_all_seen.load(Relaxed) => {
                self.drives.expect_none_away(&site.devs).and(Err(error))
            }
            _ => Err(error),
        })?;
        if !self.drives.were_all_seen.load(Relaxed) && site.is_in_own_devs() {
            self.drives.note_whole_object();
        }
        Ok(self.resolved(&site, shards, false))
    }

    fn create(&self, name: &str, size: u64) -> Result<Resolved> {
        let (site, expected) = self.site(name)?;
        self.drives.prepare_change(&site.devs)?;
        let _lock = intent::lock(&[&site])?;
        let survey = site.survey()?;
        if survey.has_descriptors || survey.has_shards {
            return Err(Code::AlreadyExists
                .error("the name is taken; remove the object first or choose another name"));
        }
        let mut geometry = expected.geometry(&site);
        if !expected.is_long {
            geometry.rotation = self.next_rotation.fetch_add(1, Relaxed) % geometry.shards;
        }
        Ok(self.resolved(&site, Shards::create(&site, geometry, size)?, true))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let (site, expected) = self.site(name)?;
        self.drives.prepare_change(&site.devs)?;
        let _lock = intent::lock(&[&site])?;
        let survey = site.survey()?;
        let is_reached = survey.has_descriptors
            || survey.has_shards && (expected.is_long || site.has_labelled_shard()?);
        if !is_reached {
            return Err(expected.not_found(&site, survey.has_shards));
        }
        intent::remove(&site, survey.has_descriptors)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let ((from, expected), (to, wanted)) = (self.site(from)?, self.site(to)?);
        self.drives.prepare_change(&from.devs)?;
        let _lock = intent::lock(&[&from, &to])?;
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
        // This fails if what is there must not be replaced from here.
        to.survey()?;
        intent::rename(&from, &to, described)
    }

    fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let (path, devs, expected) = self.parse(prefix)?;
        self.drives.reopen_deleted()?;
        let mut entries = Vec::new();
        for name in self.candidates(path, &devs)? {
            let Ok(site) = self.drives.site(&name, devs.clone()) else { continue };
            // One object in trouble hides no other.
            let seen = match intent::steadily(&site, LISTING_PATIENCE, || glance(&site)) {
                Err(error) if error.code() == Code::Busy => glance(&site),
                Err(error) if error.code() == Code::NotFound => Ok(None),
                seen => seen,
            };
            let seen = seen.unwrap_or_else(|error| {
                tracing::warn!("`{name}` has no size: {error}");
                Some((0, None))
            });
            let Some((size, rotation)) = seen else { continue };
            let long = || {
                name::long(&name, &site.spelt_devs(), self.unit_bytes, rotation.unwrap_or_default())
            };
            let spelt = if expected.is_long { long() } else { Some(name.clone()) };
            entries.extend(spelt.map(|spelt| Entry::new(spelt, size)));
        }
        Ok(entries)
    }
}
