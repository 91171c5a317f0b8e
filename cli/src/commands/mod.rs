//! The subcommands. Each is in the file or folder with its name, except that `status`, `scrub` and
//! `rebuild` share `maintenance.rs`. Doc comments on clap items are the text of `--help`.

mod bench;
mod check;
mod conformance;
#[cfg(feature = "daemon")]
mod daemon;
#[cfg(feature = "daemon")]
mod devices;
mod doctor;
mod ec;
mod generate;
mod get;
mod ls;
mod maintenance;
mod plan;
mod plugins;
mod put;
mod rm;
mod setup;
mod stat;
mod store;

use clap::{CommandFactory, Parser};

use crate::failure::CommandResult;

/// Moves batches of KV-cache blocks between drives and host or GPU memory.
#[derive(Parser)]
#[command(name = "tutti", version)]
#[command(after_help = "Exit status: 0 success, 1 failure, 2 usage, 77 missing hardware.")]
pub(crate) enum Command {
    /// List the plugins and where each was loaded from
    Plugins(plugins::Plugins),
    /// Validate a config and print it with its defaults filled in
    Check(check::Check),
    /// Store a file as an object, durably and atomically
    Put(put::Put),
    /// Copy an object to a file, replacing the file atomically
    Get(get::Get),
    /// List objects
    Ls(ls::Ls),
    /// Show an object's size and where it is stored
    Stat(stat::Stat),
    /// Remove objects
    Rm(rm::Rm),
    /// Show the health of drives and objects; exits 1 if redundancy has been lost
    Status(maintenance::MaintenanceArgs),
    /// Verify every stored byte and repair any damage
    Scrub(maintenance::MaintenanceArgs),
    /// Bring outdated drives up to date, or fill replacement drives
    Rebuild(maintenance::Rebuild),
    /// Work with the KV store
    #[command(subcommand)]
    Store(store::Store),
    /// Protect files with parity files, and recover lost ones
    #[command(subcommand)]
    Ec(ec::Ec),
    /// Run a benchmark and verify the data that it moved
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Run the behaviour checks that every backend must pass
    Conformance(conformance::Conformance),
    /// Check this machine's setup and suggest a fix for each problem
    Doctor(doctor::Doctor),
    /// Choose cores for the I/O threads and print YAML to append to a config
    Plan(plan::Plan),
    /// Reserve huge pages
    Setup(setup::Setup),
    /// Run the daemon that manages drives and leases their queues to processes
    #[cfg(feature = "daemon")]
    Daemon(daemon::Daemon),
    /// List a daemon's drives, then lease some and test them with a scratch file
    #[cfg(feature = "daemon")]
    Devices(devices::Devices),
    #[cfg(not(feature = "daemon"))]
    #[command(name = "daemon", alias = "devices", hide = true, disable_help_flag = true)]
    LeftOut {
        #[arg(allow_hyphen_values = true)]
        _arguments: Vec<String>,
    },
    /// Write man pages, and completions for bash, fish and zsh
    Generate(generate::Generate),
}

impl Command {
    pub(crate) fn run(self) -> CommandResult {
        match self {
            #[cfg(feature = "daemon")]
            Self::Daemon(_) => daemon::init_log(),
            _ => crate::output::init_warnings(),
        }
        match self {
            Self::Plugins(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Put(command) => command.run(),
            Self::Get(command) => command.run(),
            Self::Ls(command) => command.run(),
            Self::Stat(command) => command.run(),
            Self::Rm(command) => command.run(),
            Self::Status(args) => args.status(),
            Self::Scrub(args) => args.scrub(),
            Self::Rebuild(command) => command.run(),
            Self::Store(command) => command.run(),
            Self::Ec(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Conformance(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Plan(command) => command.run(),
            Self::Setup(command) => command.run(),
            #[cfg(feature = "daemon")]
            Self::Daemon(command) => command.run(),
            #[cfg(feature = "daemon")]
            Self::Devices(command) => command.run(),
            #[cfg(not(feature = "daemon"))]
            Self::LeftOut { .. } => Err(tutti::Code::Unsupported
                .error("this build leaves out the daemon; build without `--no-default-features`")
                .into()),
            Self::Generate(command) => command.run(Self::command()),
        }
    }
}
