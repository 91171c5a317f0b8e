//! The files that one name stands for on each drive.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};
use tutti_drives::{Caching, Directory, DrivePath, File, Files, ResolverView};
use tutti_sdk::{Code, Result};

use crate::descriptor::Descriptor;
use tutti_drives::on_drive;
use tutti_drives::stripe::Record;

pub(crate) const FOLDER: &str = "striped";
const DESCRIPTOR: &str = ".stripe";
const INTENT: &str = ".intent";
const SHARD: &str = ".shard";
pub(crate) const LOCKS: &str = "striped/.lock";

/// The granted drives, in shard order.
pub(crate) struct Drives {
    pub(crate) directories: Vec<Directory>,
    pub(crate) files: Arc<Files>,
    /// Every open directory has been seen to be its drive, so one that is empty now was emptied.
    pub(crate) were_all_seen: AtomicBool,
}

/// What a file is to its object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Shard(usize),
    Descriptor,
    Intent,
}

impl Role {
    /// The name of the object that the file at `path` is of, and its role.
    fn of(path: &str) -> Option<(&str, Self)> {
        let (name, suffix) = path.split_at(path.rfind('.')?);
        let role = match suffix {
            DESCRIPTOR => Self::Descriptor,
            INTENT => Self::Intent,
            _ => Self::Shard(suffix.strip_prefix(SHARD)?.parse().ok()?),
        };
        Some((name, role))
    }
}

/// Where drive 0's intent is, given where shard 0 is.
pub(crate) fn intent_beside(shard: &DrivePath) -> DrivePath {
    shard.with_extension(&INTENT[1..])
}

/// An object's name, and the directory on each drive that holds its `striped` folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) name: String,
    /// Left out where the context gives them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) devs: Option<Vec<String>>,
}

#[derive(Clone)]
pub(crate) struct Site<'a> {
    pub(crate) drives: &'a Drives,
    /// Plain steps, joined by single slashes.
    pub(crate) name: String,
    pub(crate) devs: Vec<DrivePath>,
}

impl Drives {
    pub(crate) fn open(view: &ResolverView) -> Result<Self> {
        let files = Files::new();
        let open = |(drive, slice)| Directory::open_for(slice, &files).map_err(on_drive(drive));
        let directories = view.slices.iter().enumerate().map(open).collect::<Result<_>>()?;
        let this = Self { directories, files, were_all_seen: false.into() };
        this.own_devs()?.iter().for_each(|dev| dev.join(FOLDER).tighten_folder());
        Ok(this)
    }

    /// The directories where short names start.
    pub(crate) fn own_devs(&self) -> Result<Vec<DrivePath>> {
        self.devs(None::<&[&str]>)
    }

    /// The files in one drive's `dev` of the objects whose names start with `prefix`.
    pub(crate) fn list(
        &self,
        drive: usize,
        dev: &DrivePath,
        prefix: &str,
    ) -> Result<Vec<(String, Role)>> {
        let folder = format!("{dev}/{FOLDER}/");
        let files = self.directories[drive].list(&format!("{folder}{prefix}"))?;
        let roles = files.iter().filter_map(|file| Role::of(&file.name[folder.len()..]));
        let wanted = roles.filter(|(name, _)| name.starts_with(prefix));
        Ok(wanted.map(|(name, role)| (name.into(), role)).collect())
    }

    /// The directories that `devs` names, or those where short names start.
    pub(crate) fn devs(&self, devs: Option<&[impl AsRef<str>]>) -> Result<Vec<DrivePath>> {
        let count = self.directories.len();
        if let Some(devs) = devs.filter(|devs| devs.len() != count) {
            return Err(Code::InvalidArgument.error(format!(
                "`devs` has {} directories, but the backend has {count} drives; give one on each, \
                 in order",
                devs.len()
            )));
        }
        let folder = |(drive, directory): (usize, &Directory)| {
            directory.folder(devs.map_or("", |devs| devs[drive].as_ref())).map_err(on_drive(drive))
        };
        self.directories.iter().enumerate().map(folder).collect()
    }

    pub(crate) fn site(&self, name: &str, devs: Vec<DrivePath>) -> Result<Site<'_>> {
        let refuse = |fault: &str| Err(Code::InvalidArgument.error(fault));
        let (folders, last) = name.rsplit_once('/').unwrap_or(("", name));
        if matches!(last, "" | ".") {
            return refuse("the name is empty or a directory's; end it with a file name");
        }
        if name.contains('\0') {
            return refuse("the name has a NUL character; remove it");
        }
        if name.split('/').any(|step| step == "..") {
            return refuse("`..` could lead outside the granted drives; write the name without it");
        }
        let mut steps: Vec<_> = folders.split('/').filter(|s| !matches!(*s, "" | ".")).collect();
        if let Some(step) = steps.iter().find(|step| is_reserved(step)) {
            return refuse(&format!("`{step}` is named like an object's files; rename the folder"));
        }
        steps.push(last);
        Ok(Site { drives: self, name: steps.join("/"), devs })
    }
}

fn is_reserved(step: &str) -> bool {
    let is_shard = step.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with(SHARD);
    is_shard || step.ends_with(DESCRIPTOR) || step.ends_with(INTENT) || step == ".lock"
}

impl<'a> Site<'a> {
    pub(crate) fn count(&self) -> usize {
        self.devs.len()
    }

    pub(crate) fn files(&self) -> &'a Arc<Files> {
        &self.drives.files
    }

    fn place(&self, drive: usize, suffix: impl std::fmt::Display) -> DrivePath {
        self.devs[drive].join(&format!("{FOLDER}/{}{suffix}", self.name))
    }

    pub(crate) fn shard(&self, drive: usize) -> DrivePath {
        self.place(drive, format_args!("{SHARD}{drive}"))
    }

    pub(crate) fn descriptor(&self, drive: usize) -> DrivePath {
        self.place(drive, DESCRIPTOR)
    }

    pub(crate) fn intent(&self, drive: usize) -> DrivePath {
        self.place(drive, INTENT)
    }

    /// The lock file, and this name's slot in it.
    pub(crate) fn lock(&self) -> (DrivePath, u32) {
        (self.devs[0].join(LOCKS), crc_fast::crc32_iscsi(self.name.as_bytes()))
    }

    pub(crate) fn spelt_devs(&self) -> Vec<String> {
        self.devs.iter().map(DrivePath::to_string).collect()
    }

    /// How a record beside this name and `other` refers to this one. It has no absolute path unless
    /// it must, as the drives may be mounted elsewhere by the time it is read.
    pub(crate) fn address(&self, other: &Self) -> Address {
        let devs = (self.devs != other.devs).then(|| self.spelt_devs());
        Address { name: self.name.clone(), devs }
    }

    /// What `address`, from a record beside this name, refers to.
    pub(crate) fn follow(&self, address: &Address) -> Result<Self> {
        let devs = address.devs.as_deref().map(|devs| self.drives.devs(Some(devs)));
        self.drives.site(&address.name, devs.unwrap_or_else(|| Ok(self.devs.clone()))?)
    }

    pub(crate) fn open_record(&self, place: DrivePath) -> Result<Option<Arc<File>>> {
        if_found(self.files().open_as(place, Caching::Buffered))
    }

    pub(crate) fn create_record(&self, place: DrivePath) -> Result<Arc<File>> {
        self.files().create_as(place, 0, Caching::Buffered)
    }

    pub(crate) fn unlink(&self, place: &DrivePath) -> Result<()> {
        if_found(self.files().remove(place)).map(drop)
    }

    /// Whether this is in the directories that the drives' labels vouch for.
    pub(crate) fn is_in_own_devs(&self) -> bool {
        self.drives.own_devs().is_ok_and(|own| own == self.devs)
    }

    /// Whether a shard has a label, which shows that the object was made with descriptors.
    pub(crate) fn has_labelled_shard(&self) -> Result<bool> {
        for drive in 0..self.count() {
            let Some(file) = self.open_record(self.shard(drive))? else { continue };
            if file.label()?.is_some_and(|label| !label.is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What is stored under this name, whole or not. Fails if it must not be changed from here:
    /// because its format is unknown, or the drives are not those that it was made on.
    pub(crate) fn survey(&self) -> Result<Survey> {
        let mut survey = Survey { has_descriptors: false, has_shards: false };
        let mut visit = |drive| {
            survey.has_shards |= self.shard(drive).exists()?;
            let Some(file) = self.open_record(self.descriptor(drive))? else { return Ok(()) };
            survey.has_descriptors = true;
            let found = Descriptor::load(&file)?;
            found.map_or(Ok(()), |found| found.expect_position(&file, drive, self.count()))
        };
        (0..self.count()).try_for_each(|drive| visit(drive).map_err(on_drive(drive)))?;
        Ok(survey)
    }
}

pub(crate) struct Survey {
    pub(crate) has_descriptors: bool,
    pub(crate) has_shards: bool,
}

pub(crate) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}
