//! Shows each phase's progress and the time left: as bars on a terminal, and otherwise as lines.

use std::io::{IsTerminal, stderr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tutti_cli_common::output::log;

/// How often a phase writes a line to a log.
const LINE_INTERVAL: Duration = Duration::from_secs(30);
const BAR_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Progress {
    bars: MultiProgress,
    is_terminal: bool,
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self { bars: MultiProgress::new(), is_terminal: stderr().is_terminal() }
    }

    /// Writes `label: message` to stderr, above the bars.
    pub(crate) fn say(&self, label: &str, message: &str) {
        self.bars.suspend(|| log(label, message));
    }

    /// Starts a phase of `total` steps, which ends when it is dropped.
    pub(crate) fn phase(&self, name: impl Into<String>, total: u64) -> Phase {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}");
        let bar = ProgressBar::new(total).with_prefix(name.into());
        let bar = bar.with_style(style.expect("the template is a constant"));
        let bar = self.bars.add(bar.with_finish(ProgressFinish::AndClear));
        let (start, is_terminal) = (Instant::now(), self.is_terminal);
        Phase { bar, total, start, is_terminal, state: Mutex::new((0, start)) }
    }
}

pub(crate) struct Phase {
    bar: ProgressBar,
    total: u64,
    start: Instant,
    is_terminal: bool,
    /// The steps done, and when they were last shown.
    state: Mutex<(u64, Instant)>,
}

impl Phase {
    pub(crate) fn advance(&self, steps: u64) {
        let (done, shown) = &mut *self.state.lock().expect("nothing here panics");
        *done += steps;
        if shown.elapsed() < if self.is_terminal { BAR_INTERVAL } else { LINE_INTERVAL } {
            return;
        }
        *shown = Instant::now();
        let status = self.status_at(*done);
        if self.is_terminal {
            self.bar.set_position(*done);
            self.bar.set_message(status);
        } else {
            log(&self.bar.prefix(), &status);
        }
    }

    /// Such as `27%, 2h 31m left`.
    pub(crate) fn status(&self) -> String {
        self.status_at(self.state.lock().expect("nothing here panics").0)
    }

    fn status_at(&self, done: u64) -> String {
        let left = self.start.elapsed().mul_f64((self.total - done) as f64 / done.max(1) as f64);
        format!("{}%, {} left", done * 100 / self.total.max(1), roughly(left))
    }
}

/// A time to the second, or to the minute once it is an hour.
pub(crate) fn roughly(time: Duration) -> String {
    let seconds = time.as_secs_f64().ceil() as u64;
    let seconds = if seconds < 3600 { seconds } else { seconds - seconds % 60 };
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
