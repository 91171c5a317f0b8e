//! The `(target, offset, buffer)` tuples of one call on a runtime.

use pyo3::prelude::*;
use tutti::{Direction, Request, StorageRuntime};

use crate::call_buffers::{CallBuffers, Prepared};
use crate::convert::wrong_type;
use crate::region::Region;
use crate::target::Target;

pub(crate) struct CallRequests {
    direction: Direction,
    items: Vec<(Py<Target>, u64, Region)>,
}

impl CallRequests {
    pub(crate) fn parse(
        runtime: &StorageRuntime,
        direction: Direction,
        tuples: &Bound<'_, PyAny>,
    ) -> PyResult<(Self, Prepared)> {
        let mut buffers = CallBuffers::new(tuples.py(), runtime, direction)?;
        let mut items = Vec::new();
        for (index, tuple) in tuples.try_iter()?.enumerate() {
            let (tuple, form) = (tuple?, "a tuple of a Target, an offset from 0 and a buffer");
            let type_error = |_: PyErr| wrong_type(&format!("request {index}"), &tuple, form);
            let (target, offset, buffer): (_, _, Bound<'_, PyAny>) =
                tuple.extract().map_err(type_error)?;
            let region = buffers.add(&buffer, &|| format!("the buffer of request {index}"))?;
            items.push((target, offset, region));
        }
        Ok((Self { direction, items }, buffers.finish()?))
    }

    /// Whether each tuple becomes a request. The runtime refuses empty ones, so they are left out.
    pub(crate) fn is_submitted(&self) -> Vec<bool> {
        self.items.iter().map(|(_, _, region)| !region.range.is_empty()).collect()
    }

    pub(crate) fn requests(&self) -> Vec<Request<'_>> {
        let with_bytes = self.items.iter().filter(|(_, _, region)| !region.range.is_empty());
        let requests = with_bytes.filter_map(|(target, offset, region)| {
            let (target, memory) = (target.get().target(), region.memory.as_ref()?);
            Some(Request::new(self.direction, target, *offset, memory, region.range.clone()))
        });
        requests.collect()
    }

    pub(crate) fn into_regions(self) -> Vec<Region> {
        self.items.into_iter().map(|(_, _, region)| region).collect()
    }
}
