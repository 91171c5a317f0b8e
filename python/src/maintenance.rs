//! What the `health`, `verify` and `maintain` calls of a store and of a runtime have in common.

use std::ops::ControlFlow;
use std::sync::mpsc::{self, RecvTimeoutError, TrySendError};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use serde::Serialize;
use tutti::{Capability, Code, Health, Maintenance, Result, StorageRuntime};
use tutti_os::thread::spawn;

use crate::convert::{Object, OrRaise, invalid, report, wrong_type};
use crate::interrupt::{self, panicked, still_running};
use crate::location::directories;

pub(crate) fn health_report<'py>(py: Python<'py>, health: &Health) -> PyResult<Object<'py>> {
    let dict = report(py, health)?;
    dict.set_item("healthy", health.is_healthy()).map(|()| dict)
}

/// Parses the arguments `task` and `replace` of `maintain`.
pub(crate) fn parse_task(
    py: Python<'_>,
    task: &str,
    replace: Option<&Object<'_>>,
) -> PyResult<Maintenance> {
    let replaced = replace.map(|paths| directories("`replace`", paths)).transpose()?;
    match (task, replaced.filter(|paths| !paths.is_empty())) {
        ("rebuild", None) => Ok(Maintenance::Rebuild),
        ("rebuild", Some(paths)) => Ok(Maintenance::Replace(paths)),
        ("scrub", None) => Ok(Maintenance::Scrub),
        ("scrub", Some(_)) => {
            Err(invalid(py, "a scrub replaces no drive; pass `replace` with the task \"rebuild\""))
        }
        _ => Err(invalid(py, format!("there is no task {task:?}; pass \"rebuild\" or \"scrub\""))),
    }
}

/// The scheme that the caller gave, or else that of the only backend with the capability.
pub(crate) fn choose_scheme(
    runtime: &StorageRuntime,
    given: Option<String>,
    needs: Capability,
) -> Result<String> {
    let able = runtime.backends().filter(|backend| backend.supports(needs));
    let able: Vec<_> = able.map(|backend| backend.scheme.to_string()).collect();
    match (given, &able[..]) {
        (Some(scheme), _) => Ok(scheme),
        (None, [only]) => Ok(only.clone()),
        (None, []) => Err(Code::Unsupported.error(
            "no backend of this runtime keeps redundancy; this call is for contracts such as \
             `erasure-nvme`",
        )),
        (None, _) => Err(Code::InvalidArgument.error(format!(
            "several backends keep redundancy; pass one of {} as `scheme`",
            able.join(", ")
        ))),
    }
}

enum Update<T> {
    Step(T),
    End(Result<T>),
}

/// Runs `work` on a thread of its own, and returns its last report as a dict. `progress` is called on
/// this thread with each report. If it or a signal's handler raises, the work stops at its next step.
pub(crate) fn run_with_progress<'py, T: Serialize + Clone + Send + 'static>(
    py: Python<'py>,
    progress: Option<&Object<'py>>,
    work: impl FnOnce(&mut dyn FnMut(&T) -> ControlFlow<()>) -> Result<T> + Send + 'static,
) -> PyResult<Object<'py>> {
    if let Some(other) = progress.filter(|progress| !progress.is_callable()) {
        return Err(wrong_type("`progress`", other, "a function that takes a dict"));
    }
    let (sender, receiver) = mpsc::sync_channel(1);
    let body = move || {
        // A slow callback misses steps, and does not hold up the work.
        let result = work(&mut |step| match sender.try_send(Update::Step(step.clone())) {
            Err(TrySendError::Disconnected(_)) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        let _ = sender.send(Update::End(result));
    };
    spawn("tutti-maintain", body).or_raise(py)?;
    let receiver = Mutex::new(receiver);
    let receive =
        |time| match receiver.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(time) {
            Ok(update) => Ok(update),
            Err(RecvTimeoutError::Timeout) => Err(still_running()),
            Err(RecvTimeoutError::Disconnected) => Ok(Update::End(Err(panicked()))),
        };
    loop {
        py.check_signals()?;
        let (state, has_ended) = match interrupt::wait(py, None, receive)? {
            Update::Step(state) => (state, false),
            Update::End(result) => (result.or_raise(py)?, true),
        };
        let dict = report(py, &state)?;
        // Where a backend resumes is of no use to the caller.
        dict.call_method1("pop", ("cursor", py.None()))?;
        if let Some(progress) = progress {
            progress.call1((&dict,))?;
        }
        if has_ended {
            return Ok(dict);
        }
    }
}
