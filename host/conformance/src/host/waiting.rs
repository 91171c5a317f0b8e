//! The ways to learn that a batch has ended.

use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tutti::{Batch, Code, EventFd, MemoryKind::Host, Outcome};

use crate::assert::{Result, Stop, ensure, equal};
use crate::case::{IO, cases};
use crate::fixture::{Fixture, KIB};
use crate::model::{Model, Op};

cases!(IO;
    a_timeout_cancels_nothing,
    polling_sees_the_end,
    a_batch_is_a_future,
    an_eventfd_counts_ended_batches,
    a_batch_advances_unattended,
);

const PAUSE: Duration = Duration::from_micros(200);

fn wait_by(f: &Fixture, wait: impl FnOnce(&Model<'_>, Batch) -> Result<Outcome>) -> Result {
    let ops = [Op::write(1, 0, 200 * KIB), Op::read(256 * KIB, 256 * KIB, 256 * KIB)];
    let mut model = Model::pair(f, Host, 512 * KIB)?;
    let outcome = wait(&model, f.runtime.submit(&model.requests(&ops))?)?;
    ensure!(!model.memories[0].is_busy(), "the batch has ended, yet its memory is busy");
    ensure!(!model.targets[0].is_busy(), "the batch has ended, yet its target is busy");
    model.apply_outcome(&ops, &outcome)?;
    model.verify()
}

fn a_timeout_cancels_nothing(f: &Fixture) -> Result {
    wait_by(f, |_, batch| {
        let mut timeout = Duration::ZERO;
        loop {
            match batch.wait_timeout(timeout) {
                Err(error) if error.code() == Code::Timeout => timeout += PAUSE,
                // Asking again gives the same answer.
                ended => return Ok(ended.and_then(|_| batch.wait_timeout(Duration::ZERO))?),
            }
        }
    })
}

fn polling_sees_the_end(f: &Fixture) -> Result {
    wait_by(f, |_, batch| {
        loop {
            match batch.try_wait() {
                Some(outcome) => return Ok(outcome),
                None => thread::sleep(PAUSE),
            }
        }
    })
}

fn a_batch_is_a_future(f: &Fixture) -> Result {
    wait_by(f, |_, batch| Ok(futures_lite::future::block_on(batch)))
}

fn an_eventfd_counts_ended_batches(f: &Fixture) -> Result {
    wait_by(f, |_, batch| {
        let event_fd = EventFd::new()?;
        batch.notify(&event_fd)?;
        let readable = || poll(&mut [PollFd::new(&event_fd, PollFlags::IN)], None);
        rustix::io::retry_on_intr(readable).map_err(Stop::failed)?;
        let outcome = batch.try_wait().ok_or_else(|| Stop::failed("signalled before the end"))?;
        batch.notify(&event_fd)?;
        equal("the count after a second, late `notify`", event_fd.take()?, 2)?;
        equal("the count once it has been taken", event_fd.take()?, 0)?;
        Ok(outcome)
    })
}

fn a_batch_advances_unattended(f: &Fixture) -> Result {
    wait_by(f, |model, batch| {
        while model.targets[0].is_busy() {
            thread::sleep(PAUSE);
        }
        Ok(batch.wait())
    })
}
