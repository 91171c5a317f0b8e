//! The planner, which turns fragments of requests into commands for drives. It does no I/O.

use std::ops::Range;

use tutti_sdk::Direction;

use crate::config::{BLOCK_BYTES_MAX, COMMAND_BYTES_MAX};
use crate::file::open::Alignment;

pub(super) const BOUNCE_BYTES_MAX: usize = 128 << 10;
/// Well below the kernel's 1024 segments.
pub(super) const FRAGMENTS_PER_COMMAND_MAX: usize = 256;

const _: () = assert!(BOUNCE_BYTES_MAX >= 2 * BLOCK_BYTES_MAX as usize);

/// How bytes get between memory and a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// Straight from or to the caller's memory.
    Direct,
    /// Through an aligned buffer. A write covers whole blocks.
    Bounce,
    /// A write to part of one block: lock, read, change and write it.
    Edge,
    /// A write to the last page of a file that ends inside a block. It goes through the page cache,
    /// as a direct write would lengthen the file. The whole page takes this route, or its
    /// write-back could undo a direct write to another of its blocks.
    Tail,
}

/// A part of one request that is contiguous in one file, and at most one command long.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fragment {
    pub(super) request: usize,
    pub(super) drive: usize,
    /// Identifies the file: it is the address of the `File`.
    pub(super) file: usize,
    pub(super) alignment: Alignment,
    pub(super) direction: Direction,
    pub(super) offset: u64,
    pub(super) address: usize,
    pub(super) length: usize,
    /// The file offset that a command with this fragment must not pass.
    pub(super) limit: u64,
    /// How many of its commands transferred nothing of it. After the first, it is never merged.
    pub(super) failures: u8,
}

impl Fragment {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.length as u64
    }

    /// What is left after the first `bytes`.
    pub(super) fn skip(self, bytes: usize) -> Self {
        let (offset, address) = (self.offset + bytes as u64, self.address + bytes);
        Self { offset, address, length: self.length - bytes, ..self }
    }

    /// The route of the first bytes, and how many take it. Only writes need `file_size`, and
    /// `gathers` forces a bounce buffer.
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
        self.length.max(next.length) < self.alignment.scatter_min as usize
            && (self.file, self.direction, self.end()) == (next.file, next.direction, next.offset)
            && self.address + self.length != next.address
    }

    /// The range of the file that a command for just this fragment would cover.
    fn span(&self, route: Route) -> Range<u64> {
        let mask = if route == Route::Tail { 0 } else { u64::from(self.alignment.block - 1) };
        self.offset & !mask..(self.end() + mask) & !mask
    }
}

/// One transfer of a contiguous range of one file.
#[derive(Clone, Debug)]
pub(super) struct PlannedCommand {
    pub(super) route: Route,
    pub(super) span: Range<u64>,
    /// Indices into [`Planner::parts`], in the order of their offsets.
    pub(super) parts: Range<usize>,
    /// How many commands for its drive come before it.
    round: usize,
}

/// Reuses its vectors, so that it allocates nothing once warm.
#[derive(Default)]
pub(super) struct Planner {
    /// The fragments, split further so that each has one route.
    pub(super) parts: Vec<Fragment>,
    pub(super) commands: Vec<PlannedCommand>,
}

impl Planner {
    /// Replaces the plan with one for `fragments`, in which the drives take turns.
    ///
    /// `file_size_of` is called for each fragment, file by file. It returns the file's size for a
    /// write, any number for a read, and `None` to leave the fragment out.
    pub(super) fn plan(
        &mut self,
        fragments: &mut [Fragment],
        mut file_size_of: impl FnMut(&Fragment) -> Option<u64>,
    ) {
        self.parts.clear();
        self.commands.clear();
        fragments.sort_unstable_by_key(|fragment| {
            (fragment.drive, fragment.direction, fragment.file, fragment.offset)
        });
        let mut gather_with_last = false;
        for (index, mut rest) in fragments.iter().copied().enumerate() {
            let gather_with_next =
                fragments.get(index + 1).is_some_and(|next| rest.is_scattered_from(next));
            let gathers =
                std::mem::replace(&mut gather_with_last, gather_with_next) || gather_with_next;
            let Some(file_size) = file_size_of(&rest) else { continue };
            while rest.length > 0 {
                let (route, length) = rest.first_route(file_size, gathers);
                self.add(Fragment { length, ..rest }, route);
                rest = rest.skip(length);
            }
        }
        if self.parts.first().map(|part| part.drive) != self.parts.last().map(|part| part.drive) {
            self.commands.sort_unstable_by_key(|command| (command.round, command.parts.start));
        }
    }

    fn add(&mut self, part: Fragment, route: Route) {
        let (span, index) = (part.span(route), self.parts.len());
        let mut round = 0;
        if let (Some(command), Some(last)) = (self.commands.last_mut(), self.parts.last()) {
            if command.route == route && command.can_append(last, &part, &span) {
                (command.span.end, command.parts.end) = (span.end, index + 1);
                self.parts.push(part);
                return self.unlock_full_edge();
            }
            if last.drive == part.drive {
                round = command.round + 1;
            }
        }
        self.commands.push(PlannedCommand { route, span, parts: index..index + 1, round });
        self.parts.push(part);
    }

    /// If the last edge command's writes fill their block, it needs no read or lock: bounce it.
    fn unlock_full_edge(&mut self) {
        let Some(edge) = self.commands.last_mut().filter(|last| last.route == Route::Edge) else {
            return;
        };
        let parts = &self.parts[edge.parts.clone()];
        let reach = |end, part: &Fragment| (end == part.offset).then(|| part.end());
        if parts.iter().try_fold(edge.span.start, reach) != Some(edge.span.end) {
            return;
        }
        edge.route = Route::Bounce;
        if let [.., before, block] = &mut self.commands[..]
            && before.route == Route::Bounce
            && before.parts.len() + parts.len() <= FRAGMENTS_PER_COMMAND_MAX
            && before.can_append(&self.parts[before.parts.end - 1], &parts[0], &block.span)
        {
            (before.span.end, before.parts.end) = (block.span.end, block.parts.end);
            self.commands.pop();
        }
    }
}

impl PlannedCommand {
    /// Whether `next`, which needs `span`, can join this command, which ends with `last`.
    fn can_append(&self, last: &Fragment, next: &Fragment, span: &Range<u64>) -> bool {
        let follows = |bytes_max: usize| {
            last.end() == next.offset && span.end - self.span.start <= bytes_max as u64
        };
        (last.drive, last.file, last.direction) == (next.drive, next.file, next.direction)
            && (last.failures, next.failures, last.limit) == (0, 0, next.limit)
            && self.parts.len() < FRAGMENTS_PER_COMMAND_MAX
            && match self.route {
                Route::Direct | Route::Tail => follows(COMMAND_BYTES_MAX),
                Route::Bounce => follows(BOUNCE_BYTES_MAX),
                Route::Edge => self.span == *span,
            }
    }
}

#[cfg(test)]
mod tests;
