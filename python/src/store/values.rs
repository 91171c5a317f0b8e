//! The puts and gets of a [`Store`].

use std::ops::Bound as Edge;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use tutti::{Code, Direction, Stream};
use tutti_store::Value;

use super::Store;
use crate::call_buffers::{CallBuffers, Prepared};
use crate::convert::{self, Object, OrRaise, invalid, wrong_type};
use crate::exit::guard_against_exit;
use crate::gil::without_gil;
use crate::interrupt::{self, SIGNAL_POLL_INTERVAL, is_main_thread, start_and_wait};
use crate::pending::{Operation, Pending, hits};

/// How long the main thread sleeps before it tries a full write queue again.
const FULL_QUEUE_DELAY: Duration = Duration::from_millis(1);

impl Store {
    pub(super) fn put_values(
        &self,
        py: Python<'_>,
        keys: &Object<'_>,
        buffers: &Object<'_>,
    ) -> PyResult<Vec<bool>> {
        let (keys, values, Prepared { stream, .. }) =
            self.prepare(Direction::Write, keys, buffers)?;
        let results = match stream.is_some() || is_main_thread() {
            true => self.put_interruptibly(py, &keys, values, stream.as_ref())?,
            false => without_gil(py, || self.0.put(&keys, values))?,
        };
        Ok(results.iter().map(Result::is_ok).collect())
    }

    pub(super) fn get_values(
        &self,
        keys: &Object<'_>,
        buffers: &Object<'_>,
        parts: Option<&Object<'_>>,
    ) -> PyResult<Vec<bool>> {
        let (py, parts) = (keys.py(), part_range(parts)?);
        let (keys, values, Prepared { stream, destinations, .. }) =
            self.prepare(Direction::Read, keys, buffers)?;
        let (store, runtime) = (&**self.0, self.0.runtime());
        if stream.is_none() && !is_main_thread() {
            return hits(py, without_gil(py, || store.get(&keys, values, parts))?);
        }
        let start = || match &stream {
            Some(stream) => store.submit_get_on(stream, &keys, values, parts),
            None => store.submit_get_inline(&keys, values, parts, SIGNAL_POLL_INTERVAL),
        };
        let abandon = |get: tutti_store::Pending<bool>, stop: &PyErr| {
            get.cancel_reads();
            interrupt::track_abandoned(py, stop, runtime, destinations, move || get.is_done());
        };
        hits(py, start_and_wait(py, start, tutti_store::Pending::wait_timeout, abandon)?)
    }

    pub(super) fn start_put(&self, keys: &Object<'_>, buffers: &Object<'_>) -> PyResult<Pending> {
        let py = keys.py();
        let (keys, values, Prepared { stream, filled, .. }) =
            self.prepare(Direction::Write, keys, buffers)?;
        let pending = without_gil(py, || match stream {
            Some(stream) => self.0.submit_put_on(&stream, &keys, values),
            None => self.0.submit_put(&keys, values),
        })?;
        Ok(Pending::new(Operation::Put(pending), Direction::Write, filled))
    }

    pub(super) fn start_get(
        &self,
        keys: &Object<'_>,
        buffers: &Object<'_>,
        parts: Option<&Object<'_>>,
    ) -> PyResult<Pending> {
        let (py, parts) = (keys.py(), part_range(parts)?);
        let (keys, values, Prepared { stream, filled, .. }) =
            self.prepare(Direction::Read, keys, buffers)?;
        let pending = without_gil(py, || match stream {
            Some(stream) => self.0.submit_get_on(&stream, &keys, values, parts),
            None => self.0.submit_get(&keys, values, parts),
        })?;
        Ok(Pending::new(Operation::Get(pending), Direction::Read, filled))
    }

    fn prepare(
        &self,
        direction: Direction,
        keys: &Object<'_>,
        buffers: &Object<'_>,
    ) -> PyResult<(Vec<Vec<u8>>, Vec<Value>, Prepared)> {
        let py = keys.py();
        // A closed store's runtime refuses to register buffers. Report the store's error instead.
        let closed = |error| {
            py.detach(|| self.0.contains_locally(&[b"any"])).or_raise(py).err().unwrap_or(error)
        };
        let mut call = CallBuffers::new(py, self.0.runtime(), direction)?;
        let (keys, values) = (convert::keys(keys)?, call.add_values(buffers).map_err(closed)?);
        Ok((keys, values, call.finish()?))
    }

    /// A put that Ctrl-C can end, both while the write queue is full and afterwards.
    fn put_interruptibly(
        &self,
        py: Python<'_>,
        keys: &[Vec<u8>],
        mut values: Vec<Value>,
        stream: Option<&Stream>,
    ) -> PyResult<Vec<tutti::Result<()>>> {
        let store = &**self.0;
        loop {
            let start = || {
                let started = match stream {
                    Some(stream) => store.submit_put_on(stream, keys, values.clone()),
                    None => store.submit_put(keys, values.clone()),
                };
                match started {
                    Err(error) if error.code() == Code::Busy && stream.is_none() => {
                        std::thread::sleep(FULL_QUEUE_DELAY);
                        Ok(None)
                    }
                    started => {
                        values.clear();
                        started.map(Some)
                    }
                }
            };
            let wait = |put: &Option<tutti_store::Pending<()>>, time| {
                put.as_ref().map(|put| put.wait_timeout(time)).transpose()
            };
            // The caller may change the buffers after Ctrl-C, so the values must never be found.
            let abandon = |_, _: &PyErr| drop(py.detach(|| store.delete(keys)));
            match start_and_wait(py, start, wait, abandon)? {
                Some(results) => return Ok(results),
                None => py.check_signals()?,
            }
        }
    }
}

fn part_range(parts: Option<&Object<'_>>) -> PyResult<(Edge<usize>, Edge<usize>)> {
    guard_against_exit();
    let Some(parts) = parts else { return Ok((Edge::Unbounded, Edge::Unbounded)) };
    let (start, stop, step) = match parts.cast::<PyRange>() {
        Ok(range) => (range.start()?, range.stop()?, range.step()?),
        Err(_) => {
            let part = parts.extract::<isize>();
            let part =
                part.map_err(|_| wrong_type("`parts`", parts, "a part's number or a range"))?;
            (part, part.saturating_add(1), 1)
        }
    };
    if start < 0 || start >= stop || step != 1 {
        let message = format!("`parts` cannot be {parts}; pass one or more parts in a row, from 0");
        return Err(invalid(parts.py(), message));
    }
    Ok((Edge::Included(start as usize), Edge::Excluded(stop as usize)))
}
