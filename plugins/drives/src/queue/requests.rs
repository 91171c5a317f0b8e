//! The requests that a queue owns: splits them into fragments, and completes them.

use std::collections::{HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use tutti_sdk::{Code, Direction, Error, Request, Result};

use super::plan::{BOUNCE_BYTES_MAX, Fragment, Planner, Route};
use crate::config::COMMAND_BYTES_MAX;
use crate::engine::Medium;
use crate::file::File;
use crate::file::open::Alignment;
use crate::layout::Layout;
use crate::stats::{Counter, LocalCounts};

/// Requests are split only as the drives catch up, so that a huge one needs little memory.
const FRAGMENTS_MAX: usize = 8192;
/// How often a fragment is tried while the kernel answers "try again".
const ATTEMPTS_MAX: u8 = 100;
/// How long a queue that is never idle goes without revalidating an object.
const VALID_FOR: Duration = Duration::from_millis(10);

struct Pending<L> {
    request: Request<L>,
    address: usize,
    /// How many of its bytes have been split into fragments.
    bytes_split: usize,
    /// How many of its bytes have neither moved nor failed. At 0 it completes.
    bytes_left: usize,
    error: Option<Error>,
}

/// A planned transfer. Its fragments after the first are a linked list in the [`RequestTable`].
pub(super) struct Command {
    pub(super) route: Route,
    pub(super) span: Range<u64>,
    pub(super) first: Fragment,
    rest: Option<usize>,
    /// When it first found its block locked.
    pub(super) blocked_since: Option<Instant>,
}

impl Command {
    pub(super) fn bytes(&self) -> usize {
        (self.span.end - self.span.start) as usize
    }

    pub(super) fn is_merged(&self) -> bool {
        self.rest.is_some()
    }
}

/// The objects that [`Layout::revalidate`] has passed lately.
struct Revalidated {
    /// Each one's address, and whether the check was for a write.
    objects: HashSet<(usize, bool)>,
    since: Instant,
}

pub(super) struct RequestTable<L> {
    requests: Slab<Pending<L>>,
    unsplit: VecDeque<usize>,
    unplanned: Vec<Fragment>,
    /// The nodes of commands' linked lists: a fragment, and the key of the next.
    chains: Slab<(Fragment, Option<usize>)>,
    commands: usize,
    planner: Planner,
    valid: Revalidated,
    /// Whether a request has completed since this was last cleared.
    pub(super) has_completed: bool,
}

impl<L: Layout> RequestTable<L> {
    pub(super) fn new() -> Self {
        let (requests, unsplit, unplanned, chains, commands, planner) = Default::default();
        let has_completed = false;
        let valid = Revalidated { objects: HashSet::new(), since: Instant::now() };
        Self { requests, unsplit, unplanned, chains, commands, planner, valid, has_completed }
    }

    pub(super) fn insert(&mut self, mut request: Request<L>) {
        if let Err(error) = self.check_target(&request) {
            return request.complete(Err(error));
        }
        let (address, bytes_left) = (request.expose() as usize, request.len());
        let pending = Pending { request, address, bytes_split: 0, bytes_left, error: None };
        self.unsplit.push_back(self.requests.insert(pending));
    }

    /// Fails if the request's object has been changed from outside, or has shrunk under it.
    fn check_target(&mut self, request: &Request<L>) -> Result<()> {
        let (target, direction) = (request.target(), request.direction());
        if L::CAN_GO_STALE {
            let valid = &mut self.valid.objects;
            if self.requests.is_empty() {
                valid.clear();
            }
            let key = (std::ptr::from_ref(target) as usize, direction == Direction::Write);
            if valid.insert(key) {
                target.revalidate(direction).inspect_err(|_| _ = valid.remove(&key))?;
            }
        }
        // Another handle may have shrunk the object since the host checked the range.
        if end_of(request) > target.known_size() { check_range(request) } else { Ok(()) }
    }

    pub(super) fn request(&self, fragment: &Fragment) -> &Request<L> {
        &self.requests[fragment.request].request
    }

    pub(super) fn file(&self, fragment: &Fragment) -> &Arc<File> {
        &self.request(fragment).target().files()[fragment.drive]
    }

    /// Where `fragment` starts in its request's memory.
    pub(super) fn position(&self, fragment: &Fragment) -> usize {
        fragment.address - self.requests[fragment.request].address
    }

    pub(super) fn fragments<'a>(
        &'a self,
        command: &'a Command,
    ) -> impl Iterator<Item = &'a Fragment> {
        let link = |key: Option<usize>| key.map(|key| &self.chains[key]);
        let rest = std::iter::successors(link(command.rest), move |(_, next)| link(*next));
        std::iter::once(&command.first).chain(rest.map(|(fragment, _)| fragment))
    }

    /// Splits and plans as much as there is room for, and passes each new command to `ready`.
    pub(super) fn plan(&mut self, counts: &mut LocalCounts, mut ready: impl FnMut(Command)) {
        if L::CAN_GO_STALE && self.valid.since.elapsed() > VALID_FOR {
            self.valid.objects.clear();
            self.valid.since = Instant::now();
        }
        self.split();
        if self.unplanned.is_empty() {
            return;
        }
        let mut planner = std::mem::take(&mut self.planner);
        let mut fragments = std::mem::take(&mut self.unplanned);
        let mut last_written: Option<(usize, Result<u64>)> = None;
        planner.plan(&mut fragments, |fragment| self.check_write(fragment, &mut last_written));
        for planned in &planner.commands {
            let parts = &planner.parts[planned.parts.clone()];
            let link = |next, fragment: &Fragment| Some(self.chains.insert((*fragment, next)));
            let rest = parts[1..].iter().rev().fold(None, link);
            let joined = parts.windows(2).filter(|pair| pair[0].request != pair[1].request);
            counts.add(Counter::MergedRequests, joined.count());
            self.commands += 1;
            let (route, span) = (planned.route, planned.span.clone());
            ready(Command { route, span, first: parts[0], rest, blocked_since: None });
        }
        fragments.clear();
        (self.planner, self.unplanned) = (planner, fragments);
    }

    fn split(&mut self) {
        // Refill only when half empty: fragments that are added one by one cannot be merged.
        let held = self.commands + self.chains.len();
        if held > FRAGMENTS_MAX / 2 {
            return;
        }
        let mut room = FRAGMENTS_MAX - held;
        while room > 0
            && let Some(&key) = self.unsplit.front()
        {
            let Pending { request, address, bytes_split, error, .. } = &mut self.requests[key];
            let left = request.len() - *bytes_split;
            if error.is_some() {
                self.unsplit.pop_front();
                self.finish_bytes(key, left);
                continue;
            }
            let extent = request.target().locate(request.offset() + *bytes_split as u64);
            let file = &request.target().files()[extent.drive];
            // tmpfs copies any bytes to any address, so a bounce buffer would only add a copy.
            let is_plain_copy =
                file.medium == Medium::Memory && request.direction() == Direction::Read;
            let alignment = if is_plain_copy { Alignment::NONE } else { file.alignment };
            // Split a long request at block boundaries, so that the splits cause no edge writes.
            let within = extent.offset as usize & (alignment.block as usize - 1);
            let limit = file.passthrough.get().map_or(u64::MAX, |state| state.limit(extent.offset));
            let reach = extent.length.min(limit - extent.offset) as usize;
            let length = left.min(reach).min(COMMAND_BYTES_MAX - within);
            self.unplanned.push(Fragment {
                request: key,
                drive: extent.drive,
                file: Arc::as_ptr(file) as usize,
                alignment,
                direction: request.direction(),
                offset: extent.offset,
                address: *address + *bytes_split,
                length,
                limit,
                failures: 0,
            });
            *bytes_split += length;
            if length == left {
                self.unsplit.pop_front();
            }
            // The planner may split the fragment again, to fit bounce buffers.
            room = room.saturating_sub(length.div_ceil(BOUNCE_BYTES_MAX));
        }
    }

    /// Returns the file's size for a write, or fails the fragment and returns `None`. The size
    /// comes from the kernel, as a write past the end would lengthen a file that another process
    /// has shrunk.
    fn check_write(
        &mut self,
        fragment: &Fragment,
        last: &mut Option<(usize, Result<u64>)>,
    ) -> Option<u64> {
        if fragment.direction == Direction::Read {
            return Some(0);
        }
        last.take_if(|(file, _)| *file != fragment.file);
        let (_, size) = last.get_or_insert_with(|| {
            let file = self.file(fragment);
            (fragment.file, file.expect_writable().and_then(|()| file.size()))
        });
        let error = match size {
            Ok(size) if fragment.end() <= *size => {
                // An NVMe command cannot lengthen the file, so it never needs the `Tail` route.
                let is_passthrough = self.file(fragment).passthrough.get().is_some();
                let unit = if is_passthrough { fragment.alignment.block.into() } else { 1 };
                return Some(size.next_multiple_of(unit));
            }
            Ok(_) => self.past_end_error(fragment),
            Err(error) => error.clone(),
        };
        self.fail_fragment(fragment, error);
        None
    }

    /// The error for a fragment that reaches past the end of its file.
    fn past_end_error(&self, fragment: &Fragment) -> Error {
        if self.file(fragment).is_device {
            return self.file(fragment).error("read", ErrorKind::UnexpectedEof);
        }
        check_range(self.request(fragment)).err().unwrap_or_else(|| {
            Code::DataLoss.error(format!(
                "{} ended before byte {}, so it was truncated while in use; store the object again",
                self.file(fragment).path(),
                fragment.end()
            ))
        })
    }

    /// Ends a command. `each` must finish, fail or retry every byte of each fragment.
    pub(super) fn finish_command(
        &mut self,
        command: Command,
        mut each: impl FnMut(&mut Self, Fragment),
    ) {
        self.commands -= 1;
        each(self, command.first);
        let mut rest = command.rest;
        while let Some(key) = rest {
            let fragment;
            (fragment, rest) = self.chains.remove(key);
            each(self, fragment);
        }
    }

    pub(super) fn fail(&mut self, command: Command, error: &Error) {
        self.finish_command(command, |this, fragment| this.fail_fragment(&fragment, error.clone()));
    }

    /// Fails a command that reaches past its file's end. A merged one is retried in fragments.
    pub(super) fn fail_past_end(&mut self, command: Command) {
        let merged = command.is_merged();
        self.finish_command(command, |this, fragment| match merged {
            true => this.retry_alone(fragment),
            false => this.fail_fragment(&fragment, this.past_end_error(&fragment)),
        });
    }

    /// Finishes a fragment's first `moved` bytes, and retries (returning true) or fails the rest.
    pub(super) fn finish_or_retry(
        &mut self,
        fragment: Fragment,
        moved: usize,
        merged: bool,
        error: Option<&io::Error>,
    ) -> bool {
        let Fragment { direction, offset, length, .. } = fragment;
        if moved > 0 {
            self.finish_bytes(fragment.request, moved);
            self.unplanned.extend((moved < length).then(|| fragment.skip(moved)));
            return moved < length;
        }
        let kind = error.map(io::Error::kind);
        let is_transient = matches!(kind, Some(ErrorKind::Interrupted | ErrorKind::WouldBlock));
        // Any one fragment may have caused a merged command's failure, so each tries alone.
        if merged || (is_transient && fragment.failures < ATTEMPTS_MAX) {
            self.retry_alone(fragment);
            return true;
        }
        let verb = if direction == Direction::Read { "read" } else { "write" };
        let action = format!("{verb} {length} bytes at byte {offset} of");
        let error = match (error, direction) {
            (Some(error), _) => self.file(&fragment).describe(&action, error),
            (None, Direction::Read) => self.past_end_error(&fragment),
            (None, Direction::Write) => self.file(&fragment).error(&action, ErrorKind::WriteZero),
        };
        self.fail_fragment(&fragment, error);
        false
    }

    fn retry_alone(&mut self, fragment: Fragment) {
        self.unplanned.push(Fragment { failures: fragment.failures + 1, ..fragment });
    }

    fn fail_fragment(&mut self, fragment: &Fragment, error: Error) {
        self.requests[fragment.request].error.get_or_insert(error);
        self.finish_bytes(fragment.request, fragment.length);
    }

    /// Records that `bytes` of a request have moved or failed.
    fn finish_bytes(&mut self, key: usize, bytes: usize) {
        let pending = &mut self.requests[key];
        pending.bytes_left -= bytes;
        if pending.bytes_left == 0 {
            let Pending { request, error, .. } = self.requests.remove(key);
            request.complete(error.map_or(Ok(()), Err));
            self.has_completed = true;
        }
    }

    /// Fails every request. No command may be running.
    pub(super) fn abort(&mut self, error: &Error) {
        self.requests.drain().for_each(|pending| pending.request.complete(Err(error.clone())));
    }
}

fn end_of<L>(request: &Request<L>) -> u64 {
    request.offset().saturating_add(request.len() as u64)
}

fn check_range<L: Layout>(request: &Request<L>) -> Result<()> {
    let size = request.target().size()?;
    if end_of(request) <= size {
        return Ok(());
    }
    Err(Code::OutOfRange.error(format!(
        "{} bytes at offset {} end past the object, which has shrunk to {size} bytes; fix the range \
         or resize it",
        request.len(),
        request.offset()
    )))
}
