//! Reads and writes the headers of an object's shards, and finds the newest root in them.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use tutti_sdk::{Code, Error, Result};

use super::shards::{SectorIo, Shard, Shards};
use crate::array::Workspace;
use crate::format::{Checksummed, Header, Root};
use crate::geometry::{HEADER_SLOTS, SectorAddress};
use crate::members::Members;
use crate::storage::{Drive, File, FileKind, Storage};

const SLOTS: usize = HEADER_SLOTS as usize;

/// An object's state according to the headers of at least N shards. Every commit reached N shards
/// too, and any two groups of N overlap, so `root` is no older than the last commit.
pub(crate) struct HeaderScan<S: Storage> {
    /// Only the shards with a valid header: not a damaged, swapped or foreign one.
    pub(super) shards: Shards<S>,
    pub(crate) root: Root,
    /// The highest epoch that any writer has claimed.
    pub(super) promised: u64,
    /// The root is known to be durable on N drives, and to have no successor on any drive.
    pub(super) stable: bool,
    /// The drives that may lack some of the object: absent, stale or outdated.
    pub(crate) degraded: Vec<usize>,
    /// The drives that have missed a commit, as one restored from an old copy has, or whose data
    /// file is too short. Without a lock on the object, a commit in progress can look the same.
    pub(super) outdated: Vec<usize>,
    /// Some header slot of a live shard does not hold the root.
    pub(super) has_old_slot: bool,
}

impl<S: Storage> HeaderScan<S> {
    /// Writes nothing. Without a lock on the object, the result may be out of date at once.
    pub(crate) fn read(
        members: &Members<S>,
        id: u64,
        workspace: &mut Workspace<S>,
    ) -> Result<Self> {
        let mut shards = Shards::open(members, |drive, kind| drive.open(id, kind))?;
        let headers = read_valid(&shards, members.set, id, workspace)?;
        for (shard, slots) in shards.all.iter_mut().zip(&headers) {
            let rank = |slot: usize| slots[slot].as_ref().map(|h| (h.promised, h.root.version()));
            match shard {
                Some(_) if *slots == [None, None] => *shard = None,
                // The spare slot is the older or the damaged one.
                Some(shard) => shard.spare_slot.store(u64::from(rank(1) < rank(0)), SeqCst),
                None => {}
            }
        }
        shards.check_quorum()?;

        let all = || headers.iter().flatten().flatten();
        let newest = all().max_by_key(|header| header.root.version());
        let root = newest.expect("N headers").root.clone();
        let promised = all().fold(0, |max, header| header.promised.max(max));
        let roots = |drive: usize| headers[drive].iter().flatten().map(|header| &header.root);
        let copies = |drive: usize| roots(drive).filter(|&other| *other == root).count();
        // A commit writes the second copy on a drive only once the first is durable on all of them.
        let is_durable = (0..headers.len()).any(|drive| copies(drive) == SLOTS);
        // A closed root has no successor in its epoch, and a later writer would have left a claim.
        let stable = root.closed && promised == root.epoch && is_durable;
        let shard_bytes = members.array.geometry.shard_bytes(root.size);
        let is_outdated = |&(drive, shard): &(usize, &Shard<S>)| {
            // A drive that is one root behind an interrupted commit still has all of its sectors.
            let is_far_behind =
                roots(drive).all(|old| old.sequence < root.sequence.saturating_sub(1));
            shard.file(FileKind::Data).length().is_ok_and(|length| length < shard_bytes)
                || copies(drive) == 0 && (is_durable || is_far_behind)
        };
        let outdated: Vec<_> = shards.live().filter(is_outdated).map(|(drive, _)| drive).collect();
        let is_degraded = |&drive: &usize| {
            !shards.is_live(drive)
                || root.stale.contains(&(drive as u8))
                || stable && outdated.contains(&drive)
        };
        let degraded = (0..headers.len()).filter(is_degraded).collect();
        let has_old_slot = shards.live().any(|(drive, _)| copies(drive) < SLOTS);
        Ok(Self { shards, root, promised, stable, degraded, outdated, has_old_slot })
    }
}

/// Creates the shards of a new object, durably, with an empty root in both slots.
pub(super) fn create<S: Storage>(
    members: &Members<S>,
    object: u64,
    size: u64,
    workspace: &mut Workspace<S>,
) -> Result<(Shards<S>, Root)> {
    members.array.geometry.check_size(size)?;
    let shards = Shards::open(members, |drive, kind| drive.create(object, kind))?;
    shards.resize_data(size)?;
    let stale = shards.dead().map(|drive| drive as u8).collect();
    let root = Root { closed: true, size, mapped_size: size, stale, ..Root::default() };
    let header = Header { set: members.set, object, index: 0, promised: 0, root };
    shards.evict_failed(write(&shards, workspace, &header, |_| 0..HEADER_SLOTS)?)?;
    shards.sync_with_names()?;
    Ok((shards, header.root))
}

/// By drive and slot, the headers that are intact and belong to this set, object and drive.
fn read_valid<S: Storage>(
    shards: &Shards<S>,
    set: u64,
    object: u64,
    Workspace { queue, meta, .. }: &mut Workspace<S>,
) -> Result<Vec<[Option<Header>; SLOTS]>> {
    let (geometry, sector) = (&shards.array.geometry, shards.array.geometry.sector);
    meta.fit(shards.all.len() * SLOTS * sector)?;
    let ios: Vec<_> = shards.present().flat_map(|one| slot_ios(one.0, 0..HEADER_SLOTS)).collect();
    let failed = shards.read(queue, meta, ios.clone())?;
    let mut headers = vec![[None, None]; shards.all.len()];
    for (address, index) in ios.into_iter().filter(|io| !failed.contains(io)) {
        let header = Header::decode(&meta[index * sector..][..sector])
            .map_err(|error| error.context(shards.array.storage.drive_name(address.drive)))?;
        headers[address.drive][address.sector as usize] = header.filter(|header| {
            (header.set, header.object, header.index) == (set, object, address.drive as u8)
                && header.is_possible(geometry)
        });
    }
    Ok(headers)
}

/// Writes `header`, with the right index, to `slots` of each live shard. Returns the failures.
pub(super) fn write<S: Storage>(
    shards: &Shards<S>,
    Workspace { queue, meta, .. }: &mut Workspace<S>,
    header: &Header,
    slots: impl Fn(&Shard<S>) -> Range<u64>,
) -> Result<Vec<(usize, Error)>> {
    let sector = shards.array.geometry.sector;
    meta.fit(shards.all.len() * SLOTS * sector)?;
    let ios: Vec<_> = shards.live().flat_map(|(at, shard)| slot_ios(at, slots(shard))).collect();
    for &(address, index) in &ios {
        let mut bytes = Header { index: address.drive as u8, ..header.clone() }.encode();
        if bytes.len() > sector {
            let problem = "its header outgrows a sector; copy it to a new object";
            return Err(Code::DataLoss.error(problem));
        }
        bytes.resize(sector, 0);
        meta[index * sector..][..sector].copy_from_slice(&bytes);
    }
    shards.try_write(queue, meta, ios)
}

fn slot_ios(drive: usize, slots: Range<u64>) -> impl Iterator<Item = SectorIo> {
    let address = move |sector| SectorAddress { drive, kind: FileKind::Meta, sector };
    slots.map(move |slot| (address(slot), drive * SLOTS + slot as usize))
}
