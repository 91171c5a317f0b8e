//! The label: the object that has a store's format version, its identity, its drives and the list of
//! this drive's segments. Its two slots are written alternately, so a torn write leaves the previous label.

use borsh::BorshDeserialize;
use tutti::{Code, Result};

use super::remote_record::RemoteRecord;
use super::roster::{MemberId, Roster};
use super::{StoreId, crc32c, take};

const MAGIC: [u8; 8] = *b"TUTTI-KV";
const VERSION: u32 = 2;
pub(crate) const SLOT_BYTES: usize = 16 << 10;
pub(crate) const LABEL_BYTES: u64 = 2 * SLOT_BYTES as u64;
/// `magic, version: u32, crc of the version and the rest of the slot: u32`. No version may change
/// this or the slots, so that damage is told from a version that is not known.
const HEAD_BYTES: usize = 16;

/// What the label knows of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listing {
    pub(crate) segment: u64,
    /// How many journal pages the last open found, if the segment is older than that open. The next
    /// page is valid only if it has the label's salt. So if that open misread a page and took the
    /// journal to end there, the old pages beyond it never come back.
    pub(crate) pages_at_open: Option<u32>,
    /// The journal must have at least this many pages. They were durable, and they hold every entry
    /// that supersedes a value. If they are gone, values in older segments may be stale.
    pub(crate) required_pages: u32,
}

/// What every drive's label says of the whole store. Version 1 has none of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) remote: Option<RemoteRecord>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    /// Counts the label's writes. The slot with the higher one is current, and its lowest bit is the
    /// number of its slot.
    pub(crate) generation: u64,
    pub(crate) id: StoreId,
    pub(crate) settings: Settings,
    /// Random and odd. Each open that may write chooses its own.
    pub(crate) salt: u32,
    /// A segment with a lower number is part of the store only if it is listed.
    pub(crate) next_segment: u64,
    /// This drive's id in the roster.
    pub(crate) member: MemberId,
    pub(crate) roster: Roster,
    /// Oldest first.
    pub(crate) listings: Vec<Listing>,
}

/// The version and the body of a slot that is intact.
fn open_slot(slot: &[u8]) -> Option<(u32, &[u8])> {
    let mut rest = slot.strip_prefix(&MAGIC)?;
    let (version, crc) = (take(&mut rest)?, u32::from_le_bytes(take(&mut rest)?));
    (crc == crc32c(&[&version, rest])).then_some((u32::from_le_bytes(version), rest))
}

impl Label {
    pub(crate) fn new(id: StoreId) -> Self {
        Self {
            generation: 0,
            id,
            settings: Settings::default(),
            salt: 0,
            next_segment: 0,
            member: MemberId::FIRST,
            roster: Roster::default(),
            listings: vec![],
        }
    }

    pub(crate) fn offset(&self) -> u64 {
        self.generation % 2 * SLOT_BYTES as u64
    }

    pub(crate) fn listing(&self, segment: u64) -> Option<&Listing> {
        let found = self.listings.binary_search_by_key(&segment, |listing| listing.segment);
        found.ok().map(|index| &self.listings[index])
    }

    pub(crate) fn required_pages(&self, segment: u64) -> u32 {
        self.listing(segment).map_or(0, |listing| listing.required_pages)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut rest = [&self.generation.to_le_bytes()[..], &self.id.0].concat();
        rest.extend(self.settings.capacity_bytes.unwrap_or(0).to_le_bytes());
        rest.extend(self.salt.to_le_bytes());
        rest.extend(self.next_segment.to_le_bytes());
        // The listings end with a 0, after which come the drives.
        let mut drives = [&[0][..], &self.member.0.to_le_bytes()].concat();
        self.roster.encode(&mut drives);
        borsh::to_writer(&mut drives, &self.settings.remote).expect("a vector takes any write");
        // The newest segments go first. If the oldest do not fit, the next open evicts them, which is
        // safe.
        let mut later = self.next_segment;
        for listing in self.listings.iter().rev() {
            let mut bytes = Vec::new();
            let pages = listing.pages_at_open.map_or(0, |pages| u64::from(pages) + 1);
            for number in
                [later.wrapping_sub(listing.segment), pages, listing.required_pages.into()]
            {
                leb128::write::unsigned(&mut bytes, number).expect("a vector takes any write");
            }
            if rest.len() + bytes.len() + drives.len() > SLOT_BYTES - HEAD_BYTES {
                break;
            }
            rest.extend(bytes);
            later = listing.segment;
        }
        rest.extend(drives);
        rest.resize(SLOT_BYTES - HEAD_BYTES, 0);
        let crc = crc32c(&[&VERSION.to_le_bytes(), &rest]);
        [&MAGIC[..], &VERSION.to_le_bytes(), &crc.to_le_bytes(), &rest].concat()
    }

    /// The newest intact slot, or `None` if the label was never completely written.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Option<Self>> {
        let (mut intact, mut unwritten) = (Vec::new(), bytes.is_empty());
        for slot in bytes.chunks(SLOT_BYTES) {
            unwritten |= slot.iter().all(|&byte| byte == 0);
            match open_slot(slot) {
                None => {}
                Some((version @ 1..=VERSION, body)) => {
                    intact.extend(Self::decode_body(version, body));
                }
                Some((version, _)) => {
                    return Err(Code::Unsupported.error(format!(
                        "the store has format {version}, and this release knows 1 to {VERSION}; \
                         upgrade, or use another directory or name"
                    )));
                }
            }
        }
        if intact.is_empty() && !unwritten {
            return Err(Code::DataLoss.error(
                "this is not a store's label, or both its copies are damaged; remove it to start \
                 an empty store, or use another directory or name",
            ));
        }
        Ok(intact.into_iter().max_by_key(|label| label.generation))
    }

    fn decode_body(version: u32, mut bytes: &[u8]) -> Option<Self> {
        let generation = u64::from_le_bytes(take(&mut bytes)?);
        let mut label = Self { generation, ..Self::new(StoreId(take(&mut bytes)?)) };
        if version == 1 {
            for _ in 0..u32::from_le_bytes(take(&mut bytes)?) {
                let segment = u64::from_le_bytes(take(&mut bytes)?);
                let required_pages = u32::from_le_bytes(take(&mut bytes)?);
                label.listings.push(Listing { segment, pages_at_open: None, required_pages });
            }
            return Some(label);
        }
        label.settings.capacity_bytes =
            Some(u64::from_le_bytes(take(&mut bytes)?)).filter(|&n| n != 0);
        label.salt = u32::from_le_bytes(take(&mut bytes)?);
        label.next_segment = u64::from_le_bytes(take(&mut bytes)?);
        let (mut segment, mut next) =
            (label.next_segment, || leb128::read::unsigned(&mut bytes).ok());
        while let Some(step @ 1..) = next() {
            segment = segment.checked_sub(step)?;
            let pages_at_open = u32::try_from(next()?).ok()?.checked_sub(1);
            let required_pages = next()?.try_into().ok()?;
            label.listings.push(Listing { segment, pages_at_open, required_pages });
        }
        label.listings.reverse();
        label.member = MemberId(u64::from_le_bytes(take(&mut bytes)?)).max(MemberId::FIRST);
        label.roster = Roster::decode(&mut bytes)?;
        label.settings.remote = BorshDeserialize::deserialize(&mut bytes).ok()?;
        Some(label)
    }
}

#[test]
fn a_label_that_overflows_lists_its_newest_segments() {
    let listing = |segment: u64| Listing {
        segment,
        pages_at_open: segment.is_multiple_of(2).then_some(1 << 19),
        required_pages: 1 << 19,
    };
    for (count, kept) in [(0, 0), (2300, 2300), (5000, 2717)] {
        let listings: Vec<_> = (1..=count).map(listing).collect();
        let settings = Settings { capacity_bytes: Some(1 << 40), remote: None };
        let next_segment = count + 1;
        let new = Label::new(StoreId([7; 16]));
        let mut label = Label { settings, salt: 9, next_segment, listings, ..new };
        let decoded = Label::decode(&label.encode()).unwrap().unwrap();
        label.listings.drain(..(count - kept) as usize);
        assert!(decoded == label, "{} of {count}", decoded.listings.len());
    }
}
