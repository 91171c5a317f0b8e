//! The thread that advances every run, and shares the slots between them.
//!
//! A kernel cannot wake a thread, so this one polls the control blocks: without pause just after
//! any progress, then with sleeps that grow with the idle time. With no batch it blocks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use tutti_os::thread::catch_panic;

use super::batch::RegisteredBatch;
use super::run::{PollerContext, Run, RunId};
use super::slots::{STAGING_SLOTS, SlotClass};
use crate::op::Report;
use crate::{Error, threads};

const SPIN: Duration = Duration::from_micros(200);
/// A sleep is the idle time so far divided by this, so that it adds little to any wait.
const SLEEP_DIVISOR: u32 = 64;
const SLEEP_MAX: Duration = Duration::from_millis(1);
/// How often heartbeats are written, timeouts are checked and the watchdog may be asked.
const TICK: Duration = Duration::from_millis(100);

pub(crate) enum Message {
    Register(u64, RegisteredBatch),
    /// Closes one batch once its launches have ended. `None` means all, later ones included.
    Close(Option<u64>),
    /// A backend has finished the drive I/O of a chunk.
    TransferDone {
        run: RunId,
        chunk: usize,
        report: Report,
    },
    /// The kernels of one batch, or with `None` of all, have died or will never start.
    KernelLost {
        batch: Option<u64>,
        error: Error,
    },
    Stop,
}

pub(crate) struct Poller {
    batches: BTreeMap<u64, RegisteredBatch>,
    runs: BTreeMap<RunId, Run>,
    is_closing: bool,
    context: PollerContext,
    /// For each class, the run that got the last slot. The next slot goes to a run after it.
    last_served: [RunId; 3],
    /// Asks the watchdog whether the context is alive.
    watchdog: Sender<()>,
    stall_timeout: Duration,
}

impl Poller {
    pub(crate) fn new(
        context: PollerContext,
        watchdog: Sender<()>,
        stall_timeout: Duration,
    ) -> Self {
        let (batches, runs, is_closing, last_served) = Default::default();
        Self { batches, runs, is_closing, context, last_served, watchdog, stall_timeout }
    }

    pub(crate) fn run(mut self, inbox: &Receiver<Message>) {
        threads::mark_as_poller();
        let (mut last_progress, mut last_tick) = (Instant::now(), Instant::now());
        loop {
            let first = self.wait(inbox, last_progress.elapsed());
            let mut has_progressed = first.is_some();
            for message in first.into_iter().chain(inbox.try_iter().take(STAGING_SLOTS)) {
                if !self.handle(message) {
                    return;
                }
            }
            let now = Instant::now();
            if now - last_tick >= TICK {
                // If the process was suspended, completions may be unread, so skip the timeout.
                let was_suspended = now - last_tick.max(last_progress) > 10 * TICK;
                let timeout = if was_suspended { Duration::MAX } else { self.stall_timeout };
                last_tick = now;
                self.runs.values_mut().for_each(|run| run.tick(&mut self.context, now, timeout));
                if now - last_progress >= TICK && !has_progressed {
                    let _ = self.watchdog.try_send(());
                }
            }
            has_progressed |= self.advance(now);
            if has_progressed {
                last_progress = now;
            }
        }
    }

    fn wait(&self, inbox: &Receiver<Message>, idle_time: Duration) -> Option<Message> {
        let awaits_kernel = self.runs.values().any(Run::awaits_kernel)
            || self.batches.values().any(RegisteredBatch::awaits_kernel);
        if self.batches.is_empty() && self.runs.is_empty() {
            inbox.recv().ok()
        } else if !awaits_kernel {
            inbox.recv_timeout(TICK).ok()
        } else if idle_time < SPIN {
            std::hint::spin_loop();
            inbox.try_recv().ok()
        } else {
            inbox.recv_timeout((idle_time / SLEEP_DIVISOR).min(SLEEP_MAX)).ok()
        }
    }

    /// Returns false when the poller is to stop.
    fn handle(&mut self, message: Message) -> bool {
        let ids = |only: Option<u64>| only.map_or(0..=u64::MAX, |id| id..=id);
        match message {
            Message::Register(id, mut batch) => {
                batch.is_closing |= self.is_closing;
                self.batches.insert(id, batch);
            }
            Message::Close(only) => {
                self.is_closing |= only.is_none();
                self.batches.range_mut(ids(only)).for_each(|(_, one)| one.is_closing = true);
            }
            Message::TransferDone { run: id, chunk, report } => {
                let run = self.runs.get_mut(&id).expect("a run outlasts its transfers");
                run.on_transfer_done(&mut self.context, chunk, report);
            }
            Message::KernelLost { batch: only, error } => {
                for (_, run) in self.runs.iter_mut().filter(|it| ids(only).contains(&it.0.0)) {
                    run.on_kernel_exit(&mut self.context, Some(error.clone()));
                }
                let lost = self.batches.extract_if(ids(only), |_, _| true);
                lost.for_each(|(_, batch)| batch.close(&error));
            }
            Message::Stop => return false,
        }
        true
    }

    /// Polls the kernels, ends and starts runs, and hands out slots. True if a kernel had news.
    fn advance(&mut self, now: Instant) -> bool {
        let mut has_progressed = false;
        for (&id, run) in &mut self.runs {
            let was_running = !run.has_kernel_exited;
            has_progressed |= run.poll_kernel(&mut self.context, now);
            if was_running && run.has_kernel_exited {
                self.batches.get_mut(&id.0).into_iter().for_each(RegisteredBatch::on_kernel_exit);
            }
        }
        for (_, run) in self.runs.extract_if(.., |_, run| run.is_over()) {
            catch_panic(|| run.end());
        }
        self.batches.retain(|_, batch| !batch.try_close());
        for (&id, batch) in &mut self.batches {
            let is_draining = || self.runs.range((id, 0)..(id + 1, 0)).next().is_some();
            if let Some(mut run) = batch.start_run(id, is_draining) {
                // A run with nothing to do is finalized here.
                run.poll_kernel(&mut self.context, now);
                run.has_kernel_exited.then(|| batch.on_kernel_exit());
                self.runs.insert(run.id, run);
                has_progressed = true;
            }
        }
        while SlotClass::ALL.into_iter().any(|class| self.start_chunk(class)) {}
        has_progressed
    }

    /// Starts one chunk of `class`, choosing among the runs round-robin.
    fn start_chunk(&mut self, class: SlotClass) -> bool {
        let last_served = &mut self.last_served[class as usize];
        let after = (last_served.0, last_served.1 + 1);
        let mut start = |(&id, run): (&RunId, &mut Run)| {
            run.start_chunk(&mut self.context, class).then_some(id)
        };
        let started = self.runs.range_mut(after..).find_map(&mut start);
        let started = started.or_else(|| self.runs.range_mut(..after).find_map(start));
        started.inspect(|&id| *last_served = id).is_some()
    }
}
