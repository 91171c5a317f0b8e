//! The roster: the part of a label that says which drives make up the store.

use super::take;

/// The most drives that a store can be opened on.
pub(crate) const DRIVES_MAX: usize = 64;
/// Drives that have left are forgotten, oldest first, once a roster has this many records.
pub(crate) const RECORDS_MAX: usize = 96;

/// One drive's membership, from when it joins until it is expelled. It is the epoch of its joining.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MemberId(pub(crate) u64);

impl MemberId {
    /// The id of the one drive of a store in format 1.
    pub(crate) const FIRST: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DriveRecord {
    /// `None` once the drive has been expelled. Its record stays, so that its empty mount point is not
    /// taken for a new drive.
    pub(crate) member: Option<MemberId>,
    /// The hash of its absolute path.
    pub(crate) path: u64,
    /// The hash of its directory's filesystem, inode and time of birth.
    pub(crate) fingerprint: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Roster {
    /// Grows with each change of the roster, and is at least the nanoseconds since the Unix epoch.
    pub(crate) epoch: u64,
    pub(crate) drives: Vec<DriveRecord>,
}

impl Roster {
    /// Whether the store has run without `member` since that joined.
    pub(crate) fn excludes(&self, member: MemberId) -> bool {
        member.0 <= self.epoch && self.drives.iter().all(|drive| drive.member != Some(member))
    }

    /// `epoch: u64, count: u8`, and then for each drive `member: u64, path: u64, fingerprint: u64`.
    pub(crate) fn encode(&self, to: &mut Vec<u8>) {
        to.extend(self.epoch.to_le_bytes());
        to.push(self.drives.len() as u8);
        for DriveRecord { member, path, fingerprint } in &self.drives {
            let fields = [member.map_or(0, |member| member.0), *path, *fingerprint];
            to.extend(fields.into_iter().flat_map(u64::to_le_bytes));
        }
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let (epoch, [count]) = (u64::from_le_bytes(take(bytes)?), take(bytes)?);
        let mut next = || take(bytes).map(u64::from_le_bytes);
        let record = |_| {
            let member = Some(next()?).filter(|&member| member != 0).map(MemberId);
            Some(DriveRecord { member, path: next()?, fingerprint: next()? })
        };
        Some(Self { epoch, drives: (0..count).map(record).collect::<Option<_>>()? })
    }
}
