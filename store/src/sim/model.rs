//! What each key may hold. Its changes are numbered in the order in which the owner began them, and a
//! *floor* is the oldest change that a get may still see.

use std::ops::RangeInclusive;

/// A namespace and a key.
pub(super) type Key = (usize, usize);

pub(super) const NAMESPACES: [&str; 2] = ["", "other"];
pub(super) const KEYS: usize = 16;

#[derive(Default)]
pub(super) struct Model([[History; KEYS]; NAMESPACES.len()]);

struct History {
    /// The first is the key's absence at the start.
    changes: Vec<Change>,
    /// The floor now, and the floors after a kill of the owner and after a power cut.
    floor: usize,
    kill_floor: usize,
    durable_floor: usize,
    /// The latest change whose caller has been told that it worked.
    acknowledged: usize,
    /// The change that a get has returned, if there has been no change or crash since.
    seen: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Change {
    /// The size of its value, or `None` for a delete.
    bytes: Option<usize>,
    drive: Option<usize>,
    safety: Safety,
    /// Whether a fault has given the store leave to lose it.
    is_forfeit: bool,
}

/// What a put is sure to survive.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Safety {
    #[default]
    Nothing,
    NoCrash,
    Kill,
    PowerCut,
}

/// What one get may return.
pub(super) struct Expectation {
    changes: RangeInclusive<usize>,
    pub(super) must_hit: bool,
}

impl Default for History {
    fn default() -> Self {
        Self {
            changes: vec![Change::default()],
            floor: 0,
            kill_floor: 0,
            durable_floor: 0,
            acknowledged: 0,
            seen: None,
        }
    }
}

/// The bytes of one change of one key.
pub(super) fn contents((namespace, key): Key, change: usize, bytes: usize) -> Vec<u8> {
    let mut contents =
        [1 + namespace as u8, 1 + key as u8, 1 + change as u8].repeat(bytes.div_ceil(3));
    contents.truncate(bytes);
    contents
}

impl Model {
    fn key(&mut self, (namespace, key): Key) -> &mut History {
        &mut self.0[namespace][key]
    }

    fn all(&mut self) -> impl Iterator<Item = &mut History> {
        self.0.iter_mut().flatten()
    }

    /// Records a change that the owner has been asked for, and returns its number.
    pub(super) fn request(&mut self, key: Key, bytes: Option<usize>) -> usize {
        self.key(key).seen = None;
        let changes = &mut self.key(key).changes;
        changes.push(Change { bytes, ..Change::default() });
        changes.len() - 1
    }

    /// The owner has made the key's earlier values absent, and has put this one on `drive`.
    pub(super) fn begin(&mut self, key: Key, change: usize, drive: Option<usize>) {
        let history = self.key(key);
        (history.floor, history.changes[change].drive) = (change, drive);
    }

    pub(super) fn acknowledge(
        &mut self,
        key: Key,
        change: usize,
        is_shared: bool,
        is_remote: bool,
    ) {
        let history = self.key(key);
        history.acknowledged = history.acknowledged.max(change);
        history.floor = history.floor.max(change);
        history.changes[change].safety = if is_remote { Safety::Kill } else { Safety::NoCrash };
        if is_shared {
            history.kill_floor = history.kill_floor.max(change);
        }
    }

    /// Another process has attached, and may have seen any change so far.
    pub(super) fn share(&mut self) {
        self.all()
            .for_each(|history| history.kill_floor = history.kill_floor.max(history.acknowledged));
    }

    pub(super) fn flush(&mut self) {
        self.share();
        for history in self.all() {
            history.durable_floor = history.acknowledged;
            let safety = &mut history.changes[history.acknowledged].safety;
            *safety = if *safety == Safety::Nothing { Safety::Nothing } else { Safety::PowerCut };
        }
    }

    pub(super) fn crash(&mut self, is_power_cut: bool) {
        let needed = if is_power_cut { Safety::PowerCut } else { Safety::Kill };
        for history in self.all() {
            let floor = if is_power_cut { history.durable_floor } else { history.kill_floor };
            (history.floor, history.kill_floor, history.acknowledged) = (floor, floor, floor);
            history.seen = None;
            let lost = history.changes.iter_mut().filter(|change| change.safety < needed);
            lost.for_each(|change| change.safety = Safety::Nothing);
        }
    }

    pub(super) fn forfeit(&mut self, key: Key, change: usize) {
        self.key(key).changes[change].is_forfeit = true;
    }

    pub(super) fn forfeit_drive(&mut self, drive: usize) {
        let changes = self.all().flat_map(|history| &mut history.changes);
        changes
            .filter(|change| change.drive == Some(drive))
            .for_each(|change| change.is_forfeit = true);
    }

    pub(super) fn expect(&mut self, key: Key) -> Expectation {
        let history = self.key(key);
        let (last, change) =
            (history.changes.len() - 1, history.changes[history.changes.len() - 1]);
        let must_hit =
            change.bytes.is_some() && change.safety > Safety::Nothing && !change.is_forfeit;
        let changes = history.seen.map_or(history.floor..=last, |seen| seen..=seen);
        Expectation { changes, must_hit }
    }

    /// A get has just returned this change, so it must go on doing so.
    pub(super) fn observe(&mut self, key: Key, change: usize, is_shared: bool) {
        let history = self.key(key);
        history.acknowledged = history.acknowledged.max(change);
        (history.floor, history.seen) = (change, Some(change));
        if is_shared {
            history.kill_floor = change;
        }
    }

    /// Panics unless a get may return `found`. Returns the change that it is.
    pub(super) fn check(
        &mut self,
        key: Key,
        expected: &Expectation,
        found: Option<&[u8]>,
    ) -> Option<usize> {
        assert!(found.is_some() || !expected.must_hit, "{key:?} is lost");
        let found = found?;
        let changes = &self.key(key).changes;
        let is_it = |&change: &usize| {
            changes[change].bytes.is_some_and(|it| contents(key, change, it) == found)
        };
        let change =
            (0..changes.len()).rfind(is_it).unwrap_or_else(|| panic!("{key:?} has wrong bytes"));
        assert!(
            expected.changes.contains(&change),
            "{key:?} is stale: {change}, not {:?}",
            expected.changes
        );
        Some(change)
    }
}
