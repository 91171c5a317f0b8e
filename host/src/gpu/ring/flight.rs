//! The host's side of one batch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Board, Plan};
use crate::io::{Op, Report, combine_checksums};
use crate::{Code, Direction, Error};

/// What a flight needs of the poller.
pub(super) trait Ground {
    /// Starts the drive I/O of a chunk. Its report goes to [`Flight::transferred`].
    fn issue(&mut self, chunk: usize, slot: Option<usize>, ops: Vec<Op>);
    fn free(&mut self, slot: usize);
}

/// An order that the kernel has been given, and has not been seen to finish.
struct Order {
    number: usize,
    chunk: usize,
    slot: usize,
}

pub(crate) struct Flight {
    plan: Plan,
    board: Arc<Board>,
    on_end: Box<dyn FnOnce(Report) + Send>,
    /// Failures by request, and checksums by piece.
    report: Report,
    /// When anything last happened. `None` until the stream has reached the kernel.
    progressed: Option<Instant>,
    /// The first staged chunk that has had no slot.
    next_chunk: usize,
    ended: Vec<bool>,
    chunks_left: usize,
    transfers: usize,
    orders: Vec<Order>,
    orders_published: usize,
    /// The statuses are final, and nothing more is started.
    concluded: bool,
    kernel_gone: bool,
}

impl Flight {
    /// `on_end` is called once neither the kernel nor a backend uses the batch's memory.
    pub(crate) fn new(
        plan: Plan,
        board: Arc<Board>,
        rejected: Vec<(usize, Error)>,
        on_end: impl FnOnce(Report) + Send + 'static,
    ) -> Self {
        Self {
            ended: vec![false; plan.chunks.len()],
            chunks_left: plan.chunks.len(),
            plan,
            board,
            on_end: Box::new(on_end),
            report: Report { failures: rejected, ..Report::default() },
            progressed: None,
            next_chunk: 0,
            transfers: 0,
            orders: Vec::new(),
            orders_published: 0,
            concluded: false,
            kernel_gone: false,
        }
    }

    /// Acts on what the kernel has written. Whether there was anything.
    pub(super) fn observe(&mut self, ground: &mut impl Ground, now: Instant) -> bool {
        let starts = self.progressed.is_none() && !self.concluded && self.board.has_started();
        if starts {
            (self.plan.staged_chunks()..self.plan.chunks.len())
                .for_each(|chunk| self.transfer(ground, chunk, None));
        }
        let orders = self.orders.len();
        while let Some(at) = self.orders.iter().position(|order| self.board.is_done(order.number)) {
            let Order { chunk, slot, .. } = self.orders.swap_remove(at);
            if self.plan.chunks[chunk].direction == Direction::Write && !self.concluded {
                self.transfer(ground, chunk, Some(slot));
            } else {
                ground.free(slot);
                self.end_chunk(chunk);
            }
        }
        let moved = starts || self.orders.len() < orders;
        if moved {
            self.progressed = Some(now);
        }
        if self.progressed.is_some() && self.chunks_left == 0 {
            self.conclude();
        }
        let finishes = !self.kernel_gone && self.board.has_finished();
        if finishes {
            // Unless the batch is concluded already, the kernel ended without a verdict.
            self.lose_kernel(ground, || {
                Code::Timeout.error("the GPU gave up waiting for this process; do not suspend it")
            });
        }
        moved || finishes
    }

    pub(super) fn wants_slot(&self) -> bool {
        self.progressed.is_some()
            && !self.concluded
            && self.plan.chunks.get(self.next_chunk).is_some_and(|chunk| chunk.staged)
    }

    pub(super) fn take_slot(&mut self, ground: &mut impl Ground, slot: usize) {
        let chunk = self.next_chunk;
        self.next_chunk += 1;
        match self.plan.chunks[chunk].direction {
            Direction::Read => self.transfer(ground, chunk, Some(slot)),
            Direction::Write => self.order(chunk, slot),
        }
    }

    /// The drive I/O of a chunk has ended.
    pub(super) fn transferred(
        &mut self,
        ground: &mut impl Ground,
        chunk: usize,
        slot: Option<usize>,
        report: Report,
    ) {
        self.transfers -= 1;
        self.progressed = Some(Instant::now());
        self.report.abandoned.extend(&report.abandoned);
        // A plugin that abandoned a request may use its slot for ever.
        let slot = slot.filter(|_| report.abandoned.is_empty());
        if self.concluded {
            slot.into_iter().for_each(|slot| ground.free(slot));
            return;
        }
        let scatters = self.plan.chunks[chunk].direction == Direction::Read;
        self.report.checksums.extend(report.checksums);
        for (piece, error) in report.failures {
            if self.plan.chunks[chunk].staged && scatters {
                // The slot holds another request's bytes there.
                self.board.cancel(piece);
            }
            self.report.failures.push((self.plan.pieces[piece].request, error));
        }
        match slot {
            Some(slot) if scatters => self.order(chunk, slot),
            None if self.plan.chunks[chunk].staged && scatters => {
                self.abort(&Code::Internal.error("a plugin failed in mid-batch; submit it again"));
            }
            slot => {
                slot.into_iter().for_each(|slot| ground.free(slot));
                self.end_chunk(chunk);
            }
        }
    }

    /// Keeps the kernel waiting, or releases the stream if the batch has stalled for `limit`.
    pub(super) fn tend(&mut self, now: Instant, limit: Duration) {
        let Some(progressed) = self.progressed else { return };
        self.board.beat();
        if now.saturating_duration_since(progressed) > limit {
            self.abort(&Code::Timeout.error(format!(
                "no transfer of the batch ended for {limit:?}; check the drives and `dmesg`"
            )));
        }
    }

    /// The kernel has ended or will never run. What is unfinished fails with `error`.
    pub(super) fn lose_kernel(&mut self, ground: &mut impl Ground, error: impl FnOnce() -> Error) {
        if !self.concluded {
            let error = error();
            // A stream that went on early did not wait for any of them.
            let requests = self.plan.pieces.iter().map(|piece| (piece.request, error.clone()));
            self.report.failures.extend(requests);
            self.conclude();
        }
        self.kernel_gone = true;
        self.orders.drain(..).for_each(|order| ground.free(order.slot));
    }

    /// Whether its next step is the kernel's, which only polling shows.
    pub(super) fn awaits_kernel(&self) -> bool {
        !self.kernel_gone
            && (self.progressed.is_none() || self.concluded || !self.orders.is_empty())
    }

    pub(super) fn is_over(&self) -> bool {
        self.kernel_gone && self.transfers == 0
    }

    pub(super) fn end(mut self) {
        let (pieces, report) = (&self.plan.pieces, &mut self.report);
        report.checksums.sort_unstable();
        let of_pieces = std::mem::take(&mut report.checksums);
        for run in of_pieces.chunk_by(|a, b| pieces[a.0].request == pieces[b.0].request) {
            let request = pieces[run[0].0].request;
            if report.failures.binary_search_by_key(&request, |failure| failure.0).is_err() {
                let append = |sum, &(piece, next): &(usize, u32)| {
                    combine_checksums(sum, next, pieces[piece].op.raw.length)
                };
                report.checksums.push((request, run[1..].iter().fold(run[0].1, append)));
            }
        }
        drop(self.board);
        (self.on_end)(self.report);
    }

    fn transfer(&mut self, ground: &mut impl Ground, chunk: usize, slot: Option<usize>) {
        self.transfers += 1;
        let pieces = &self.plan.pieces[self.plan.chunks[chunk].pieces.clone()];
        ground.issue(chunk, slot, pieces.iter().map(|piece| piece.op).collect());
    }

    fn order(&mut self, chunk: usize, slot: usize) {
        self.board.publish(self.orders_published, &self.plan.chunks[chunk], slot);
        self.orders.push(Order { number: self.orders_published, chunk, slot });
        self.orders_published += 1;
    }

    fn end_chunk(&mut self, chunk: usize) {
        self.ended[chunk] = true;
        self.chunks_left -= 1;
    }

    /// Fails every request that has not ended, and lets the kernel go.
    fn abort(&mut self, error: &Error) {
        if self.concluded {
            return;
        }
        for (chunk, _) in self.plan.chunks.iter().zip(&self.ended).filter(|(_, ended)| !**ended) {
            let pieces = self.plan.pieces[chunk.pieces.clone()].iter();
            self.report.failures.extend(pieces.map(|piece| (piece.request, error.clone())));
        }
        self.conclude();
    }

    fn conclude(&mut self) {
        if !std::mem::replace(&mut self.concluded, true) {
            self.report.failures.sort_by_key(|failure| failure.0);
            self.report.failures.dedup_by_key(|failure| failure.0);
            self.board.conclude(&self.report.failures);
        }
    }
}
