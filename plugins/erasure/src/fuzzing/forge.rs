//! Edits a set's records, and gives them valid checksums again.

use std::sync::Arc;
use std::time::Duration;

use tutti_sdk::Direction;
use twox_hash::XxHash3_64;

use super::{GEOMETRY, NAMES};
use crate::array::Array;
use crate::format::{
    CATALOG, Checksummed, Header, Label, MapEntry, Root, VERSION, to_borsh, with_envelope,
};
use crate::geometry::HEADER_SLOTS;
use crate::members::Members;
use crate::object::Object;
use crate::object::locks::ObjectLock;
use crate::sim::storage::{SECTOR_BYTES, SimStorage};
use crate::storage::{BlockTransfer, Drive, FileKind, LockMode, Pages, Storage};

pub(super) struct Forger {
    members: Members<SimStorage>,
    /// The id of the one object.
    pub(super) object: u64,
}

impl Forger {
    pub(super) fn new(array: Array<SimStorage>) -> Self {
        let drives =
            Vec::from_iter((0..GEOMETRY.width()).map(|bay| array.storage.attach(bay).ok()));
        let first = drives[0].clone().unwrap();
        let set = Label::from_file(&first.label().unwrap().unwrap()).unwrap().unwrap().set;
        let object = first.objects().unwrap().into_iter().max().unwrap();
        Self { members: Members { array: Arc::new(array), set, drives }, object }
    }

    /// The low 6 bits of `which` each exempt a header slot, and bit 6 picks the catalog. Returns
    /// `None` if an earlier edit has destroyed the record that this one would change.
    pub(super) fn apply(&self, (kind, which, at, value): (u8, u8, u8, u64)) -> Option<()> {
        let object = if which & 64 == 0 { self.object } else { CATALOG };
        let headers = |edit: &dyn Fn(Header) -> Vec<u8>| self.headers(object, which, edit);
        let root = |edit: &dyn Fn(&mut Root)| self.roots(object, which, edit);
        let name = |choice: u8| NAMES[usize::from(choice) % NAMES.len()];
        let (index, bytes) = (usize::from(at), value.to_le_bytes());
        match kind % 20 {
            0 => self.labels(which, |label| patched(&label, index, bytes[0])),
            1 => self.labels(which, |label| {
                let retired = label.drive_ids.get(index % 4).copied().unwrap_or(value);
                Label { retired: [retired].into(), ..label }.to_file()
            }),
            2 => headers(&|header| patched(&header, index, bytes[0])),
            3 => headers(&|header| Header { promised: value, ..header }.encode()),
            4 => root(&|root| (root.epoch, root.closed) = (value, at % 2 == 0)),
            5 => root(&|root| root.sequence = value),
            6 => root(&|root| root.size = value),
            7 => root(&|root| root.mapped_size = value),
            8 => root(&|root| _ = root.stale.insert(at)),
            9 => root(&|root| (_, root.rebuilt_rows) = (root.rebuilding.insert(at), value)),
            10 => root(&|root| root.log_rows = value),
            11 => root(&|root| root.top.resize(index % 16, MapEntry(value))),
            12 => root(&|root| root.user_data.resize(index, 0)),
            13 => root(&|root| {
                let field = root.user_data.iter_mut().skip(index % 6 * 8);
                field.zip(bytes).for_each(|(to, new)| *to = new)
            }),
            14 => self.map(object, u64::from(which % 16), index, |_| MapEntry(value)),
            15 => self.map(object, u64::from(which % 16), index, |old| old.moved_to(value as u16)),
            16 => {
                self.append(&to_borsh(&(0u8, name(at), if which < 128 { value } else { object })))
            }
            17 => self.append(&to_borsh(&(1u8, name(at)))),
            18 => self.append(&to_borsh(&(2u8, name(at), name(which)))),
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
            let header = Header::decode(&self.transfer(object, drive, sector, None)?).ok()??;
            self.transfer(object, drive, sector, Some(&edit(header))).map(drop)
        })
    }

    pub(super) fn roots(&self, object: u64, spared: u8, edit: &dyn Fn(&mut Root)) -> Option<()> {
        self.headers(object, spared, &|mut header| {
            edit(&mut header.root);
            header.encode()
        })
    }

    /// Changes an entry in a page above `leaf`, and then the checksums from there up to the root.
    fn map(
        &self,
        object: u64,
        leaf: u64,
        at: usize,
        edit: impl Fn(MapEntry) -> MapEntry,
    ) -> Option<()> {
        let root = Header::decode(&self.transfer(object, 0, 0, None)?).ok()??.root;
        let (mut entries, mut pages) = (root.top, Vec::new());
        for position in GEOMETRY.path(leaf).take(1 + at / 64) {
            let pointer = *entries.get(position.slot)?;
            let addresses: Vec<_> =
                GEOMETRY.page_copies(object, position.number, pointer.location() & 1).collect();
            let bytes = self.transfer(object, addresses[0].drive, addresses[0].sector, None)?;
            let page = bytes.as_chunks().0.iter().map(|&word| MapEntry(u64::from_le_bytes(word)));
            pages.push((std::mem::replace(&mut entries, page.collect()), position.slot, addresses));
        }
        let at = at % GEOMETRY.fanout as usize;
        entries[at] = edit(entries[at]);
        for (mut parent, slot, addresses) in pages.into_iter().rev() {
            let bytes: Vec<_> = entries.iter().flat_map(|entry| entry.0.to_le_bytes()).collect();
            for address in addresses {
                self.transfer(object, address.drive, address.sector, Some(&bytes))?;
            }
            parent[slot] = MapEntry::of(&bytes, parent[slot].location());
            entries = parent;
        }
        self.roots(object, 0, &|root| root.top.clone_from(&entries))
    }

    /// Adds a record to the catalog.
    pub(super) fn append(&self, record: &[u8]) -> Option<()> {
        let lock = ObjectLock::acquire(&self.members, CATALOG, LockMode::Exclusive, Duration::ZERO)
            .ok()?;
        let append = |workspace: &mut _| {
            let catalog = Object::open(lock, workspace)?;
            let state = borsh::from_slice::<(u64, u64, u64, [u64; 3])>(&catalog.user_data());
            let Some((start, end, chain, scrub)) = state.ok().filter(|state| state.1 < 1 << 20)
            else {
                return Ok(());
            };
            catalog.write_all(workspace, end, record)?;
            let chain = XxHash3_64::oneshot_with_seed(chain, record);
            let state = to_borsh(&(start, end + record.len() as u64, chain, scrub));
            catalog.committer(workspace).commit_user_data(&state)
        };
        self.members.array.with_workspace(append).ok()
    }

    /// Reads a sector of a meta file, or writes what fits of `new` there.
    fn transfer(
        &self,
        object: u64,
        drive: usize,
        sector: u64,
        new: Option<&[u8]>,
    ) -> Option<Vec<u8>> {
        let file = &self.members.drives[drive].as_ref()?.open(object, FileKind::Meta).ok()?;
        let mut memory = Pages::new(SECTOR_BYTES).ok()?;
        memory.iter_mut().zip(new.unwrap_or_default()).for_each(|(to, &new)| *to = new);
        let direction = if new.is_some() { Direction::Write } else { Direction::Read };
        let command =
            BlockTransfer { drive, file, offset: GEOMETRY.bytes(sector), bytes: 0..SECTOR_BYTES };
        SimStorage::transfer(&mut (), direction, &mut memory, &[command]).ok()?.pop()?.ok()?;
        Some(memory[..SECTOR_BYTES].to_vec())
    }
}

/// A record with a valid checksum, whose body need not decode.
fn patched<T: Checksummed>(record: &T, at: usize, byte: u8) -> Vec<u8> {
    let mut body = to_borsh(record);
    let at = at % body.len();
    body[at] = byte;
    with_envelope(T::MAGIC, VERSION, body)
}
