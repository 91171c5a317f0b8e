//! The `(target, offset, buffer)` tuples of one call on a runtime.

use pyo3::prelude::*;
use tutti::{Direction, Outcome, Request, Result, StorageRuntime};

use crate::convert::wrong_type;
use crate::lending::{Lending, Lent};
use crate::region::Region;
use crate::target::Target;

pub(crate) struct Transfers {
    direction: Direction,
    lent: Vec<(Py<Target>, u64, Region)>,
}

impl Transfers {
    pub(crate) fn lend(
        runtime: &StorageRuntime,
        direction: Direction,
        tuples: &Bound<'_, PyAny>,
    ) -> PyResult<(Self, Lent)> {
        let (mut lending, mut lent) = (Lending::new(tuples.py(), runtime, direction)?, Vec::new());
        for (index, tuple) in tuples.try_iter()?.enumerate() {
            let (tuple, form) = (tuple?, "a tuple of a Target, an offset from 0 and a buffer");
            let refusal = |_: PyErr| wrong_type(&format!("request {index}"), &tuple, form);
            let (target, offset, buffer): (_, _, Bound<'_, PyAny>) =
                tuple.extract().map_err(refusal)?;
            let region = lending.region(&buffer, &|| format!("the buffer of request {index}"))?;
            lent.push((target, offset, region));
        }
        Ok((Self { direction, lent }, lending.finish()?))
    }

    /// For each, whether it has bytes. The runtime takes no others.
    pub(crate) fn is_submitted(&self) -> Vec<bool> {
        self.lent.iter().map(|(_, _, region)| !region.range.is_empty()).collect()
    }

    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        let with_bytes = self.lent.iter().filter(|(_, _, region)| !region.range.is_empty());
        let requests = with_bytes.filter_map(|(target, offset, region)| {
            let (target, memory) = (target.get().target(), region.memory.as_ref()?);
            Some(Request::new(self.direction, target, *offset, memory, region.range.clone()))
        });
        requests.collect()
    }

    pub(crate) fn into_regions(self) -> Vec<Region> {
        self.lent.into_iter().map(|(_, _, region)| region).collect()
    }
}

/// One for each tuple.
pub(crate) fn results(outcome: &Outcome, is_submitted: &[bool]) -> Vec<Result<bool>> {
    let mut results = outcome.results();
    let result = |&is_submitted: &bool| match is_submitted.then(|| results.next()).flatten() {
        Some(Err(error)) => Err(error.clone()),
        _ => Ok(true),
    };
    is_submitted.iter().map(result).collect()
}

pub(crate) fn first_failure(results: Vec<Result<bool>>) -> Result<()> {
    results.into_iter().enumerate().try_for_each(|(index, result)| {
        result.map(drop).map_err(|error| error.context(format!("request {index}")))
    })
}
