//! Keeps the GIL and the runtime's threads apart.
//!
//! Those threads must never wait for the GIL, as its holder may be waiting for them. So they put
//! log records, and Python references to release, in the [`GilQueue`]. A call that does I/O drains
//! the queue before it returns, and a thread in `_process.py` drains it between calls.

use std::fmt;
use std::mem::take;
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};

use arc_swap::ArcSwapOption;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tutti_os::fork::Process;

use crate::convert::OrRaise;
use crate::exit::guard_against_exit;

/// The most log records that the queue holds. Further ones are counted and dropped.
const RECORDS_MAX: usize = 4096;
const WARNING: u8 = 30;

/// A forked child makes its own queue, as another thread may have held the parent's lock.
static CURRENT: ArcSwapOption<GilQueue> = ArcSwapOption::const_empty();

pub(crate) struct GilQueue {
    process: Process,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each log record's level, as `logging` numbers them, and its message.
    records: Vec<(u8, String)>,
    dropped_records: usize,
    objects: Vec<Py<PyAny>>,
    /// Whether the drain thread is asleep, so that the next update must wake it.
    has_waiter: bool,
    /// Set when the interpreter exits.
    is_closed: bool,
}

impl GilQueue {
    /// Returns this process's queue. The first call makes it and starts its drain thread.
    pub(crate) fn open(py: Python<'_>) -> PyResult<Arc<Self>> {
        static SUBSCRIBE: Once = Once::new();
        guard_against_exit();
        SUBSCRIBE.call_once(|| {
            let subscriber =
                tracing_subscriber::registry().with(LevelFilter::DEBUG).with(LogForwarder);
            // This library has its own copy of `tracing`, and nothing else subscribes to it.
            let _ = tracing::subscriber::set_global_default(subscriber);
        });
        if let Some(queue) = Self::current() {
            return Ok(queue);
        }
        let (state, changed) = Default::default();
        let queue = Arc::new(Self { process: Process::current(), state, changed });
        std::mem::forget(CURRENT.swap(Some(queue.clone())));
        py.import("tutti_storage._process")?.call_method0("start_drain_thread")?;
        Ok(queue)
    }

    fn current() -> Option<Arc<Self>> {
        CURRENT.load_full().filter(|queue| queue.process.is_current())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        if take(&mut state.has_waiter) {
            self.changed.notify_all();
        }
    }
}

/// A reference to a Python object that any thread may drop: the release goes through the queue.
pub(crate) struct KeepAlive {
    object: Option<Py<PyAny>>,
    queue: Arc<GilQueue>,
}

impl KeepAlive {
    pub(crate) fn new(object: Bound<'_, PyAny>, queue: &Arc<GilQueue>) -> Self {
        Self { object: Some(object.unbind()), queue: queue.clone() }
    }
}

impl Drop for KeepAlive {
    fn drop(&mut self) {
        match self.queue.process.is_current() {
            true => self.queue.update(|state| state.objects.extend(self.object.take())),
            false => std::mem::forget(self.object.take()),
        }
    }
}

/// Releases the queued references, whose I/O has ended.
pub(crate) fn release_objects(_: Python<'_>) {
    guard_against_exit();
    let objects = GilQueue::current().map(|queue| take(&mut queue.lock().objects));
    drop(objects);
}

/// Releases the queued references, and passes the queued records to `logging`.
#[pyfunction]
pub(crate) fn drain_gil_queue(py: Python<'_>) -> PyResult<()> {
    guard_against_exit();
    let Some(queue) = GilQueue::current() else { return Ok(()) };
    let mut state = queue.lock();
    let (mut records, objects) = (take(&mut state.records), take(&mut state.objects));
    let lost = take(&mut state.dropped_records);
    drop(state);
    drop(objects);
    records.extend((lost > 0).then(|| (WARNING, format!("{lost} more records were dropped"))));
    if !records.is_empty() {
        let logger = py.import("logging")?.call_method1("getLogger", ("tutti_storage",))?;
        for (level, message) in records {
            logger.call_method1("log", (level, "%s", message))?;
        }
    }
    Ok(())
}

/// Blocks until the queue has something in it. Returns `false` once the queue is closed.
#[pyfunction]
pub(crate) fn wait_for_gil_queue(py: Python<'_>) -> bool {
    let Some(queue) = GilQueue::current() else { return false };
    let is_idle = |state: &mut State| {
        state.has_waiter = state.records.is_empty() && state.objects.is_empty() && !state.is_closed;
        state.has_waiter
    };
    py.detach(|| {
        queue.changed.wait_while(queue.lock(), is_idle).is_ok_and(|state| !state.is_closed)
    })
}

/// Stops the drain thread for good. Calls still drain the queue as they return.
#[pyfunction]
pub(crate) fn close_gil_queue() {
    GilQueue::current().inspect(|queue| queue.update(|state| state.is_closed = true));
}

/// Runs `work` without the GIL, and then drains the queue.
pub(crate) fn without_gil<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tutti::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    drain_gil_queue(py)?;
    result.or_raise(py)
}

/// Drops its value without the GIL, since closing a runtime, store or target may wait for drives.
pub(crate) struct DropWithoutGil<T: Send>(Option<T>);

impl<T: Send> DropWithoutGil<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DropWithoutGil<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for DropWithoutGil<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

/// Queues `tracing` events for Python's `logging`.
struct LogForwarder;

impl<S: Subscriber> Layer<S> for LogForwarder {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => WARNING,
            Level::INFO => 20,
            _ => 10,
        };
        // Other crates' info and debug records are of no use to Tutti's users.
        let is_wanted = level >= WARNING || event.metadata().target().starts_with("tutti");
        let Some(queue) = GilQueue::current().filter(|_| is_wanted) else { return };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        queue.update(|state| match state.records.len() < RECORDS_MAX {
            true => state.records.push((level, message)),
            false => state.dropped_records += 1,
        });
    }
}
