//! Renders the report of a benchmark or a replay as text, as JSON or as a self-contained HTML page.

use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::Value;
use tutti::Result;

use crate::failure::cannot_write;
use crate::output::{Format, table};

const STYLE: &str = "
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .15rem 1.2rem .15rem 0; text-align: left; vertical-align: top; white-space: pre-wrap }
.number { text-align: right }
.chart { width: 100% }
.chart th { font-weight: normal; width: 16rem }
.chart .number { width: 5rem }
.bar { background: #2a78d6; height: 1.1rem; min-width: 1px; border-radius: 0 3px 3px 0 }
pre { overflow-x: auto }
";

#[derive(clap::Args)]
pub(crate) struct OutputArgs {
    #[command(flatten)]
    format: Format,
    /// Also write the report, with charts, as one HTML page
    #[arg(long, value_name = "FILE", value_parser = report_file())]
    html: Option<PathBuf>,
}

/// Checks the directory at once, as the file is written only after the whole run.
fn report_file() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|text| {
        let path = tutti_sdk::config::parse_path(&text, Path::new(""))?;
        match path.parent().filter(|parent| *parent != "" && !parent.is_dir()) {
            Some(parent) => Err(format!("{} is not a directory; create it", parent.display())),
            None => Ok(path),
        }
    })
}

pub(crate) struct Chart {
    pub(crate) title: String,
    pub(crate) bars: Vec<(String, f64)>,
}

pub(crate) struct Report {
    /// The subcommand, such as `bench kv`.
    pub(crate) command: String,
    /// A table that describes the workload and the machine.
    pub(crate) setup: Vec<Vec<String>>,
    /// A table whose first row has the headings.
    pub(crate) results: Vec<Vec<String>>,
    pub(crate) number_columns: Vec<usize>,
    /// What follows the results, such as what was verified.
    pub(crate) footnote: String,
    pub(crate) charts: Vec<Chart>,
    pub(crate) json: Value,
}

impl Report {
    pub(crate) fn print(&self, outputs: &OutputArgs) -> Result<()> {
        outputs.format.print(&self.json, || {
            let results = table(&self.results, &self.number_columns);
            format!("{}\n{results}\n{}\n", table(&self.setup, &[]), self.footnote)
        })?;
        let Some(path) = &outputs.html else { return Ok(()) };
        std::fs::write(path, self.html().into_string()).map_err(|error| cannot_write(path, error))
    }

    fn html(&self) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width";
                    title { "tutti " (self.command) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { "tutti " (self.command) }
                    (html_table(&self.setup, &[]))
                    @for chart in &self.charts { (chart.html()) }
                    h2 { "Figures" }
                    (html_table(&self.results, &self.number_columns))
                    p { (self.footnote) }
                    details {
                        summary { "The whole report, as JSON" }
                        pre { (format!("{:#}", self.json)) }
                    }
                }
            }
        }
    }
}

fn html_table(rows: &[Vec<String>], number_columns: &[usize]) -> Markup {
    html! {
        table {
            @for row in rows {
                tr {
                    @for (column, cell) in row.iter().enumerate() {
                        td.number[number_columns.contains(&column)] { (cell) }
                    }
                }
            }
        }
    }
}

impl Chart {
    fn html(&self) -> Markup {
        let longest = self.bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
        html! {
            h2 { (self.title) }
            table.chart {
                @for (label, value) in &self.bars {
                    tr {
                        th { (label) }
                        td.number { (rounded(*value)) }
                        td { div.bar style=(format!("width: {:.1}%", 100.0 * value / longest)) {} }
                    }
                }
            }
        }
    }
}

/// Formats `value` with at least three significant digits, but at most three decimals.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
