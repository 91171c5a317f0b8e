//! Asking the owner where values are, and telling it how their gets ended.

use std::sync::Arc;

use tutti::{Code, Error, Result};

use super::link::{Hold, Link};
use crate::backend::SegmentFile;
use crate::drives::ListedDrive;
use crate::expiry::Expiry;
use crate::format::KeyHash;
use crate::index::Extent;
use crate::protocol::message::{Located, Reply, Request, SegmentRef, expect_reply, unexpected};
use crate::read::entries;

/// The segments of the values that a lookup found. They stay readable until it is dropped.
pub(crate) struct Found {
    segments: Vec<SegmentRef>,
    pub(crate) hold: Hold,
}

/// Where one value is. `segment` is an index for the methods of [`Found`].
pub(crate) struct Place {
    pub(crate) segment: usize,
    pub(crate) extent: Extent,
}

impl Found {
    pub(crate) fn locate(
        link: &Arc<Link>,
        hashes: Vec<KeyHash>,
        drives: usize,
    ) -> Result<(Self, Vec<Option<Place>>)> {
        let (keys, reply) = (hashes.len(), link.call(Request::Locate(hashes))?);
        Self::new(link, expect_reply!(reply, Reply::Located(it) => it)?, keys, drives)
    }

    /// As [`locate`](Self::locate), but it counts as no hit, and gives each value's expiry too.
    pub(crate) fn peek(
        link: &Arc<Link>,
        hashes: &[KeyHash],
        drives: usize,
    ) -> Result<(Self, Vec<Option<Place>>, Vec<Expiry>)> {
        let reply = link.call(Request::Peek(hashes.to_vec()))?;
        let (located, expiries) = expect_reply!(reply, Reply::Peeked(a, b) => (a, b))?;
        Self::new(link, located, hashes.len(), drives).map(|it| (it.0, it.1, expiries))
    }

    fn new(
        link: &Arc<Link>,
        Located { hold, segments, values }: Located,
        keys: usize,
        drives: usize,
    ) -> Result<(Self, Vec<Option<Place>>)> {
        let is_placed = |(segment, extent): &(u32, Extent)| {
            (*segment as usize) < segments.len() && extent.is_possible()
        };
        let is_valid = values.len() == keys
            && values.iter().flatten().all(is_placed)
            && segments.iter().all(|segment| usize::from(segment.drive) < drives);
        if !is_valid {
            return Err(unexpected());
        }
        let place = |(segment, extent)| Place { segment: segment as usize, extent };
        let places = values.into_iter().map(|value| value.map(place)).collect();
        Ok((Self { segments, hold: Hold::new(link, hold) }, places))
    }

    pub(crate) fn drive(&self, segment: usize) -> usize {
        self.segments[segment].drive.into()
    }

    pub(crate) fn open(&self, drives: &[ListedDrive], segment: usize) -> Result<Arc<SegmentFile>> {
        self.hold
            .link
            .segment(super::backend(drives, self.drive(segment))?, &self.segments[segment])
    }

    /// Turns the error of a value's read into its key's result. Damage is a miss, and its hash is added
    /// to `suspects`.
    pub(crate) fn classify(
        error: Error,
        hash: KeyHash,
        suspects: &mut Vec<KeyHash>,
    ) -> Result<bool> {
        match error.code() {
            _ if entries::is_damage(&error) || error.code() == Code::NotFound => {
                suspects.push(hash);
                Ok(false)
            }
            // The arguments were checked earlier, so this error is the drive's. A plugin built with
            // SDK 1.0 gives this code for a missing permission too.
            Code::InvalidArgument => Err(Code::DeviceError.error(error.message())),
            _ => Err(error),
        }
    }

    /// Has the owner drop those of `suspects` that are damaged. If it has gone, the next get finds them.
    pub(crate) fn recheck(&self, suspects: Vec<KeyHash>) {
        if !suspects.is_empty() {
            let _ = self.hold.link.call(Request::Recheck(suspects));
        }
    }

    /// Counts one key's result, of which the owner is told at the drop.
    pub(crate) fn count(&mut self, result: &Result<bool>, drive: Option<usize>, bytes: u64) {
        let counts = &mut self.hold.counts;
        match result {
            Ok(true) => {
                (counts.hits, counts.read_bytes) = (counts.hits + 1, counts.read_bytes + bytes)
            }
            Ok(false) => counts.misses += 1,
            Err(error) => {
                counts.failures += 1;
                let is_news = |&drive: &u8| counts.errors.iter().all(|(other, _)| *other != drive);
                let drive = drive.map(|drive| drive as u8).filter(is_news);
                counts.errors.extend(drive.map(|drive| (drive, error.clone().into())));
            }
        }
    }
}
