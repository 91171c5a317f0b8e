//! Carries log records, and objects to let go of, from the runtime's threads to Python.
//!
//! Those threads must not wait for the GIL: its holder may be waiting for them. Each call delivers
//! what is there before it returns, and a Python thread does so when nobody calls.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::{fmt, process};

use arc_swap::ArcSwapOption;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::convert::OrRaise;
use crate::exit::guard_thread;

/// Records beyond this are counted and dropped.
const RECORDS_MAX: usize = 4096;
const WARNING: u8 = 30;

/// A forked child makes its own, as it may find the parent's locked.
static CURRENT: ArcSwapOption<Mailbox> = ArcSwapOption::const_empty();

pub(crate) struct Mailbox {
    process: u32,
    mail: Mutex<Mail>,
    arrived: Condvar,
}

#[derive(Default)]
struct Mail {
    /// With `logging`'s levels.
    records: Vec<(u8, String)>,
    lost_records: usize,
    objects: Vec<Py<PyAny>>,
    /// Somebody waits for it, and has not been woken.
    is_awaited: bool,
    /// The interpreter is exiting.
    is_closed: bool,
}

impl Mailbox {
    /// This process's, with its thread started.
    pub(crate) fn open(py: Python<'_>) -> PyResult<Arc<Self>> {
        static SUBSCRIBE: Once = Once::new();
        guard_thread();
        SUBSCRIBE.call_once(|| {
            let subscriber = tracing_subscriber::registry().with(LevelFilter::DEBUG).with(Forward);
            // This library has its own copy of `tracing`, and nothing else subscribes to it.
            let _ = tracing::subscriber::set_global_default(subscriber);
        });
        if let Some(mailbox) = Self::current() {
            return Ok(mailbox);
        }
        let (mail, arrived) = Default::default();
        let mailbox = Arc::new(Self { process: process::id(), mail, arrived });
        std::mem::forget(CURRENT.swap(Some(mailbox.clone())));
        py.import("tutti_storage._process")?.call_method0("start_courier")?;
        Ok(mailbox)
    }

    fn current() -> Option<Arc<Self>> {
        CURRENT.load_full().filter(|mailbox| mailbox.process == process::id())
    }

    fn lock(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, add: impl FnOnce(&mut Mail)) {
        let mut mail = self.lock();
        add(&mut mail);
        if std::mem::take(&mut mail.is_awaited) {
            self.arrived.notify_all();
        }
    }
}

/// Keeps a Python object alive, and may be dropped on any thread.
pub(crate) struct Hold {
    object: Option<Py<PyAny>>,
    mailbox: Arc<Mailbox>,
}

impl Hold {
    pub(crate) fn new(object: Bound<'_, PyAny>, mailbox: &Arc<Mailbox>) -> Self {
        Self { object: Some(object.unbind()), mailbox: mailbox.clone() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        match self.mailbox.process == process::id() {
            true => self.mailbox.post(|mail| mail.objects.extend(self.object.take())),
            false => std::mem::forget(self.object.take()),
        }
    }
}

/// Lets go of the objects that I/O has done with.
pub(crate) fn release_objects(_: Python<'_>) {
    guard_thread();
    let objects = Mailbox::current().map(|mailbox| std::mem::take(&mut mailbox.lock().objects));
    drop(objects);
}

/// Does that, and passes the records to `logging`.
#[pyfunction]
pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    guard_thread();
    let Some(mailbox) = Mailbox::current() else { return Ok(()) };
    let mut mail = mailbox.lock();
    let Mail { mut records, lost_records: lost, objects, is_awaited, is_closed } =
        std::mem::take(&mut *mail);
    (mail.is_awaited, mail.is_closed) = (is_awaited, is_closed);
    drop(mail);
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

/// Blocks until there is something to deliver. `false` means that the mailbox was closed.
#[pyfunction]
pub(crate) fn wait_for_mail(py: Python<'_>) -> bool {
    let Some(mailbox) = Mailbox::current() else { return false };
    let waits = |mail: &mut Mail| {
        mail.is_awaited = mail.records.is_empty() && mail.objects.is_empty() && !mail.is_closed;
        mail.is_awaited
    };
    py.detach(|| {
        mailbox.arrived.wait_while(mailbox.lock(), waits).is_ok_and(|mail| !mail.is_closed)
    })
}

/// Ends [`wait_for_mail`] for good. Calls still deliver.
#[pyfunction]
pub(crate) fn close_mailbox() {
    Mailbox::current().inspect(|mailbox| mailbox.post(|mail| mail.is_closed = true));
}

/// Runs `work` without the GIL, and then delivers what it left.
pub(crate) fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tutti::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    deliver(py)?;
    result.or_raise(py)
}

struct Forward;

impl<S: Subscriber> Layer<S> for Forward {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => WARNING,
            Level::INFO => 20,
            _ => 10,
        };
        // The libraries beneath ours say much that only their own authors can use.
        let is_wanted = level >= WARNING || event.metadata().target().starts_with("tutti");
        let Some(mailbox) = Mailbox::current().filter(|_| is_wanted) else { return };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        mailbox.post(|mail| match mail.records.len() < RECORDS_MAX {
            true => mail.records.push((level, message)),
            false => mail.lost_records += 1,
        });
    }
}
