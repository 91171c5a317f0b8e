//! What a store reports about itself.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::report::DriveStatus;

macro_rules! statistics {
    ($($kind:ident $name:ident: $help:literal,)+) => {
        /// A store's state, and its counts since its owner opened it.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct Statistics {
            $(#[doc = $help] pub $name: u64,)+
        }

        impl Statistics {
            /// The Prometheus type, name, help text and value of each statistic.
            fn metrics(&self) -> impl Iterator<Item = (&str, &str, &str, u64)> {
                [$((stringify!($kind), stringify!($name), $help, self.$name),)+].into_iter()
            }
        }
    };
}

statistics! {
    gauge keys: "Keys that are present, in all namespaces.",
    gauge capacity_bytes: "The most that the store may take of its drives.",
    gauge used_bytes: "What the store has reserved of its drives.",
    gauge queued_bytes: "Bytes of puts that have not ended.",
    gauge listed_drives: "Drives that the store's owner lists.",
    gauge failed_drives: "Drives that are missing, failing, hung or full.",
    gauge open_processes: "Processes that have the store open, apart from readers with no owner.",
    counter hits: "Keys that a get returned.",
    counter misses: "Keys that a get found absent or damaged.",
    counter damaged: "Values that were dropped because they failed their checks or lost their files.",
    counter failed_gets: "Keys whose get ended with an error.",
    counter puts: "Values stored.",
    counter failed_puts: "Keys whose put ended with an error.",
    counter refused_puts: "Keys that the admission gate skipped.",
    counter deletes: "Keys that a delete found present.",
    counter evictions: "Values dropped to make room.",
    counter expired: "Values dropped because their time to live had passed.",
    counter rescues: "Values that eviction copied forward because they had been hit.",
    counter read_bytes: "Bytes that gets returned.",
    counter written_bytes: "Bytes that puts stored.",
    counter remote_hits: "Keys that the drives lacked, and that were read from the remote level.",
    counter remote_misses: "Keys that were looked for in the remote level, and not read.",
    counter remote_read_bytes: "Bytes of the remote hits.",
    counter remote_uploads: "Values copied to the remote level.",
    counter remote_written_bytes: "Bytes of those values.",
    counter remote_dropped_uploads: "Values not copied, because the bucket failed or was too slow.",
    counter remote_errors: "Requests to the bucket that failed, and objects that were damaged.",
}

impl Statistics {
    /// Prometheus's text format, with these labels on every sample.
    pub(crate) fn prometheus(&self, labels: &[(&str, &str)], drives: &[DriveStatus]) -> String {
        let escape =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
        let labels = labels.collect::<Vec<_>>().join(",");
        let mut text = String::new();
        for (kind, name, help, value) in self.metrics() {
            let name =
                format!("tutti_store_{name}{}", if kind == "counter" { "_total" } else { "" });
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            let _ = writeln!(text, "{name}{{{labels}}} {value}");
        }
        let name = "tutti_store_drive_healthy";
        let _ = writeln!(text, "# HELP {name} 1 if the drive has no problem.\n# TYPE {name} gauge");
        for DriveStatus { name: drive, problem, .. } in drives {
            let value = u8::from(problem.is_none());
            let _ = writeln!(text, "{name}{{{labels},drive=\"{}\"}} {value}", escape(drive));
        }
        text
    }
}
