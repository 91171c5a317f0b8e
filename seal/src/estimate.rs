//! Measures the drives and the hashes before the work starts, and says how long it will take.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use tutti::{ByteSize, Direction, Error, MemoryKind, Result};
use tutti_porep::Graph;

use crate::layers::Area;
use crate::pc1::Pc1;
use crate::pc2::{self, Pc2};
use crate::progress::roughly;
use crate::threads::cpus;

const PROBE_BYTES_MAX: u64 = 64 << 20;
const OUTPUT_PROBE_BYTES_MAX: u64 = 512 << 20;
const PROBE_TIME: Duration = Duration::from_millis(200);
/// About what the coordinators keep in flight.
const PROBE_READS_MAX: u64 = 8192;
/// With fewer nodes than this in all, measuring Poseidon would take a fair part of PC2's time.
const PC2_PROBE_NODES_MIN: u64 = 1 << 18;

pub(crate) struct DriveRates {
    reads_per_second: f64,
    written_bytes_per_second: f64,
}

impl DriveRates {
    /// Overwrites the start of the last layer, which must not be whole yet.
    pub(crate) fn measure(area: &Area<'_>) -> Result<Self> {
        let (layout, runtime) = (&area.layout, area.runtime);
        let first = layout.after_layers(layout.layers - 1);
        let pages = layout.bytes(layout.nodes).min(PROBE_BYTES_MAX) / layout.page_bytes() as u64;
        let (page_bytes, reads) = (layout.page_bytes(), pages.min(PROBE_READS_MAX) as usize);
        let mut memory = runtime.allocate(reads * page_bytes, MemoryKind::Host)?;
        let mut random = fastrand::Rng::new();
        random.fill(memory.bytes_mut()?);
        let request = |direction, page: u64, range| {
            area.request(direction, first + page * layout.page_positions(), &memory, range)
        };

        let write = |part: u64| request(Direction::Write, part * reads as u64, 0..memory.len());
        let writes: Vec<_> = (0..pages / reads as u64).map(write).collect();
        let (pages, start) = ((writes.len() * reads) as u64, Instant::now());
        runtime.run(&writes)?.status()?;
        let written_bytes_per_second =
            (pages * page_bytes as u64) as f64 / start.elapsed().as_secs_f64();

        let (start, mut done) = (Instant::now(), 0);
        while done == 0 || (done < 8 * pages && start.elapsed() < PROBE_TIME) {
            let read = |at: usize| {
                request(
                    Direction::Read,
                    random.u64(..pages),
                    at * page_bytes..(at + 1) * page_bytes,
                )
            };
            runtime.run(&(0..reads).map(read).collect::<Vec<_>>())?.status()?;
            done += reads as u64;
        }
        Ok(Self {
            reads_per_second: done as f64 / start.elapsed().as_secs_f64(),
            written_bytes_per_second,
        })
    }
}

/// The least time that each part of the work can take.
#[derive(Default)]
pub(crate) struct Estimate {
    hashing: Duration,
    drives: Duration,
    reads: u64,
    trees: Duration,
    /// Writing the sectors' files, beside the trees.
    output: Duration,
    /// Each batch's sectors that are still to be sealed.
    sectors: Vec<u64>,
}

impl Estimate {
    /// Adds a batch of which `sectors` are still to be sealed.
    pub(crate) fn add(
        &mut self,
        pc1: &Pc1,
        graph: &Graph,
        rates: Option<&DriveRates>,
        (whole_layers, sectors): (u32, usize),
    ) {
        let layout = pc1.schedule.layout;
        let positions = layout.after_layers(layout.layers - whole_layers);
        let sharing = (pc1.threads.threads as f64 / cpus() as f64).max(1.0);
        self.hashing += pc1.labeller.step_time().mul_f64(positions as f64 * sharing);
        if let Some(rates) = rates {
            let reads = pc1.schedule.reads(graph, whole_layers);
            let writing = layout.bytes(positions) as f64 / rates.written_bytes_per_second;
            self.drives += Duration::from_secs_f64(reads as f64 / rates.reads_per_second + writing);
            self.reads += reads;
        }
        self.sectors.push(sectors as u64);
    }

    /// Call it after the last `add`.
    pub(crate) fn measure_pc2(&mut self, pc2: &Pc2<'_>) -> Result<()> {
        let sectors: u64 = self.sectors.iter().sum();
        let (nodes, bytes) = (sectors * pc2.proof.nodes(), sectors * pc2.output.files.bytes());
        if nodes >= PC2_PROBE_NODES_MIN {
            let rate = pc2::measure_rate(pc2.proof, pc2.poseidon, PROBE_TIME)?;
            self.trees = Duration::from_secs_f64(nodes as f64 / rate);
            let probe_bytes = (bytes / 16).min(OUTPUT_PROBE_BYTES_MAX);
            self.output = time_to_write(&pc2.output.root, probe_bytes)?
                .mul_f64(bytes as f64 / probe_bytes as f64);
        }
        Ok(())
    }

    pub(crate) fn total(&self, pipelines: usize) -> Duration {
        let (pc1, pc2) = (self.hashing.max(self.drives), self.trees.max(self.output));
        if pipelines == 1 {
            return pc1 + pc2;
        }
        // No PC1 overlaps the last batch's PC2.
        let last =
            *self.sectors.last().unwrap_or(&0) as f64 / self.sectors.iter().sum::<u64>() as f64;
        (pc1 + pc2.mul_f64(last)).max(pc2)
    }

    pub(crate) fn describe(&self, rates: Option<&DriveRates>, pipelines: usize) -> String {
        let mut text = format!("at least {}", roughly(self.total(pipelines)));
        text += &format!("\n  hashing the labels takes {}", roughly(self.hashing));
        if let Some(DriveRates { reads_per_second, written_bytes_per_second }) = rates {
            text += &format!(
                "\n  the drives take {} beside that, for {} reads at {reads_per_second:.0} a second, \
                 and writes at {}/s",
                roughly(self.drives),
                self.reads,
                ByteSize(*written_bytes_per_second as u64),
            );
        }
        if !self.trees.is_zero() {
            let (trees, output) = (roughly(self.trees), roughly(self.output));
            text += &format!(
                "\n  the trees take {trees}, and writing the sectors {output} beside that"
            );
        }
        text
    }
}

/// How long a file with no name takes to be written and synced in `directory`.
fn time_to_write(directory: &Path, bytes: u64) -> Result<Duration> {
    let mut block = vec![0; 1 << 20];
    fastrand::fill(&mut block);
    let write = || {
        let (mut file, start) = (tempfile::tempfile_in(directory)?, Instant::now());
        (0..bytes.div_ceil(block.len() as u64)).try_for_each(|_| file.write_all(&block))?;
        file.sync_data().map(|()| start.elapsed())
    };
    write()
        .map_err(|error| Error::io(format_args!("cannot write in {}", directory.display()), &error))
}
