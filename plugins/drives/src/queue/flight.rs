//! Commands in flight: what each holds, and what its result means for its requests.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tutti_sdk::{Buffer, Direction, Region};

use super::bounce::BouncePool;
use super::ledger::{Command, Ledger};
use super::plan::{BOUNCE_BYTES_MAX, PIECES_PER_COMMAND_MAX, Piece, Route};
use crate::Layout;
use crate::engine::{Address, Completion, DEPTH, Engine, Segment, Transfer};
use crate::file::{EdgeLock, Handle};
use crate::monitor::{Counter, Tally};
use crate::passthrough::Grip;

/// How often a piece is tried while the kernel answers "try again".
const ATTEMPTS_MAX: u8 = 100;

/// What a command needs before it can start. The fields are in the order of their release.
pub(super) struct Equipment {
    pub(super) lock: Option<EdgeLock>,
    /// Under passthrough.
    pub(super) grip: Option<Grip>,
    pub(super) handle: Arc<Handle>,
}

struct Flight {
    command: Command,
    /// What the running transfer does. An edge write starts by reading.
    direction: Direction,
    equipment: Equipment,
    bounce: Option<usize>,
    segments: Vec<Segment>,
}

/// All that the kernel may be using.
struct Lent {
    flights: Slab<Flight>,
    bounce: BouncePool,
}

pub(super) struct Flights {
    engine: Box<dyn Engine>,
    /// Leaked if the engine cannot be drained.
    lent: ManuallyDrop<Lent>,
    /// How many transfers the engine has yet to report.
    running: usize,
    ended: Vec<Completion>,
    /// Unused lists with room for one segment, and for those of any merged command.
    spare_lists: [Vec<Vec<Segment>>; 2],
    locks: usize,
    pub(super) tally: Tally,
}

impl Flights {
    pub(super) fn new(engine: Box<dyn Engine>) -> io::Result<Self> {
        let lent = ManuallyDrop::new(Lent { flights: Slab::new(), bounce: BouncePool::new()? });
        let (ended, spare_lists, tally) =
            (Vec::with_capacity(DEPTH), Default::default(), Tally::default());
        Ok(Self { engine, lent, running: 0, ended, spare_lists, locks: 0, tally })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lent.flights.is_empty()
    }

    pub(super) fn holds_locks(&self) -> bool {
        self.locks > 0
    }

    pub(super) fn has_room(&self, route: Route) -> bool {
        self.lent.flights.len() < DEPTH
            && (route == Route::Direct || !self.lent.bounce.is_exhausted())
    }

    /// Starts a command for which there is room.
    pub(super) fn start<L: Layout>(
        &mut self,
        ledger: &Ledger<L>,
        command: Command,
        equipment: Equipment,
    ) {
        assert!(self.has_room(command.route));
        let Lent { flights, bounce } = &mut *self.lent;
        let merged = command.is_merged();
        let mut segments = self.spare_lists[usize::from(merged)]
            .pop()
            .unwrap_or_else(|| Vec::with_capacity(if merged { PIECES_PER_COMMAND_MAX } else { 1 }));
        segments.clear();
        let bounce = matches!(command.route, Route::Bounce | Route::Edge).then(|| bounce.take());
        let mut region = None;
        if let Some(address) = bounce {
            let length = (command.span.end - command.span.start) as usize;
            assert!(length <= BOUNCE_BYTES_MAX);
            segments.push(Segment { address, length });
        } else {
            region = gather(ledger, &command, &mut segments)
                .filter(|_| command.first.alignment.suits_registered_memory());
        }
        let is_edge = command.route == Route::Edge;
        let direction = if is_edge { Direction::Read } else { command.first.direction };
        self.locks += usize::from(equipment.lock.is_some());
        let key = flights.insert(Flight { command, direction, equipment, bounce, segments });
        self.transfer(ledger, key, region);
    }

    fn transfer<L: Layout>(&mut self, ledger: &Ledger<L>, key: usize, region: Option<Region>) {
        let Flight { command, direction, equipment, bounce, segments } =
            &mut self.lent.flights[key];
        let (Equipment { lock, grip, handle }, direction) = (&*equipment, *direction);
        if let (Some(buffer), Direction::Write) = (*bounce, direction) {
            for piece in ledger.pieces(command) {
                copy(ledger, piece, piece.length, buffer, command.span.start);
                self.tally.add(Counter::BouncedBytes, piece.length);
            }
        }
        let through =
            lock.as_ref().filter(|_| command.route == Route::Tail).map(EdgeLock::buffered);
        if through.is_some() || command.first.alignment.block == 1 {
            self.tally
                .add(Counter::BufferedBytes, (command.span.end - command.span.start) as usize);
        }
        let (mut handle, mut address) = (handle, Address::Offset(command.span.start));
        if let (Some(grip), Some(mapped)) = (grip, ledger.file(&command.first).mapped.get()) {
            let run = grip.map.locate(command.span.start).expect("it starts inside the file");
            // The plan may be older than the map. What is left over is tried again, as after any
            // short transfer.
            let length = shorten(segments, (run.end - run.start) as usize) as u64;
            address =
                Address::Blocks(mapped.volume.command(direction, run.start..run.start + length));
            handle = &mapped.volume.node;
        }
        let is_in_memory = ledger.file(&command.first).is_in_memory;
        let transfer =
            Transfer { direction, handle, through, address, segments, region, is_in_memory };
        self.tally.add(Counter::Commands, 1);
        // SAFETY: the flight holds the descriptors, its segments and its bounce buffer until `land`
        // gets its key, and only then settles the pieces that keep the callers' memory lent. `drop`
        // drains the engine or leaks all this. There are at most `DEPTH` flights.
        unsafe { self.engine.start(key, transfer, &mut self.tally) };
        self.running += 1;
    }

    /// Waits up to `timeout` for a transfer to end, and deals with each that has.
    pub(super) fn reap<L: Layout>(
        &mut self,
        ledger: &mut Ledger<L>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let mut ended = std::mem::take(&mut self.ended);
        self.engine.wait(timeout, &mut ended)?;
        self.running -= ended.len();
        ended.drain(..).for_each(|(key, result)| self.land(ledger, key, result));
        self.ended = ended;
        Ok(())
    }

    fn land<L: Layout>(
        &mut self,
        ledger: &mut Ledger<L>,
        key: usize,
        mut result: io::Result<usize>,
    ) {
        let Flight { command, direction, .. } = &mut self.lent.flights[key];
        if *direction != command.first.direction {
            match result {
                Ok(read) if read as u64 == command.span.end - command.span.start => {
                    *direction = Direction::Write;
                    self.tally.add(Counter::EdgeWrites, 1);
                    return self.transfer(ledger, key, None);
                }
                // The file has shrunk. Planning again finds out what is left of it.
                Ok(_) => result = Err(ErrorKind::Interrupted.into()),
                Err(_) => {}
            }
        }
        let Flight { command, equipment, bounce, segments, .. } = self.lent.flights.remove(key);
        self.locks -= usize::from(equipment.lock.is_some());
        // A drive, unlike a filesystem, reads on to the end of the file's last block.
        let end = equipment.grip.as_ref().map_or(u64::MAX, |grip| grip.map.size);
        drop(equipment);
        let (start, merged) = (command.span.start, command.is_merged());
        self.tally.add_traffic(command.first.drive, *result.as_ref().unwrap_or(&0));
        self.spare_lists[usize::from(merged)].push(segments);
        let mut retried = false;
        ledger.close(command, |ledger, piece| {
            let reached = end.min(start + *result.as_ref().unwrap_or(&0) as u64);
            let moved = piece.length.min(reached.saturating_sub(piece.offset) as usize);
            if let (Some(buffer), Direction::Read, 1..) = (bounce, piece.direction, moved) {
                copy(ledger, &piece, moved, buffer, start);
                self.tally.add(Counter::BouncedBytes, moved);
            }
            retried |= account(ledger, piece, moved, merged, result.as_ref().err());
        });
        self.tally.add(Counter::RetriedCommands, retried.into());
        if let Some(buffer) = bounce {
            self.lent.bounce.give_back(buffer);
        }
    }

    /// Waits for every running transfer, and says whether the kernel is done with them all.
    pub(super) fn drain(&mut self) -> bool {
        while self.running > 0 {
            self.ended.clear();
            if self.engine.wait(None, &mut self.ended).is_err() {
                return false;
            }
            self.running -= self.ended.len();
        }
        true
    }
}

impl Drop for Flights {
    fn drop(&mut self) {
        if self.drain() {
            // SAFETY: this is its only drop, and the kernel no longer uses it.
            unsafe { ManuallyDrop::drop(&mut self.lent) };
        }
    }
}

/// Lists the callers' memory for a command, and gives the region that holds it, if only one does.
fn gather<L: Layout>(
    ledger: &Ledger<L>,
    command: &Command,
    into: &mut Vec<Segment>,
) -> Option<Region> {
    let mut region = Some(ledger.request(&command.first).region());
    for piece in ledger.pieces(command) {
        region.take_if(|region| region.id != ledger.request(piece).region().id);
        match into.last_mut() {
            Some(last) if last.address + last.length == piece.address => {
                last.length += piece.length
            }
            _ => into.push(Segment { address: piece.address, length: piece.length }),
        }
    }
    region
}

/// Cuts `segments` down to at most `bytes`, and gives their length.
fn shorten(segments: &mut Vec<Segment>, bytes: usize) -> usize {
    let mut left = bytes;
    segments.retain_mut(|segment| {
        segment.length = segment.length.min(left);
        left -= segment.length;
        segment.length > 0
    });
    bytes - left
}

/// Copies the first `bytes` of a piece, in its direction, between its request and the bounce buffer
/// that mirrors its file from `start`.
fn copy<L: Layout>(ledger: &Ledger<L>, piece: &Piece, bytes: usize, buffer: usize, start: u64) {
    let within = (piece.offset - start) as usize;
    assert!(within + bytes <= BOUNCE_BYTES_MAX);
    let (bounced, at) = ((buffer + within) as *mut u8, ledger.position(piece));
    match ledger.request(piece).buffer() {
        // SAFETY: the range is inside the flight's own buffer, on which no transfer is running.
        Buffer::Read(mut into) => unsafe { into.copy_from_raw(at, bounced, bytes) },
        // SAFETY: as above, and no reference to the pool's bytes is ever made.
        Buffer::Write(from) => unsafe { from.copy_to_raw(at, bounced, bytes) },
    }
}

/// Settles the `moved` bytes of a piece, and fails or retries the rest. Says whether it retried.
fn account<L: Layout>(
    ledger: &mut Ledger<L>,
    piece: Piece,
    moved: usize,
    merged: bool,
    error: Option<&io::Error>,
) -> bool {
    if moved > 0 {
        ledger.settle(piece.request, moved, Ok(()));
        if moved < piece.length {
            ledger.retry(piece.skip(moved));
        }
        return moved < piece.length;
    }
    let may_pass =
        matches!(error.map(io::Error::kind), Some(ErrorKind::Interrupted | ErrorKind::WouldBlock));
    // The fault of a merged command may lie with any one of its pieces.
    if merged || (may_pass && piece.failures < ATTEMPTS_MAX) {
        ledger.retry(Piece { failures: piece.failures + 1, ..piece });
        return true;
    }
    let verb = if piece.direction == Direction::Read { "read" } else { "write" };
    let describe = |error: &io::Error| {
        let action = format!("{verb} {} bytes at byte {} of", piece.length, piece.offset);
        ledger.file(&piece).describe(&action, error)
    };
    let error = match (error, piece.direction) {
        (Some(error), _) => describe(error),
        (None, Direction::Read) => ledger.ends_early(&piece),
        (None, Direction::Write) => describe(&ErrorKind::WriteZero.into()),
    };
    ledger.settle(piece.request, piece.length, Err(error));
    false
}
