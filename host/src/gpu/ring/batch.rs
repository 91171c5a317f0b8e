//! A batch as the poller knows it, waiting for its kernel to start: once, or often if prepared.

use std::sync::Arc;

use super::control_block::{ControlBlock, closed_error};
use super::run::{BatchOwner, Run, gave_up_error};
use crate::{Code, Error};

pub(crate) struct RegisteredBatch {
    control: Arc<ControlBlock>,
    owner: Arc<dyn BatchOwner>,
    runs: u64,
    /// Whether the kernel of its latest run has yet to exit.
    is_running: bool,
    /// Whether to close it as soon as every counted launch has ended.
    pub(super) is_closing: bool,
}

impl RegisteredBatch {
    /// A batch that runs once. Its launch must have been counted already.
    pub(crate) fn once(control: Arc<ControlBlock>, owner: Arc<dyn BatchOwner>) -> Self {
        Self { control, owner, runs: 0, is_running: false, is_closing: true }
    }

    pub(crate) fn prepared(control: Arc<ControlBlock>, owner: Arc<dyn BatchOwner>) -> Self {
        Self { is_closing: false, ..Self::once(control, owner) }
    }

    /// Whether the poller must poll its control block to see a run start.
    pub(super) fn awaits_kernel(&self) -> bool {
        !self.is_running
    }

    pub(super) fn on_kernel_exit(&mut self) {
        self.is_running = false;
    }

    /// Closes the batch if it is closing and no launch remains. Returns whether it did.
    pub(super) fn try_close(&self) -> bool {
        let closes =
            self.is_closing && !self.is_running && self.control.try_refuse_launches(self.runs);
        if closes {
            self.close(&closed_error());
        }
        closes
    }

    pub(super) fn close(&self, cause: &Error) {
        self.control.close(cause.code());
        self.owner.close(self.runs, cause);
    }

    /// Begins a run if the kernel has started one. `is_draining` tells whether the drives still
    /// have transfers of an earlier run.
    pub(super) fn start_run(&mut self, id: u64, is_draining: impl Fn() -> bool) -> Option<Run> {
        if self.is_running || !self.control.has_started(self.runs) {
            return None;
        }
        let refusal = if self.control.has_given_up() {
            Some(gave_up_error())
        } else if self.runs > 0 && (self.control.has_overlapped(self.runs) || is_draining()) {
            let message = "the batch's last run had not ended; launch it on one stream at a time";
            Some(Code::Busy.error(message))
        } else {
            None
        };
        let mut input = self.owner.begin();
        if let Some(error) = refusal {
            let ops = std::mem::take(&mut input.ops);
            input.failures.extend(ops.iter().map(|op| (op.index(), error.clone())));
        }
        (self.runs, self.is_running) = (self.runs + 1, true);
        Some(Run::new(self.control.clone(), self.owner.clone(), (id, self.runs - 1), input))
    }
}
