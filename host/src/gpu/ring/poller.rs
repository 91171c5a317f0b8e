//! The thread that moves every run on, and shares the slots between them.
//!
//! A kernel cannot wake a thread, so boards are polled: without pause just after something has
//! happened, then with sleeps that grow with the silence. With no batch the thread sleeps for good.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::flight::{Flight, Ground};
use super::slots::{Class, STAGING_SLOTS, Slots};
use super::station::Station;
use crate::io::{OnDone, Op, Report, Tally};
use crate::{Error, threads};

const SPIN: Duration = Duration::from_micros(200);
/// A sleep is this part of the silence so far, so that it adds little to any wait.
const SLEEP_DIVISOR: u32 = 64;
const SLEEP_MAX: Duration = Duration::from_millis(1);
/// How often heartbeats are written, timeouts checked and the context looked at.
const TICK: Duration = Duration::from_millis(100);

/// The backends, as the ring sees them.
pub(crate) trait Drives: Send {
    /// Starts ops on their backend. Staged ones come with their slot's offset in the staging memory.
    fn issue(&self, ops: Vec<Op>, staging: Option<usize>, on_done: OnDone);
    fn count(&self, backend: u32, tally: &Tally);
}

/// A station's id, and the number of one of its flights.
type FlightId = (u64, u64);

pub(crate) enum Event {
    Opened(u64, Station),
    /// One station, or all that there will ever be, are to close when their launches have ended.
    Closing(Option<u64>),
    Transferred {
        flight: FlightId,
        chunk: usize,
        report: Report,
    },
    /// The kernels of one station, or of all, have ended or will never run.
    KernelLost {
        station: Option<u64>,
        error: Error,
    },
    Stop,
}

pub(crate) struct Poller {
    stations: BTreeMap<u64, Station>,
    flights: BTreeMap<FlightId, Flight>,
    flights_started: u64,
    is_closing: bool,
    shared: Shared,
    /// By class, the flight that got the last slot. The next goes to one after it.
    served: [FlightId; 3],
    /// Asks the watchdog whether the context is alive.
    worry: Sender<()>,
    stall_limit: Duration,
}

struct Shared {
    slots: Slots,
    drives: Box<dyn Drives>,
    events: Sender<Event>,
}

/// The poller as one flight sees it.
struct Port<'a>(&'a mut Shared, FlightId);

impl Ground for Port<'_> {
    fn slots(&mut self) -> &mut Slots {
        &mut self.0.slots
    }

    fn issue(&mut self, chunk: usize, staging: Option<usize>, ops: Vec<Op>) {
        let (events, flight) = (self.0.events.clone(), self.1);
        let on_done = move |report| _ = events.send(Event::Transferred { flight, chunk, report });
        self.0.drives.issue(ops, staging, Box::new(on_done));
    }

    fn count(&mut self, backend: u32, tally: &Tally) {
        self.0.drives.count(backend, tally);
    }
}

impl Poller {
    pub(crate) fn new(
        slots: Slots,
        drives: Box<dyn Drives>,
        events: Sender<Event>,
        worry: Sender<()>,
        stall_limit: Duration,
    ) -> Self {
        let (stations, flights, flights_started, is_closing, served) = Default::default();
        let shared = Shared { slots, drives, events };
        Self { stations, flights, flights_started, is_closing, shared, served, worry, stall_limit }
    }

    pub(crate) fn run(mut self, inbox: &Receiver<Event>) {
        threads::become_poller();
        let (mut active, mut ticked) = (Instant::now(), Instant::now());
        loop {
            let first = self.wait(inbox, active.elapsed());
            let mut moved = first.is_some();
            for event in first.into_iter().chain(inbox.try_iter().take(STAGING_SLOTS)) {
                if !self.handle(event) {
                    return;
                }
            }
            let now = Instant::now();
            if now - ticked >= TICK {
                // After a suspension, what has ended meanwhile is still to be seen.
                let was_suspended = now - ticked.max(active) > 10 * TICK;
                let limit = if was_suspended { Duration::MAX } else { self.stall_limit };
                ticked = now;
                for (&id, flight) in &mut self.flights {
                    flight.tend(&mut Port(&mut self.shared, id), now, limit);
                }
                if now - active >= TICK && !moved {
                    let _ = self.worry.try_send(());
                }
            }
            moved |= self.advance(now);
            if moved {
                active = now;
            }
        }
    }

    fn wait(&self, inbox: &Receiver<Event>, silence: Duration) -> Option<Event> {
        let awaits_kernel = self.flights.values().any(Flight::awaits_kernel)
            || self.stations.values().any(Station::awaits_kernel);
        if self.stations.is_empty() && self.flights.is_empty() {
            inbox.recv().ok()
        } else if !awaits_kernel {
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
        let ids = |only: Option<u64>| only.map_or(0..=u64::MAX, |id| id..=id);
        match event {
            Event::Opened(id, mut station) => {
                station.is_closing |= self.is_closing;
                self.stations.insert(id, station);
            }
            Event::Closing(only) => {
                self.is_closing |= only.is_none();
                self.stations.range_mut(ids(only)).for_each(|(_, one)| one.is_closing = true);
            }
            Event::Transferred { flight: id, chunk, report } => {
                let flight = self.flights.get_mut(&id).expect("a flight outlasts its transfers");
                flight.transferred(&mut Port(&mut self.shared, id), chunk, report);
            }
            Event::KernelLost { station: only, error } => {
                for (&id, flight) in
                    self.flights.iter_mut().filter(|(id, _)| ids(only).contains(&id.0))
                {
                    flight.lose_kernel(&mut Port(&mut self.shared, id), Some(error.clone()));
                }
                let lost = self.stations.extract_if(ids(only), |_, _| true);
                lost.for_each(|(_, station)| station.close(&error));
            }
            Event::Stop => return false,
        }
        true
    }

    /// Whether any kernel had news.
    fn advance(&mut self, now: Instant) -> bool {
        let mut moved = false;
        for (&id, flight) in &mut self.flights {
            let was_running = !flight.kernel_gone;
            moved |= flight.observe(&mut Port(&mut self.shared, id), now);
            if was_running && flight.kernel_gone {
                self.stations.get_mut(&id.0).into_iter().for_each(Station::kernel_has_ended);
            }
        }
        for (_, flight) in self.flights.extract_if(.., |_, flight| flight.is_over()) {
            threads::catch_panic(|| flight.end());
        }
        self.stations.retain(|_, station| !station.try_to_close());
        for (&id, station) in &mut self.stations {
            let is_draining = || self.flights.range((id, 0)..(id + 1, 0)).next().is_some();
            if let Some(mut flight) = station.start(is_draining) {
                let id = (id, self.flights_started);
                // One with nothing to do concludes here.
                flight.observe(&mut Port(&mut self.shared, id), now);
                flight.kernel_gone.then(|| station.kernel_has_ended());
                self.flights.insert(id, flight);
                (self.flights_started, moved) = (self.flights_started + 1, true);
            }
        }
        while Class::ALL.into_iter().any(|class| self.start_a_chunk(class)) {}
        moved
    }

    /// Flights take turns.
    fn start_a_chunk(&mut self, class: Class) -> bool {
        let served = &mut self.served[class as usize];
        let after = (served.0, served.1 + 1);
        let mut start = |(&id, flight): (&FlightId, &mut Flight)| {
            flight.start_chunk(&mut Port(&mut self.shared, id), class).then_some(id)
        };
        let started = self.flights.range_mut(after..).find_map(&mut start);
        let started = started.or_else(|| self.flights.range_mut(..after).find_map(start));
        started.inspect(|&id| *served = id).is_some()
    }
}
