//! `tutti devices`: lists a daemon's drives, then leases some and tests them with `probe.rs`.

mod probe;
mod report;

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use tutti::{Code, Error, Result};
use tutti_daemon_protocol::wire::{AcquireNvmeSlicesRequest, ConnectRequest, NvmeSelectionMode};
use tutti_daemon_protocol::{Client, Endpoint, Lease};

use crate::failure::{CommandResult, Failure};
use crate::interrupt;
use crate::output::Format;
use report::Report;

const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub(crate) struct Devices {
    /// The daemon's address: HOST:PORT or unix:PATH
    #[arg(long, default_value_t, value_parser = parse_endpoint)]
    endpoint: Endpoint,
    /// The accelerator to lease for, or -1 for HOST [default: the first listed]
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    accel: Option<i32>,
    /// How to choose drives [default: allowed; explicit with one --device, striped with more]
    #[arg(long, value_enum, ignore_case = true)]
    selection: Option<Selection>,
    /// A drive to lease; repeat it to stripe
    #[arg(long = "device", value_name = "ID", value_parser = clap::value_parser!(i32).range(0..))]
    devices: Vec<i32>,
    /// Queues to lease on each drive; 0 means the daemon's default
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    count: i32,
    /// Use the legacy Connect call to lease the first --device, or device 0, for this GPU
    #[arg(long, value_name = "ID", conflicts_with_all = ["accel", "selection"])]
    cuda: Option<u16>,
    /// Keep the lease this long after the test
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    hold: u32,
    /// Only list the accelerators and drives
    #[arg(long)]
    list_only: bool,
    /// Open each drive and make a queue, but write no file
    #[arg(long)]
    skip_io: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Selection {
    Allowed,
    Explicit,
    Striped,
}

fn parse_endpoint(text: &str) -> Result<Endpoint, String> {
    text.parse().map_err(|error: Error| error.message().into())
}

impl Devices {
    pub(crate) fn run(self) -> CommandResult {
        let selection = self.selection()?;
        let client = Client::new(&self.endpoint)?;
        let (accelerators, drives) = (client.accelerators()?, client.resources()?);
        let mut report = Report::new(self.format);
        report.inventory(&accelerators, &drives)?;
        let Some(first) = accelerators.first().filter(|_| !drives.is_empty()) else {
            let cause = "the daemon lists no accelerators or no drives; check its config";
            return Err(Code::NotReady.error(cause).into());
        };
        if self.list_only {
            return Ok(report.finish()?);
        }
        interrupt::defer()?;
        let (revoke, revoked) = mpsc::channel();
        let on_revoked = move |cause| _ = revoke.send(cause);
        let lease = if let Some(gpu) = self.cuda {
            let request = ConnectRequest {
                device_id: self.devices.first().copied().unwrap_or(0),
                cuda_device: gpu.into(),
                num_queues: self.count,
                ..ConnectRequest::default()
            };
            client.connect(request, on_revoked)?
        } else {
            let request = AcquireNvmeSlicesRequest {
                accel_id: self.accel.unwrap_or(first.accel_id),
                selection: selection.into(),
                device_ids: self.devices.clone(),
                queues_per_controller: self.count,
                ..AcquireNvmeSlicesRequest::default()
            };
            client.lease(request, on_revoked)?
        };
        self.test(&lease, &mut report)?;
        if self.hold > 0 {
            report.field("hold_seconds", self.hold.into())?;
            self.hold(&revoked)?;
        }
        lease.release()?;
        report.field("released", true.into())?;
        report.field("validated_available", (!self.skip_io).into())?;
        Ok(report.finish()?)
    }

    fn selection(&self) -> CommandResult<NvmeSelectionMode> {
        use NvmeSelectionMode::*;
        let rule = match (self.selection, self.devices.len()) {
            (None | Some(Selection::Allowed), 0) => return Ok(NvmeSelectionAllowed),
            (None | Some(Selection::Explicit), 1) => return Ok(NvmeSelectionExplicit),
            (None, _) | (Some(Selection::Striped), 2..) => return Ok(NvmeSelectionStriped),
            (Some(Selection::Allowed), _) => "allowed takes no --device",
            (Some(Selection::Explicit), _) => "explicit takes one --device",
            (Some(Selection::Striped), _) => "striped takes --device at least twice",
        };
        Err(Failure::Usage(format!("--selection {rule}; change one or the other")))
    }

    fn test(&self, lease: &Lease, report: &mut Report) -> Result<()> {
        report.field("allocation_id", lease.id().into())?;
        for slice in lease.slices() {
            interrupt::check()?;
            probe::run(slice, !self.skip_io)
                .map_err(|error| error.context(format!("device {}", slice.device_id)))?;
            report.slice(slice, !self.skip_io)?;
        }
        Ok(())
    }

    fn hold(&self, revoked: &Receiver<Error>) -> Result<()> {
        let start = Instant::now();
        while start.elapsed().as_secs() < self.hold.into() {
            interrupt::check()?;
            if let Ok(cause) = revoked.recv_timeout(SIGNAL_POLL_INTERVAL) {
                return Err(cause);
            }
        }
        Ok(())
    }
}
