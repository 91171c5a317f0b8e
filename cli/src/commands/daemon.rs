//! `tutti daemon`: runs the lease service until a signal stops it.

use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tutti::{Code, Error, Result};
use tutti_daemon::Config;
use tutti_daemon_protocol::Endpoint;

use crate::args;
use crate::failure::CommandResult;
use crate::output::print;

/// Where Tutti C++ keeps its config, tried without `--config`. All but the first are deprecated.
const DEFAULT_PATHS: [&str; 3] =
    ["config/local_nvme_config.yaml", "config/sys_config.yaml", "sys_config.yaml"];

#[derive(clap::Args)]
#[command(after_help = "TUTTI_VERBOSE=1 logs every grant, refusal and release.")]
pub(crate) struct Daemon {
    /// The daemon's YAML config [default: config/local_nvme_config.yaml]
    #[arg(short, long, value_parser = args::file())]
    config: Option<PathBuf>,
    /// Only validate the config and print it with its defaults filled in
    #[arg(long)]
    check: bool,
}

impl Daemon {
    pub(crate) fn run(self) -> CommandResult {
        let config = Config::from_file(self.config.map_or_else(default_path, Ok)?)?;
        if self.check {
            config.notes().iter().for_each(|note| tracing::warn!("{note}"));
            return Ok(print(&config.to_string())?);
        }
        let signals = Signals::new([SIGINT, SIGTERM]);
        let mut signals = signals.map_err(|error| Error::io("cannot handle signals", &error))?;
        // Each client needs a descriptor. If the limit cannot be raised, fewer clients can connect.
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        _ = setrlimit(Resource::Nofile, descriptors);

        let daemon = tutti_daemon::Daemon::start(config)?;
        let (endpoint, block_size) = (daemon.endpoint(), daemon.block_size());
        let port = if let Endpoint::Tcp(_, port) = endpoint { *port } else { 0 };
        print(&format!(
            "tutti_daemon listening on {endpoint} (port {port}) block_size={block_size}\n"
        ))?;
        notify_systemd(NotifyState::Ready);
        signals.forever().next();
        notify_systemd(NotifyState::Stopping);
        // A second signal makes the daemon stop waiting for busy mounts.
        daemon.stop(|| signals.pending().next().is_some());
        Ok(())
    }
}

fn default_path() -> Result<PathBuf> {
    let Some(found) = DEFAULT_PATHS.into_iter().find(|path| Path::new(path).exists()) else {
        let cause = format!("there is no {}; name the config with --config", DEFAULT_PATHS[0]);
        return Err(Code::InvalidArgument.error(cause));
    };
    if found != DEFAULT_PATHS[0] {
        tracing::warn!("reading {found} by default is deprecated; name it with --config");
    }
    Ok(found.into())
}

/// Does nothing unless systemd started the daemon.
fn notify_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Sends the daemon's log to stderr, with timestamps.
pub(crate) fn init_log() {
    let is_verbose = std::env::var_os("TUTTI_VERBOSE").is_some_and(|v| !v.is_empty() && v != "0");
    let level = if is_verbose { Level::DEBUG } else { Level::WARN };
    let filter = Targets::new().with_default(Level::WARN).with_target("tutti", level);
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false);
    let lines = lines.log_internal_errors(false).with_writer(io::stderr);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
