//! Takes batches through PC1 and PC2. With two pipelines, one's PC2 runs beside the next one's PC1.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ScopedJoinHandle};
use std::time::Instant;

use tutti::Result;
use tutti_cli_common::output::plural;

use crate::batch::Batch;
use crate::graph_cache::GraphCache;
use crate::layers::{Area, Storage};
use crate::pc1::Pc1;
use crate::pc2::Pc2;
use crate::progress::{Progress, roughly};
use crate::report::SealedSector;
use crate::threads::{Stop, join, outcome, spawn};

/// A batch that has sectors to seal.
pub(crate) struct Task<'a> {
    pub(crate) batch: &'a Batch<'a>,
    /// The indices of those sectors in it.
    pub(crate) wanted: Vec<usize>,
    pub(crate) pc1: Pc1,
    /// Its area, if that was opened before the work started.
    pub(crate) area: Option<Area<'a>>,
}

pub(crate) struct Pipeline<'a> {
    pub(crate) storage: &'a Storage<'a>,
    pub(crate) graph: &'a GraphCache,
    pub(crate) pc2: Pc2<'a>,
    pub(crate) progress: &'a Progress,
    pub(crate) pipelines: usize,
    /// How many batches the job has, finished ones included.
    pub(crate) batches: usize,
}

/// A batch in PC2, on a thread of its own.
type InPc2<'scope, 'a> = Option<(&'a Batch<'a>, ScopedJoinHandle<'scope, Result<(), Stop>>)>;

fn wait_for(in_pc2: &mut InPc2<'_, '_>) -> Result<(), Stop> {
    in_pc2.take().map_or(Ok(()), |(_, thread)| join(thread))
}

impl<'a> Pipeline<'a> {
    /// If a PC1 fails, the PC2 beside it finishes. If a PC2 fails, the PC1 beside it stops.
    pub(crate) fn run(&self, tasks: Vec<Task<'a>>) -> Result<()> {
        let is_cancelled = &AtomicBool::new(false);
        let last = tasks.last().map(|task| task.batch.index);
        let result = thread::scope(|scope| {
            let mut in_pc2: InPc2<'_, 'a> = None;
            let labelled = tasks.into_iter().try_for_each(|Task { batch, wanted, pc1, area }| {
                let overlaps =
                    |it: &Batch<'_>| self.pipelines > 1 && self.storage.keeps_apart(it, batch);
                if !in_pc2.as_ref().is_some_and(|(earlier, _)| overlaps(earlier)) {
                    wait_for(&mut in_pc2)?;
                }
                let area = area.map_or_else(|| self.storage.area(batch), Ok)?;
                let name = format!("batch {} of {}", batch.index + 1, self.batches);
                if let whole @ 1.. = area.whole_layers() {
                    self.progress.say(&name, &format!("resuming after layer {whole}"));
                }
                pc1.run(batch, &area, self.graph, (self.progress, &name), is_cancelled)?;
                wait_for(&mut in_pc2)?;
                let is_beside_pc1 = self.pipelines > 1 && last != Some(batch.index);
                let work = move || {
                    let sealed = self.run_pc2(batch, &wanted, area, &name, is_beside_pc1);
                    sealed.inspect_err(|_| is_cancelled.store(true, Relaxed))
                };
                in_pc2 = Some((batch, spawn(scope, "seal-pc2", None, work)?));
                Ok(())
            });
            if let (Err(Stop::Failed(error)), Some(_)) = (&labelled, &in_pc2) {
                self.progress.say("warning", &format!("stopping once PC2 has ended: {error}"));
            }
            outcome(vec![wait_for(&mut in_pc2), labelled]).map(drop)
        });
        result.map_err(Stop::into_error)
    }

    fn run_pc2(
        &self,
        batch: &Batch<'_>,
        wanted: &[usize],
        area: Area<'_>,
        name: &str,
        is_beside_pc1: bool,
    ) -> Result<(), Stop> {
        let (start, sectors) = (Instant::now(), plural(wanted.len(), "sector"));
        let phase = self.progress.phase(format!("{name}, PC2"), batch.layout.nodes);
        let result = self.pc2.run(batch, wanted, &area, &phase, is_beside_pc1);
        if self.batches > 1 || result.is_err() {
            let sealed =
                |&index: &usize| SealedSector::new(&batch.replicas[index], self.pc2.output);
            wanted
                .iter()
                .filter_map(sealed)
                .for_each(|it| self.progress.say("sealed", &it.summary()));
        }
        result?;
        area.release()?;
        self.progress
            .say(name, &format!("sealed {sectors}; PC2 took {}", roughly(start.elapsed())));
        Ok(())
    }
}
