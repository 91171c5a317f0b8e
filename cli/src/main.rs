//! The `tutti` command. `docs/command-line.md` is its manual.

mod bench;
mod conformance;
mod daemon;
mod devices;
mod ec;
mod failure;
mod generate;
mod get;
mod gpu;
mod inspect;
mod interrupt;
mod machine;
mod maintain;
mod objects;
mod output;
mod paths;
mod put;
mod temporary;

use std::process::ExitCode;

use clap::Parser;

use failure::Outcome;

// `cargo install` copies no `.so`, so the standard backends are also linked in as a last resort.
tutti_sdk::link_plugin!(tutti_memfs::plugin);
tutti_sdk::link_plugin!(tutti_local_nvme::plugin);
tutti_sdk::link_plugin!(tutti_striped_nvme::plugin);
tutti_sdk::link_plugin!(tutti_erasure::plugin);

/// Moves batches of KV-cache blocks between drives and host or GPU memory.
#[derive(Parser)]
#[command(name = "tutti", version)]
#[command(after_help = "Exit status: 0 success, 1 failure, 2 usage, 77 missing hardware.")]
enum Command {
    /// List the plugins that are found, and where each comes from
    Plugins(inspect::Plugins),
    /// Validate a config and print it with its defaults filled in
    Check(inspect::Check),
    /// Store a file durably, replacing the object only once it is whole
    Put(put::Put),
    /// Fetch an object, replacing the file only once it is whole
    Get(get::Get),
    /// List objects
    Ls(objects::Ls),
    /// Show an object's size and where it is stored
    Stat(objects::Stat),
    /// Remove objects
    Rm(objects::Rm),
    /// Show the health of drives and objects; exits 1 if redundancy has been lost
    Status(maintain::Backends),
    /// Verify every stored byte, and repair what is wrong
    Scrub(maintain::Backends),
    /// Give drives what they have missed, or fill new ones
    Rebuild(maintain::Rebuild),
    /// Protect files with parity files, and recover lost ones
    #[command(subcommand)]
    Ec(ec::Ec),
    /// Measure a backend, and verify what it moved
    #[command(subcommand)]
    Bench(bench::Workload),
    /// Check that a backend behaves as every backend must
    Conformance(conformance::Conformance),
    /// Examine this machine, and give the remedy for each problem
    Doctor(machine::Doctor),
    /// Choose cores for the I/O threads, as YAML to append to a config
    Plan(machine::Plan),
    /// Reserve huge pages
    Setup(machine::Setup),
    /// Own drives, and lease queues on them to any number of processes
    Daemon(daemon::Daemon),
    /// List a daemon's drives, then lease some and test them with a scratch file
    Devices(devices::Devices),
    /// Write man pages, and completions for bash, fish and zsh
    Generate(generate::Generate),
}

impl Command {
    fn run(self) -> Outcome {
        match self {
            Self::Plugins(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Put(command) => command.run(),
            Self::Get(command) => command.run(),
            Self::Ls(command) => command.run(),
            Self::Stat(command) => command.run(),
            Self::Rm(command) => command.run(),
            Self::Status(backends) => backends.status(),
            Self::Scrub(backends) => backends.scrub(),
            Self::Rebuild(command) => command.run(),
            Self::Ec(command) => command.run(),
            Self::Bench(workload) => workload.run(),
            Self::Conformance(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Plan(command) => command.run(),
            Self::Setup(command) => command.run(),
            Self::Daemon(command) => command.run(),
            Self::Devices(command) => command.run(),
            Self::Generate(command) => command.run(),
        }
    }
}

fn main() -> ExitCode {
    let command = Command::parse();
    match command {
        Command::Daemon(_) => daemon::show_log(),
        _ => output::show_warnings(),
    }
    match command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            interrupt::die_if_caught();
            failure.report()
        }
    }
}
