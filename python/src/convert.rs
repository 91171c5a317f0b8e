//! Errors, sizes, timeouts and reports, between Rust and Python.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use serde::Serialize;
use tutti::{ByteSize, Code, Error};

use crate::exit::guard_thread;

/// The exception for `error`, of the class that its code has.
pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    guard_thread();
    let arguments = (error.code().name(), error.message());
    let errors = py.import("tutti_storage._errors");
    errors
        .and_then(|errors| errors.call_method1("from_status", arguments))
        .map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn invalid(py: Python<'_>, message: impl Into<String>) -> PyErr {
    exception(py, &Code::InvalidArgument.error(message))
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for tutti::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error))
    }
}

pub(crate) fn wrong_type(what: &str, found: &Bound<'_, PyAny>, wanted: &str) -> PyErr {
    match found.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("{what} has the type {name}; pass {wanted}")),
        Err(error) => error,
    }
}

/// A number, or text such as `100GiB`.
#[pyfunction(name = "parse_size")]
pub(crate) fn byte_size(what: &str, size: &Bound<'_, PyAny>) -> PyResult<u64> {
    guard_thread();
    let parsed = size.str()?.to_cow()?.parse::<ByteSize>();
    Ok(parsed.map_err(|error| error.context(what)).or_raise(size.py())?.0)
}

/// Seconds, where `None` is no limit.
pub(crate) fn timeout(py: Python<'_>, seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(py, format!("a timeout cannot be {seconds}; pass seconds from 0, or None")))
        }
        _ => Ok(seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).unwrap_or(Duration::MAX)),
    }
}

/// Copies of keys, which are bytes or text.
pub(crate) fn keys(keys: &Bound<'_, PyAny>) -> PyResult<Vec<Vec<u8>>> {
    guard_thread();
    if keys.is_instance_of::<PyString>() || keys.is_instance_of::<PyBytes>() {
        return Err(wrong_type("`keys`", keys, "a list of keys, even for one"));
    }
    let key = |(index, key): (usize, PyResult<Bound<'_, PyAny>>)| {
        let key = key?;
        if let Ok(bytes) = key.cast::<PyBytes>() {
            return Ok(bytes.as_bytes().to_vec());
        }
        match key.cast::<PyString>() {
            Ok(text) => Ok(text.to_cow()?.into_owned().into_bytes()),
            Err(_) => Err(wrong_type(&format!("key {index}"), &key, "bytes or str")),
        }
    };
    keys.try_iter()?.enumerate().map(key).collect()
}

/// Dicts, lists, numbers and text.
pub(crate) fn report<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    guard_thread();
    let text =
        serde_json::to_string(value).map_err(|error| Code::Internal.error(error.to_string()));
    py.import("json")?.call_method1("loads", (text.or_raise(py)?,))
}
