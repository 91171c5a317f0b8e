//! The requests that a queue owns, and which of their bytes have yet to move.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use tutti_sdk::{Code, Direction, Error, Request, Result};

use super::plan::{COMMAND_BYTES_MAX, Piece, Planner, Route};
use crate::monitor::{Counter, Tally};
use crate::{File, Layout};

/// Requests are cut into pieces only as the drives catch up, so a huge one needs little memory.
const PIECES_MAX: usize = 8192;
/// How long a queue that is never idle goes without revalidating an object.
const VALID_FOR: Duration = Duration::from_millis(10);

struct Open<L> {
    request: Request<L>,
    address: usize,
    /// How many of its bytes are in pieces.
    cut: usize,
    /// How many of its bytes have neither moved nor failed. At 0 it completes.
    unsettled: usize,
    error: Option<Error>,
}

/// A planned transfer, which owns a chain of pieces in the [`Ledger`].
pub(super) struct Command {
    pub(super) route: Route,
    pub(super) span: Range<u64>,
    pub(super) first: Piece,
    rest: Option<usize>,
    /// When it first found its block locked.
    pub(super) blocked_since: Option<Instant>,
}

impl Command {
    pub(super) fn is_merged(&self) -> bool {
        self.rest.is_some()
    }
}

pub(super) struct Ledger<L> {
    requests: Slab<Open<L>>,
    uncut: VecDeque<usize>,
    unplanned: Vec<Piece>,
    /// The pieces of commands after their first, each with the key of the next.
    chains: Slab<(Piece, Option<usize>)>,
    commands: usize,
    planner: Planner,
    /// The address of each object that was revalidated lately, and whether that was for a write.
    valid: HashSet<(usize, bool)>,
    valid_since: Instant,
    /// Whether a request has completed since this was last cleared.
    pub(super) has_completed: bool,
}

impl<L: Layout> Ledger<L> {
    pub(super) fn new() -> Self {
        let (requests, uncut, unplanned, chains, planner) = Default::default();
        let (valid, valid_since, has_completed) = (HashSet::new(), Instant::now(), false);
        Self {
            requests,
            uncut,
            unplanned,
            chains,
            commands: 0,
            planner,
            valid,
            valid_since,
            has_completed,
        }
    }

    pub(super) fn admit(&mut self, mut request: Request<L>) {
        if L::CAN_GO_STALE
            && let Err(error) = self.revalidate(&request)
        {
            return request.complete(Err(error));
        }
        // Another handle may have shrunk the object since the host looked.
        if end_of(&request) > request.target().known_size()
            && let Err(error) = check_range(&request)
        {
            return request.complete(Err(error));
        }
        let (address, unsettled) = (request.expose() as usize, request.len());
        let key = self.requests.insert(Open { request, address, cut: 0, unsettled, error: None });
        self.uncut.push_back(key);
    }

    fn revalidate(&mut self, request: &Request<L>) -> Result<()> {
        if self.requests.is_empty() {
            self.valid.clear();
        }
        let (target, direction) = (request.target(), request.direction());
        let key = (std::ptr::from_ref(target) as usize, direction == Direction::Write);
        if self.valid.insert(key) {
            target.revalidate(direction).inspect_err(|_| _ = self.valid.remove(&key))?;
        }
        Ok(())
    }

    pub(super) fn request(&self, piece: &Piece) -> &Request<L> {
        &self.requests[piece.request].request
    }

    pub(super) fn file(&self, piece: &Piece) -> &Arc<File> {
        &self.request(piece).target().files()[piece.drive]
    }

    /// Where `piece` starts in its request's memory.
    pub(super) fn position(&self, piece: &Piece) -> usize {
        piece.address - self.requests[piece.request].address
    }

    pub(super) fn pieces<'a>(&'a self, command: &'a Command) -> impl Iterator<Item = &'a Piece> {
        let link = |key: Option<usize>| key.map(|key| &self.chains[key]);
        let rest = std::iter::successors(link(command.rest), move |(_, next)| link(*next));
        std::iter::once(&command.first).chain(rest.map(|(piece, _)| piece))
    }

    /// Cuts and plans what there is room for, and passes on the commands.
    pub(super) fn plan(&mut self, tally: &mut Tally, mut ready: impl FnMut(Command)) {
        if L::CAN_GO_STALE && self.valid_since.elapsed() > VALID_FOR {
            self.valid.clear();
            self.valid_since = Instant::now();
        }
        self.cut();
        if self.unplanned.is_empty() {
            return;
        }
        let mut planner = std::mem::take(&mut self.planner);
        let mut pieces = std::mem::take(&mut self.unplanned);
        let mut last_written: Option<(usize, Result<u64>)> = None;
        planner.plan(&mut pieces, |piece| self.check(piece, &mut last_written));
        for planned in &planner.commands {
            let parts = &planner.parts[planned.parts.clone()];
            let link = |next, piece: &Piece| Some(self.chains.insert((*piece, next)));
            let rest = parts[1..].iter().rev().fold(None, link);
            let joined = parts.windows(2).filter(|pair| pair[0].request != pair[1].request);
            tally.add(Counter::MergedRequests, joined.count());
            self.commands += 1;
            let (route, span) = (planned.route, planned.span.clone());
            ready(Command { route, span, first: parts[0], rest, blocked_since: None });
        }
        pieces.clear();
        (self.planner, self.unplanned) = (planner, pieces);
    }

    fn cut(&mut self) {
        // Topping up piece by piece would leave nothing to merge.
        let held = self.commands + self.chains.len();
        if held > PIECES_MAX / 2 {
            return;
        }
        let mut room = PIECES_MAX - held;
        while room > 0
            && let Some(&key) = self.uncut.front()
        {
            let Open { request, address, cut, error, .. } = &mut self.requests[key];
            let left = request.len() - *cut;
            if error.is_some() {
                self.uncut.pop_front();
                self.settle(key, left, Ok(()));
                continue;
            }
            let extent = request.target().locate(request.offset() + *cut as u64);
            let file = &request.target().files()[extent.drive];
            // Cuts in a long request fall between blocks, so that they make no edges.
            let within = extent.offset as usize & (file.alignment.block as usize - 1);
            let limit = file.mapped.get().map_or(u64::MAX, |mapped| mapped.limit(extent.offset));
            let reach = extent.length.min(limit - extent.offset) as usize;
            let length = left.min(reach).min(COMMAND_BYTES_MAX - within);
            self.unplanned.push(Piece {
                request: key,
                drive: extent.drive,
                file: Arc::as_ptr(file) as usize,
                alignment: file.alignment,
                direction: request.direction(),
                offset: extent.offset,
                address: *address + *cut,
                length,
                limit,
                failures: 0,
            });
            *cut += length;
            if length == left {
                self.uncut.pop_front();
            }
            // The planner may cut it again, into bounce buffers.
            room = room.saturating_sub(length.div_ceil(super::plan::BOUNCE_BYTES_MAX));
        }
    }

    /// The size of the file, if `piece` writes it, or `None` if the piece has failed. A write past
    /// the end would lengthen a file that another process has shrunk, so the kernel is asked.
    fn check(&mut self, piece: &Piece, last: &mut Option<(usize, Result<u64>)>) -> Option<u64> {
        if piece.direction == Direction::Read {
            return Some(0);
        }
        last.take_if(|(file, _)| *file != piece.file);
        let (_, size) = last.get_or_insert_with(|| {
            let file = self.file(piece);
            (piece.file, file.expect_writable().and_then(|()| file.size()))
        });
        let error = match size {
            Ok(size) if piece.end() <= *size => {
                // A command to the drive cannot lengthen the file, so its last block is like any.
                let is_mapped = self.file(piece).mapped.get().is_some();
                let unit = if is_mapped { piece.alignment.block.into() } else { 1 };
                return Some(size.next_multiple_of(unit));
            }
            Ok(_) => self.ends_early(piece),
            Err(error) => error.clone(),
        };
        self.settle(piece.request, piece.length, Err(error));
        None
    }

    /// Why the file of `piece` ends before the piece does.
    pub(super) fn ends_early(&self, piece: &Piece) -> Error {
        if self.file(piece).is_device {
            return self.file(piece).error("read", std::io::ErrorKind::UnexpectedEof);
        }
        check_range(self.request(piece)).err().unwrap_or_else(|| {
            Code::DataLoss.error(format!(
                "{} ended before byte {}, so it was truncated while in use; store the object again",
                self.file(piece).place(),
                piece.end()
            ))
        })
    }

    /// Ends a command. `each` must [`settle`](Self::settle) or [`retry`](Self::retry) every byte.
    pub(super) fn close(&mut self, command: Command, mut each: impl FnMut(&mut Self, Piece)) {
        self.commands -= 1;
        each(self, command.first);
        let mut rest = command.rest;
        while let Some(key) = rest {
            let piece;
            (piece, rest) = self.chains.remove(key);
            each(self, piece);
        }
    }

    pub(super) fn fail(&mut self, command: Command, error: &Error) {
        self.close(command, |this, piece| {
            this.settle(piece.request, piece.length, Err(error.clone()))
        });
    }

    /// Fails a command that reaches past its file's end, or lets its pieces try alone.
    pub(super) fn trim(&mut self, command: Command) {
        let merged = command.is_merged();
        self.close(command, |this, piece| match merged {
            true => this.retry(Piece { failures: piece.failures + 1, ..piece }),
            false => this.settle(piece.request, piece.length, Err(this.ends_early(&piece))),
        });
    }

    pub(super) fn retry(&mut self, piece: Piece) {
        self.unplanned.push(piece);
    }

    /// Records that `bytes` of a request have moved or failed.
    pub(super) fn settle(&mut self, key: usize, bytes: usize, result: Result<()>) {
        let open = &mut self.requests[key];
        open.unsettled -= bytes;
        if let Err(error) = result {
            open.error.get_or_insert(error);
        }
        if open.unsettled == 0 {
            let Open { request, error, .. } = self.requests.remove(key);
            request.complete(error.map_or(Ok(()), Err));
            self.has_completed = true;
        }
    }

    /// Fails every request. No command may be running.
    pub(super) fn abort(&mut self, error: &Error) {
        self.requests.drain().for_each(|open| open.request.complete(Err(error.clone())));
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
