//! The state file, which carries leases across a restart.
//!
//! Format, version 1: lines of JSON. The first is a [`Header`], and each later one a [`Record`].
//! A record is appended before its RPC is answered. A kill can cut only the last line short; that
//! RPC was never answered, so the line is ignored. When the file has grown by [`SLACK_BYTES`] over
//! twice what the live leases took, they are written to a new file, which is synced and renamed
//! over it. Appends are not synced: only a crash of the machine loses them, and that ends every
//! lease anyway, so the records of another boot are not read.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use tutti_sdk::{Code, Error, Result};

use crate::id::{IdKey, LeaseId};
use crate::lease_table::Lease;

const VERSION: u64 = 1;
const SLACK_BYTES: usize = 4 << 20;
const LINE_BYTES_MAX: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    tutti_leases: u64,
    boot_id: String,
    key: IdKey,
    /// Each device id's backing path, so that a restart notices a drive that has moved.
    drives: BTreeMap<i32, PathBuf>,
    /// The mounts that the daemon made, and so may undo.
    mounts: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Record<L> {
    Grant(L),
    End(LeaseId),
}

/// What the previous run left.
#[derive(Debug, Default)]
pub(crate) struct Saved {
    pub(crate) drives: BTreeMap<i32, PathBuf>,
    pub(crate) mounts: Vec<PathBuf>,
    pub(crate) leases: BTreeMap<LeaseId, Lease>,
}

pub(crate) struct StateFile {
    path: PathBuf,
    header: Header,
    /// `None` while the file may lack a change or end in half a line.
    file: Option<File>,
    /// How much may be appended before the file is rewritten.
    room_bytes: usize,
    /// An `flock`, not an OFD lock, so that it also excludes a daemon of an earlier release.
    _lock: File,
}

fn create(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.custom_flags(OFlags::NOFOLLOW.bits() as i32).open(path)
}

fn json_line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(value)?;
    bytes.push(b'\n');
    Ok(bytes)
}

impl StateFile {
    /// Locks and reads the file. It is left as it is until the first write.
    pub(crate) fn open(path: &Path, boot_id: &str) -> Result<(Self, Saved)> {
        let context = format!("lease.state_file: cannot use {}", path.display());
        let failed = |error| Error::io(&context, &error);
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(failed)?;
        let lock = create(&path.with_added_extension("lock")).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => failed(error),
            TryLockError::WouldBlock => {
                Code::Busy.error(format!("{context}: another daemon has it; stop that one first"))
            }
        })?;
        let (key, saved) = match File::open(path) {
            Ok(file) => replay(file, boot_id).map_err(|error| error.context(&context))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                (IdKey::generate()?, Saved::default())
            }
            Err(error) => return Err(failed(error)),
        };
        let (drives, mounts) = Default::default();
        let header = Header { tutti_leases: VERSION, boot_id: boot_id.into(), key, drives, mounts };
        Ok((Self { path: path.into(), header, file: None, room_bytes: 0, _lock: lock }, saved))
    }

    pub(crate) fn key(&self) -> IdKey {
        self.header.key
    }

    /// Takes effect at the next [`rewrite`](Self::rewrite).
    pub(crate) fn set_drives(&mut self, drives: BTreeMap<i32, PathBuf>, mounts: Vec<PathBuf>) {
        (self.header.drives, self.header.mounts) = (drives, mounts);
    }

    /// Stores a change. `live` is every lease after that change.
    pub(crate) fn record<'a>(
        &mut self,
        record: Record<&Lease>,
        live: impl Iterator<Item = &'a Lease>,
    ) -> Result<()> {
        let bytes = json_line(&record)?;
        if let Some(mut file) = self.file.take()
            && bytes.len() <= self.room_bytes
            && file.write_all(&bytes).is_ok()
        {
            (self.file, self.room_bytes) = (Some(file), self.room_bytes - bytes.len());
            return Ok(());
        }
        self.rewrite(live)
    }

    pub(crate) fn rewrite<'a>(&mut self, live: impl Iterator<Item = &'a Lease>) -> Result<()> {
        self.file = None;
        let write = || {
            let mut bytes = json_line(&self.header)?;
            for lease in live {
                bytes.extend(json_line(&Record::Grant(lease))?);
            }
            let fresh = self.path.with_added_extension("new");
            let mut file = create(&fresh)?;
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&fresh, &self.path).map(|()| (Some(file), bytes.len() + SLACK_BYTES))
        };
        (self.file, self.room_bytes) = write().map_err(|error| {
            Error::io(format!("lease.state_file: cannot write {}", self.path.display()), &error)
        })?;
        Ok(())
    }
}

fn replay(file: File, boot_id: &str) -> Result<(IdKey, Saved)> {
    let mut reader = BufReader::new(file);
    let mut next_line = || -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        (&mut reader).take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes)?;
        Ok(bytes)
    };
    let damaged = |number| {
        Code::DataLoss.error(format!(
            "line {number} is not part of a state file; name another file, or delete this one, \
             which revokes its leases"
        ))
    };
    let first: serde_json::Value = serde_json::from_slice(&next_line()?).map_err(|_| damaged(1))?;
    let version = first["tutti_leases"].as_u64().ok_or_else(|| damaged(1))?;
    if version != VERSION {
        return Err(Code::Unsupported.error(format!(
            "it has format version {version}, and this daemon knows {VERSION}; run the daemon \
             that wrote it, or delete it, which revokes its leases"
        )));
    }
    let header: Header = serde_json::from_value(first).map_err(|_| damaged(1))?;
    if header.boot_id != boot_id {
        return Ok((header.key, Saved::default()));
    }
    let mut saved = Saved { drives: header.drives, mounts: header.mounts, ..Saved::default() };
    for number in 2.. {
        let bytes = next_line()?;
        if !bytes.ends_with(b"\n") && (bytes.len() as u64) < LINE_BYTES_MAX {
            break;
        }
        match serde_json::from_slice::<Record<Lease>>(&bytes).map_err(|_| damaged(number))? {
            Record::Grant(lease) if lease.queues > u16::MAX.into() => return Err(damaged(number)),
            Record::Grant(lease) => saved.leases.insert(lease.id, lease),
            Record::End(id) => saved.leases.remove(&id),
        };
    }
    Ok((header.key, saved))
}

#[cfg(test)]
mod tests;
