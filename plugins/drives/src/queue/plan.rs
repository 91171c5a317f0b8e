//! The planner: from pieces of requests to commands for drives. It is arithmetic only.

use std::ops::Range;

use tutti_sdk::Direction;

use crate::file::Alignment;

/// Larger commands are no faster, and hold up the ones behind them.
pub(crate) const COMMAND_BYTES_MAX: usize = 2 << 20;
pub(super) const BOUNCE_BYTES_MAX: usize = 128 << 10;
/// Well below the kernel's 1024 segments.
pub(super) const PIECES_PER_COMMAND_MAX: usize = 256;

const _: () = assert!(BOUNCE_BYTES_MAX >= 2 * crate::file::BLOCK_BYTES_MAX as usize);

/// How bytes get between memory and a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Route {
    /// Straight from or to the caller's memory.
    Direct,
    /// Through an aligned buffer. A write covers whole blocks.
    Bounce,
    /// A write to part of one block: lock, read, change and write it.
    Edge,
    /// A write to the last page of a file that ends inside a block. It goes through the page cache,
    /// as a direct write would lengthen the file. The whole page does, or writing it back could undo
    /// a direct write to one of its other blocks.
    Tail,
}

/// A part of one request that is contiguous in one file, and at most one command long.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) request: usize,
    pub(super) drive: usize,
    /// Equal for pieces of one file.
    pub(super) file: usize,
    pub(super) alignment: Alignment,
    pub(super) direction: Direction,
    pub(super) offset: u64,
    pub(super) address: usize,
    pub(super) length: usize,
    /// The offset that a command with this piece must not pass.
    pub(super) limit: u64,
    /// How often it has been in a command that got nowhere. If ever, it is not merged again.
    pub(super) failures: u8,
}

impl Piece {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.length as u64
    }

    /// What is left after the first `bytes`.
    pub(super) fn skip(self, bytes: usize) -> Self {
        let (offset, address) = (self.offset + bytes as u64, self.address + bytes);
        Self { offset, address, length: self.length - bytes, ..self }
    }

    /// The route of the first bytes, and how many take it. Only writes need `file_size`.
    fn first_route(&self, file_size: u64, gathers: bool) -> (Route, usize) {
        let Alignment { block, memory, page, .. } = self.alignment;
        let (block, mut length) = (block as usize, self.length);
        let writes = self.direction == Direction::Write;
        if writes && file_size as usize & (block - 1) != 0 {
            match (file_size & !u64::from(page - 1)).saturating_sub(self.offset) {
                0 => return (Route::Tail, length),
                before_tail => length = length.min(before_tail as usize),
            }
        }
        let within = self.offset as usize & (block - 1);
        let memory_fits =
            !gathers && self.address.wrapping_sub(within) & (memory as usize - 1) == 0;
        if !writes && !memory_fits {
            (Route::Bounce, length.min(BOUNCE_BYTES_MAX - within))
        } else if within != 0 || length < block {
            (if writes { Route::Edge } else { Route::Bounce }, length.min(block - within))
        } else if memory_fits {
            (Route::Direct, length & !(block - 1))
        } else {
            (Route::Bounce, (length & !(block - 1)).min(BOUNCE_BYTES_MAX))
        }
    }

    /// Whether `next` follows it in the file but not in memory, and both are short.
    fn is_scattered_from(&self, next: &Self) -> bool {
        self.length.max(next.length) < self.alignment.run as usize
            && (self.file, self.direction, self.end()) == (next.file, next.direction, next.offset)
            && self.address + self.length != next.address
    }

    /// The range of the file that a command for just this piece would cover.
    fn span(&self, route: Route) -> Range<u64> {
        let mask = if route == Route::Tail { 0 } else { u64::from(self.alignment.block - 1) };
        self.offset & !mask..(self.end() + mask) & !mask
    }
}

/// One transfer of a contiguous range of one file.
#[derive(Clone, Debug)]
pub(super) struct Planned {
    pub(super) route: Route,
    pub(super) span: Range<u64>,
    /// Indices into [`Planner::parts`], in the order of their offsets.
    pub(super) parts: Range<usize>,
    /// How many commands for its drive come before it.
    turn: usize,
}

/// It keeps its vectors, so that it allocates nothing once warm.
#[derive(Default)]
pub(super) struct Planner {
    pub(super) parts: Vec<Piece>,
    pub(super) commands: Vec<Planned>,
}

impl Planner {
    /// Replaces the plan with one for `pieces`, in which the drives take turns.
    ///
    /// `admit` sees the pieces file by file. It gives the file's size for a write, anything for a
    /// read, and `None` to leave the piece out.
    pub(super) fn plan(
        &mut self,
        pieces: &mut [Piece],
        mut admit: impl FnMut(&Piece) -> Option<u64>,
    ) {
        self.parts.clear();
        self.commands.clear();
        pieces
            .sort_unstable_by_key(|piece| (piece.drive, piece.direction, piece.file, piece.offset));
        let mut follows_apart = false;
        for (index, mut rest) in pieces.iter().copied().enumerate() {
            let leads_apart =
                pieces.get(index + 1).is_some_and(|next| rest.is_scattered_from(next));
            let gathers = std::mem::replace(&mut follows_apart, leads_apart) || leads_apart;
            let Some(file_size) = admit(&rest) else { continue };
            while rest.length > 0 {
                let (route, length) = rest.first_route(file_size, gathers);
                self.add(Piece { length, ..rest }, route);
                rest = rest.skip(length);
            }
        }
        if self.parts.first().map(|part| part.drive) != self.parts.last().map(|part| part.drive) {
            self.commands.sort_unstable_by_key(|command| (command.turn, command.parts.start));
        }
    }

    fn add(&mut self, part: Piece, route: Route) {
        let (span, index) = (part.span(route), self.parts.len());
        let mut turn = 0;
        if let (Some(command), Some(last)) = (self.commands.last_mut(), self.parts.last()) {
            if command.route == route && command.takes(last, &part, &span) {
                (command.span.end, command.parts.end) = (span.end, index + 1);
                self.parts.push(part);
                return self.unlock_full_edge();
            }
            if last.drive == part.drive {
                turn = command.turn + 1;
            }
        }
        self.commands.push(Planned { route, span, parts: index..index + 1, turn });
        self.parts.push(part);
    }

    /// Neighbouring writes that fill a block between them need neither its old bytes nor its lock.
    fn unlock_full_edge(&mut self) {
        let Some(edge) = self.commands.last_mut().filter(|last| last.route == Route::Edge) else {
            return;
        };
        let parts = &self.parts[edge.parts.clone()];
        let reach = |end, part: &Piece| (end == part.offset).then(|| part.end());
        if parts.iter().try_fold(edge.span.start, reach) != Some(edge.span.end) {
            return;
        }
        edge.route = Route::Bounce;
        if let [.., before, block] = &mut self.commands[..]
            && before.route == Route::Bounce
            && before.parts.len() + parts.len() <= PIECES_PER_COMMAND_MAX
            && before.takes(&self.parts[before.parts.end - 1], &parts[0], &block.span)
        {
            (before.span.end, before.parts.end) = (block.span.end, block.parts.end);
            self.commands.pop();
        }
    }
}

impl Planned {
    /// Whether `next`, which needs `span`, can join this command, which ends with `last`.
    fn takes(&self, last: &Piece, next: &Piece, span: &Range<u64>) -> bool {
        let follows = |bytes_max: usize| {
            last.end() == next.offset && span.end - self.span.start <= bytes_max as u64
        };
        (last.drive, last.file, last.direction) == (next.drive, next.file, next.direction)
            && (last.failures, next.failures, last.limit) == (0, 0, next.limit)
            && self.parts.len() < PIECES_PER_COMMAND_MAX
            && match self.route {
                Route::Direct | Route::Tail => follows(COMMAND_BYTES_MAX),
                Route::Bounce => follows(BOUNCE_BYTES_MAX),
                Route::Edge => self.span == *span,
            }
    }
}

#[cfg(test)]
mod tests;
