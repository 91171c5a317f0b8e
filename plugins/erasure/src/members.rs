//! Reads the drives' labels, to learn which directories are members of the set.

use std::collections::BTreeSet;
use std::sync::Arc;

use tutti_sdk::{Code, Result};

use crate::array::Array;
use crate::format::{Label, Scheme};
use crate::storage::{Drive, Storage, is_shortage};

/// The drives of a set that are usable now. There are at least N.
pub(crate) struct Members<S: Storage> {
    pub(crate) array: Arc<Array<S>>,
    pub(crate) set: u64,
    /// By drive index, with `None` for a drive that is missing or not a member.
    pub(crate) drives: Vec<Option<Arc<S::Drive>>>,
}

impl<S: Storage> Clone for Members<S> {
    fn clone(&self) -> Self {
        Self { array: self.array.clone(), set: self.set, drives: self.drives.clone() }
    }
}

impl<S: Storage> Members<S> {
    pub(crate) fn contains(&self, drive: usize) -> bool {
        self.drives[drive].is_some()
    }
}

/// What was found at one drive's position.
pub(crate) enum DriveState<S: Storage> {
    Unusable(String),
    Unlabelled(Arc<S::Drive>),
    Labelled(Arc<S::Drive>, Label),
}

impl<S: Storage> DriveState<S> {
    fn read(array: &Array<S>, index: usize) -> Result<Self> {
        Ok(match array.storage.attach(index).and_then(|drive| Ok((drive.label()?, drive))) {
            Err(error) if is_shortage(&error) => return Err(error),
            Err(error) if error.code() == Code::NotFound => Self::Unusable("is missing".into()),
            Err(error) => Self::Unusable(format!("cannot be used ({})", error.message())),
            Ok((None, drive)) => Self::Unlabelled(drive),
            Ok((Some(bytes), drive)) => match Label::from_file(&bytes) {
                Ok(Some(label)) => Self::Labelled(drive, label),
                Ok(None) => Self::Unusable("has a damaged label".into()),
                Err(newer) => return Err(newer.context(array.storage.drive_name(index))),
            },
        })
    }
}

/// The state of every drive at one moment. Taking it writes nothing.
pub(crate) struct LabelScan<S: Storage> {
    pub(crate) array: Arc<Array<S>>,
    pub(crate) states: Vec<DriveState<S>>,
}

impl<S: Storage> LabelScan<S> {
    pub(crate) fn read(array: &Arc<Array<S>>) -> Result<Self> {
        let states = (0..array.geometry.width()).map(|index| DriveState::read(array, index));
        Ok(Self { array: array.clone(), states: states.collect::<Result<_>>()? })
    }

    pub(crate) fn labels(&self) -> impl Iterator<Item = (usize, &Arc<S::Drive>, &Label)> {
        self.states.iter().enumerate().filter_map(|(index, state)| match state {
            DriveState::Labelled(drive, label) => Some((index, drive, label)),
            _ => None,
        })
    }

    /// Whether every drive is there, and none has a label.
    pub(crate) fn is_blank(&self) -> bool {
        self.states.iter().all(|state| matches!(state, DriveState::Unlabelled(_)))
    }

    /// The id of the complete set that has the most drives here, if there is any.
    pub(crate) fn set(&self) -> Option<u64> {
        let sets = self.labels().filter(|(.., label)| label.complete).map(|(.., label)| label.set);
        sets.max_by_key(|&set| self.labels().filter(|(.., label)| label.set == set).count())
    }

    /// Fails if any label contradicts the config, or belongs to another set.
    pub(crate) fn check_config(&self, set: u64) -> Result<()> {
        self.labels().try_for_each(|(index, _, label)| match self.mismatch(set, index, label) {
            Some(problem) => Err(Code::InvalidArgument
                .error(format!("{} {problem}", self.array.storage.drive_name(index)))),
            None => Ok(()),
        })
    }

    fn mismatch(&self, set: u64, index: usize, label: &Label) -> Option<String> {
        let (stored, configured) = (&label.scheme, self.array.scheme());
        let shape = |scheme: &Scheme| (scheme.data, scheme.parity, scheme.stripe_unit);
        Some(if label.set != set {
            "belongs to another erasure set; put this set's drive, or an empty one, there".into()
        } else if shape(stored) != shape(&configured) {
            let (data, parity, unit) = shape(stored);
            format!(
                "was set up with `data_shards: {data}, parity_shards: {parity}, stripe_unit: \
                 {unit}`, which cannot change; put those back in the config"
            )
        } else if *stored != configured || label.drive_ids.len() != self.states.len() {
            "was set up with another `matrix`, which cannot change; put that back in the config"
                .into()
        } else if usize::from(label.index) != index {
            format!(
                "is drive {} of its set, counting from 0, but is listed as drive {index}; list or \
                 mount the drives in their first order",
                label.index
            )
        } else {
            return None;
        })
    }

    pub(crate) fn retired(&self, set: u64) -> BTreeSet<u64> {
        let ours = self.labels().filter(|(.., label)| label.set == set);
        ours.flat_map(|(.., label)| &label.retired).copied().collect()
    }

    /// For each index, the drive if it is a member of `set`, or else its problem and the remedy.
    pub(crate) fn classify(&self, set: u64) -> Vec<Result<Arc<S::Drive>, String>> {
        const REMEDY: &str = "bring the drive back, or put an empty directory there and run \
                              `tutti rebuild -c CONFIG --replace DIR`";
        let retired = self.retired(set);
        let classify = |(index, state): (usize, &DriveState<S>)| match state {
            DriveState::Unusable(problem) => Err(format!("{problem}; {REMEDY}")),
            DriveState::Unlabelled(_) => Err(format!("has no label, as if unmounted; {REMEDY}")),
            DriveState::Labelled(drive, label) => match self.mismatch(set, index, label) {
                Some(problem) => Err(problem),
                None if retired.contains(&label.drive_ids[index]) => {
                    Err("was replaced; empty it, and run `tutti rebuild -c CONFIG --replace DIR`"
                        .to_owned())
                }
                None => Ok(drive.clone()),
            },
        };
        self.states.iter().enumerate().map(classify).collect()
    }

    pub(crate) fn members(&self, set: u64) -> Result<Members<S>> {
        let drives: Vec<_> = self.classify(set).into_iter().map(Result::ok).collect();
        if drives.iter().flatten().count() >= self.array.geometry.data {
            return Ok(Members { array: self.array.clone(), set, drives });
        }
        let lost = (0..drives.len()).filter(|&index| drives[index].is_none());
        let names: Vec<_> = lost.map(|index| self.array.storage.drive_name(index)).collect();
        Err(Code::DataLoss.error(format!(
            "{} drives are missing, unlabelled or replaced ({}), and parity covers {}; nothing was \
             changed, so the data is back when enough of them are",
            names.len(),
            names.join(", "),
            self.array.geometry.parity
        )))
    }
}
