//! Answers the requests of a [`KeyListing`](crate::KeyListing), from all the logs that its client can
//! use.

use std::cmp::Reverse;

use super::Logs;
use crate::format::KeyHash;
use crate::protocol::listing::{ListReply, ListRequest, SegmentId, SegmentVersion};
use crate::watched::{self, Job};

pub(super) fn answer(logs: &Logs, request: ListRequest) -> ListReply {
    match request {
        ListRequest::Segments => ListReply::Segments(segments(logs)),
        ListRequest::Values(SegmentId { member, number }, namespace) => {
            let log = logs.iter().find(|(_, log)| log.member.0 == member);
            let values = log.map(|(_, log)| log.listed_values(number, &namespace));
            ListReply::Values(values.unwrap_or_default())
        }
        ListRequest::Keys(hashes) => ListReply::Keys(keys(logs, &hashes)),
    }
}

/// The drives fill side by side, so segments at the same distance from their heads are about as old.
fn segments(logs: &Logs) -> Vec<(SegmentId, SegmentVersion)> {
    let by_age = logs.iter().flat_map(|(_, log)| log.segment_versions().into_iter().rev().zip(0..));
    let mut all: Vec<(_, usize)> = by_age.collect();
    all.sort_by_key(|&(_, age)| Reverse(age));
    all.into_iter().map(|(segment, _)| segment).collect()
}

/// A drive that fails or hangs costs only its own keys.
fn keys(logs: &Logs, hashes: &[KeyHash]) -> Vec<Option<Vec<u8>>> {
    let jobs = logs.iter().map(|(_, log)| {
        let (own, hashes) = (log.clone(), hashes.to_vec());
        Job::on(&log.backend, move || own.read_keys(&hashes))
    });
    let mut all = vec![None; hashes.len()];
    for keys in watched::run_all(jobs.collect(), || {}).into_iter().flatten() {
        all.iter_mut().zip(keys).filter(|(_, key)| key.is_some()).for_each(|(to, key)| *to = key);
    }
    all
}
