//! The thread that moves every flight on, and shares the staging slots between them.
//!
//! A kernel cannot wake a thread, so boards are polled: without pause just after something has
//! happened, then with sleeps that grow with the silence. With no flight the thread sleeps for good.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::flight::{Flight, Ground};
use super::{SLOT_BYTES, SLOTS};
use crate::io::{OnDone, Op, Report};
use crate::{Error, threads};

const SPIN: Duration = Duration::from_micros(200);
/// A sleep is this part of the silence so far, so that it adds little to any wait.
const SLEEP_DIVISOR: u32 = 64;
const SLEEP_MAX: Duration = Duration::from_millis(1);
/// How often heartbeats are written, timeouts checked and the context looked at.
const TICK: Duration = Duration::from_millis(100);

/// Starts ops on their backend. For staged ones, gives their slot's offset in the staging memory.
pub(crate) type Issue = Box<dyn Fn(Vec<Op>, Option<usize>, OnDone) + Send>;

pub(crate) enum Event {
    Submitted(u64, Box<Flight>),
    Transferred {
        flight: u64,
        chunk: usize,
        slot: Option<usize>,
        report: Report,
    },
    /// The kernel of one flight, or of all, has ended or will never run.
    KernelLost {
        flight: Option<u64>,
        error: Error,
    },
    Stop,
}

pub(crate) struct Poller {
    /// Oldest first.
    flights: BTreeMap<u64, Box<Flight>>,
    shared: Shared,
    /// The flight that got the last slot. The next goes to one after it.
    served: u64,
    /// Asks the watchdog whether the context is alive.
    worry: Sender<()>,
    stall_limit: Duration,
}

struct Shared {
    /// The last one freed goes out first, as it may still be in a cache.
    free_slots: Vec<usize>,
    issue: Issue,
    events: Sender<Event>,
}

/// The poller as one flight sees it.
struct Port<'a>(&'a mut Shared, u64);

impl Ground for Port<'_> {
    fn issue(&mut self, chunk: usize, slot: Option<usize>, ops: Vec<Op>) {
        let (events, flight) = (self.0.events.clone(), self.1);
        let on_done =
            move |report| _ = events.send(Event::Transferred { flight, chunk, slot, report });
        (self.0.issue)(ops, slot.map(|slot| slot * SLOT_BYTES), Box::new(on_done));
    }

    fn free(&mut self, slot: usize) {
        self.0.free_slots.push(slot);
    }
}

impl Poller {
    pub(crate) fn new(
        issue: Issue,
        events: Sender<Event>,
        worry: Sender<()>,
        stall_limit: Duration,
    ) -> Self {
        let shared = Shared { free_slots: (0..SLOTS).rev().collect(), issue, events };
        Self { flights: BTreeMap::new(), shared, served: 0, worry, stall_limit }
    }

    pub(crate) fn run(mut self, inbox: &Receiver<Event>) {
        let (mut active, mut ticked) = (Instant::now(), Instant::now());
        loop {
            let first = self.wait(inbox, active.elapsed());
            let mut moved = first.is_some();
            for event in first.into_iter().chain(inbox.try_iter().take(SLOTS)) {
                if !self.handle(event) {
                    return;
                }
            }
            let now = Instant::now();
            moved |= self.advance(now);
            if moved {
                active = now;
            }
            if now - ticked >= TICK {
                ticked = now;
                self.flights.values_mut().for_each(|flight| flight.tend(now, self.stall_limit));
                if now - active >= TICK {
                    let _ = self.worry.try_send(());
                }
            }
        }
    }

    fn wait(&self, inbox: &Receiver<Event>, silence: Duration) -> Option<Event> {
        if self.flights.is_empty() {
            inbox.recv().ok()
        } else if !self.flights.values().any(|flight| flight.awaits_kernel()) {
            inbox.recv_timeout(TICK).ok()
        } else if silence < SPIN {
            std::hint::spin_loop();
            inbox.try_recv().ok()
        } else {
            inbox.recv_timeout((silence / SLEEP_DIVISOR).min(SLEEP_MAX)).ok()
        }
    }

    /// Whether to go on.
    fn handle(&mut self, event: Event) -> bool {
        match event {
            Event::Submitted(id, flight) => drop(self.flights.insert(id, flight)),
            Event::Transferred { flight: id, chunk, slot, report } => {
                let flight = self.flights.get_mut(&id).expect("a flight outlasts its transfers");
                flight.transferred(&mut Port(&mut self.shared, id), chunk, slot, report);
            }
            Event::KernelLost { flight: only, error } => {
                for (&id, flight) in self.flights.range_mut(only.map_or(0..=u64::MAX, |id| id..=id))
                {
                    flight.lose_kernel(&mut Port(&mut self.shared, id), || error.clone());
                }
            }
            Event::Stop => return false,
        }
        true
    }

    /// Whether any kernel had news.
    fn advance(&mut self, now: Instant) -> bool {
        let mut moved = false;
        for (&id, flight) in &mut self.flights {
            moved |= flight.observe(&mut Port(&mut self.shared, id), now);
        }
        for (_, flight) in self.flights.extract_if(.., |_, flight| flight.is_over()) {
            threads::contain(|| flight.end());
        }
        while !self.shared.free_slots.is_empty()
            && let Some(id) = self.next_in_turn()
            && let (Some(flight), Some(slot)) =
                (self.flights.get_mut(&id), self.shared.free_slots.pop())
        {
            flight.take_slot(&mut Port(&mut self.shared, id), slot);
            self.served = id;
        }
        moved
    }

    fn next_in_turn(&self) -> Option<u64> {
        let mut turns =
            self.flights.range(self.served + 1..).chain(self.flights.range(..=self.served));
        turns.find(|(_, flight)| flight.wants_slot()).map(|(&id, _)| id)
    }
}
