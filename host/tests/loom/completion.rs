//! Models of a batch's end, of the borrows of its memory, and of shutdown's wait for it.

#[path = "../../src/memory/borrow.rs"]
mod borrow;
#[path = "../../src/gate.rs"]
mod gate;
#[path = "../../src/latch.rs"]
mod latch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use borrow::{Access, BorrowGuard, Span};
use gate::Gate;
use latch::Latch;
use loom::thread;

use crate::event_fd::EventFd;
use crate::sync::Bytes;
use crate::{Direction, check};

mod region {
    pub(crate) type Region = crate::sync::Bytes;
}

/// Starts a read, which fills the memory and then ends as the runtime ends it.
fn read(span: &Arc<Span>) -> crate::Result<(Arc<Latch<()>>, thread::JoinHandle<()>)> {
    let borrow = BorrowGuard::new(span, Access::Transfer(Direction::Read))?;
    let (batch, bytes) = (Arc::<Latch<()>>::default(), span.region.clone());
    let ended = batch.clone();
    let serve = move || {
        bytes.set(7);
        drop(borrow);
        ended.set(());
    };
    Ok((batch, thread::spawn(serve)))
}

#[test]
fn every_waiter_wakes_to_memory_that_is_filled_and_free() {
    check(4, || {
        let span = Span::new(Arc::default(), 0, 8);
        let (batch, _) = read(&span).unwrap();
        let wait = move || {
            assert!(batch.wait(Duration::MAX).is_some() && !span.is_busy());
            assert_eq!(span.region.get(), 7);
        };
        thread::spawn(wait.clone());
        wait();
    });
}

#[test]
fn an_eventfd_is_signalled_once_and_a_pending_task_is_woken() {
    check(4, || {
        let (batch, worker) = read(&Span::new(Arc::default(), 0, 8)).unwrap();
        let (event_fd, task) = (EventFd::default(), EventFd::default());
        batch.notify(&event_fd);
        batch.register_waker(&Waker::from(Arc::new(task.clone())));
        let is_pending = batch.wait(Duration::ZERO).is_none();
        worker.join().unwrap();
        assert_eq!(event_fd.0.load(Relaxed), 1);
        assert!(task.0.load(Relaxed) >= is_pending.into());
    });
}

#[test]
fn a_view_never_overlaps_a_read() {
    check(4, || {
        let span = Span::new(Arc::default(), 0, 8);
        let viewed = span.clone();
        let view =
            move || BorrowGuard::new(&viewed, Access::View).map(|_borrow| viewed.region.get());
        let viewer = thread::spawn(view);
        let was_read = read(&span).is_ok();
        assert!(viewer.join().unwrap().is_ok() || was_read);
    });
}

#[test]
fn shutdown_ends_after_all_work_that_got_in() {
    check(4, || {
        let (gate, plugin) = (Arc::<Gate>::default(), Arc::<Bytes>::default());
        for _ in 0..2 {
            let (gate, plugin) = (gate.clone(), plugin.clone());
            thread::spawn(move || gate.enter().iter().for_each(|_| assert_eq!(plugin.get(), 0)));
        }
        gate.drain(Duration::MAX).unwrap();
        plugin.set(1);
    });
}
