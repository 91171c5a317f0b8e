//! The paths of one object's files on every drive.

use serde::{Deserialize, Serialize};
use tutti_drives::DrivePath;
use tutti_drives::stripe::Record;
use tutti_sdk::{Code, Result};

use crate::descriptor::Descriptor;
use crate::drives::{Drives, map_drives};
use crate::layout::{
    DESCRIPTOR_SUFFIX, FOLDER, INTENT_SUFFIX, LOCK_FILE, SHARD_SUFFIX, is_reserved,
};

#[derive(Clone)]
pub(crate) struct ObjectPaths<'a> {
    pub(crate) drives: &'a Drives,
    /// Normalized, with no empty or `.` component.
    pub(crate) name: String,
    /// On each drive, the directory whose `striped` folder holds the object.
    pub(crate) devs: Vec<DrivePath>,
}

/// How a stored intent refers to an object.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ObjectRef {
    name: String,
    /// `None` if they are the devs in which the intent is stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    devs: Option<Vec<String>>,
}

/// Which of an object's files exist on at least one drive.
pub(crate) struct Existing {
    pub(crate) has_descriptors: bool,
    pub(crate) has_shards: bool,
}

impl<'a> ObjectPaths<'a> {
    /// Validates and normalizes `name`.
    pub(crate) fn new(drives: &'a Drives, name: &str, devs: Vec<DrivePath>) -> Result<Self> {
        let refuse = |fault: &str| Err(Code::InvalidArgument.error(fault));
        let (folders, last) = name.rsplit_once('/').unwrap_or(("", name));
        if matches!(last, "" | ".") {
            return refuse("the name is empty or a directory's; end it with a file name");
        }
        if name.contains('\0') {
            return refuse("the name has a NUL character; remove it");
        }
        if name.split('/').any(|part| part == "..") {
            return refuse("`..` could lead outside the granted drives; write the name without it");
        }
        let mut parts: Vec<_> = folders.split('/').filter(|s| !matches!(*s, "" | ".")).collect();
        if let Some(part) = parts.iter().find(|part| is_reserved(part)) {
            return refuse(&format!("`{part}` is named like an object's files; rename the folder"));
        }
        parts.push(last);
        Ok(Self { drives, name: parts.join("/"), devs })
    }

    fn file(&self, drive: usize, suffix: impl std::fmt::Display) -> DrivePath {
        self.devs[drive].join(&format!("{FOLDER}/{}{suffix}", self.name))
    }

    pub(crate) fn shard(&self, drive: usize) -> DrivePath {
        self.file(drive, format_args!("{SHARD_SUFFIX}{drive}"))
    }

    pub(crate) fn descriptor(&self, drive: usize) -> DrivePath {
        self.file(drive, DESCRIPTOR_SUFFIX)
    }

    pub(crate) fn intent(&self, drive: usize) -> DrivePath {
        self.file(drive, INTENT_SUFFIX)
    }

    /// The lock file, and this name's slot in it.
    pub(crate) fn lock_slot(&self) -> (DrivePath, u32) {
        (self.devs[0].join(LOCK_FILE), crc_fast::crc32_iscsi(self.name.as_bytes()))
    }

    pub(crate) fn dev_strings(&self) -> Vec<String> {
        self.devs.iter().map(DrivePath::to_string).collect()
    }

    /// A reference for an intent that is stored beside both this object and `other`. It has absolute
    /// paths only if their devs differ, as the drives may be mounted elsewhere when it is read.
    pub(crate) fn to_ref(&self, other: &Self) -> ObjectRef {
        let devs = (self.devs != other.devs).then(|| self.dev_strings());
        ObjectRef { name: self.name.clone(), devs }
    }

    /// Resolves a reference from an intent that was found beside this object.
    pub(crate) fn resolve_ref(&self, ObjectRef { name, devs }: &ObjectRef) -> Result<Self> {
        let devs =
            devs.as_ref().map_or_else(|| Ok(self.devs.clone()), |devs| self.drives.devs(devs));
        Self::new(self.drives, name, devs?)
    }

    /// Whether the object is in the directories that the drives' labels cover.
    pub(crate) fn is_in_default_devs(&self) -> bool {
        self.drives.default_devs().is_ok_and(|devs| devs == self.devs)
    }

    /// Whether any shard has a label, which shows that the object was made with descriptors.
    pub(crate) fn has_labelled_shard(&self) -> Result<bool> {
        for drive in 0..self.devs.len() {
            let Some(file) = self.drives.open_record(self.shard(drive))? else { continue };
            if file.label()?.is_some_and(|label| !label.is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Finds what is stored under this name, whole or not. Fails if this runtime must not change it:
    /// its format is unknown, or the drives are not those that it was made on.
    pub(crate) fn check_existing(&self) -> Result<Existing> {
        let mut existing = Existing { has_descriptors: false, has_shards: false };
        map_drives(self.devs.len(), |drive| {
            existing.has_shards |= self.shard(drive).exists()?;
            let Some(file) = self.drives.open_record(self.descriptor(drive))? else {
                return Ok(());
            };
            existing.has_descriptors = true;
            let found = Descriptor::load(&file)?;
            found.map_or(Ok(()), |found| found.expect_position(&file, drive, self.devs.len()))
        })?;
        Ok(existing)
    }
}
