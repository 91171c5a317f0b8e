//! A batch that waits for its kernel: once, or again and again if it is prepared.

use std::sync::Arc;

use super::board::{Board, closed};
use super::flight::Flight;
use crate::io::{Op, Report};
use crate::{Code, Error};

/// What one run is to do.
#[derive(Default)]
pub(crate) struct Work {
    /// Sorted by [`Op::kind`].
    pub(crate) ops: Arc<Vec<Op>>,
    /// Requests that have failed already.
    pub(crate) failures: Vec<(usize, Error)>,
}

/// Whoever holds a batch's memory and targets. It is dropped once nothing uses them.
///
/// The poller makes these calls, so none may block or use CUDA.
pub(crate) trait Owner: Send + Sync {
    /// The stream has reached the kernel.
    fn begin(&self) -> Work;
    /// Neither the kernel nor a backend uses the batch's memory for this run any more.
    fn end(&self, run: u64, report: Report);
    /// No run from number `runs` on will be served, because of `cause`.
    fn close(&self, runs: u64, cause: &Error);
}

pub(crate) struct Station {
    board: Arc<Board>,
    owner: Arc<dyn Owner>,
    runs: u64,
    /// Its last flight has yet to see the kernel end.
    is_running: bool,
    /// It closes as soon as no counted launch is left.
    pub(super) is_closing: bool,
}

impl Station {
    /// For a launch that has been counted already.
    pub(crate) fn once(board: Arc<Board>, owner: Arc<dyn Owner>) -> Self {
        Self { board, owner, runs: 0, is_running: false, is_closing: true }
    }

    pub(crate) fn prepared(board: Arc<Board>, owner: Arc<dyn Owner>) -> Self {
        Self { is_closing: false, ..Self::once(board, owner) }
    }

    /// Whether only polling shows its next step.
    pub(super) fn awaits_kernel(&self) -> bool {
        !self.is_running
    }

    pub(super) fn kernel_has_ended(&mut self) {
        self.is_running = false;
    }

    /// Closes it if that is due, and says whether it has.
    pub(super) fn try_to_close(&self) -> bool {
        let closes =
            self.is_closing && !self.is_running && self.board.try_to_refuse_launches(self.runs);
        if closes {
            self.close(&closed());
        }
        closes
    }

    pub(super) fn close(&self, cause: &Error) {
        self.board.close(cause.code());
        self.owner.close(self.runs, cause);
    }

    /// The flight for a run that has started. `is_draining` if an earlier one still has transfers.
    pub(super) fn start(&mut self, is_draining: impl FnOnce() -> bool) -> Option<Flight> {
        if self.is_running || !self.board.has_started(self.runs) {
            return None;
        }
        let refusal = if self.board.has_given_up() {
            Some(super::flight::gave_up())
        } else if self.runs > 0 && (self.board.has_overlapped(self.runs) || is_draining()) {
            let fault = "the batch's last run had not ended; launch it on one stream at a time";
            Some(Code::Busy.error(fault))
        } else {
            None
        };
        let mut work = self.owner.begin();
        if let Some(error) = refusal {
            let ops = std::mem::take(&mut work.ops);
            work.failures.extend(ops.iter().map(|op| (op.index(), error.clone())));
        }
        (self.runs, self.is_running) = (self.runs + 1, true);
        Some(Flight::new(self.board.clone(), self.owner.clone(), self.runs - 1, work))
    }
}
