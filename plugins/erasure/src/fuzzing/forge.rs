//! Changing what a set's records say, and sealing them again.

use std::sync::Arc;

use tutti_sdk::Direction;
use twox_hash::XxHash3_64;

use super::disk::{SECTOR_BYTES, SimDisk};
use super::{GEOMETRY, NAMES};
use crate::array::Array;
use crate::disk::{Block, Disk, Drive, LockMode, Pages, Part};
use crate::format::{Entry, Header, Label, Root, Sealed, VERSION, encode, seal_as};
use crate::geometry::HEADER_SLOTS;
use crate::object::{CATALOG, Locks, Object, Patience};
use crate::set::Members;

pub(super) struct Forger {
    members: Members<SimDisk>,
    /// The id of the one object.
    pub(super) object: u64,
}

impl Forger {
    pub(super) fn new(array: Array<SimDisk>) -> Self {
        let drives = Vec::from_iter((0..GEOMETRY.width()).map(|bay| array.disk.attach(bay).ok()));
        let first = drives[0].clone().unwrap();
        let set = Label::from_file(&first.label().unwrap().unwrap()).unwrap().unwrap().set;
        let object = first.objects().unwrap().into_iter().max().unwrap();
        Self { members: Members { array: Arc::new(array), set, drives }, object }
    }

    /// `which` has a bit for each header slot to spare, and above those one that picks the catalog.
    /// The result is `None` if an earlier edit has ruined what this one is for.
    pub(super) fn apply(&self, (kind, which, at, value): (u8, u8, u8, u64)) -> Option<()> {
        let object = if which & 64 == 0 { self.object } else { CATALOG };
        let headers = |edit: &dyn Fn(Header) -> Vec<u8>| self.headers(object, which, edit);
        let root = |edit: &dyn Fn(&mut Root)| self.roots(object, which, edit);
        let name = |choice: u8| NAMES[usize::from(choice) % NAMES.len()];
        let (index, bytes) = (usize::from(at), value.to_le_bytes());
        match kind % 20 {
            0 => self.labels(which, |label| patched(&label, index, bytes[0])),
            1 => self.labels(which, |label| {
                let retired = label.roster.get(index % 4).copied().unwrap_or(value);
                Label { retired: [retired].into(), ..label }.to_file()
            }),
            2 => headers(&|header| patched(&header, index, bytes[0])),
            3 => headers(&|header| Header { promised: value, ..header }.seal()),
            4 => root(&|root| (root.epoch, root.closed) = (value, at % 2 == 0)),
            5 => root(&|root| root.sequence = value),
            6 => root(&|root| root.size = value),
            7 => root(&|root| root.extent = value),
            8 => root(&|root| _ = root.stale.insert(at)),
            9 => root(&|root| (_, root.mended_rows) = (root.mending.insert(at), value)),
            10 => root(&|root| root.log_rows = value),
            11 => root(&|root| root.top.resize(index % 16, Entry(value))),
            12 => root(&|root| root.note.resize(index, 0)),
            13 => root(&|root| {
                root.note.iter_mut().skip(index % 6 * 8).zip(bytes).for_each(|(to, new)| *to = new)
            }),
            14 => self.map(object, u64::from(which % 16), index, |_| Entry(value)),
            15 => self.map(object, u64::from(which % 16), index, |old| old.at(value as u16)),
            16 => self.append(&encode(&(0u8, name(at), if which < 128 { value } else { object }))),
            17 => self.append(&encode(&(1u8, name(at)))),
            18 => self.append(&encode(&(2u8, name(at), name(which)))),
            _ => self.append(&bytes[..=index % 8]),
        }
    }

    fn labels(&self, spared: u8, edit: impl Fn(Label) -> Vec<u8>) -> Option<()> {
        let drives = self.members.drives.iter().flatten().enumerate();
        drives.filter(|(bay, _)| spared >> (2 * bay) & 1 == 0).try_for_each(|(_, drive)| {
            drive.set_label(&edit(Label::from_file(&drive.label().ok()??).ok()??)).ok()
        })
    }

    pub(super) fn headers(
        &self,
        object: u64,
        spared: u8,
        edit: &dyn Fn(Header) -> Vec<u8>,
    ) -> Option<()> {
        let slots = 0..GEOMETRY.width() as u64 * HEADER_SLOTS;
        slots.filter(|slot| spared >> slot & 1 == 0).try_for_each(|slot| {
            let (drive, sector) = ((slot / HEADER_SLOTS) as usize, slot % HEADER_SLOTS);
            let header = Header::unseal(&self.transfer(object, drive, sector, None)?).ok()??;
            self.transfer(object, drive, sector, Some(&edit(header))).map(drop)
        })
    }

    pub(super) fn roots(&self, object: u64, spared: u8, edit: &dyn Fn(&mut Root)) -> Option<()> {
        self.headers(object, spared, &|mut header| {
            edit(&mut header.root);
            header.seal()
        })
    }

    /// Changes an entry in a page above `leaf`, and then the checksums from there up to the root.
    fn map(&self, object: u64, leaf: u64, at: usize, edit: impl Fn(Entry) -> Entry) -> Option<()> {
        let root = Header::unseal(&self.transfer(object, 0, 0, None)?).ok()??.root;
        let (mut entries, mut pages) = (root.top, Vec::new());
        for hop in GEOMETRY.path(leaf).take(1 + at / 64) {
            let pointer = *entries.get(hop.slot)?;
            let spots: Vec<_> = GEOMETRY.copies(object, hop.page, pointer.place() & 1).collect();
            let bytes = self.transfer(object, spots[0].drive, spots[0].sector, None)?;
            let page = bytes.as_chunks().0.iter().map(|&word| Entry(u64::from_le_bytes(word)));
            pages.push((std::mem::replace(&mut entries, page.collect()), hop.slot, spots));
        }
        let at = at % GEOMETRY.fanout as usize;
        entries[at] = edit(entries[at]);
        for (mut parent, slot, spots) in pages.into_iter().rev() {
            let bytes: Vec<_> = entries.iter().flat_map(|entry| entry.0.to_le_bytes()).collect();
            for spot in spots {
                self.transfer(object, spot.drive, spot.sector, Some(&bytes))?;
            }
            parent[slot] = Entry::of(&bytes, parent[slot].place());
            entries = parent;
        }
        self.roots(object, 0, &|root| root.top.clone_from(&entries))
    }

    /// Adds a record to the catalog.
    pub(super) fn append(&self, record: &[u8]) -> Option<()> {
        let locks =
            Locks::take(&self.members, CATALOG, LockMode::Exclusive, Patience::NONE).ok()?;
        let append = |space: &mut _| {
            let catalog = Object::open(&self.members, locks, space)?;
            let note = borsh::from_slice::<(u64, u64, u64, [u64; 3])>(&catalog.note());
            let Some((start, end, chain, scrub)) = note.ok().filter(|note| note.1 < 1 << 20) else {
                return Ok(());
            };
            catalog.write_all(space, end, record)?;
            let chain = XxHash3_64::oneshot_with_seed(chain, record);
            catalog.conclude(space, encode(&(start, end + record.len() as u64, chain, scrub)))
        };
        self.members.array.work(append).ok()
    }

    /// Reads a sector of a meta file, or writes what fits of `new` there.
    fn transfer(
        &self,
        object: u64,
        drive: usize,
        sector: u64,
        new: Option<&[u8]>,
    ) -> Option<Vec<u8>> {
        let file = &self.members.drives[drive].as_ref()?.open(object, Part::Meta).ok()?;
        let mut memory = Pages::default();
        memory.fit(SECTOR_BYTES).ok()?;
        memory.iter_mut().zip(new.unwrap_or_default()).for_each(|(to, &new)| *to = new);
        let direction = if new.is_some() { Direction::Write } else { Direction::Read };
        let block = Block { drive, file, offset: GEOMETRY.bytes(sector), bytes: 0..SECTOR_BYTES };
        SimDisk::run(&mut (), direction, &mut memory, &[block]).ok()?.pop()?.ok()?;
        Some(memory[..SECTOR_BYTES].to_vec())
    }
}

/// A sealed record whose body need not decode.
fn patched<T: Sealed>(record: &T, at: usize, byte: u8) -> Vec<u8> {
    let mut body = encode(record);
    let at = at % body.len();
    body[at] = byte;
    seal_as(T::MAGIC, VERSION, body)
}
