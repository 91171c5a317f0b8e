//! Turns a `location` argument, which is directories or a YAML file, into paths.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use tutti_sdk::config;
use tutti_store::{Bucket, Location};

use crate::convert::{OrRaise, invalid, wrong_type};
use crate::exit::guard_against_exit;

const LOCATION_FORMS: &str = "a directory, a list of directories or a YAML file";

fn raw_path(what: &str, object: &Bound<'_, PyAny>, wanted: &str) -> PyResult<PathBuf> {
    guard_against_exit();
    let text = object.py().import("os")?.call_method1("fsdecode", (object,));
    let text = text.map_err(|_| wrong_type(what, object, wanted))?;
    if !text.is_truthy()? {
        return Err(invalid(object.py(), format!("{what} is empty; pass {wanted}")));
    }
    text.extract()
}

/// A location's paths as the caller wrote them, before `~`, `file://` and commas are parsed.
pub(crate) fn raw_paths(location: &Bound<'_, PyAny>) -> PyResult<Vec<PathBuf>> {
    let path = |object: &Bound<'_, PyAny>| raw_path("the location", object, LOCATION_FORMS);
    if !is_list(location) {
        return Ok(vec![path(location)?]);
    }
    if location.is_empty()? {
        return Err(invalid(location.py(), "the list is empty; name a directory for each drive"));
    }
    location.try_iter()?.map(|item| path(&item?)).collect()
}

/// The directories that `location` names, or its YAML file. `what` names it in errors.
#[pyfunction]
pub(crate) fn parse_location(what: &str, location: &Bound<'_, PyAny>) -> PyResult<Vec<OsString>> {
    let parsed = Location::parse(&raw_paths(location)?).map_err(|error| error.context(what));
    Ok(match parsed.or_raise(location.py())? {
        Location::Config(path) => vec![path.into()],
        Location::Directories(paths) => paths.into_iter().map(Into::into).collect(),
    })
}

/// Checks the URL of a remote level, and returns it in its usual form.
#[pyfunction]
pub(crate) fn parse_remote(what: &str, url: &Bound<'_, PyAny>) -> PyResult<String> {
    let text: String = url.extract().map_err(|_| wrong_type(what, url, "s3://bucket/prefix"))?;
    Bucket::parse_url(what, &text).or_raise(url.py())
}

/// The absolute paths of one directory or of a list of them, which may be empty.
pub(crate) fn directories(what: &str, given: &Bound<'_, PyAny>) -> PyResult<Vec<PathBuf>> {
    let path = |object: &Bound<'_, PyAny>| {
        let raw = raw_path(what, object, "a directory or a list of them")?;
        let path = config::parse_path(&raw, Path::new(""));
        let path = path.map_err(|message| invalid(given.py(), format!("{what}: {message}")))?;
        Ok(std::path::absolute(&path).unwrap_or(path))
    };
    match is_list(given) {
        true => given.try_iter()?.map(|item| path(&item?)).collect(),
        false => Ok(vec![path(given)?]),
    }
}

fn is_list(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}

/// Parses the path of one file or directory, as a config would.
#[pyfunction]
pub(crate) fn parse_path(path: &Bound<'_, PyAny>) -> PyResult<PathBuf> {
    let raw = raw_path("the path", path, "text or a `Path`")?;
    config::parse_path(&raw, Path::new("")).map_err(|message| invalid(path.py(), message))
}
