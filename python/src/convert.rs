//! Converts errors, sizes, durations, keys and reports between Rust and Python.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDelta, PyString};
use serde::Serialize;
use tutti::{ByteSize, Code, Error};

use crate::exit::guard_against_exit;

pub(crate) type Object<'py> = Bound<'py, PyAny>;
/// Names an argument, such as `layer 3`. It is called only to make an error.
pub(crate) type Name<'a> = &'a dyn Fn() -> String;

/// The exception for `error`, of the class that `_errors.py` has for its code.
pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    guard_against_exit();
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

/// Parses a number of bytes, or text such as `100GiB`. `what` names the argument in errors.
#[pyfunction(name = "parse_size")]
pub(crate) fn byte_size(what: &str, size: &Bound<'_, PyAny>) -> PyResult<u64> {
    guard_against_exit();
    let parsed = size.str()?.to_cow()?.parse::<ByteSize>();
    Ok(parsed.map_err(|error| error.context(what)).or_raise(size.py())?.0)
}

/// Parses a time to live: seconds, a `timedelta`, or text such as `12h`. `what` names the argument
/// in errors.
pub(crate) fn ttl(what: &str, given: &Object<'_>) -> PyResult<Duration> {
    guard_against_exit();
    let text = match given.is_instance_of::<PyDelta>() {
        true => given.call_method0("total_seconds")?.str()?,
        false => given.str()?,
    };
    // Lower case makes `30M` minutes, which `humantime` would read as months.
    let text = text.to_cow()?.trim().to_lowercase();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    if let Some(ttl) = parsed.filter(|ttl| !ttl.is_zero()) {
        return Ok(ttl);
    }
    let message = format!(
        "{what} is {}, which is not a finite time above zero; write seconds or text such as 90s, \
         30m, 12h or 7d, or leave it out",
        given.repr()?
    );
    Err(invalid(given.py(), message))
}

/// Parses a time to live as `Store` does, and returns it in seconds.
#[pyfunction]
pub(crate) fn parse_ttl(what: &str, given: &Object<'_>) -> PyResult<f64> {
    Ok(ttl(what, given)?.as_secs_f64())
}

/// Converts a timeout in seconds. `None` means no limit.
pub(crate) fn timeout(py: Python<'_>, seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(py, format!("a timeout cannot be {seconds}; pass seconds from 0, or None")))
        }
        _ => Ok(seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).unwrap_or(Duration::MAX)),
    }
}

/// Copies an iterable of `bytes` or `str` keys, so that they can be used without the GIL.
pub(crate) fn keys(keys: &Bound<'_, PyAny>) -> PyResult<Vec<Vec<u8>>> {
    guard_against_exit();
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

/// Converts `value` to plain dicts, lists, numbers and strings, by way of JSON.
pub(crate) fn report<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    guard_against_exit();
    let text =
        serde_json::to_string(value).map_err(|error| Code::Internal.error(error.to_string()));
    py.import("json")?.call_method1("loads", (text.or_raise(py)?,))
}
