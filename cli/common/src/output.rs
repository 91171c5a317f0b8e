//! Terminal output. Reports go to stdout, and warnings, errors and progress go to stderr.

use std::io::{self, ErrorKind, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::fmt::format::debug_fn;
use tutti::{Code, Error, Result};

/// Whether to print JSON or text.
#[derive(clap::Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub struct Format {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `value` if `--json` was given, and otherwise `text`.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        if !self.json {
            return print(&text());
        }
        let json = serde_json::to_string_pretty(value).map_err(|error| {
            Code::InvalidArgument.error(format!("cannot write JSON: {error}; leave out --json"))
        })?;
        print(&(json + "\n"))
    }
}

/// Writes to stdout. A closed pipe is not an error, since readers such as `head` stop early.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::io("cannot write to standard output", &error))
        }
        _ => Ok(()),
    }
}

/// Writes `label: message` to stderr.
pub fn log(label: &str, message: &str) {
    // There is nowhere to report a failure to write to stderr.
    let _ = writeln!(io::stderr(), "{label}: {}", escape_message(message));
}

/// Escapes control characters, so that a name cannot move the cursor or fake a line of output.
pub fn escape(text: &str) -> String {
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

/// Like [`escape`], but it keeps the line breaks before a message's indented continuation lines.
fn escape_message(message: &str) -> String {
    message.split("\n  ").map(escape).collect::<Vec<_>>().join("\n  ")
}

/// Escapes the cells and aligns them in columns. `right_aligned` lists column indices.
pub fn table(rows: &[Vec<String>], right_aligned: &[usize]) -> String {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(escape(cell).chars().count());
    }
    let mut text = String::new();
    for row in rows {
        for (column, cell) in row.iter().enumerate() {
            let cell = escape(cell);
            let padding = || " ".repeat(widths[column] - cell.chars().count());
            text += &match (right_aligned.contains(&column), column + 1 == row.len()) {
                (true, true) => format!("{}{cell}\n", padding()),
                (true, false) => format!("{}{cell}  ", padding()),
                (false, true) => format!("{cell}\n"),
                (false, false) => format!("{cell}{}  ", padding()),
            };
        }
    }
    text
}

/// A progress bar for a transfer. It is drawn only on a terminal, and is cleared when dropped.
pub fn byte_progress(total: Option<u64>) -> ProgressBar {
    let with_total = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    match total {
        Some(total) => styled(ProgressBar::new(total), with_total),
        None => styled(ProgressBar::no_length(), "{bytes} {bytes_per_sec}"),
    }
}

/// A line that shows the current step. It too is drawn only on a terminal.
pub fn status_line() -> ProgressBar {
    styled(ProgressBar::no_length(), "{prefix}{wide_msg}")
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Sends the warnings of the host and its plugins to stderr.
pub fn init_warnings() {
    let message_only = debug_fn(|writer, field, value| match field.name() {
        "message" => write!(writer, "warning: {}", escape_message(&format!("{value:?}"))),
        _ => Ok(()),
    });
    let builder = tracing_subscriber::fmt().with_max_level(Level::WARN).log_internal_errors(false);
    let builder = builder.without_time().with_level(false).with_target(false);
    builder.with_writer(io::stderr).fmt_fields(message_only).init();
}

/// `1 core`, or `2 cores`.
pub fn plural(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
