//! The results of a batch. Only failures and checksums take space.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Op;
use super::driver::Answer;
use crate::{Error, Result};

/// Results gathered so far, by op number, in no order.
#[derive(Default)]
pub(crate) struct Report {
    pub(crate) failures: Vec<(usize, Error)>,
    pub(crate) checksums: Vec<(usize, u32)>,
    /// The indices of the backends that abandoned an op.
    pub(crate) abandoned: BTreeSet<usize>,
}

impl Report {
    pub(super) fn record(&mut self, op: &Op, answer: Answer) {
        self.abandoned.extend(answer.abandoned.then_some(op.backend as usize));
        match answer.result {
            Ok(checksum) => self.checksums.extend(checksum.map(|sum| (op.index(), sum))),
            Err(error) => self.failures.push((op.index(), error)),
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.failures.extend(other.failures);
        self.checksums.extend(other.checksums);
        self.abandoned.extend(other.abandoned);
    }
}

/// How each request of a batch ended. Requests are numbered from 0, as they were passed.
///
/// A request succeeds only if all its bytes were moved. After a failed read its memory range is
/// unspecified, and after a failed write its range of the object is.
#[derive(Clone, Debug)]
#[must_use = "requests may have failed; call `status`"]
pub struct Outcome {
    requests: usize,
    /// `None` when every request succeeded and none has a checksum.
    details: Option<Arc<Details>>,
}

/// Sorted by request.
#[derive(Debug)]
struct Details {
    failures: Vec<(usize, Error)>,
    checksums: Vec<(usize, u32)>,
}

impl Outcome {
    pub(crate) fn new(requests: usize, report: Report) -> Self {
        let Report { mut failures, mut checksums, .. } = report;
        failures.sort_by_key(|entry| entry.0);
        failures.dedup_by_key(|entry| entry.0);
        checksums.sort_unstable_by_key(|entry| entry.0);
        let plain = failures.is_empty() && checksums.is_empty();
        Self { requests, details: (!plain).then(|| Arc::new(Details { failures, checksums })) }
    }

    /// `Ok` if every request succeeded, otherwise the first failure.
    pub fn status(&self) -> Result<()> {
        let mut failures = self.failures();
        match (failures.next(), failures.len()) {
            (None, _) => Ok(()),
            (Some((index, error)), 0) => Err(error.clone().context(format!("request {index}"))),
            (Some((index, error)), more) => {
                Err(error.clone().context(format!("request {index} (and {more} more)")))
            }
        }
    }

    /// The result of each request, in order.
    pub fn results(&self) -> impl ExactSizeIterator<Item = Result<(), &Error>> {
        let mut failures = self.failures().peekable();
        (0..self.requests).map(move |index| {
            failures.next_if(|failure| failure.0 == index).map_or(Ok(()), |(_, error)| Err(error))
        })
    }

    /// The requests that failed, in order.
    pub fn failures(&self) -> impl ExactSizeIterator<Item = (usize, &Error)> {
        let failures = self.details.as_ref().map_or(&[][..], |details| &details.failures);
        failures.iter().map(|(index, error)| (*index, error))
    }

    /// The CRC32C of request `index`, if it asked for one and succeeded.
    pub fn checksum(&self, index: usize) -> Option<u32> {
        let checksums = &self.details.as_ref()?.checksums;
        checksums.binary_search_by_key(&index, |entry| entry.0).ok().map(|at| checksums[at].1)
    }
}
