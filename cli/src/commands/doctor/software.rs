//! Checks CUDA, the plugins, the config and its daemons.

use tutti::{ByteSize, EffectiveSpec, Result, Spec};

use super::check::{Check, CheckResult};
use crate::machine::pci;
use crate::machine::requirements::Requirements;
use crate::machine::sysroot::SysRoot;
use crate::output::plural;

pub(super) fn cuda(root: &SysRoot, required: &Requirements) -> CheckResult {
    let check = Check("cuda");
    let remedy = "install an NVIDIA driver for CUDA 12.8 or later, and check `nvidia-smi`, \
                  CUDA_VISIBLE_DEVICES and the container's GPUs";
    let gpus = match tutti::accelerators() {
        Ok(gpus) => gpus,
        Err(error) => return check.error(error.message()).fail_only_if(required.gpu.is_some()),
    };
    match required.gpu {
        Some(id) if id >= gpus.len() => check.fail(
            format!("the config needs GPU {id}, and CUDA has {}", plural(gpus.len(), "GPU")),
            format!("lower `runtime.accel_id` or use the HOST profile; or {remedy}"),
        ),
        _ if !gpus.is_empty() => {
            let each = gpus.iter().map(|gpu| {
                let memory = ByteSize(gpu.memory_bytes);
                format!("{}: {} ({memory}) at {}", gpu.id, gpu.name, gpu.pci_address)
            });
            check.ok(each.collect::<Vec<_>>().join(", "))
        }
        _ if pci::gpus(root).is_empty() => {
            check.skip("there is no NVIDIA GPU", "use host memory, which needs none")
        }
        _ => check.warn("an NVIDIA GPU is on the bus, and CUDA does not see it", remedy),
    }
}

pub(super) fn cufile() -> CheckResult {
    let check = Check("cufile");
    tutti_drives::probe_cufile()
        .map_or_else(|error| check.error(error.message()), |()| check.ok("the library loads"))
}

/// A plugin that fails to load is only a warning. If the config needs it, [`config`] fails.
pub(super) fn plugins(spec: &Spec) -> Vec<CheckResult> {
    let (check, report) = (Check("plugins"), spec.plugins());
    let loaded = report.loaded.iter().map(|plugin| format!("{} {}", plugin.name, plugin.version));
    let loaded = match loaded.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => {
            check.fail("none was found", "set `plugins.dirs` or TUTTI_PLUGIN_PATH")
        }
        names => check.ok(names),
    };
    let problems = report.refused.iter().map(ToString::to_string).chain(report.conflicts);
    let warnings = problems.map(|problem| check.error(&problem).fail_only_if(false));
    std::iter::once(loaded).chain(warnings).collect()
}

pub(super) fn config(spec: Result<EffectiveSpec>) -> CheckResult {
    let check = Check("config");
    spec.map_or_else(|error| check.error(error.message()), |_| check.ok("it is valid"))
}

/// Lists each daemon's drives, and leases none.
#[cfg(feature = "daemon")]
pub(super) fn daemons(required: &Requirements) -> Vec<CheckResult> {
    let check = Check("daemon");
    if required.daemons.is_empty() {
        let remedy = "to check one, pass -c with a config that uses it";
        return vec![check.skip("none is named", remedy)];
    }
    let list_drives =
        |endpoint: &String| tutti_daemon_protocol::Client::new(&endpoint.parse()?)?.resources();
    let check_daemon = |endpoint| match list_drives(endpoint) {
        Err(error) => check.error(error.message()),
        Ok(drives) => {
            let ready = drives.iter().filter(|drive| drive.available).count();
            let text = format!("{endpoint} has {ready} of {} ready", plural(drives.len(), "drive"));
            if ready > 0 && ready == drives.len() {
                return check.ok(text);
            }
            let remedy = "`tutti devices` and the daemon's log give the cause";
            check.fail(text, remedy).fail_only_if(ready == 0)
        }
    };
    required.daemons.iter().map(check_daemon).collect()
}
