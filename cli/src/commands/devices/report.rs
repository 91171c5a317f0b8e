//! What `devices` prints: `key=value` lines as things happen, or one JSON object at the end.

use serde_json::{Value, json};
use tutti::Result;
use tutti_daemon_protocol::wire::{AcceleratorInfo, DriveKind, NvmeResource, NvmeSlice};

use crate::output::{Format, escape, print};

pub(super) struct Report {
    format: Format,
    json: Value,
}

impl Report {
    pub(super) fn new(format: Format) -> Self {
        Self { format, json: json!({"accelerators": [], "devices": []}) }
    }

    pub(super) fn inventory(
        &mut self,
        accelerators: &[AcceleratorInfo],
        drives: &[NvmeResource],
    ) -> Result<()> {
        for AcceleratorInfo { accel_id, view_root } in accelerators {
            self.row("accelerators", json!({"accel_id": accel_id, "view_root": view_root}))?;
        }
        for drive in drives {
            let kind = match DriveKind::try_from(drive.kind) {
                Ok(DriveKind::Pci) => "pci",
                Ok(DriveKind::Directory) => "directory",
                Err(_) => "unknown",
            };
            let row = json!({
                "device_id": drive.device_id,
                "kind": kind,
                "pci_bdf": drive.pci_bdf,
                "chrdev": drive.chrdev_path,
                "block": drive.block_path,
                "backing": drive.backing_mount_path,
                "block_size": drive.logical_block_size,
                "page_size": drive.page_size,
                "queue_depth": drive.queue_depth,
                "bar0": drive.bar0_size,
                "allowed_accel_ids": drive.allowed_accel_ids,
                "capacity": drive.controller_queue_capacity,
                "reserved": drive.reserved_queues,
                "available_queues": drive.available_queues,
                "available": drive.available,
                "diagnostic": drive.diagnostic,
            });
            self.row("devices", row)?;
        }
        Ok(())
    }

    pub(super) fn slice(&mut self, slice: &NvmeSlice, verified: bool) -> Result<()> {
        let row = json!({
            "slice_device_id": slice.device_id,
            "accel_id": slice.accel_id,
            "view_path": slice.view_path,
            "granted_queues": slice.granted_queues,
            "io": if verified { "verified" } else { "skipped" },
        });
        self.row("slices", row)
    }

    pub(super) fn finish(self) -> Result<()> {
        self.format.print(&self.json, String::new)
    }

    pub(super) fn field(&mut self, key: &str, value: Value) -> Result<()> {
        self.print_line(&json!({ key: value }))?;
        self.json[key] = value;
        Ok(())
    }

    fn row(&mut self, list: &str, row: Value) -> Result<()> {
        self.print_line(&row)?;
        match &mut self.json[list] {
            Value::Array(rows) => rows.push(row),
            absent => *absent = json!([row]),
        }
        Ok(())
    }

    fn print_line(&self, fields: &Value) -> Result<()> {
        if self.format.json {
            return Ok(());
        }
        let needs_no_quotes = |c: char| c.is_alphanumeric() || "/.:_-+".contains(c);
        let pairs = fields.as_object().into_iter().flatten().map(|(key, value)| match value {
            Value::String(text) if text.chars().all(needs_no_quotes) => format!("{key}={text}"),
            _ => format!("{key}={value}"),
        });
        print(&(escape(&pairs.collect::<Vec<_>>().join(" ")) + "\n"))
    }
}
