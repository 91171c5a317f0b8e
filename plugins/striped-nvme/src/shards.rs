//! Making an object's files, and opening them once they are seen to belong together.

use std::sync::Arc;

use tutti_drives::File;
use tutti_sdk::{Code, Error, Result};

use crate::descriptor::{Descriptor, damaged};
use crate::intent;
use crate::site::{Site, if_found};
use tutti_drives::on_drive;
use tutti_drives::stripe::Geometry;
use tutti_drives::stripe::{Record, new_id};

/// The bytes of the first descriptor that are locked during a resize.
pub(crate) const RESIZE_LOCK: std::ops::Range<u64> = 0..1;

pub(crate) struct Shards {
    pub(crate) geometry: Geometry,
    pub(crate) data: Vec<Arc<File>>,
    /// Empty for shards that have none.
    pub(crate) descriptors: Vec<Arc<File>>,
    /// When they were opened.
    pub(crate) size: u64,
}

/// What the config and the URI say of an object.
pub(crate) struct Expected {
    pub(crate) unit_bytes: u64,
    pub(crate) rotation: Option<u64>,
    pub(crate) is_long: bool,
}

impl Expected {
    pub(crate) fn geometry(&self, site: &Site) -> Geometry {
        let rotation = self.rotation.unwrap_or(0);
        Geometry { unit_bytes: self.unit_bytes, shards: site.count() as u64, rotation }
    }

    pub(crate) fn check(&self, found: Geometry) -> Result<()> {
        let Geometry { unit_bytes, rotation, .. } = found;
        let fault = match self.rotation {
            _ if unit_bytes != self.unit_bytes => format!(
                "the object has unit {unit_bytes}, but `stripe_unit` is {}; set it to {unit_bytes}",
                self.unit_bytes
            ),
            Some(rot) if rot != rotation => {
                format!("the object has rotation {rotation}, not {rot}; write `rot={rotation}`")
            }
            _ => return Ok(()),
        };
        Err(Code::InvalidArgument.error(fault))
    }

    /// The error for a name with no descriptors, and no shards that it may reach.
    pub(crate) fn not_found(&self, site: &Site, has_shards: bool) -> Error {
        Code::NotFound.error(match has_shards {
            true => format!(
                "its shards have no descriptors; add `?devs={}&unit={}&rot=R` with their rotation",
                site.spelt_devs().join(","),
                self.unit_bytes
            ),
            false => format!("there is no {}; check the name", site.shard(0)),
        })
    }
}

impl Shards {
    /// Makes the files at `site`, which is locked and has none. A failure leaves none.
    pub(crate) fn create(site: &Site, geometry: Geometry, size: u64) -> Result<Self> {
        let first = Descriptor {
            id: new_id()?,
            shard: 0,
            shards: site.count(),
            unit: geometry.unit_bytes,
            rotation: geometry.rotation,
            size,
            resizing: false,
        };
        let mut shards = Self { geometry, data: Vec::new(), descriptors: Vec::new(), size };
        let mut add = |descriptor: Descriptor| {
            let drive = descriptor.shard;
            // Until it moves to its own place, the first descriptor marks the object as half made.
            let place = if drive == 0 { site.intent(0) } else { site.descriptor(drive) };
            let record = site.create_record(place)?;
            descriptor.store(&record)?;
            let data = site.files().create(site.shard(drive), geometry.shard_bytes(size))?;
            data.set_label(descriptor.label().as_bytes())?;
            shards.descriptors.push(record);
            shards.data.push(data);
            Ok(())
        };
        (0..site.count())
            .try_for_each(|drive| add(first.for_shard(drive)).map_err(on_drive(drive)))
            .and_then(|()| site.files().rename(&site.intent(0), &site.descriptor(0)))
            .inspect_err(|_| drop(intent::discard_object(site)))?;
        Ok(shards)
    }

    /// Opens the files at `site`, whose name is not changing.
    pub(crate) fn open(site: &Site, expected: &Expected) -> Result<Self> {
        let Some(first) = site.open_record(site.descriptor(0)).map_err(on_drive(0))? else {
            return Self::open_bare(site, expected);
        };
        Self::open_described(site, expected).or_else(|error| {
            if error.code() != Code::DataLoss {
                return Err(error);
            }
            // A resize under way looks like damage. A read-only file cannot be locked against one.
            let _lock = first.lock(RESIZE_LOCK).ok();
            Self::open_described(site, expected)
        })
    }

    fn open_described(site: &Site, expected: &Expected) -> Result<Self> {
        let read = |drive| {
            let file = site.open_record(site.descriptor(drive))?;
            let file = file.ok_or_else(|| missing(&site.descriptor(drive)))?;
            let descriptor = Descriptor::read(&file)?;
            descriptor.expect_position(&file, drive, site.count())?;
            Ok((file, descriptor))
        };
        let found = (0..site.count()).map(|drive| read(drive).map_err(on_drive(drive)));
        let (descriptors, contents): (Vec<_>, Vec<_>) = found.collect::<Result<_>>()?;
        let first = &contents[0];
        let (geometry, size) = (first.geometry(), first.size);
        expected.check(geometry)?;
        let open = |drive: usize| {
            contents[drive].expect_like(&descriptors[drive], first)?;
            open_shard(site, &contents[drive], geometry.shard_bytes(size))
        };
        let data = (0..site.count()).map(|drive| open(drive).map_err(on_drive(drive)));
        let (data, labels): (Vec<_>, Vec<_>) = data.collect::<Result<_>>()?;
        if let Some(drive) = labels.iter().position(|&label| label == Label::Absent)
            && labels.contains(&Label::Present)
        {
            return Err(on_drive(drive)(Code::DataLoss.error(format!(
                "{} lacks the label that the other shards have, so it may be another shard; if it \
                 is the right one, set its attribute `user.tutti.label` to `{}`",
                site.shard(drive),
                contents[drive].label()
            ))));
        }
        Ok(Self { geometry, data, descriptors, size })
    }

    /// By the rules of Tutti C++, if no drive has a descriptor.
    fn open_bare(site: &Site, expected: &Expected) -> Result<Self> {
        let survey = site.survey()?;
        let is_short = !expected.is_long;
        if survey.has_descriptors || survey.has_shards && is_short && site.has_labelled_shard()? {
            return Err(on_drive(0)(missing(&site.descriptor(0))));
        }
        if !(survey.has_shards && expected.is_long) {
            return Err(expected.not_found(site, survey.has_shards));
        }
        let open = |drive| site.files().open(site.shard(drive)).map_err(on_drive(drive));
        let data: Vec<_> = (0..site.count()).map(open).collect::<Result<_>>()?;
        let geometry = expected.geometry(site);
        let shortest = data.iter().map(|file| file.known_size()).min().unwrap_or(0);
        Ok(Self {
            geometry,
            data,
            descriptors: Vec::new(),
            size: geometry.size_of_whole_stripes(shortest),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Present,
    Absent,
    /// The filesystem has none.
    Impossible,
}

fn open_shard(site: &Site, descriptor: &Descriptor, bytes: u64) -> Result<(Arc<File>, Label)> {
    let place = || site.shard(descriptor.shard);
    let file = if_found(site.files().open(place()))?.ok_or_else(|| missing(&place()))?;
    let label = match file.label()? {
        None => Label::Impossible,
        Some(label) if label.is_empty() => Label::Absent,
        Some(label) if label == descriptor.label().as_bytes() => Label::Present,
        _ => return Err(damaged(format!("{} is another shard than its descriptor's", place()))),
    };
    match file.known_size() {
        found if found < bytes => {
            Err(damaged(format!("{} is short: it has {found} bytes of {bytes}", place())))
        }
        _ => Ok((file, label)),
    }
}

fn missing(place: &tutti_drives::DrivePath) -> Error {
    damaged(format!("{place} is missing"))
}
