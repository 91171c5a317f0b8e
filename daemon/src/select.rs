//! Chooses the drives and the queue count for a request, without reserving anything.

use tutti_daemon_protocol::wire::{AcquireNvmeSlicesRequest, NvmeSelectionMode as Mode};

use crate::config::{Config, DRIVES_MAX};
use crate::lease_table::LeaseTable;

/// The cause and remedy of a refusal, as sent to the client.
pub(crate) type Refusal = String;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Selection {
    /// The queues granted on each drive that is present.
    pub(crate) queues: u32,
    /// Device ids in slice order, each with the reason if it is missing.
    pub(crate) drives: Vec<(i32, Option<String>)>,
}

/// `fault` says why a device cannot serve the request's accelerator now, if it cannot.
pub(crate) fn select(
    config: &Config,
    table: &LeaseTable,
    request: &AcquireNvmeSlicesRequest,
    fault: impl Fn(i32) -> Option<String>,
) -> Result<Selection, Refusal> {
    check_request(config, request)?;
    let asked = u32::try_from(request.queues_per_controller).ok().filter(|&asked| asked > 0);
    let queues = asked.unwrap_or(config.queues_default).min(config.queues_max);
    let accel_id = request.accel_id;
    let check_drive = |id: i32, may_be_missing: bool| {
        let Some(drive) = config.drives.get(&id) else {
            return Err(format!("device {id} is unknown; use one of {:?}", config.drives.keys()));
        };
        if !drive.allowed.contains(&accel_id) {
            return Err(format!(
                "device {id} does not allow accelerator {accel_id}; add it to `allowed_accel_ids`"
            ));
        }
        let budget = table.budget(id);
        match fault(id) {
            Some(reason) if may_be_missing => Ok((id, Some(reason))),
            Some(reason) => Err(format!("device {id} is unavailable: {reason}")),
            None if budget.free() >= queues => Ok((id, None)),
            None => Err(format!(
                "device {id} has {} of {} queues free, and {queues} are needed; ask for fewer, \
                 stop another client, or raise `queue_capacity`",
                budget.free(),
                budget.capacity
            )),
        }
    };
    if request.device_ids.is_empty() {
        let mut reasons = Vec::new();
        for &id in config.drives.keys() {
            match check_drive(id, false) {
                Ok(drive) => return Ok(Selection { queues, drives: vec![drive] }),
                Err(reason) => reasons.push(reason),
            }
        }
        return Err(format!("no device can serve accelerator {accel_id}: {}", reasons.join(". ")));
    }
    let checked = request.device_ids.iter().map(|&id| check_drive(id, request.allow_missing));
    let drives = checked.collect::<Result<Vec<_>, _>>()?;
    match &drives[0] {
        (id, Some(reason)) if drives.iter().all(|(_, missing)| missing.is_some()) => {
            Err(format!("every device asked for is unavailable; device {id}: {reason}"))
        }
        _ => Ok(Selection { queues, drives }),
    }
}

fn check_request(config: &Config, request: &AcquireNvmeSlicesRequest) -> Result<(), Refusal> {
    let AcquireNvmeSlicesRequest { accel_id, selection, device_ids: ids, .. } = request;
    if !config.view_roots.contains_key(accel_id) {
        let known = config.view_roots.keys();
        return Err(format!("accelerator {accel_id} is unknown; use one of {known:?}"));
    }
    let (name, counts, wanted) = match Mode::try_from(*selection) {
        Ok(Mode::NvmeSelectionAllowed) => ("allowed", 0..=0, "none"),
        Ok(Mode::NvmeSelectionExplicit) => ("explicit", 1..=1, "one"),
        Ok(Mode::NvmeSelectionStriped) => ("striped", 2..=DRIVES_MAX, "from 2 to 256"),
        Err(_) => return Err(format!("selection mode {selection} is unknown; use 0, 1 or 2")),
    };
    if !counts.contains(&ids.len()) {
        return Err(format!("{name} selection got {} device ids; name {wanted}", ids.len()));
    }
    match ids.iter().enumerate().find(|&(index, id)| ids[..index].contains(id)) {
        Some((_, id)) => Err(format!("device {id} is named twice; name each drive once")),
        None => Ok(()),
    }
}
