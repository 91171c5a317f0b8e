//! Ops for one backend, cut into shares that different workers serve.

use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::driver::Answer;
use super::{BatchState, Op, Report};
use crate::{Code, threads};

/// The least work, by [`Op::weight`], that is worth waking another thread for.
pub(super) const SHARE_WEIGHT_MIN: usize = 4 << 20;

pub(crate) type OnDone = Box<dyn FnOnce(Report) + Send>;

/// Each share and each op in flight owns its job. Whoever drops it last reports the result, so a
/// worker must answer every op of a share that it took.
pub(super) struct Job {
    pub(super) ops: Vec<Op>,
    /// Set if the ops are of a batch that can be cancelled.
    batch: Option<Arc<BatchState>>,
    pending: Mutex<(Report, Option<OnDone>)>,
}

/// The ops of a job that one worker has yet to start.
pub(super) struct Share {
    pub(super) job: Arc<Job>,
    pub(super) ops: Range<usize>,
}

impl Job {
    /// Cuts `ops` into at most `ways` runs of about equal weight. Runs keep neighbours together, so
    /// that a queue can merge them. Background ops get runs of their own.
    pub(super) fn shares(
        mut ops: Vec<Op>,
        ways: usize,
        batch: Option<Arc<BatchState>>,
        on_done: OnDone,
    ) -> impl Iterator<Item = Share> {
        if !ops.is_sorted_by_key(|op| op.background) {
            ops.sort_by_key(|op| op.background);
        }
        let total = weight(&ops);
        let goal = total.div_ceil((total / SHARE_WEIGHT_MIN).clamp(1, ways));
        let pending = Mutex::new((Report::default(), Some(on_done)));
        let job = Arc::new(Self { ops, batch, pending });
        let mut next = 0;
        std::iter::from_fn(move || {
            let (start, mut taken) = (next, 0_usize);
            let is_alike = |op: &Op| op.background == job.ops[start].background;
            while job.ops.get(next).is_some_and(is_alike) && taken < goal {
                taken = taken.saturating_add(job.ops[next].weight());
                next += 1;
            }
            (next > start).then(|| Share { job: job.clone(), ops: start..next })
        })
    }

    pub(super) fn record(&self, op: &Op, answer: Answer) {
        if !answer.is_plain_success() {
            self.pending.lock().0.record(op, answer);
        }
    }
}

impl Share {
    /// If its batch has been cancelled, fails the ops that are left and leaves it empty.
    pub(super) fn fail_if_cancelled(&mut self) {
        if self.job.batch.as_ref().is_some_and(|batch| batch.is_cancelled()) {
            let error = Code::NotReady.error("the batch was cancelled; submit this request again");
            for index in &mut self.ops {
                let answer = Answer { result: Err(error.clone()), abandoned: false };
                self.job.record(&self.job.ops[index], answer);
            }
        }
    }
}

pub(super) fn weight(ops: &[Op]) -> usize {
    ops.iter().map(Op::weight).fold(0, usize::saturating_add)
}

impl Drop for Job {
    fn drop(&mut self) {
        if let (report, Some(on_done)) = std::mem::take(self.pending.get_mut()) {
            threads::catch_panic(|| on_done(report));
        }
    }
}
