//! Everything that reaches the terminal: reports on stdout, remarks and progress on stderr.

use std::fmt;
use std::io::{self, ErrorKind, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;
use tutti::{Code, Error, Result};

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print the report as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl Format {
    /// Prints `value` as JSON, or else `text`.
    pub(crate) fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        if !self.json {
            return print(&text());
        }
        let json = serde_json::to_string_pretty(value).map_err(|error| {
            Code::InvalidArgument.error(format!("cannot write JSON: {error}; leave out --json"))
        })?;
        print(&(json + "\n"))
    }
}

/// A reader that has gone, as `head` does, has all that it wants: that is no error.
pub(crate) fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::io("cannot write to standard output", &error))
        }
        _ => Ok(()),
    }
}

/// Writes `label: message` to stderr.
pub(crate) fn remark(label: &str, message: &str) {
    // If stderr is gone too, the exit status is all that is left.
    let _ = writeln!(io::stderr(), "{label}: {}", escape_message(message));
}

/// Keeps a name from moving the cursor or posing as a line of its own.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// A message may go on over indented lines.
fn escape_message(message: &str) -> String {
    message.split("\n  ").map(escape).collect::<Vec<_>>().join("\n  ")
}

/// Lines up escaped cells. Columns whose numbers are in `right` are aligned to the right.
pub(crate) fn table(rows: &[Vec<String>], right: &[usize]) -> String {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(escape(cell).chars().count());
    }
    let mut text = String::new();
    for row in rows {
        for (column, cell) in row.iter().enumerate() {
            let cell = escape(cell);
            let padding = || " ".repeat(widths[column] - cell.chars().count());
            text += &match (right.contains(&column), column + 1 == row.len()) {
                (true, true) => format!("{}{cell}\n", padding()),
                (true, false) => format!("{}{cell}  ", padding()),
                (false, true) => format!("{cell}\n"),
                (false, false) => format!("{cell}{}  ", padding()),
            };
        }
    }
    text
}

/// A bar for a transfer. It draws only on a terminal, and clears itself when dropped.
pub(crate) fn byte_progress(total: Option<u64>) -> ProgressBar {
    match total {
        Some(total) => styled(
            ProgressBar::new(total),
            "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        ),
        None => styled(ProgressBar::no_length(), "{bytes} {bytes_per_sec}"),
    }
}

/// A line that says what is going on, under the same rules as [`byte_progress`].
pub(crate) fn status_line() -> ProgressBar {
    styled(ProgressBar::no_length(), "{prefix}{wide_msg}")
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Sends the warnings of the host and its plugins to stderr.
pub(crate) fn show_warnings() {
    let builder = tracing_subscriber::fmt().with_max_level(Level::WARN).log_internal_errors(false);
    builder.with_writer(io::stderr).event_format(Warning).init();
}

struct Warning;

impl<S, N> FormatEvent<S, N> for Warning
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        writeln!(writer, "warning: {}", escape_message(&message))
    }
}
