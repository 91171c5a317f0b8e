//! `tutti store stat`: what is in a store, on which drives, and who is using it.

use serde::Serialize;
use tutti::ByteSize;
use tutti_store::{DriveStatus, NamespaceStatus, ProcessStatus, Statistics, Status};

use super::open::StoreArgs;
use crate::failure::CommandResult;
use crate::output::{Format, table};

#[derive(clap::Args)]
pub(crate) struct Stat {
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report<'a> {
    name: &'a str,
    #[serde(flatten)]
    status: &'a Status,
}

impl Stat {
    pub(crate) fn run(self) -> CommandResult {
        let open = self.store.open_read_only()?;
        open.store.close()?;
        let report = Report { name: &open.name, status: &open.status };
        Ok(self.format.print(&report, || report.text())?)
    }
}

impl Report<'_> {
    fn text(&self) -> String {
        let Status { drives, namespaces, processes, .. } = self.status;
        let sections = [
            table(&self.summary(), &[]),
            section(
                &["Drive", "Keys", "Used", "Capacity", "Health"],
                drives,
                drive_row,
                &[1, 2, 3],
            ),
            section(&["Keys", "Bytes", "Namespace"], namespaces, namespace_row, &[0, 1]),
            section(&["Process", "Role", "Command", "Host"], processes, process_row, &[0]),
        ];
        sections.concat()
    }

    fn summary(&self) -> Vec<Vec<String>> {
        let Status { id, statistics: all, bytes, hit_rate, healthy, processes, .. } = self.status;
        let (used, capacity) = (ByteSize(all.used_bytes), ByteSize(all.capacity_bytes));
        let mut rows = vec![
            ("store", format!("{} ({id})", self.name)),
            ("health", if *healthy { "healthy" } else { "degraded" }.into()),
            ("keys", all.keys.to_string()),
            ("values", ByteSize(*bytes).to_string()),
            ("used", format!("{used} of {capacity}")),
        ];
        if processes.is_empty() {
            rows.push(("hit rate", "unknown, as no process has the store open".into()));
        } else {
            let rate = hit_rate.map_or("no gets yet".into(), |rate| {
                format!("{:.1}% (hits: {}, misses: {})", 100.0 * rate, all.hits, all.misses)
            });
            let (refused, failed) = (all.refused_puts, all.failed_puts);
            let (evicted, expired, damaged) = (all.evictions, all.expired, all.damaged);
            rows.extend([
                ("hit rate", rate),
                ("puts", format!("stored: {}, refused: {refused}, failed: {failed}", all.puts)),
                ("dropped", format!("evicted: {evicted}, expired: {expired}, damaged: {damaged}")),
            ]);
        }
        if let Some(url) = &self.status.remote {
            let Statistics { remote_hits, remote_uploads, remote_errors, .. } = all;
            let counts = format!(
                " (hits: {remote_hits}, uploads: {remote_uploads}, errors: {remote_errors})"
            );
            rows.push((
                "remote",
                format!("{url}{}", if processes.is_empty() { "" } else { &counts }),
            ));
        }
        rows.into_iter().map(|(label, value)| vec![label.into(), value]).collect()
    }
}

/// A blank line and a table, or nothing if there are no `items`.
fn section<T>(
    headings: &[&str],
    items: &[T],
    row: fn(&T) -> Vec<String>,
    number_columns: &[usize],
) -> String {
    let headings = headings.iter().map(|&heading| heading.into()).collect();
    let rows: Vec<_> = [headings].into_iter().chain(items.iter().map(row)).collect();
    if items.is_empty() { String::new() } else { format!("\n{}", table(&rows, number_columns)) }
}

fn drive_row(drive: &DriveStatus) -> Vec<String> {
    let size = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string());
    vec![
        drive.name.clone(),
        drive.keys.map_or("-".into(), |keys| keys.to_string()),
        size(drive.used_bytes),
        size(drive.capacity_bytes),
        drive.problem.as_deref().unwrap_or("ok").into(),
    ]
}

fn namespace_row(namespace: &NamespaceStatus) -> Vec<String> {
    let name = match namespace.name.as_deref() {
        None => "(name not recorded)",
        Some("") => "''",
        Some(name) => name,
    };
    vec![namespace.keys.to_string(), ByteSize(namespace.bytes).to_string(), name.into()]
}

fn process_row(process: &ProcessStatus) -> Vec<String> {
    let ProcessStatus { pid, role, command, host, .. } = process;
    vec![pid.to_string(), role.clone(), command.clone(), host.clone()]
}
