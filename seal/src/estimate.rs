//! Measures the drives and the hashes before the work starts, and says how long it will take.

use std::time::{Duration, Instant};

use tutti::{ByteSize, Direction, MemoryKind, Result};
use tutti_porep::{Graph, Poseidon, Proof};

use crate::layers::Area;
use crate::pc1::Pc1;
use crate::pc2;
use crate::progress::roughly;
use crate::threads::cpus;

const PROBE_BYTES_MAX: u64 = 64 << 20;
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
    /// Of every batch, and of the last, which no PC1 overlaps.
    pc2: Duration,
    last_pc2: Duration,
    pc2_nodes: Vec<u64>,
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
        self.pc2_nodes.push(layout.nodes * sectors as u64);
    }

    /// Call it after the last `add`.
    pub(crate) fn measure_pc2(&mut self, proof: &Proof, poseidon: &Poseidon) -> Result<()> {
        let (all, last) = (self.pc2_nodes.iter().sum::<u64>(), self.pc2_nodes.last());
        if let Some(&last) = last.filter(|_| all >= PC2_PROBE_NODES_MIN) {
            let rate = pc2::measure_rate(proof, poseidon, PROBE_TIME)?;
            [self.pc2, self.last_pc2] =
                [all, last].map(|it| Duration::from_secs_f64(it as f64 / rate));
        }
        Ok(())
    }

    pub(crate) fn total(&self, pipelines: usize) -> Duration {
        let pc1 = self.hashing.max(self.drives);
        if pipelines == 1 { pc1 + self.pc2 } else { (pc1 + self.last_pc2).max(self.pc2) }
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
        if !self.pc2.is_zero() {
            text += &format!("\n  the trees take {}", roughly(self.pc2));
        }
        text
    }
}
