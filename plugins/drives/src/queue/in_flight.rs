//! Commands in flight: what each holds, and what its result means for its requests.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tutti_sdk::{Buffer, Direction, Region, Result};

use super::plan::{BOUNCE_BYTES_MAX, FRAGMENTS_PER_COMMAND_MAX, Fragment, Route};
use super::requests::{Command, RequestTable};
use crate::config::QUEUE_DEPTH;
use crate::engine::{Address, Completion, Engine, IoVec, Transfer};
use crate::file::handle::{EdgeLock, Handle};
use crate::layout::Layout;
use crate::pages::{HUGE_PAGE_BYTES, Pages};
use crate::passthrough::lease::ExtentGuard;
use crate::stats::{Counter, LocalCounts};

const BOUNCE_BUFFERS: usize = 32;

/// What a command holds while it runs. The fields are in the order in which they must be dropped.
pub(super) struct CommandResources {
    pub(super) lock: Option<EdgeLock>,
    /// `Some` under passthrough.
    pub(super) guard: Option<ExtentGuard>,
    pub(super) handle: Arc<Handle>,
}

struct Running {
    command: Command,
    /// The direction of the current transfer. An edge write starts with a read.
    direction: Direction,
    resources: CommandResources,
    bounce: Option<usize>,
    segments: Vec<IoVec>,
}

/// Everything that the kernel may be using.
struct KernelOwned {
    commands: Slab<Running>,
    /// The addresses of unused bounce buffers. The last is taken first, as it is likeliest to be in
    /// a CPU cache, and buffers that are never used take up no memory.
    free_buffers: Vec<usize>,
    _pages: Pages,
}

pub(super) struct InFlight {
    engine: Box<dyn Engine>,
    /// Leaked if the engine cannot be drained.
    owned: ManuallyDrop<KernelOwned>,
    /// How many transfers the engine has yet to report.
    running: usize,
    completions: Vec<Completion>,
    /// Unused segment lists: those with room for one segment, and those for a merged command.
    spare_lists: [Vec<Vec<IoVec>>; 2],
    locks: usize,
    pub(super) counts: LocalCounts,
}

impl InFlight {
    pub(super) fn new(engine: Box<dyn Engine>) -> Result<Self> {
        let mut pages = Pages::new(BOUNCE_BUFFERS * BOUNCE_BYTES_MAX + HUGE_PAGE_BYTES)?;
        // Inside a huge page, a buffer is one segment to the drive.
        let first = (pages.as_mut_ptr() as usize).next_multiple_of(HUGE_PAGE_BYTES);
        let free_buffers = (first..).step_by(BOUNCE_BYTES_MAX).take(BOUNCE_BUFFERS).collect();
        let (commands, spare_lists, counts) = Default::default();
        let owned = ManuallyDrop::new(KernelOwned { commands, free_buffers, _pages: pages });
        let completions = Vec::with_capacity(QUEUE_DEPTH);
        Ok(Self { engine, owned, running: 0, completions, spare_lists, locks: 0, counts })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.owned.commands.is_empty()
    }

    pub(super) fn holds_locks(&self) -> bool {
        self.locks > 0
    }

    pub(super) fn has_room(&self, route: Route) -> bool {
        self.owned.commands.len() < QUEUE_DEPTH
            && (route == Route::Direct || !self.owned.free_buffers.is_empty())
    }

    /// Starts a command for which there is room.
    pub(super) fn start<L: Layout>(
        &mut self,
        requests: &RequestTable<L>,
        command: Command,
        resources: CommandResources,
    ) {
        assert!(self.has_room(command.route));
        let KernelOwned { commands, free_buffers, .. } = &mut *self.owned;
        let merged = command.is_merged();
        let mut segments = self.spare_lists[usize::from(merged)].pop().unwrap_or_else(|| {
            Vec::with_capacity(if merged { FRAGMENTS_PER_COMMAND_MAX } else { 1 })
        });
        segments.clear();
        let is_bounced = matches!(command.route, Route::Bounce | Route::Edge);
        let bounce = is_bounced.then(|| free_buffers.pop().expect("`has_room` saw one"));
        let region = if let Some(address) = bounce {
            assert!(command.bytes() <= BOUNCE_BYTES_MAX);
            segments.push(IoVec { address, length: command.bytes() });
            None
        } else {
            list_segments(requests, &command, &mut segments)
        };
        let is_edge = command.route == Route::Edge;
        let direction = if is_edge { Direction::Read } else { command.first.direction };
        self.locks += usize::from(resources.lock.is_some());
        let key = commands.insert(Running { command, direction, resources, bounce, segments });
        self.transfer(requests, key, region);
    }

    fn transfer<L: Layout>(
        &mut self,
        requests: &RequestTable<L>,
        key: usize,
        region: Option<Region>,
    ) {
        let Running { command, direction, resources, bounce, segments } =
            &mut self.owned.commands[key];
        let (CommandResources { lock, guard, handle }, direction) = (&*resources, *direction);
        if let (Some(buffer), Direction::Write) = (*bounce, direction) {
            for fragment in requests.fragments(command) {
                copy_bounced(requests, fragment, fragment.length, buffer, command.span.start);
                self.counts.add(Counter::BouncedBytes, fragment.length);
            }
        }
        let (mut fd, mut fixed_file) = match (command.route, lock) {
            (Route::Tail, Some(lock)) => (lock.buffered(), None),
            _ => (handle.as_fd(), Some(&handle.fixed_file)),
        };
        let file = requests.file(&command.first);
        if command.route == Route::Tail || file.alignment.block == 1 {
            self.counts.add(Counter::BufferedBytes, command.bytes());
        }
        let (mut address, mut medium) = (Address::Offset(command.span.start), file.medium);
        if let (Some(guard), Some(state)) = (guard, file.passthrough.get()) {
            let run = guard.map.locate(command.span.start).expect("it starts inside the file");
            // The extents may have changed since the plan, so stop at this one's end. The rest is
            // retried, as after any short transfer.
            let length = truncate(segments, (run.end - run.start) as usize) as u64;
            address =
                Address::Blocks(state.volume.command(direction, run.start..run.start + length));
            (fd, fixed_file) = (state.volume.node.as_fd(), Some(&state.volume.fixed_file));
            medium = state.volume.medium;
        }
        let transfer = Transfer { direction, fd, fixed_file, address, segments, region, medium };
        self.counts.add(Counter::Commands, 1);
        // SAFETY: the `Running` entry holds the descriptors, segments and bounce buffer until
        // `complete` gets its key, and only then can the requests return their memory. `drop`
        // drains the engine or leaks all this. There are at most `QUEUE_DEPTH` entries.
        unsafe { self.engine.start(key, transfer, &mut self.counts) };
        self.running += 1;
    }

    /// Waits up to `timeout` for a transfer to end, and completes all that have.
    pub(super) fn reap<L: Layout>(
        &mut self,
        requests: &mut RequestTable<L>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let mut completions = std::mem::take(&mut self.completions);
        self.engine.wait(timeout, &mut completions)?;
        self.running -= completions.len();
        completions.drain(..).for_each(|(key, result)| self.complete(requests, key, result));
        self.completions = completions;
        Ok(())
    }

    fn complete<L: Layout>(
        &mut self,
        requests: &mut RequestTable<L>,
        key: usize,
        mut result: io::Result<usize>,
    ) {
        let Running { command, direction, .. } = &mut self.owned.commands[key];
        if *direction != command.first.direction {
            match result {
                Ok(read) if read == command.bytes() => {
                    *direction = Direction::Write;
                    self.counts.add(Counter::EdgeWrites, 1);
                    return self.transfer(requests, key, None);
                }
                // A short read means that the file has shrunk. Plan again, for its new size.
                Ok(_) => result = Err(ErrorKind::Interrupted.into()),
                Err(_) => {}
            }
        }
        let Running { command, resources, bounce, segments, .. } = self.owned.commands.remove(key);
        self.locks -= usize::from(resources.lock.is_some());
        // A drive, unlike a filesystem, reads on to the end of the file's last block.
        let end = resources.guard.as_ref().map_or(u64::MAX, |guard| guard.map.size);
        drop(resources);
        let (start, merged) = (command.span.start, command.is_merged());
        let transferred = *result.as_ref().unwrap_or(&0);
        let reached = end.min(start + transferred as u64);
        self.counts.add_traffic(command.first.drive, transferred);
        self.spare_lists[usize::from(merged)].push(segments);
        let mut retried = false;
        requests.finish_command(command, |requests, fragment| {
            let moved = fragment.length.min(reached.saturating_sub(fragment.offset) as usize);
            if let (Some(buffer), Direction::Read, 1..) = (bounce, fragment.direction, moved) {
                copy_bounced(requests, &fragment, moved, buffer, start);
                self.counts.add(Counter::BouncedBytes, moved);
            }
            retried |= requests.finish_or_retry(fragment, moved, merged, result.as_ref().err());
        });
        self.counts.add(Counter::RetriedCommands, retried.into());
        self.owned.free_buffers.extend(bounce);
    }

    /// Waits for every running transfer, and says whether the kernel is done with them all.
    pub(super) fn drain(&mut self) -> bool {
        while self.running > 0 {
            self.completions.clear();
            if self.engine.wait(None, &mut self.completions).is_err() {
                return false;
            }
            self.running -= self.completions.len();
        }
        true
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.drain() {
            // SAFETY: this is its only drop, and the kernel no longer uses it.
            unsafe { ManuallyDrop::drop(&mut self.owned) };
        }
    }
}

/// Lists a command's memory. Returns its region if there is only one and it may be registered.
fn list_segments<L: Layout>(
    requests: &RequestTable<L>,
    command: &Command,
    into: &mut Vec<IoVec>,
) -> Option<Region> {
    let mut region = Some(requests.request(&command.first).region());
    for fragment in requests.fragments(command) {
        region.take_if(|region| region.id != requests.request(fragment).region().id);
        let Fragment { address, length, .. } = *fragment;
        match into.last_mut() {
            Some(last) if last.address + last.length == address => last.length += length,
            _ => into.push(IoVec { address, length }),
        }
    }
    region.filter(|_| command.first.alignment.suits_registered_memory())
}

/// Cuts `segments` down to at most `bytes`, and gives their length.
fn truncate(segments: &mut Vec<IoVec>, bytes: usize) -> usize {
    let mut left = bytes;
    segments.retain_mut(|segment| {
        segment.length = segment.length.min(left);
        left -= segment.length;
        segment.length > 0
    });
    bytes - left
}

/// Copies a fragment's first `bytes` between its request and the bounce `buffer`, which holds the
/// file's bytes from offset `start`.
fn copy_bounced<L: Layout>(
    requests: &RequestTable<L>,
    fragment: &Fragment,
    bytes: usize,
    buffer: usize,
    start: u64,
) {
    let within = (fragment.offset - start) as usize;
    assert!(within + bytes <= BOUNCE_BYTES_MAX);
    let (bounced, at) = ((buffer + within) as *mut u8, requests.position(fragment));
    match requests.request(fragment).buffer() {
        // SAFETY: the range is inside the command's own buffer, on which no transfer is running.
        Buffer::Read(mut into) => unsafe { into.copy_from_raw(at, bounced, bytes) },
        // SAFETY: as above, and no reference to a bounce buffer's bytes is held.
        Buffer::Write(from) => unsafe { from.copy_to_raw(at, bounced, bytes) },
    }
}
