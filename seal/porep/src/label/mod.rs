//! Labels: the SHA-256 of a replica id, a node's place and 37 labels of its parents.
//!
//! One node's label needs the one before, so the only parallelism is between sectors. A *kernel*
//! hashes one node for several sectors, each in a *lane*. `blocks` walks the message for any kernel.
//! `sha_ni` has the kernels on the SHA extensions, and `vector` those on plain vector arithmetic,
//! whose AVX-512 types are in `avx512`.

#[cfg(target_arch = "x86_64")]
mod avx512;
mod blocks;
#[cfg(target_arch = "x86_64")]
mod sha_ni;
mod vector;

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use tutti_sdk::{Code, Error, Result};

use crate::{NODE_BYTES, Node, PARENTS, sha254};

/// The lanes of the widest kernel. A kernel may read this many nodes past the sectors that it is
/// asked for, and ignores what it finds there.
pub const LANES_MAX: usize = 16;

/// How many parents' labels a message has. They repeat, in order, to make up this number.
const MESSAGE_PARENTS: usize = 37;

const TIMING_ROUNDS: usize = 12;

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Plain Rust, for any processor.
    Portable,
    /// The x86 SHA extensions, with 1, 2 or 4 sectors interleaved.
    ShaNi,
    /// AVX-512, with 8 or 16 sectors in each register.
    Avx512,
}

const ENGINES: [(Engine, &str); 3] =
    [(Engine::Portable, "portable"), (Engine::ShaNi, "sha-ni"), (Engine::Avx512, "avx512")];

impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let letters = |name: &str| name.replace(['-', '_', ' '], "").to_ascii_lowercase();
        let found = ENGINES.iter().find(|(_, name)| letters(name) == letters(text));
        found.map(|&(engine, _)| engine).ok_or_else(|| {
            Code::InvalidArgument
                .error(format!("`{text}` is not an engine; write sha-ni, avx512 or portable"))
        })
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ENGINES[*self as usize].1)
    }
}

/// The inputs of one node's labels. Each slice has a node for every sector, and then at least
/// [`LANES_MAX`] more. The nodes' [spare bits](crate::SPARE_BITS) are ignored.
pub struct Step<'a> {
    /// The sectors' replica ids.
    pub replica_ids: &'a [Node],
    /// The layer, from 1.
    pub layer: u32,
    /// The node's number in its layer.
    pub node: u64,
    /// The labels of its 6 or 14 parents, or none for node 0.
    pub parents: &'a [&'a [Node]],
    /// The next step's `parents`, which are fetched into the processor's cache during this one.
    pub upcoming: &'a [&'a [Node]],
}

impl Step<'_> {
    /// The 32 bytes that follow the replica id in the message.
    fn place(&self) -> Node {
        let mut place = [0; NODE_BYTES];
        place[..4].copy_from_slice(&self.layer.to_be_bytes());
        place[4..12].copy_from_slice(&self.node.to_be_bytes());
        place
    }
}

/// One sector's label, computed plainly. The kernels are checked against this.
pub fn label_one(replica_id: &Node, layer: u32, node: u64, parents: &[Node]) -> Node {
    let place = Step { replica_ids: &[], layer, node, parents: &[], upcoming: &[] }.place();
    let message = [replica_id, &place].into_iter();
    let message = message.chain(parents.iter().cycle().take(MESSAGE_PARENTS));
    sha254(&message.map(|node| &node[..]).collect::<Vec<_>>())
}

trait Kernel: Send {
    fn lanes(&self) -> usize;

    /// Labels the node for as many sectors as `labels` has room for.
    fn label(&mut self, step: &Step<'_>, labels: &mut [Node]);

    fn duplicate(&self) -> Box<dyn Kernel>;
}

/// The kernels that this processor can run.
fn kernels() -> Vec<(Engine, Box<dyn Kernel>)> {
    let families = [
        (Engine::Portable, vector::portable_kernels()),
        #[cfg(target_arch = "x86_64")]
        (Engine::ShaNi, sha_ni::kernels()),
        #[cfg(target_arch = "x86_64")]
        (Engine::Avx512, avx512::kernels()),
    ];
    let tag = |(engine, kernels): (_, Vec<_>)| kernels.into_iter().map(move |it| (engine, it));
    families.into_iter().flat_map(tag).collect()
}

/// Computes labels on one thread.
pub struct Labeller {
    engine: Engine,
    kernel: Box<dyn Kernel>,
    step_time: Duration,
}

impl Labeller {
    /// Checks and times the kernels, or only those of `engine`, and keeps the one that is fastest
    /// for this many sectors. That takes a few milliseconds.
    pub fn fastest(sectors: usize, engine: Option<Engine>) -> Result<Self> {
        let is_wanted = |(found, _): &(Engine, _)| engine.is_none_or(|wanted| wanted == *found);
        let untimed = |(engine, kernel)| Self { engine, kernel, step_time: Duration::MAX };
        let mut candidates: Vec<_> = kernels().into_iter().filter(is_wanted).map(untimed).collect();
        // They take turns, so that a busy moment on the core does not decide the choice.
        for _ in 0..TIMING_ROUNDS {
            for Self { engine, kernel, step_time } in &mut candidates {
                *step_time = check_and_time(*engine, &mut **kernel, sectors)?.min(*step_time);
            }
            let best = candidates.iter().map(|it| it.step_time).min().unwrap_or_default();
            candidates.retain(|candidate| candidate.step_time <= 4 * best);
        }
        candidates.into_iter().min_by_key(|candidate| candidate.step_time).ok_or_else(|| {
            let engine = engine.unwrap_or(Engine::Portable);
            Code::Unsupported.error(format!("this processor lacks {engine}; choose another engine"))
        })
    }

    /// The family of its kernel.
    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// How many sectors its kernel hashes at once.
    pub fn lanes(&self) -> usize {
        self.kernel.lanes()
    }

    /// How long one node took for all the sectors, with its parents in the processor's cache.
    pub fn step_time(&self) -> Duration {
        self.step_time
    }

    /// Computes one node's label in each of `labels.len()` sectors.
    #[inline]
    pub fn label(&mut self, step: &Step<'_>, labels: &mut [Node]) {
        self.kernel.label(step, labels);
    }
}

impl Clone for Labeller {
    fn clone(&self) -> Self {
        Self { kernel: self.kernel.duplicate(), ..*self }
    }
}

fn check_and_time(engine: Engine, kernel: &mut dyn Kernel, sectors: usize) -> Result<Duration> {
    let nodes: Vec<_> =
        (0..PARENTS + sectors + LANES_MAX).map(|at| sha254(&[&at.to_le_bytes()])).collect();
    let parents: [_; PARENTS] = std::array::from_fn(|parent| &nodes[1 + parent..]);
    let step = Step { replica_ids: &nodes, layer: 2, node: 3, parents: &parents, upcoming: &[] };
    let mut labels = vec![[0; NODE_BYTES]; sectors];
    let time = |_| {
        let start = Instant::now();
        kernel.label(&step, &mut labels);
        start.elapsed()
    };
    let least = (0..32).map(time).min().unwrap_or_default();
    let expected = |sector| label_one(&nodes[sector], 2, 3, &nodes[sector + 1..][..PARENTS]);
    if labels.into_iter().ne((0..sectors).map(expected)) {
        return Err(Code::DeviceError.error(format!(
            "the {engine} engine computed a wrong label; choose another, and test this processor"
        )));
    }
    Ok(least)
}
