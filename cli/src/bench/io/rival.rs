//! Writes that saturate the drives while a benchmark runs.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use tutti::{Direction, MemoryKind, Result};

use crate::bench::data::Pattern;
use crate::bench::measure::{Extra, Measurement};
use crate::bench::rig::Rig;
use crate::bench::{join, spawn};

pub(super) const BYTES: usize = 64 << 20;
const REQUEST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Rival {
    Background,
    Foreground,
}

/// The bytes that the rival has written so far.
pub(super) struct Written<'a>(&'a AtomicU64);

impl Written<'_> {
    /// Runs the timed part, and notes the rival's rate meanwhile.
    pub(super) fn during<T>(&self, extras: &mut Vec<Extra>, timed: impl FnOnce() -> T) -> T {
        let (before, start) = (self.0.load(Relaxed), Instant::now());
        let result = timed();
        let value = (self.0.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64();
        let (key, label) = ("rival_bytes_per_second", "Writes beside them, GB/s");
        extras.push(Extra { key, label, value, unit: 1e9 });
        result
    }
}

impl Rival {
    /// Keeps two batches of writes in flight while `round` runs, and then verifies them.
    pub(super) fn beside(
        self,
        rig: &Rig,
        round: impl FnOnce(&Written) -> Result<Measurement>,
    ) -> Result<Measurement> {
        let (object, pattern) = (rig.create("rival", BYTES)?, Pattern::random());
        rig.store(&object, Pattern::random())?;
        let mut memory = rig.runtime.allocate(BYTES, MemoryKind::Host)?;
        pattern.at(0).fill(memory.bytes_mut()?);
        let request = |at: usize| {
            let write =
                object.request(Direction::Write, at as u64, &memory, at..at + REQUEST_BYTES);
            if self == Self::Background { write.in_background() } else { write }
        };
        let requests: Vec<_> = (0..BYTES).step_by(REQUEST_BYTES).map(request).collect();
        let (first, second) = requests.split_at(requests.len() / 2);
        let (stop, written) = (AtomicBool::new(false), AtomicU64::new(0));
        let write = || {
            let mut older = rig.runtime.submit(first)?;
            for half in [second, first].iter().cycle() {
                std::mem::replace(&mut older, rig.runtime.submit(half)?).wait().status()?;
                written.fetch_add(BYTES as u64 / 2, Relaxed);
                if stop.load(Relaxed) {
                    break;
                }
            }
            older.wait().status()
        };
        let measured = thread::scope(|scope| {
            let (writer, measured) = (spawn(scope, write)?, round(&Written(&written)));
            stop.store(true, Relaxed);
            join(writer).and(measured)
        })?;
        rig.verify(&object, REQUEST_BYTES, |block| pattern.at((block * REQUEST_BYTES) as u64))?;
        Ok(measured)
    }
}
