//! Which directories are this set's drives, as their labels tell.

use std::collections::BTreeSet;
use std::sync::Arc;

use tutti_sdk::{Code, Error, Result};

use crate::array::Array;
use crate::disk::{Disk, Drive, is_shortage};
use crate::format::{Label, Scheme};

/// The drives that can be used now: at least N.
pub(crate) struct Members<D: Disk> {
    pub(crate) array: Arc<Array<D>>,
    pub(crate) set: u64,
    /// By index.
    pub(crate) drives: Vec<Option<Arc<D::Drive>>>,
}

impl<D: Disk> Clone for Members<D> {
    fn clone(&self) -> Self {
        Self { array: self.array.clone(), set: self.set, drives: self.drives.clone() }
    }
}

/// What is in a drive's place.
pub(super) enum Seen<D: Disk> {
    Unusable(String),
    Unlabelled(Arc<D::Drive>),
    Labelled(Arc<D::Drive>, Label),
}

/// What is in every drive's place, at one moment.
pub(super) struct Census<D: Disk> {
    pub(super) array: Arc<Array<D>>,
    pub(super) seen: Vec<Seen<D>>,
}

impl<D: Disk> Census<D> {
    /// Changes nothing.
    pub(super) fn take(array: &Arc<Array<D>>) -> Result<Self> {
        let look = |index| {
            let found = array.disk.attach(index).and_then(|drive| Ok((drive.label()?, drive)));
            Ok(match found {
                Err(error) if is_shortage(&error) => return Err(error),
                Err(error) if error.code() == Code::NotFound => Seen::Unusable("is missing".into()),
                Err(error) => Seen::Unusable(format!("cannot be used ({})", error.message())),
                Ok((None, drive)) => Seen::Unlabelled(drive),
                Ok((Some(bytes), drive)) => {
                    let label = Label::from_file(&bytes);
                    match label.map_err(|error| error.context(array.disk.name(index)))? {
                        Some(label) => Seen::Labelled(drive, label),
                        None => Seen::Unusable("has a damaged label".into()),
                    }
                }
            })
        };
        let seen = (0..array.geometry.width()).map(look).collect::<Result<_>>()?;
        Ok(Self { array: array.clone(), seen })
    }

    pub(super) fn labels(&self) -> impl Iterator<Item = (usize, &Arc<D::Drive>, &Label)> {
        self.seen.iter().enumerate().filter_map(|(index, seen)| match seen {
            Seen::Labelled(drive, label) => Some((index, drive, label)),
            _ => None,
        })
    }

    /// Whether every drive is there, and none has a label.
    pub(super) fn is_blank(&self) -> bool {
        self.seen.iter().all(|seen| matches!(seen, Seen::Unlabelled(_)))
    }

    /// Of the sets that have been completed, the one with the most drives here.
    pub(super) fn set(&self) -> Option<u64> {
        let sets = self.labels().filter(|(.., label)| label.complete).map(|(.., label)| label.set);
        sets.max_by_key(|&set| self.labels().filter(|(.., label)| label.set == set).count())
    }

    /// Refuses drives that the config cannot be right about.
    pub(super) fn check_config(&self, set: u64) -> Result<()> {
        self.labels().try_for_each(|(index, _, label)| match self.mismatch(set, index, label) {
            Some(fault) => {
                Err(Code::InvalidArgument.error(format!("{} {fault}", self.array.disk.name(index))))
            }
            None => Ok(()),
        })
    }

    fn mismatch(&self, set: u64, index: usize, label: &Label) -> Option<String> {
        let (theirs, ours) = (&label.scheme, self.array.scheme());
        let shape = |scheme: &Scheme| (scheme.data, scheme.parity, scheme.stripe_unit);
        Some(if label.set != set {
            "belongs to another erasure set; put this set's drive, or an empty one, there".into()
        } else if shape(theirs) != shape(&ours) {
            let (data, parity, unit) = shape(theirs);
            format!(
                "was set up with `data_shards: {data}, parity_shards: {parity}, stripe_unit: \
                 {unit}`, which cannot change; put those back in the config"
            )
        } else if *theirs != ours || label.roster.len() != self.seen.len() {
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

    pub(super) fn retired(&self, set: u64) -> BTreeSet<u64> {
        let ours = self.labels().filter(|(.., label)| label.set == set);
        ours.flat_map(|(.., label)| &label.retired).copied().collect()
    }

    /// By index, a member of `set`, or what is wrong and the remedy.
    pub(super) fn verdicts(&self, set: u64) -> Vec<Result<Arc<D::Drive>, String>> {
        const REMEDY: &str = "bring the drive back, or put an empty directory there and run \
                              `tutti rebuild -c CONFIG --replace DIR`";
        let retired = self.retired(set);
        let judge = |(index, seen): (usize, &Seen<D>)| match seen {
            Seen::Unusable(fault) => Err(format!("{fault}; {REMEDY}")),
            Seen::Unlabelled(_) => Err(format!("has no label, as if unmounted; {REMEDY}")),
            Seen::Labelled(drive, label) => match self.mismatch(set, index, label) {
                Some(fault) => Err(fault),
                None if retired.contains(&label.roster[index]) => {
                    Err("was replaced; empty it, and run `tutti rebuild -c CONFIG --replace DIR`"
                        .to_owned())
                }
                None => Ok(drive.clone()),
            },
        };
        self.seen.iter().enumerate().map(judge).collect()
    }

    pub(super) fn members(&self, set: u64) -> Result<Members<D>> {
        let drives: Vec<_> = self.verdicts(set).into_iter().map(Result::ok).collect();
        if drives.iter().flatten().count() < self.array.geometry.data {
            return Err(self.loss((0..drives.len()).filter(|&index| drives[index].is_none())));
        }
        Ok(Members { array: self.array.clone(), set, drives })
    }

    fn loss(&self, lost: impl Iterator<Item = usize>) -> Error {
        let names: Vec<_> = lost.map(|index| self.array.disk.name(index)).collect();
        Code::DataLoss.error(format!(
            "{} drives are missing, unlabelled or replaced ({}), and parity covers {}; nothing was \
             changed, so the data is back when enough of them are",
            names.len(),
            names.join(", "),
            self.array.geometry.parity
        ))
    }
}
