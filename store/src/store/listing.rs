//! [`KeyListing`], which lists a namespace's keys and then follows their changes.
//!
//! It works in rounds. A round asks the owner for each segment's version, and then for the values of
//! the segments that have changed. The index has only hashes, so the owner reads each new key from its
//! journal entry, once. A round therefore costs what has changed, and not what is stored.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Weak};

use tutti::Result;

use super::Store;
use crate::client::link::Link;
use crate::protocol::listing::{ListReply, ListRequest, ListedValue, SegmentId, SegmentVersion};
use crate::protocol::message::{Reply, Request, expect_reply};

/// The most keys in a page. The owner locks an index for one page or one segment at a time.
const PAGE_KEYS: usize = 1024;

/// What [`Store::list_keys`] has reported of one store so far. It holds each key that is present.
#[derive(Default)]
pub struct KeyListing {
    /// The link that the versions in `segments` came from.
    link: Weak<Link>,
    segments: HashMap<SegmentId, (Option<SegmentVersion>, Vec<ListedValue>)>,
    values: HashMap<ListedValue, Known>,
    /// The segments that this round has yet to look at. One that is gone has no version.
    changed: VecDeque<(SegmentId, Option<SegmentVersion>)>,
    /// The values whose keys this round has yet to read.
    unread: VecDeque<ListedValue>,
    /// The values that have left a segment, and that this round has yet to look for.
    departed: Vec<ListedValue>,
    /// The values whose keys could not be read. Each round tries a page of them again.
    unreadable: VecDeque<ListedValue>,
    /// The values that have moved to a segment in which no round has seen them yet.
    moved: HashSet<ListedValue>,
}

#[derive(Default)]
struct Known {
    /// `None` until it has been read and reported.
    key: Option<Box<[u8]>>,
    /// How many of the listing's segments have it. A rescue can make that 2 for a while.
    segments: u32,
}

/// Keys, each with the bytes of its value. A key whose size changes is added with the new size, and
/// removed with the old one.
#[derive(Debug, Default)]
pub struct KeyChanges {
    /// Those that have appeared, about in the order of their puts.
    pub added: Vec<(Vec<u8>, u64)>,
    /// Those that were added earlier, and are now evicted, expired, deleted or lost with a drive.
    pub removed: Vec<(Vec<u8>, u64)>,
    /// Whether this page ends a round. All that changed before the round began has then been reported.
    pub is_last: bool,
}

impl Store {
    /// The next page of changes to this namespace's keys on the drives, by any process. A new `listing`
    /// starts with all that are present. It counts as no hit, and after an error it may be called again.
    #[doc(hidden)]
    pub fn list_keys(&self, listing: &mut KeyListing) -> Result<KeyChanges> {
        self.call(|link| listing.next_page(link, &self.options.namespace))
    }
}

fn ask(link: &Link, request: ListRequest) -> Result<ListReply> {
    expect_reply!(link.call(Request::List(request))?, Reply::Listed(reply) => reply)
}

// Each step changes the listing only after its request has succeeded, so that it can be tried again.
impl KeyListing {
    fn next_page(&mut self, link: &Arc<Link>, namespace: &str) -> Result<KeyChanges> {
        if !self.link.ptr_eq(&Arc::downgrade(link)) {
            self.segments.values_mut().for_each(|(version, _)| *version = None);
            self.begin_round(link)?;
            self.link = Arc::downgrade(link);
        } else if self.has_round_ended() {
            self.begin_round(link)?;
        }
        while self.unread.len() < PAGE_KEYS
            && let Some(&(segment, version)) = self.changed.front()
        {
            let reply = ask(link, ListRequest::Values(segment, link.id().prefix(namespace)))?;
            let values = expect_reply!(reply, ListReply::Values(values) => values)?;
            self.update_segment(segment, version, values);
            self.changed.pop_front();
        }
        let mut changes = KeyChanges::default();
        if !self.unread.is_empty() {
            changes.added = self.read_keys(link)?;
        } else if !self.departed.is_empty() {
            changes.removed = self.confirm_departures(link)?;
        }
        Ok(KeyChanges { is_last: self.has_round_ended(), ..changes })
    }

    fn has_round_ended(&self) -> bool {
        self.changed.is_empty() && self.unread.is_empty() && self.departed.is_empty()
    }

    fn begin_round(&mut self, link: &Link) -> Result<()> {
        let reply = ask(link, ListRequest::Segments)?;
        let current = expect_reply!(reply, ListReply::Segments(segments) => segments)?;
        let ids: HashSet<_> = current.iter().map(|&(id, _)| id).collect();
        let gone = self.segments.keys().filter(|id| !ids.contains(id)).map(|&id| (id, None));
        let current = current.into_iter().map(|(id, version)| (id, Some(version)));
        let has_changed =
            |(id, version): &(_, _)| self.segments.get(id).is_none_or(|seen| seen.0 != *version);
        self.changed = current.filter(has_changed).chain(gone).collect();
        self.unread.extend(self.unreadable.drain(..self.unreadable.len().min(PAGE_KEYS)));
        self.departed.extend(self.moved.drain());
        Ok(())
    }

    fn update_segment(
        &mut self,
        segment: SegmentId,
        version: Option<SegmentVersion>,
        values: Vec<ListedValue>,
    ) {
        let values = if version.is_some() { values } else { Vec::new() };
        for &value in &values {
            let known = self.values.entry(value).or_insert_with(|| {
                self.unread.push_back(value);
                Known::default()
            });
            known.segments += 1;
        }
        let before = match version {
            Some(_) => self.segments.insert(segment, (version, values)),
            None => self.segments.remove(&segment),
        };
        for value in before.into_iter().flat_map(|(_, values)| values) {
            let known = self.values.get_mut(&value).expect("a segment's values are known");
            known.segments -= 1;
            if known.segments == 0 {
                self.departed.push(value);
            }
        }
    }

    fn read_keys(&mut self, link: &Link) -> Result<Vec<(Vec<u8>, u64)>> {
        let hashes: Vec<_> = self.unread.iter().take(PAGE_KEYS).map(|value| value.hash).collect();
        let count = hashes.len();
        let reply = ask(link, ListRequest::Keys(hashes))?;
        let keys = expect_reply!(reply, ListReply::Keys(keys) if keys.len() == count => keys)?;
        let mut added = Vec::new();
        for (value, key) in self.unread.drain(..count).zip(keys) {
            match (self.values.get_mut(&value).filter(|known| known.key.is_none()), key) {
                (None, _) => {}
                (Some(_), None) => self.unreadable.push_back(value),
                (Some(known), Some(key)) => {
                    known.key = Some(key[..].into());
                    added.push((key, value.bytes));
                }
            }
        }
        Ok(added)
    }

    /// A value that has left a segment may have been rescued or put again since the round began.
    fn confirm_departures(&mut self, link: &Link) -> Result<Vec<(Vec<u8>, u64)>> {
        let first = self.departed.len().saturating_sub(PAGE_KEYS);
        let hashes: Vec<_> = self.departed[first..].iter().map(|value| value.hash).collect();
        let count = hashes.len();
        let reply = link.call(Request::Shapes(hashes))?;
        let shapes =
            expect_reply!(reply, Reply::Shapes(shapes) if shapes.len() == count => shapes)?;
        let mut removed = Vec::new();
        for (value, shape) in self.departed.drain(first..).zip(shapes) {
            if self.values.get(&value).is_none_or(|known| known.segments > 0) {
                continue;
            }
            if shape.is_some_and(|shape| shape.bytes() == value.bytes) {
                self.moved.insert(value);
            } else if let Some(Known { key: Some(key), .. }) = self.values.remove(&value) {
                removed.push((key.into(), value.bytes));
            }
        }
        Ok(removed)
    }
}
