//! The effective config, as `path = value` lines in the canonical spelling.

use std::fmt;

use super::{Config, Source};

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |path: &str, value: &dyn fmt::Debug| writeln!(f, "{path} = {value:?}");
        line("grpc.endpoint", &self.endpoint.to_string())?;
        line("grpc.allow_remote", &self.allow_remote)?;
        for (index, (id, root)) in self.view_roots.iter().enumerate() {
            line(&format!("accelerators[{index}].accel_id"), id)?;
            line(&format!("accelerators[{index}].view_root"), root)?;
        }
        for (index, (id, drive)) in self.drives.iter().enumerate() {
            let at = |key| format!("nvmes[{index}].{key}");
            line(&at("device_id"), id)?;
            match &drive.source {
                Source::Directory { create } => line(&at("create"), create)?,
                Source::Pci { address, namespace_id, auto_mount } => {
                    line(&at("pci_addr"), address)?;
                    line(&at("namespace_id"), namespace_id)?;
                    line(&at("auto_mount"), auto_mount)?;
                }
            }
            line(&at("backing_mount_path"), &drive.backing)?;
            line(&at("allowed_accel_ids"), &drive.allowed)?;
            line(&at("queue_capacity"), &drive.queue_capacity)?;
        }
        line("queue_pool.default_per_client", &self.queues_default)?;
        line("queue_pool.max_per_client", &self.queues_max)?;
        line("lease.heartbeat_interval_sec", &self.heartbeat_interval_sec)?;
        line("lease.timeout_sec", &self.timeout_sec)?;
        line("lease.state_file", &self.state_file)?;
        line("unmount_retry.interval_ms", &self.unmount_interval.as_millis())?;
        line("unmount_retry.max", &self.unmount_attempts)
    }
}
