//! Creates an object's files, and opens them after checking that they belong together.

use std::sync::Arc;

use tutti_drives::stripe::{Geometry, Record, new_id};
use tutti_drives::{Caching, DrivePath, File, if_found, on_drive};
use tutti_sdk::{Code, Error, Result};

use crate::descriptor::{Descriptor, damaged};
use crate::drives::map_drives;
use crate::intent;
use crate::paths::ObjectPaths;

/// The bytes of drive 0's descriptor that are locked during a resize.
pub(crate) const RESIZE_LOCK: std::ops::Range<u64> = 0..1;

/// An object's open files, in drive order.
pub(crate) struct Shards {
    pub(crate) geometry: Geometry,
    pub(crate) data: Vec<Arc<File>>,
    /// Empty for *bare* shards, which Tutti C++ wrote without descriptors.
    pub(crate) descriptors: Vec<Arc<File>>,
    /// The object's size when it was opened.
    pub(crate) size: u64,
}

/// The geometry that the config and the URI call for.
pub(crate) struct Expected {
    pub(crate) unit_bytes: u64,
    pub(crate) rotation: Option<u64>,
    /// Whether the URI has the long form, which is the only way to reach bare shards.
    pub(crate) is_long: bool,
}

impl Expected {
    pub(crate) fn geometry(&self, paths: &ObjectPaths) -> Geometry {
        let rotation = self.rotation.unwrap_or(0);
        Geometry { unit_bytes: self.unit_bytes, shards: paths.devs.len() as u64, rotation }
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

    /// The error for a name that has no files, or that has only bare shards and is in the short form.
    pub(crate) fn not_found(&self, paths: &ObjectPaths, has_shards: bool) -> Error {
        Code::NotFound.error(match has_shards {
            true => format!(
                "its shards have no descriptors; add `?devs={}&unit={}&rot=R` with their rotation",
                paths.dev_strings().join(","),
                self.unit_bytes
            ),
            false => format!("there is no {}; check the name", paths.shard(0)),
        })
    }
}

impl Shards {
    /// Creates the files of a name that is locked and unused. A failure leaves no files.
    pub(crate) fn create(paths: &ObjectPaths, geometry: Geometry, size: u64) -> Result<Self> {
        let first = Descriptor {
            id: new_id()?,
            shard: 0,
            shards: paths.devs.len(),
            unit: geometry.unit_bytes,
            rotation: geometry.rotation,
            size,
            resizing: false,
        };
        let mut shards = Self { geometry, data: Vec::new(), descriptors: Vec::new(), size };
        let add = |drive| {
            let descriptor = first.for_shard(drive);
            // Drive 0's descriptor starts as the intent, so that a recovery deletes a partial object.
            let path = if drive == 0 { paths.intent(0) } else { paths.descriptor(drive) };
            let record = paths.drives.create_record(path)?;
            descriptor.store(&record)?;
            let bytes = geometry.shard_bytes(size);
            let data = paths.drives.files.create(paths.shard(drive), bytes, Caching::Direct)?;
            data.set_label(descriptor.label().as_bytes())?;
            shards.descriptors.push(record);
            shards.data.push(data);
            Ok(())
        };
        map_drives(paths.devs.len(), add)
            .and_then(|_| paths.drives.files.rename(&paths.intent(0), &paths.descriptor(0)))
            .inspect_err(|_| drop(intent::delete_partial_object(paths)))?;
        Ok(shards)
    }

    /// Opens an object's files. The caller holds the lock on its name.
    pub(crate) fn open(paths: &ObjectPaths, expected: &Expected) -> Result<Self> {
        let Some(first) = paths.drives.open_record(paths.descriptor(0)).map_err(on_drive(0))?
        else {
            return Self::open_bare(paths, expected);
        };
        Self::open_described(paths, expected).or_else(|error| {
            if error.code() != Code::DataLoss {
                return Err(error);
            }
            // A resize under way looks like damage, so wait for it and retry. A read-only file cannot
            // be locked, and is retried at once.
            let _lock = first.lock(RESIZE_LOCK).ok();
            Self::open_described(paths, expected)
        })
    }

    fn open_described(paths: &ObjectPaths, expected: &Expected) -> Result<Self> {
        let count = paths.devs.len();
        let read = |drive| {
            let file = paths.drives.open_record(paths.descriptor(drive))?;
            let file = file.ok_or_else(|| missing(&paths.descriptor(drive)))?;
            let descriptor = Descriptor::read(&file)?;
            descriptor.expect_position(&file, drive, count)?;
            Ok((file, descriptor))
        };
        let (descriptors, contents): (Vec<_>, Vec<_>) =
            map_drives(count, read)?.into_iter().unzip();
        let first = &contents[0];
        let (geometry, size) = (first.geometry(), first.size);
        expected.check(geometry)?;
        let open = |drive: usize| {
            contents[drive].expect_same_object(&descriptors[drive], first)?;
            open_shard(paths, &contents[drive], geometry.shard_bytes(size))
        };
        let (data, labels): (Vec<_>, Vec<_>) = map_drives(count, open)?.into_iter().unzip();
        if let Some(drive) = labels.iter().position(|&label| label == ShardLabel::Absent)
            && labels.contains(&ShardLabel::Present)
        {
            return Err(on_drive(drive)(Code::DataLoss.error(format!(
                "{} lacks the label that the other shards have, so it may be another shard; if it \
                 is the right one, set its attribute `user.tutti.label` to `{}`",
                paths.shard(drive),
                contents[drive].label()
            ))));
        }
        Ok(Self { geometry, data, descriptors, size })
    }

    /// Opens shards by the rules of Tutti C++, provided that no drive has a descriptor.
    fn open_bare(paths: &ObjectPaths, expected: &Expected) -> Result<Self> {
        let existing = paths.check_existing()?;
        let is_short = !expected.is_long;
        if existing.has_descriptors
            || existing.has_shards && is_short && paths.has_labelled_shard()?
        {
            return Err(on_drive(0)(missing(&paths.descriptor(0))));
        }
        if !(existing.has_shards && expected.is_long) {
            return Err(expected.not_found(paths, existing.has_shards));
        }
        let open = |drive| paths.drives.files.open(paths.shard(drive), Caching::Direct);
        let (data, geometry) = (map_drives(paths.devs.len(), open)?, expected.geometry(paths));
        let shortest = data.iter().map(|file| file.known_size()).min().unwrap_or(0);
        let size = geometry.size_of_whole_stripes(shortest);
        Ok(Self { geometry, data, descriptors: Vec::new(), size })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ShardLabel {
    Present,
    Absent,
    /// The filesystem has no extended attributes.
    Unsupported,
}

fn open_shard(
    paths: &ObjectPaths,
    descriptor: &Descriptor,
    bytes: u64,
) -> Result<(Arc<File>, ShardLabel)> {
    let path = || paths.shard(descriptor.shard);
    let file = if_found(paths.drives.files.open(path(), Caching::Direct))?
        .ok_or_else(|| missing(&path()))?;
    let label = match file.label()? {
        None => ShardLabel::Unsupported,
        Some(label) if label.is_empty() => ShardLabel::Absent,
        Some(label) if label == descriptor.label().as_bytes() => ShardLabel::Present,
        _ => return Err(damaged(format!("{} is another shard than its descriptor's", path()))),
    };
    match file.known_size() {
        found if found < bytes => {
            Err(damaged(format!("{} is short: it has {found} bytes of {bytes}", path())))
        }
        _ => Ok((file, label)),
    }
}

fn missing(path: &DrivePath) -> Error {
    damaged(format!("{path} is missing"))
}
