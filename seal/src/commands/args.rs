//! The flags that `run` and `bench` share.

use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use tutti::{ByteSize, Code, Error, Result, Spec, StorageRuntime};
use tutti_cli_common::batch_plan::BATCH_SECTORS_MAX;
use tutti_cli_common::memory::available_bytes;
use tutti_cli_common::output::log;
use tutti_cli_common::paths::{directory, directory_spec, file};
use tutti_porep::{Engine, Poseidon, Proof};

use crate::batch::Batch;
use crate::graph_cache::GraphCache;
use crate::layers::Storage;
use crate::pc1::Pc1Options;
use crate::threads::{ThreadPolicy, cpus};

const CACHE_BYTES_DEFAULT: u64 = 2 << 30;

pub(super) fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

/// The parser of a flag's value, whose error is shown without its code.
pub(super) fn parse<T: std::str::FromStr<Err = Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: Error| error.message().to_owned())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Layers")]
pub(super) struct LayerArgs {
    /// A Tutti config, whose backend holds the layers
    #[arg(short, long, value_parser = file())]
    config: Option<PathBuf>,
    /// Which of the config's backends [default: the first]
    #[arg(long, requires = "config")]
    scheme: Option<String>,
    /// Keep the layers in this directory. Repeat it to stripe them over several drives
    #[arg(long, value_name = "DIR", conflicts_with = "config", value_parser = directory())]
    scratch: Vec<PathBuf>,
    /// Use raw drives that hold other data, or another job's layers
    #[arg(long, requires = "config")]
    pub(super) overwrite: bool,
}

impl LayerArgs {
    /// Reads the config. With no config or directory, it uses the one that `default` makes.
    pub(super) fn spec(&self, default: impl FnOnce() -> Result<PathBuf>) -> Result<Spec> {
        if let Some(config) = &self.config {
            return Spec::from_file(config);
        }
        if let Some(path) = self.scratch.iter().find(|path| !path.is_dir()) {
            let cause = format!("--scratch {} is not a directory; create it first", path.display());
            return Err(Code::NotFound.error(cause));
        }
        let default = self.scratch.is_empty().then(default).transpose()?;
        let paths: Vec<&Path> = self.scratch.iter().chain(&default).map(PathBuf::as_path).collect();
        // More I/O threads than CPUs would only take turns.
        Ok(directory_spec(&paths, Some(cpus().min(16)), None))
    }

    pub(super) fn storage<'a>(
        &self,
        runtime: &'a StorageRuntime,
        batches: &[Batch<'_>],
    ) -> Result<Storage<'a>> {
        Storage::open(runtime, self.scheme.as_deref(), batches)
    }
}

/// Unless the config places them, I/O threads get the cores that the plan leaves. They would
/// otherwise inherit the one core of the coordinator that wakes them.
pub(super) fn start_runtime(
    mut spec: Spec,
    threads: &ThreadPolicy,
    batches: &[Batch<'_>],
) -> Result<StorageRuntime> {
    let settings = serde_json::to_value(spec.validate()?).unwrap_or_default();
    let is_placed = settings["placement.io_threads"].as_array().is_some_and(|it| !it.is_empty());
    let spare = threads.spare_cpus(batches.iter().map(|batch| batch.layout.sectors));
    if let Some(spare) = spare.filter(|_| !is_placed) {
        spec = spec.io_threads([spare]);
    }
    StorageRuntime::new(&spec)
}

#[derive(clap::Args)]
#[command(next_help_heading = "PC1")]
pub(super) struct Pc1Args {
    /// Memory for the latest labels, which spares reads [default: 2GiB, or a quarter of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse::<ByteSize>)]
    cache: Option<ByteSize>,
    /// How to hash: sha-ni, avx512 or portable [default: the fastest here]
    #[arg(long, value_parser = parse::<Engine>)]
    engine: Option<Engine>,
    /// At most this many workers, on any CPU [default: as `tutti plan --batch` says]
    #[arg(long, value_name = "N", value_parser = up_to(BATCH_SECTORS_MAX))]
    threads: Option<usize>,
    /// With --threads: how many threads have parents read for them [default: 1]
    #[arg(long, value_name = "N", requires = "threads", value_parser = up_to(64))]
    coordinators: Option<usize>,
    /// Give each worker one sector instead of two, where the cores allow
    #[arg(long, conflicts_with = "threads")]
    single: bool,
    /// Where to keep parent graphs [default: ~/.cache/tutti-seal]
    #[arg(long, value_name = "DIR", value_parser = directory())]
    graph_cache: Option<PathBuf>,
}

impl Pc1Args {
    pub(super) fn options(&self) -> Pc1Options {
        let available = available_bytes().unwrap_or(u64::MAX);
        Pc1Options {
            threads: ThreadPolicy::new(self.threads, if self.single { 1 } else { 2 }),
            coordinators: self.coordinators.unwrap_or(1),
            engine: self.engine,
            cache_bytes: self.cache.map_or(CACHE_BYTES_DEFAULT.min(available / 4), |size| size.0),
        }
    }

    /// A user with no home that can be written goes without the file.
    pub(super) fn graph(&self, proof: &Proof) -> Result<GraphCache> {
        if let Some(directory) = &self.graph_cache {
            return GraphCache::open(proof, directory);
        }
        let named =
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let base = named.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let no_home = || Err(Code::NotFound.error("this user has no home directory"));
        match base.map_or_else(no_home, |base| GraphCache::open(proof, &base.join("tutti-seal"))) {
            Err(error) if error.code() != Code::Unsupported => {
                let cause = error.message();
                log(
                    "warning",
                    &format!("{cause}. Until --graph-cache names a directory, PC1 is slower"),
                );
                Ok(GraphCache::without_file(proof))
            }
            opened => opened,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "PC2")]
pub(super) struct Pc2Args {
    /// The GPU that builds the trees [default: 0, or the CPU if there is none]
    #[arg(long, value_name = "ID")]
    gpu: Option<usize>,
    /// Build the trees on the CPU
    #[arg(long, conflicts_with = "gpu")]
    no_gpu: bool,
}

impl Pc2Args {
    pub(super) fn poseidon(&self, proof: &Proof) -> Result<Poseidon> {
        if self.no_gpu {
            return Ok(Poseidon::default());
        }
        match Poseidon::on_gpu(self.gpu.unwrap_or(0), proof.layers()) {
            Err(error) if self.gpu.is_none() => {
                if error.code() != Code::NotFound {
                    log(
                        "warning",
                        &format!("the trees will be built on the CPU: {}", error.message()),
                    );
                }
                Ok(Poseidon::default())
            }
            opened => opened,
        }
    }
}
